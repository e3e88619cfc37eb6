"""The copies that supervisors hold of a table's recent items, decoded as its samples would be."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaysvc.config.memory import format_bytes
from replaysvc.datasets.batching import Batcher
from replaysvc.datasets.fetched import Fetched, Format
from replaysvc.datasets.view_stage import build_sample
from replaysvc.datasets.viewing import Viewer, viewer_for
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest
from replaysvc.trajectories.windows import numbered
from replaysvc.views import View
from replaysvc.wire.codec import copies
from replaysvc.wire.codec.decode import Decoder, Record, StoredItem
from replaysvc.wire.questions import ask
from replaysvc.wire.rpc.shards import Shards

_BLOCK_SEGMENTS = 16
_BATCH_BYTES = 8 << 20


class NoCopies(ReplayError):
    """The table holds items, but none of them was copied."""


class RecentItems:
    """Up to `count` items, or for a step table samples."""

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
        self._count, self._viewer = count, viewer_for(table.declaration, view, None)
        self._batcher = Batcher(self._viewer.spec if self._viewer else table.spec, None, mask)
        found = [copy for answer in ask(shards, name, count) for copy in answer.copies]
        found.sort(key=lambda copy: -copy.age_seconds)
        self._items = [item for copy in found for item in copies.stored_items(copy)][-count:]
        # Of the newest copy.
        self.age_seconds = found[-1].age_seconds if found else None
        if self._items:
            return
        if found:
            sizes = map(format_bytes, (found[-1].oversize_bytes, copies.MAX_ITEM_BYTES))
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
        """All of them as one batch's data."""
        if self._viewer:
            return self._viewed(self._viewer, self._items, self._count) or self._nothing()
        return self._assembled(self._items) if self._items else self._nothing()

    def batches(self) -> Iterator[Nest]:
        """All that was fetched, in small batches. No item of open length is padded."""
        viewer, leaves = self._viewer, nests.leaves(self._batcher.item)
        item_bytes = sum(leaf.nbytes * (leaf.max_length or 1) for leaf in leaves)
        size = min(256, max(1, _BATCH_BYTES // (1 + item_bytes)))
        size = 1 if viewer or any(leaf.is_open for leaf in leaves) else size
        for start in range(0, len(self._items), size):
            items = self._items[start : start + size]
            batch = self._viewed(viewer, items, 1 << 62) if viewer else self._assembled(items)
            if batch is not None:
                yield batch

    def _assembled(self, items: list[StoredItem]) -> Nest:
        decoder = Decoder(self._batcher.signature)
        return self._batcher.assemble([decoder.decode(item) for item in items]).data

    def _viewed(self, viewer: Viewer, items: list[StoredItem], count: int) -> Nest | None:
        """A sample for each of the last `count` steps that the view can start at."""
        stored = Format(viewer.table)
        decoder, starts = Decoder(stored.signature), 0
        records: list[Record] = []
        while items and starts < count:
            block = [decoder.decode(item) for item in items[-_BLOCK_SEGMENTS:]]
            starts += Fetched(stored, block, viewer.fewest_steps).start_counts.sum()
            items, records = items[:-_BLOCK_SEGMENTS], block + records
        if not starts:
            return None
        fetched = Fetched(stored, records, viewer.fewest_steps)
        chosen = fetched.locate(*(each[-count:] for each in numbered(fetched.start_counts)))
        ones = np.ones(len(records), np.int64)
        return build_sample(viewer, fetched, chosen, (ones, ones), np.random.default_rng()).data

    def _nothing(self) -> Nest:
        def empty(leaf: nests.Leaf) -> Any:
            return np.zeros([size or 0 for size in leaf.shape], leaf.dtype)

        return nests.map_leaves(empty, self._batcher.spec(0).data)
