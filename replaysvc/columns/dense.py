"""`Column`: the base class of every kind of column, and the column of plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns.array_pool import ArrayPool
from replaysvc.errors import ReplayError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.compression import CompressedColumn
from replaysvc.wire.codec.decode import Raw
from replaysvc.wire.codec.encode import Inline

# None stands for any size.
Shape: TypeAlias = tuple[int | None, ...]
# Takes numbers, the shape that they must have and their label. Casts them, or raises SpecError.
Check: TypeAlias = Callable[[Any, Shape, str], NDArray[Any]]


class DamagedRow(ReplayError):
    """A stored string is not what its leaf declares. `row` counts along the first dimension."""

    def __init__(self, problem: str, row: int) -> None:
        super().__init__(problem)
        self.row = row


class Assembly(Protocol):
    """One batch in the making. Its arrays are filled later, perhaps on several threads."""

    pool: ArrayPool
    starts: Sequence[Raw] | None  # each item's `start_of_episode`, if the items are `Step`s

    def width(self, label: str, lengths: list[int]) -> int:
        """What items of these lengths are padded to."""

    def copy(self, column: Sequence[Raw], batch: NDArray[Any]) -> None:
        """Schedules a copy of each item's raw column to the start of its row of `batch`."""

    def then(self, step: Callable[[range], None]) -> None:
        """Schedules `step` to run on each range of items, after their copies."""


class Column:
    """One leaf of a row or of an item. Other kinds override what differs for them."""

    def __init__(self, leaf: Leaf, label: str) -> None:
        self.leaf, self.label = leaf, label

    def encode(self, value: Any, batch: Shape, check: Check) -> NDArray[Any]:
        """Checks a writer's value, which has these leading dimensions, and gives its rows."""
        return check(value, (*batch, *self.leaf.shape), self.label)

    def inline(
        self, rows: NDArray[Any], has_time: bool, starts: NDArray[Any] | None, lengths: Ints | None
    ) -> Inline:
        """Whole items as Reverb stores them. `starts` is a `Step`'s `start_of_episode`."""
        if self.leaf.is_open:
            return Inline(rows, False, lengths)
        return Inline(rows, False) if has_time else Inline(rows[:, None], True)

    def stack(self, raws: Sequence[Raw], assembly: Assembly) -> tuple[NDArray[Any], list[int]]:
        """Stored items as one array of rows, and their lengths if those are open."""
        leaf = self.leaf.encoded
        if leaf.is_open:
            row_size = max(1, leaf.raw_size)
            lengths = [len(raw) // row_size for raw in raws]
            shape = (len(raws), assembly.width(self.label, lengths), *leaf.fixed_shape[1:])
            batch = nests.zeros(shape, leaf.dtype)
        else:
            shape, lengths = (len(raws), *leaf.fixed_shape), []
            if not (leaf.dtype.hasobject or CompressedColumn in map(type, raws)):
                return np.frombuffer(bytearray().join(raws), leaf.dtype).reshape(shape), lengths
            batch = assembly.pool.empty(shape, leaf.dtype)
        assembly.copy(raws, batch)
        return batch, lengths

    def decode(self, rows: NDArray[Any], pad_lists: bool) -> Any:
        """What a learner gets for rows with any leading dimensions. Raises DamagedRow."""
        return rows

    def spec(self, pad_lists: bool) -> Nest:
        """The type of what `decode` gives."""
        return self.leaf
