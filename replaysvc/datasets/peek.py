"""The copies that supervisors hold of a table's recent items, decoded as its samples would be."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaysvc.buffer import listing
from replaysvc.buffer.log_applier import LogApplier
from replaysvc.buffer.store import Settings, Store
from replaysvc.config.memory import format_bytes
from replaysvc.datasets.item_tables.episodes import EpisodeFormat
from replaysvc.datasets.sample_format import SampleFormat
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest
from replaysvc.steps.block import Layout
from replaysvc.steps.log_records import records_in
from replaysvc.views import View
from replaysvc.wire.codec import peek
from replaysvc.wire.codec.decode import Decoder
from replaysvc.wire.control.questions import ask
from replaysvc.wire.generated.watching_pb2 import Answer
from replaysvc.wire.rpc.shards import Shards

# Extra steps to fetch for a view of several steps, which cannot start at the newest ones.
_EXTRA_STEPS = 1 << 16
_BATCH_BYTES = 8 << 20


class NoCopies(ReplayError):
    """The table holds items, but none of them was copied."""


class RecentItems:
    """Up to `count` of a table's recent items; for a step table, samples of its recent steps."""

    def __init__(
        self,
        shards: Shards,
        name: str,
        count: int,
        view: View[Any] | None = None,
        mask: bool = False,
    ) -> None:
        self.table = table = shards.table(name)
        if table.spec is None:
            raise SpecError(f"table {name!r} has no signature, so its items cannot be decoded")
        samples = SampleFormat(table.declaration, table.spec, view, {"mask": mask})
        self._count, self._viewer, self._batcher = count, samples.viewer, samples.batcher
        self._steps: Store | None = None
        if table.has_steps:
            assert self._viewer
            extra = _EXTRA_STEPS if self._viewer.needs.open_steps > 1 else 0
            self._read_steps(ask(shards, name, count + extra))
            return
        found = [copy for answer in ask(shards, name, count) for copy in answer.copies]
        found.sort(key=lambda copy: -copy.age_seconds)
        self._items = [item for copy in found for item in peek.stored_items(copy)][-count:]
        # The age of the newest copy.
        self.age_seconds: float | None = found[-1].age_seconds if found else None
        if self._items:
            if self._viewer and table.declaration:
                stored = EpisodeFormat(table.declaration)
                records = list(map(Decoder(stored.signature).decode, self._items))
                self._steps = stored.stored([records], Settings(stored.max_length * len(records)))
            return
        if found:
            sizes = map(format_bytes, (found[-1].oversize_bytes, peek.MAX_ITEM_BYTES))
            raise NoCopies(
                "table {!r} has items of {}, and only those up to {} are copied: sample it, or "
                "read a checkpoint".format(name, *sizes)
            )
        if any(server.table(name).size for server in shards.fetch_info()):
            raise NoCopies(
                f"the server has no copies of the items of table {name!r}. Only replaysvc's adders "
                "and `insert` send some, within two seconds, and they do not outlast the server's "
                "process: wait for an adder, sample the table, or read a checkpoint"
            )

    def newest(self) -> Nest:
        """The recent items as one batch's data."""
        found = list(self._batches(self._count))
        return found[0] if found else self._nothing()

    def batches(self) -> Iterator[Nest]:
        """All that was fetched, in small batches. No item of open length is padded."""
        leaves = nests.leaves(self._batcher.item)
        item_bytes = sum(leaf.nbytes * (leaf.max_length or 1) for leaf in leaves)
        size = min(256, max(1, _BATCH_BYTES // (1 + item_bytes)))
        return self._batches(1 if any(leaf.is_open for leaf in leaves) else size)

    def _batches(self, size: int) -> Iterator[Nest]:
        if self._viewer:
            if self._steps is not None:
                for sample in listing.scan(self._steps, self._viewer, size, newest=self._count):
                    yield sample.data
            return
        records = list(map(Decoder(self._batcher.signature).decode, self._items))
        for start in range(0, len(records), size):
            yield self._batcher.assemble(records[start : start + size]).data

    def _read_steps(self, answers: list[Answer]) -> None:
        assert self.table.declaration
        shards = [(records_in(answer.records), answer.oldest) for answer in answers]
        headers = [record.header for records, _ in shards for record in records]
        self._steps = Store(Settings(1 + sum(header.steps for header in headers)))
        applier = LogApplier(self._steps, Layout(self.table.declaration.row))
        for records, oldest in sorted(shards, key=lambda x: x[0][-1].header.time if x[0] else 0):
            applier.apply(records, oldest)
        newest = max((header.time for header in headers), default=None)
        self.age_seconds = None if newest is None else max(0, time.time() - newest / 1000)

    def _nothing(self) -> Nest:
        def empty(leaf: nests.Leaf) -> Any:
            return np.zeros([size or 0 for size in leaf.shape], leaf.dtype)

        return nests.map_leaves(empty, self._batcher.spec(0).data)
