"""The arrays that hold the recent rows of one or many environments.

A row is named by its step index: its environment in the high bits, and a count of that
environment's rows in the low bits. So the index after a row's is the next row's, however the ring
wraps or grows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.staging.copying import Rules, row_stores
from replaysvc.config.items import Row
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf
from replaysvc.trajectories import frames
from replaysvc.trajectories.builders import IS_LAST
from replaysvc.trajectories.windows import Ints, numbered

ENV_SHIFT = 46
# Counting starts here, so that looking back from an early row never borrows from the high bits.
FIRST_INDEX = 1 << 32


class StagingRing:
    """`capacity` rows for each environment, then a row of zeros, and one for ignored values.

    The environments' rows of one moment lie together, so that one call writes one piece of memory.
    Lists and images are held encoded, and `leaves` has those types.
    """

    def __init__(
        self,
        spec: Row,
        batch: tuple[int, ...],
        strict: bool,
        capacity: int = 1,
        on_strings: Callable[[int], None] | None = None,
    ) -> None:
        self.spec, self.batch, self.capacity = spec, batch, capacity
        self.leaves: list[Leaf] = [leaf.encoded for leaf in nests.leaves(spec)]
        self.num_envs = math.prod(batch)
        self.zero_row = self.num_envs * capacity
        self.scrap_row = self.zero_row + 1
        rows = self.scrap_row + 1
        self.columns = [nests.zeros((rows, *leaf.fixed_shape), leaf.dtype) for leaf in self.leaves]
        # Each row's position in its episode, and whether it ends the episode.
        self.t = np.full(rows, -1, np.int64)
        self.is_last = np.zeros(rows, bool)
        # The stage's clock when a row completed items that are to be sent; 0 if it did not.
        self.completed_at = np.zeros(rows, np.int64)
        # The same three to write to. A memoryview takes one value twice as fast as an array.
        marks = self.t, self.is_last, self.completed_at
        self.marks: tuple[Any, ...] = marks if batch else tuple(each.data for each in marks)
        # For each part of a row, a function that checks a value and copies it in.
        self._rules = Rules(batch, strict, self.scrap_row, on_strings)
        self.store = self.store_one = row_stores(spec, self.columns, self._rules)
        if batch:
            self.store_one = row_stores(spec, self.columns, self._rules._replace(batch=()))
        self.stacks = [
            (column, label)
            for column, (label, leaf) in enumerate(nests.labelled_leaves(spec))
            if leaf.frame_stack_axis is not None and leaf.nbytes
        ]
        self._after_observation = self.columns[len(nests.leaves(spec.observation)) :]

    def grown(self, rows: int, newest: Ints) -> StagingRing:
        """A copy with room for this many rows an environment."""
        capacity = 1 << math.ceil(math.log2(rows))
        ring = StagingRing(
            self.spec, self.batch, self._rules.strict, capacity, self._rules.on_strings
        )
        kept = (newest[:, None] - np.arange(self.capacity)).ravel()
        old_rows, new_rows = self.rows(kept), ring.rows(kept)
        for old, new in zip(self._arrays(), ring._arrays(), strict=True):
            new[new_rows] = old[old_rows]
        return ring

    def drop_strings(self, kept: int, newest: Ints) -> None:
        """Frees the strings of all but each environment's newest rows."""
        rows = self.rows(newest[:, None] - np.arange(kept, self.capacity))
        for column in self.columns:
            if column.dtype.hasobject:
                column[rows] = b""

    def text_bytes(self, newest: Ints, earlier: Ints) -> Ints:
        """For each environment, of its newest observation and of this many whole rows before it."""
        envs, back = numbered(earlier + 1)
        rows, total = self.rows(newest[envs] - back), np.zeros(len(newest), np.int64)
        observations = len(self.columns) - len(self._after_observation)
        for index, leaf in enumerate(nests.leaves(self.spec)):
            if leaf.dtype.hasobject:
                own = back >= (index >= observations)
                sizes = np.frompyfunc(len, 1, 1)(self.columns[index][rows[own]]).astype(np.int64)
                np.add.at(total, envs[own], sizes.sum(axis=tuple(range(1, sizes.ndim))))
        return total

    def rows(self, indices: Any) -> Any:
        return (indices & (self.capacity - 1)) * self.num_envs + (indices >> ENV_SHIFT)

    def read(self, column: int, rows: Ints) -> NDArray[Any]:
        if column >= 0:
            return self.columns[column].take(rows, axis=0)
        flags: NDArray[Any] = self.is_last.take(rows) if column == IS_LAST else self.t[rows] == 0
        return flags

    def mark_last(self, rows: Any) -> None:
        """Makes these rows the last of their episodes, which hold nothing but an observation."""
        self.is_last[rows] = True
        for column in self._after_observation:
            column[rows] = nests.zero_of(column.dtype)

    def require_shifted_stacks(self, rows: Any, next_rows: Any) -> None:
        """Each frame stack must be the one before it, less its oldest frame, plus a new one."""
        for column, label in self.stacks:
            old, new = self.columns[column][rows], self.columns[column][next_rows]
            frames.require_shifted(old, new, self.leaves[column], label)

    def _arrays(self) -> list[NDArray[Any]]:
        return [*self.columns, self.t, self.is_last, self.completed_at]
