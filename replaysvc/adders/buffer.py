"""The recent rows of one or many environments, column by column.

A row is named by its place: its environment in the high bits, and in the low bits a count of that
environment's rows. So the place after a row's is the next row's, whatever the ring
that holds them does.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.validation import Rules, Store, compile_store
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.wire.codec.encode import Keys

ENV_SHIFT = 46
MAX_ENVS = 1 << 16
# Counting starts here, so that looking back from an early row never borrows from the high bits.
FIRST_PLACE = 1 << 32
# Columns that `read` derives from the bookkeeping.
START_OF_EPISODE, MASK, IS_LAST = -1, -2, -3


class Row(NamedTuple):
    """A nest for each part of a row: of leaves, of column numbers, or of functions."""

    observation: Nest
    action: Nest
    reward: Nest
    discount: Nest
    extras: Nest


class _Stack(NamedTuple):
    number: int
    label: str
    axis: int
    frames: int
    run: int  # the bytes of one frame that lie together


class History:
    """A ring of `capacity` rows for each environment, then a row of zeros and a scrap row."""

    def __init__(self, spec: Row, num_envs: int) -> None:
        self.spec, self.num_envs = spec, num_envs
        self.leaves: list[Leaf] = nests.leaves(spec)
        self.numbers: Row = nests.builder(spec)(range(len(self.leaves)))
        self._observation_columns = len(nests.leaves(spec.observation))
        self.row_bytes = sum(leaf.nbytes for leaf in self.leaves)
        self._stacks = [
            _Stack(number, label, leaf.frame_stack_axis, *_frames_and_run(leaf))
            for number, (label, leaf) in enumerate(nests.labelled_leaves(spec))
            if leaf.frame_stack_axis is not None
        ]
        self.has_stacks = bool(self._stacks)
        self.most_frames = max((stack.frames for stack in self._stacks), default=1)
        # An episode's id is the place of its first row, mixed with this.
        self.episode_salt = Keys().one()
        self._allocate(1)

    def _allocate(self, capacity: int) -> None:
        self.capacity = capacity
        self.zero_row = self.num_envs * capacity
        self.scrap_row = self.zero_row + 1
        rows = self.scrap_row + 1
        self.columns = [np.zeros((rows, *leaf.fixed_shape), leaf.dtype) for leaf in self.leaves]
        # Each row's index in its episode; -1 for padding.
        self.t = np.full(rows, -1, np.int64)
        self.is_last = np.zeros(rows, bool)

    def grow(self, rows: int, newest: NDArray[np.int64]) -> None:
        """Makes room for this many rows an environment. Stores must then be compiled again."""
        kept = (newest[:, None] - np.arange(self.capacity)).ravel()
        old_rows, old_arrays = self.rows(kept), [*self.columns, self.t, self.is_last]
        self._allocate(1 << math.ceil(math.log2(rows)))
        new_rows = self.rows(kept)
        for old, new in zip(old_arrays, [*self.columns, self.t, self.is_last], strict=True):
            new[new_rows] = old[old_rows]

    def stores(self, batch: tuple[int, ...], strict: bool) -> Row:
        """For each part of a row, a function that checks a value and copies it in."""
        columns = iter(self.columns)
        stores: list[Store] = [
            compile_store(spec, name, columns, Rules(batch, name in ("reward", "discount"), strict))
            for name, spec in self.spec._asdict().items()
        ]
        return Row(*stores)

    def rows(self, places: Any) -> Any:
        return (places >> ENV_SHIFT) * self.capacity + (places & (self.capacity - 1))

    def clear_actions(self, rows: Any) -> None:
        """Zeroes all but the observation, as in an episode's last row."""
        for column in self.columns[self._observation_columns :]:
            column[rows] = 0

    def episode_ids(self, places: NDArray[np.int64]) -> NDArray[np.uint64]:
        first_places: NDArray[np.int64] = places - self.t[self.rows(places)]
        return first_places.astype(np.uint64) ^ np.uint64(self.episode_salt)

    def window_rows(
        self, starts: NDArray[np.int64], lengths: NDArray[np.int64], width: int
    ) -> NDArray[np.int64]:
        """[windows, width], with the row of zeros past each window's length."""
        offsets = np.arange(width)
        rows: NDArray[np.int64] = self.rows(starts[:, None] + offsets)
        rows[offsets >= lengths[:, None]] = self.zero_row
        return rows

    def read(self, number: int, rows: NDArray[np.int64]) -> NDArray[Any]:
        if number >= 0:
            return self.columns[number].take(rows, axis=0)
        if number == IS_LAST:
            return self.is_last.take(rows)
        t = self.t.take(rows)
        flags: NDArray[np.bool_] = t == 0 if number == START_OF_EPISODE else t >= 0
        return flags

    def require_shifted_stacks(self, rows: Any, next_rows: Any) -> None:
        """Each frame stack must be the one before it, less its oldest frame, plus a new one."""
        for number, label, axis, frames, run in self._stacks:
            # Comparing flat bytes is several times faster than comparing strided views.
            old = self.columns[number][rows].reshape(-1).view(np.uint8)
            new = self.columns[number][next_rows].reshape(-1).view(np.uint8)
            differs = old[run:] != new[: len(new) - run]
            differs &= _older_frames(len(old), frames, run)
            if np.count_nonzero(differs):
                raise SpecError(
                    f"{label} is not a stack of the last {frames} frames along axis {axis}: its "
                    "older frames differ from the previous observation's newer ones"
                )


def _frames_and_run(leaf: Leaf) -> tuple[int, int]:
    frames, *inner = leaf.fixed_shape[leaf.frame_stack_axis :]
    return frames, math.prod(inner) * leaf.dtype.itemsize


@functools.lru_cache(maxsize=8)
def _older_frames(size: int, frames: int, run: int) -> NDArray[np.bool_]:
    """Which bytes of stacks belong to any frame but the newest, less the very last run."""
    is_older = np.ones(size, bool)
    is_older.reshape(-1, frames, run)[:, -1] = False
    return is_older[: size - run]
