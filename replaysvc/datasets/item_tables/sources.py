"""Where a table's records come from: one server, or several shards."""

from __future__ import annotations

import time
from typing import Protocol

import numpy as np

from replaysvc.batches.joining import Apportioner
from replaysvc.config.machine import keep_freed_memory
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Nest
from replaysvc.wire.codec.decode import RawItem
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.retry import POLL_SECONDS, WaitReason
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.rpc.watcher import Watcher
from replaysvc.wire.sampler import ARRIVING_SLOWLY, Sampler
from replaysvc.wire.tables import TableInfo


class ItemSource(Protocol):
    """A supply of one table's raw items. `wire.sampler.Sampler` documents the methods."""

    wait_reason: WaitReason

    @property
    def maybe_lost(self) -> int: ...

    def poll(self, count: int, ahead: int = 0) -> bool: ...

    def take(self, count: int) -> list[RawItem]: ...

    def close(self) -> int: ...


def open_source(shards: Shards, table: TableInfo, signature: Nest) -> ItemSource:
    keep_freed_memory()
    if len(shards.connections) == 1:
        return Sampler(shards.connections[0], table, signature)
    return ShardedSource(shards, table, signature)


def _as_part_of_whole(records: list[RawItem], share: float, size: int) -> list[RawItem]:
    return [(key, chance * share, size, *rest) for key, chance, _, *rest in records]  # type: ignore[misc]


class ShardedSource:
    """Draws from the shards that can give samples, in proportion to what they hold."""

    def __init__(self, shards: Shards, table: TableInfo, signature: Nest) -> None:
        self.wait_reason = retry.NO_ANSWER_YET
        self._shards, self._table = shards, table
        self._samplers = [Sampler(c, table, signature) for c in shards.connections]
        self._records: list[RawItem] = []
        self._apportioner = Apportioner(len(self._samplers))
        # The draw in progress: what each shard still owes, the shares, and all shards' total size.
        self._owed = [0] * len(self._samplers)
        self._shares, self._size = np.zeros(len(self._samplers)), 0

    def poll(self, count: int, ahead: int = 0) -> bool:
        if len(self._records) < count and not any(self._owed) and not self._apportion(count):
            time.sleep(POLL_SECONDS / 5)
            return False
        ahead = 0 if self._table.is_rate_limited else ahead
        for patience in (0.0, POLL_SECONDS):  # ask every shard, then wait for each
            for index, watcher in enumerate(self._shards.watchers.values()):
                sampler, owed, share = self._samplers[index], self._owed[index], self._shares[index]
                if not owed:
                    continue
                is_up = self._table_at(watcher) is not None
                is_whole = is_up and sampler.poll(owed, int(ahead * share), patience)
                reason = sampler.wait_reason
                is_limited = reason.healthy and reason not in (retry.SLOW_LINK, ARRIVING_SLOWLY)
                if is_whole or (patience and (not is_up or is_limited)):
                    # What this shard cannot give is asked of the others next time.
                    self._records += _as_part_of_whole(sampler.take(owed), share, self._size)
                    self._owed[index] = 0
                self.wait_reason = reason
        return len(self._records) >= count

    def take(self, count: int) -> list[RawItem]:
        taken = self._records[:count]
        del self._records[:count]
        return taken

    @property
    def maybe_lost(self) -> int:
        return sum(sampler.maybe_lost for sampler in self._samplers)

    def close(self) -> int:
        unused, self._records = len(self._records), []
        return unused + sum(sampler.close() for sampler in self._samplers)

    def _apportion(self, count: int) -> bool:
        missing = count - len(self._records)
        is_exact = self._table.is_rate_limited or self.wait_reason.healthy
        tables = [self._table_at(each, is_exact) for each in self._shards.watchers.values()]
        live = [table for table in tables if table]
        if not live:
            self.wait_reason = WaitReason("every shard is unreachable")
            return False
        allowed = np.array([table.samples_allowed if table else 0 for table in tables], float)
        # Items that a sampler still has from an earlier draw have already left their table.
        held = np.array([sampler.items_held for sampler in self._samplers])
        held *= np.array([bool(table and table.max_times_sampled) for table in tables])
        allowed += held
        is_stuck = any(table.samples_allowed and not table.inserts_allowed for table in live)
        if not allowed.any() or (allowed.sum() < missing and not is_stuck):
            reason, healthy = retry.why_no_samples(max(live, key=lambda t: t.size), missing)
            self.wait_reason = WaitReason(f"on the fullest shard, {reason}", healthy)
            return False
        sizes = (held + [table.size if table else 0 for table in tables]) * (allowed > 0)
        self._size, self._shares = int(sizes.sum()), sizes / sizes.sum()
        counts = np.minimum(self._apportioner.split(missing, self._shares), allowed)
        self._owed = [int(part) for part in counts]
        return True

    def _table_at(self, watcher: Watcher, is_exact: bool = False) -> TableInfo | None:
        """The table as a shard last reported it. None, with no wait, while it is unreachable."""
        connection = watcher.connection
        if is_exact and connection.latest and not watcher.error:
            watcher.fetch(fresh_status=False)
        else:
            watcher.recent(POLL_SECONDS if watcher.is_idle else 0)
        error, table = watcher.error, None
        if connection.latest and not error:
            try:
                table = connection.latest.table(self._table.name)
            except SpecError as problem:
                error = problem
        if table or error:
            self._shards.note_missing(connection.address, error)
        return table
