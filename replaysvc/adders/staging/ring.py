"""The arrays that hold the recent rows of one or many environments.

A row is named by its step index: its environment in the high bits, and a count of that
environment's rows in the low bits. So the index after a row's is the next row's, however the ring
wraps or grows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.config.chunk_sizes import LARGE_ROW_BYTES
from replaysvc.config.items import Row
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf
from replaysvc.steps.packing import Packed, unpack
from replaysvc.trajectories.builders import IS_LAST
from replaysvc.trajectories.windows import Flags, Ints, numbered

ENV_SHIFT = 46
# Counting starts here, so that looking back from an early row never borrows from the high bits.
FIRST_INDEX = 1 << 32


class StagingRing:
    """`capacity` rows for each environment, then a row of zeros, and one for ignored values.

    The environments' rows of one moment lie together, so that one call writes one piece of memory.
    Lists and images are held encoded, and `leaves` has those types.
    """

    def __init__(self, spec: Row, batch: tuple[int, ...], capacity: int = 1) -> None:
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
        # Above 0 if a row completed items that are to be sent. For a vector it is the stage's
        # clock at that time, which orders the items of all environments.
        self.completed_at = np.zeros(rows, np.int64)
        places = [_place(index, column) for index, column in enumerate(self.columns)]
        observations = len(nests.leaves(spec.observation))
        self._observation_places, self._other_places = places[:observations], places[observations:]
        self._after_observation = self.columns[observations:]
        self._no_step = [bytes(size) for _, _, size in places]

    def write(self, step: Any, outcome: Any, rows: Any, next_rows: Any, t: Any) -> None:
        """Writes packed values: `step`, if any, into `rows`, which already hold its observation;
        and `outcome`, or an episode's first observation, into `next_rows`.
        """
        others = self._other_places if step else ()
        if self.batch:
            parts = (others, step, rows), (self._observation_places, outcome, next_rows)
            for places, packed, at in parts:
                for index, _, _ in places:
                    self.columns[index][at] = unpack([packed[index]], self.leaves[index], len(at))
        else:  # half the cost of NumPy's assignment
            for index, flat, size in others:
                flat[rows * size : rows * size + size] = step[index]
            for index, flat, size in self._observation_places:
                flat[next_rows * size : next_rows * size + size] = outcome[index]
        self.t[next_rows], self.is_last[next_rows], self.completed_at[next_rows] = t, False, 0
        self.is_last[rows] = False  # an interrupted `cut_episodes` may have set it

    def write_run(
        self,
        steps: Sequence[Packed | None],
        observations: Sequence[Packed],
        newest: int,
        t: Ints,
        is_last: Flags,
        item_counts: Ints,
    ) -> None:
        """Adds one environment's rows after the step index `newest`. They must not wrap around.

        Each has an observation, and the step that led to it, or None if it is an episode's first.
        """
        first = self.rows(newest) + 1
        end, filled = first + len(steps), [step or self._no_step for step in steps]
        for index, flat, size in self._other_places:
            _copy_rows(map(itemgetter(index), filled), flat[(first - 1) * size :], size)
        for index, flat, size in self._observation_places:
            _copy_rows(map(itemgetter(index), observations), flat[first * size :], size)
        self.t[first:end], self.is_last[first:end] = t, is_last
        self.completed_at[first:end] = item_counts
        if is_last[-1]:
            self.mark_last(end - 1)

    def grown(self, rows: int, newest: Ints) -> StagingRing:
        """A copy with room for this many rows an environment."""
        capacity = 1 << math.ceil(math.log2(rows))
        ring = StagingRing(self.spec, self.batch, capacity)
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
        """Bytes of text in each environment's newest observation and `earlier` rows before it."""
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

    def _arrays(self) -> list[NDArray[Any]]:
        return [*self.columns, self.t, self.is_last, self.completed_at]


def _place(index: int, column: NDArray[Any]) -> tuple[int, Any, int]:
    """A column's index, a flat view that takes its packed values, and a row's length in that."""
    flat = column.reshape(-1)
    view = flat if column.dtype.hasobject else flat.view(np.uint8).data
    return index, view, len(view) // len(column)


def _copy_rows(rows: Iterable[bytes], target: memoryview, size: int) -> None:
    """Small rows are joined first. For large ones, that second copy costs more than it saves."""
    start = 0
    for part in rows if size >= LARGE_ROW_BYTES else [b"".join(rows)]:
        target[start : (start := start + len(part))] = part
