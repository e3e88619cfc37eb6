"""What saving and recovery need to know of many items, read with one parse for each batch."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.wire.codec import schema
from replaysvc.wire.generated.checkpoint_pb2 import ItemColumns

# Protobuf leaves out a field that is zero. With explicit zeros before each item, what follows one
# of them in a column is either that item's value or the next item's zero.
_ZEROS = ItemColumns(key=[0], priority_bits=[0], times_sampled=[0]).SerializeToString()


class TableItems(NamedTuple):
    """One table's items, oldest first. A position counts the items of all tables."""

    positions: NDArray[np.int64] = np.zeros(0, np.int64)
    keys: NDArray[np.uint64] = np.zeros(0, np.uint64)
    priorities: NDArray[np.float64] = np.zeros(0, np.float64)
    times_sampled: NDArray[np.int64] = np.zeros(0, np.int64)

    def take(self, rows: NDArray[np.int64] | NDArray[np.bool_]) -> TableItems:
        return TableItems._make(column[rows] for column in self)


def index_items(items: Sequence[bytes], first: int) -> dict[str, TableItems] | None:
    """Indexes serialized `Item`s by table, from position `first`. None if they do not parse."""
    columns = schema.parse(ItemColumns, _ZEROS.join([b"", *items, b""]))
    if columns is None:
        return None
    tables, keys = columns.table[:], _after_zeros(columns.key, "Q")
    priorities = _after_zeros(columns.priority_bits, "Q").view(np.float64)
    times_sampled = _after_zeros(columns.times_sampled, "q")
    if not len(items) == len(tables) == len(keys) == len(priorities) == len(times_sampled):
        return None
    every = TableItems(first + np.arange(len(items)), keys, priorities, times_sampled)
    return {name: every.take(np.array(tables, object) == name) for name in set(tables)}


def _after_zeros(column: Sequence[int], type_code: str) -> NDArray[Any]:
    values = np.asarray(array(type_code, column[:]))
    return np.extract(values[:-1] == 0, values[1:])
