"""A checkpoint's items and chunks, unpacked to a temporary file so that any item can be read.

Reverb's files are single compressed streams in which items and their chunks lie far apart. Only
the index is kept in memory: 16 bytes for an item and 32 for a chunk.
"""

from __future__ import annotations

import mmap
import tempfile
from array import array
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.checkpoints.reading import CHUNKS, Checkpoint
from replaysvc.errors import ReplayError
from replaysvc.specs.nests import Leaf
from replaysvc.steps.disk import DamagedFile
from replaysvc.wire.codec import schema
from replaysvc.wire.codec.decode import StoredItem
from replaysvc.wire.generated.reverb_pb2 import Chunk, Item
from replaysvc.wire.generated.tensors_pb2 import Shape

_BLOCK_ITEMS = 1024


class Contents(NamedTuple):
    """What a table holds, apart from its fields.

    Attributes:
        stored_bytes: The size of its items and their chunks, as the server holds them.
        episodes: Roughly how many episodes its items come from.
        priorities: Each item's priority, oldest first.
    """

    stored_bytes: int
    episodes: int
    priorities: NDArray[np.float64]


class Spool:
    """An unpacked checkpoint. It is safe to read from several threads, and after a fork."""

    def __init__(
        self, source: Checkpoint, tables: Collection[str], folder: Path | None = None
    ) -> None:
        self.path = source.path
        try:
            with tempfile.TemporaryFile(prefix="replaysvc-", dir=folder) as file:
                self._copy(source, file, tables)
                file.write(b"\0")  # an empty file cannot be mapped
                file.flush()
                self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ReplayError(
                f"cannot unpack {source.path} into {folder or tempfile.gettempdir()}: "
                f"{error.strerror}; "
                + ("make room" if folder else "set TMPDIR to a disk with room for it")
            ) from None

    @property
    def is_closed(self) -> bool:
        return self._bytes.closed

    def size(self, table: str) -> int:
        return len(self._items[table])

    def items(self, table: str, indices: Sequence[int] | NDArray[Any]) -> list[StoredItem]:
        """The items at these places, counted from the oldest, with the chunks that they use."""
        items = self._bare_items(table, indices)
        places = self._chunks[self._chunks_of(items)].tolist()
        parsed = (Chunk.FromString(self._bytes[start:end]) for start, end in places)
        chunks = {chunk.chunk_key: chunk for chunk in parsed}
        size = self.size(table)
        return [StoredItem(item, chunks, 1 / size, size) for item in items]

    def rows(self, table: str) -> int:
        """The rows of all the table's items. An item has as many as its longest column."""
        items = (self._bare_items(table, [index])[0] for index in range(self.size(table)))
        lengths = (
            [sum(part.length for part in x.chunk_slices) for x in item.flat_trajectory.columns]
            for item in items
        )
        return sum(map(max, lengths))

    def first_item_spec(self, table: str) -> tuple[Leaf, ...] | None:
        """The columns of a table's oldest item, with their lengths left open."""
        if not self.size(table):
            return None
        item, chunks, _, _ = self.items(table, [0])[0]
        leaves = []
        for column in item.flat_trajectory.columns:
            try:
                part = column.chunk_slices[0]
                tensor = chunks[part.chunk_key].data.tensors[part.index]
            except IndexError:
                raise DamagedFile(self.path / CHUNKS, "lacks a tensor") from None
            shape = schema.parse(Shape, tensor.tensor_shape) or Shape()
            row = Leaf(tuple(x.size for x in shape.dim[1:]), schema.dtype_of(tensor.dtype))
            leaves.append(row if column.squeeze else row.with_leading(None))
        return tuple(leaves)

    def contents(self, table: str, progress: Callable[[float], None]) -> Contents:
        size = self.size(table)
        used, priorities = np.zeros(len(self._chunks), bool), np.empty(size)
        for start in range(0, size, _BLOCK_ITEMS):
            block = np.arange(start, min(start + _BLOCK_ITEMS, size))
            items = self._bare_items(table, block)
            used[self._chunks_of(items)] = True
            priorities[block] = [item.priority for item in items]
            progress(start / size)
        stored_bytes = np.diff(self._items[table]).sum() + np.diff(self._chunks[used]).sum()
        return Contents(int(stored_bytes), len(np.unique(self._episodes[used])), priorities)

    def close(self) -> None:
        self._bytes.close()

    def _bare_items(self, table: str, indices: Sequence[int] | NDArray[Any]) -> list[Item]:
        if self.is_closed:
            raise ReplayError(f"the checkpoint {self.path} is closed")
        places = self._items[table][indices].tolist()
        return [Item.FromString(self._bytes[start:end]) for start, end in places]

    def _chunks_of(self, items: list[Item]) -> NDArray[Any]:
        """Where the chunks that the items use are in the index."""
        columns = (column for item in items for column in item.flat_trajectory.columns)
        keys = {part.chunk_key for column in columns for part in column.chunk_slices}
        wanted = np.fromiter(keys, np.uint64)
        found = np.searchsorted(self._chunk_keys, wanted)
        if np.any(found == len(self._chunk_keys)) or np.any(self._chunk_keys[found] != wanted):
            raise DamagedFile(self.path / CHUNKS, "lacks chunks that items use")
        return found

    def _copy(self, source: Checkpoint, file: IO[bytes], tables: Collection[str]) -> None:
        end = 0

        def append(record: Item | Chunk) -> tuple[int, int]:
            nonlocal end
            start, end = end, end + file.write(record.SerializeToString())
            return start, end

        item_places = {name: array("q") for name in tables}
        for item in source.items():
            if item.table in item_places:
                item_places[item.table].extend(append(item))
        keys, episodes, chunk_places = array("Q"), array("Q"), array("q")
        for chunk in source.chunks():
            keys.append(chunk.chunk_key)
            episodes.append(chunk.sequence_range.episode_id)
            chunk_places.extend(append(chunk))
        order = np.argsort(keys)
        self._items = {name: np.reshape(places, (-1, 2)) for name, places in item_places.items()}
        self._chunk_keys = np.asarray(keys, np.uint64)[order]
        self._episodes = np.asarray(episodes, np.uint64)[order]
        self._chunks = np.reshape(chunk_places, (-1, 2))[order]
