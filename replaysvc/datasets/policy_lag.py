"""Leaves out samples that a policy made too many versions ago."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from replaysvc.batches.extras import extras_of
from replaysvc.batches.joining import Refill
from replaysvc.config.items import ORIGIN
from replaysvc.datasets.samplers import BatchSampler
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import ReplaySample
from replaysvc.wire.generated.weights_pb2 import WeightsHead
from replaysvc.wire.held_weights import last_lost, newest
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.channel import Unreachable
from replaysvc.wire.rpc.retry import POLL_SECONDS, WaitReason
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo
from replaysvc.wire.weight_versions import Versions


def fresh_versions(
    max_lag: int, heads: Sequence[WeightsHead], claims: Sequence[WeightsHead] = ()
) -> range:
    """The versions within `max_lag` of the newest, without those lost in a crash or unclaimed."""
    head = newest(*heads)
    lost = last_lost(head, [*heads, *(claim.stamped for claim in claims)])
    if lost >= head.version > 0:
        return range(head.version, head.version + 1)
    # Actors may already use a version that is claimed but whose head is not yet stored.
    highest = max(each.version for each in (*heads, *claims))
    return range(max(head.version - max_lag, lost + 1 if lost else 0), highest + 1)


def is_fresh(data: Nest, allowed: range) -> NDArray[np.bool_]:
    """For each sample, whether all its steps are of these versions."""
    extras = extras_of(data[0] if type(data) is tuple else data)  # a pair of items and lengths
    actors, versions = (extras[key].reshape(len(extras[key]), -1) for key in ORIGIN)
    if actors.shape != versions.shape:  # `first_row_only` names one of the two
        actors, versions = actors[:, :1], versions[:, :1]
    # No actor has the id 0: those rows are padding, or an episode's last. They are passed over,
    # unless a sample has no others. Its age is then unknown, and it counts as version 0.
    is_filler = (actors == 0) & actors.any(axis=1, keepdims=True)
    is_allowed = (versions >= allowed.start) & (versions < allowed.stop)
    fresh: NDArray[np.bool_] = (is_allowed | is_filler).all(axis=1)
    return fresh


def stores_no_versions(tables: Iterable[str]) -> SpecError:
    return SpecError(
        f"max_policy_lag needs a table that stores versions, and {', '.join(map(repr, tables))} "
        "stores none: declare `weights: [policy]`, and `origin: policy` on the table"
    )


class FreshSampler:
    """Fills batches with the samples of another sampler that are at most `max_lag` versions old.

    `width` is the fixed number of samples that the other sampler makes for a batch, or 0.
    """

    def __init__(
        self, sampler: BatchSampler, shards: Shards, table: TableInfo, max_lag: int, width: int
    ) -> None:
        assert table.declaration and table.declaration.origin
        self.too_old = 0
        self._sampler, self._shards, self._max_lag, self._width = sampler, shards, max_lag, width
        self._weights, self._consumes = table.declaration.origin, table.max_times_sampled > 0
        self._versions, self._allowed = Versions(shards, self._weights, with_claims=True), range(1)
        self._fresh = Refill()
        self._too_old_before_this_batch = 0
        self._outage: WaitReason | None = None

    @property
    def wait_reason(self) -> WaitReason:
        reason = self._outage or self._sampler.wait_reason
        left_out = self.too_old - self._too_old_before_this_batch
        if not left_out or not (reason.healthy or reason == retry.NO_ANSWER_YET):
            return reason
        fresh = (
            f"it waits for fresh data: {left_out:,} samples were not from versions "
            f"{self._allowed[0]} to {self._allowed[-1]} of {self._weights!r}"
        )
        return WaitReason(f"{fresh}, and {reason.reason}" if reason.healthy else fresh, True)

    @property
    def maybe_lost(self) -> int:
        return self._sampler.maybe_lost

    def draw(self, size: int, room: int, most: int | None = None) -> list[ReplaySample]:
        fresh, held = self._fresh, len(self._fresh)
        if held < size:
            # No more than are missing, so that nothing is taken from a queue before its time.
            if not (drawn := self._sampler.draw(self._width or size - held, 1, most=1)):
                return []
            fresh.add(drawn[0])
        # Filter last, as weights may have been published while the samples were awaited.
        if not self._leave_out_the_old() or len(fresh) < size:
            if self._outage or (len(fresh) <= held and not self._consumes):
                time.sleep(POLL_SECONDS / 5)
            return []
        self._too_old_before_this_batch = self.too_old
        return [fresh.take(size)]

    def forget(self, table: str) -> None:
        self._sampler.forget(table)
        self._fresh = Refill()

    def close(self) -> int:
        return self._sampler.close() + len(self._fresh)

    def _leave_out_the_old(self) -> bool:
        """Drops the held samples that are too old. False if no server gave the newest version."""
        try:
            found = self._versions.fetch_once().values()
        except Unreachable as error:
            self._outage = retry.unreachable(error)
            return False
        heads = [*(x.head for x in found), *self._shards.held_weights.of_each_epoch(self._weights)]
        self._outage = None
        self._allowed = fresh_versions(self._max_lag, heads, [x.claim for x in found])
        chosen = is_fresh(self._fresh.held.data, self._allowed)
        self.too_old += len(chosen) - int(chosen.sum())
        self._fresh.keep(chosen)
        return True
