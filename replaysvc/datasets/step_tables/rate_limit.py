"""A copy's part in a step table's rate limit: what the shards allow it, and what it has drawn."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

from replaysvc.buffer.store import Store
from replaysvc.config.sampling import Limiter
from replaysvc.datasets.step_tables.follower import Declared, Follower
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.retry import WaitReason
from replaysvc.wire.tables import TableInfo, combined, with_counts


class RateLimit:
    """A copy's view of the rate limit, from the counts that followers exchange with shards."""

    def __init__(self, declared: Declared, followers: Sequence[Follower], store: Store) -> None:
        self._declared, self._followers, self._store = declared, followers, store

    @property
    def has_ratio(self) -> bool:
        return self._limiter.has_ratio

    @property
    def is_below_min_size(self) -> bool:
        least = self._limiter.min_size
        return least > 1 and sum(x.counts.size for x in self._followers) < least > len(self._store)

    def lacks_credit(self, size: int) -> bool:
        return self.has_ratio and sum(x.credit for x in self._followers) < size

    def why_too_small(self, size: int) -> WaitReason:
        return retry.why_no_samples(combined(self._tables()), size)

    def why_no_credit(self, size: int) -> WaitReason:
        reason = retry.why_no_samples(max(self._tables(), key=lambda x: x.size), size)
        if reason.healthy:
            return reason
        return WaitReason("other learners hold the rate limiter's credit", healthy=True)

    def steps_short(self, size: int) -> float:
        """A lower bound on the steps that must be added before a batch can be drawn."""
        tables, limiter = self._tables(), self._limiter
        short = limiter.min_size - max(sum(table.size for table in tables), len(self._store))
        if short > 0 or not limiter.has_ratio:
            return short
        missing = size - sum(table.samples_allowed for table in tables)
        steps = missing / limiter.samples_per_insert - len(tables)
        return min(steps, *(table.inserts_allowed for table in tables))

    def ask_for(self, size: int) -> None:
        """Tells the shards that a batch is wanted. Only learners that asked lately get credit."""
        now = time.monotonic()
        for follower in self._followers:
            (last_size, asked_at), follower.wanted = follower.wanted, (size, now)
            if self.has_ratio and (size != last_size or now - asked_at > 1):
                follower.wake()

    def spend(self, size: int) -> None:
        """Charges a batch to the shards' rate limits. One thread at a time may call it."""
        if not self.has_ratio:  # the shards take turns, in proportion to their inserts
            min(self._followers, key=lambda x: x.samples / (1 + x.counts.inserts)).samples += size
            return
        for follower in sorted(self._followers, key=lambda x: x.samples - x.allowed):
            part = min(size, follower.credit)
            follower.samples, size = follower.samples + part, size - part
            # Once half of its credit is used, it asks for more.
            if part and follower.credit < follower.uncounted_samples:
                follower.wake()
        max(self._followers, key=lambda x: x.counts.writers).samples += size

    @property
    def _limiter(self) -> Limiter:
        return self._declared.table.limiter

    def _tables(self) -> list[TableInfo]:
        """Each shard's counts, with the samples that it has yet to hear of."""
        return [
            dataclasses.replace(
                with_counts(self._declared.table, each.counts),
                samples=each.counts.samples + each.uncounted_samples,
            )
            for each in self._followers
        ]
