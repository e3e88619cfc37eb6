"""From a source's records to batches: of one table's items, or of a mixture of tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from replaysvc.batches.joining import Apportioner, mixed
from replaysvc.buffer.viewers import Viewer
from replaysvc.columns import ItemError
from replaysvc.datasets.item_tables import batching
from replaysvc.datasets.item_tables.batching import Batcher
from replaysvc.datasets.item_tables.sources import ItemSource
from replaysvc.datasets.step_tables.table_copy import TableCopy
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import ReplaySample
from replaysvc.wire.codec.decode import RawItem
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.retry import WaitReason
from replaysvc.wire.tables import TableInfo


class BatchSampler(Protocol):
    """Draws batches from one or more tables. Only one thread may use it."""

    @property
    def wait_reason(self) -> WaitReason: ...

    @property
    def maybe_lost(self) -> int:
        """An upper bound on consumed items that broken connections lost."""

    @property
    def too_old(self) -> int:
        """How many samples it has left out for their policy's lag."""

    def draw(self, size: int, room: int, most: int | None = None) -> list[ReplaySample]:
        """Up to `most` batches, or none after a short wait. It may fetch for `room` batches."""

    def forget(self, table: str) -> None:
        """Drops everything already fetched from `table`, which must be one that it reads."""

    def close(self) -> int:
        """Returns how many items it took from its tables and never handed over."""


class ItemSampler:
    """Each stored item is one row of a batch."""

    too_old = 0

    def __init__(
        self, open_source: Callable[[Nest], ItemSource], batcher: Batcher, can_group: bool
    ) -> None:
        self._open_source = functools.partial(open_source, batcher.signature)
        self._source, self._batcher, self._can_group = self._open_source(), batcher, can_group
        # Valid items of a failed batch, kept for the next one.
        self._kept: list[RawItem] = []

    @property
    def wait_reason(self) -> WaitReason:
        return self._source.wait_reason

    @property
    def maybe_lost(self) -> int:
        return self._source.maybe_lost

    def draw(self, size: int, room: int, most: int | None = None) -> list[ReplaySample]:
        group = most or (max(1, room // 2) if self._can_group else 1)
        missing = max(0, group * size - len(self._kept))
        if not self._source.poll(missing, (room - group) * size):
            return []
        records = self._kept + self._source.take(missing)
        records, self._kept = records[: group * size], records[group * size :]
        try:
            return batching.split(self._batcher.assemble(records), group, self._batcher.build)
        except ItemError as error:
            self._kept += [record for record in records if record[0] != error.key]
            raise

    def forget(self, table: str) -> None:
        self._source.close()
        self._source, self._kept = self._open_source(), []

    def close(self) -> int:
        return self._source.close() + len(self._kept)


class CopySampler:
    """Draws from a step table's copy, for a reader that mixes or filters its batches."""

    too_old = maybe_lost = 0

    def __init__(self, copy: TableCopy, viewer: Viewer, seed: int | None) -> None:
        self.wait_reason = retry.NO_ANSWER_YET
        self._copy, self._viewer, self._random = copy, viewer, np.random.default_rng(seed)

    def draw(self, size: int, room: int, most: int | None = None) -> list[ReplaySample]:
        if sample := self._copy.draw_for(None, self._viewer, size, self._random):
            return [sample]
        self.wait_reason = self._copy.await_steps(self._viewer, size)
        return []

    def forget(self, table: str) -> None:
        """Does nothing, since samples are drawn only on demand."""

    def close(self) -> int:
        return 0


class MixedTable(NamedTuple):
    table: TableInfo
    share: float  # of each batch; together they make 1
    sampler: BatchSampler
    # Makes its batches like those of the other tables.
    choose_extras: Callable[[ReplaySample], ReplaySample]


class MixtureSampler:
    """Fixed shares of several tables in every batch."""

    def __init__(self, parts: Sequence[MixedTable]) -> None:
        self.wait_reason = retry.NO_ANSWER_YET
        # Items that sampling consumes are taken last, when the rest of the batch is at hand.
        self._parts = sorted(parts, key=lambda part: part.table.max_times_sampled > 0)
        self._sizes = [part.table.size for part in self._parts]
        self._apportioner = Apportioner(len(parts))
        # For the batch in progress: each table's number of items, and the parts drawn so far.
        self._counts: list[int] = []
        self._drawn: dict[int, ReplaySample] = {}

    @property
    def maybe_lost(self) -> int:
        return sum(part.sampler.maybe_lost for part in self._parts)

    @property
    def too_old(self) -> int:
        return sum(part.sampler.too_old for part in self._parts)

    def draw(self, size: int, room: int, most: int | None = None) -> list[ReplaySample]:
        shares = np.array([part.share for part in self._parts])
        self._counts = self._counts or self._apportioner.split(size, shares)
        for index, (table, _, sampler, choose) in enumerate(self._parts):
            if (count := self._counts[index]) and index not in self._drawn:
                if not (batches := sampler.draw(count, room, most=1)):
                    reason, healthy = sampler.wait_reason
                    self.wait_reason = WaitReason(f"of {table.name!r}, {reason}", healthy)
                    return []
                self._drawn[index] = choose(batches[0])
                self._sizes[index] = int(batches[0].info.table_size[-1])
        drawn, self._drawn, self._counts = self._drawn, {}, []
        self.wait_reason = retry.NO_ANSWER_YET
        return [mixed(list(drawn.values()), shares[list(drawn)].tolist(), sum(self._sizes))]

    def forget(self, table: str) -> None:
        for index, part in enumerate(self._parts):
            if part.table.name == table:
                part.sampler.forget(table)
                self._drawn.pop(index, None)

    def close(self) -> int:
        drawn = sum(len(sample.info.key) for sample in self._drawn.values())
        return drawn + sum(part.sampler.close() for part in self._parts)
