"""Fetched segments or episodes, decoded end to end into columns that a view can draw from."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns import ItemError
from replaysvc.columns.buffers import Buffers
from replaysvc.config import items, segments
from replaysvc.config.model import Table
from replaysvc.datasets.filling import Work, transposed
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf
from replaysvc.specs.samples import INFO_SPEC, SampleInfo, Step
from replaysvc.trajectories import frames
from replaysvc.trajectories.builders import IS_LAST, MASK, PACKED_FLAGS, START_OF_EPISODE
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.decode import Record

_FLAG_FIELDS = {column: name for name, column in PACKED_FLAGS.items()}


class Starts(NamedTuple):
    """Drawn steps."""

    item: Ints  # which of the fetched items holds each
    row: Ints
    steps_left: Ints  # to the end of its episode, or else of its item
    rows_left: Ints  # in its item, its own row included

    def select(self, chosen: Any) -> Starts:
        return Starts(*(field[chosen] for field in self))


class Format:
    """Where each column of a step is in one table's stored items."""

    def __init__(self, table: Table) -> None:
        row = items.row_of(table)
        self.leaves: list[Leaf] = [leaf.encoded for leaf in nests.leaves(row)]
        self.signature = segments.stored_signature(table)
        self.stored_leaves: list[Leaf] = nests.leaves(self.signature)
        self.buffers = Buffers()
        self.row_bytes = 2 + sum(leaf.frame.nbytes for leaf in self.leaves)
        self.record_type: np.dtype[Any] | None = None
        # `rows_position` is that of a leaf with one entry for each row, among an item's leaves.
        if table.steps:
            self.record_type, columns = segments.record_type(row), segments.large_columns(row)
            self.rows_position = len(columns)
        else:
            assert table.episode
            *step, extras = row.numbered()
            extras = items.with_mask(extras, MASK, IS_LAST) if table.episode.mask else extras
            columns = nests.leaves(Step._make([*step, START_OF_EPISODE, extras]))
            self.rows_position = columns.index(START_OF_EPISODE)
        # The position among an item's leaves of each column that is not packed in records.
        self.positions = {column: position for position, column in enumerate(columns)}


class Fetched:
    """Implements `Columns`. A column is expanded when it is first read. Row 0 is all zeros.

    Lists and images stay encoded, so that only those that a batch delivers are decoded.

    The rows are cut into runs: the part of one episode that lies in one item.
    """

    zero_row = 0

    def __init__(self, stored: Format, records: Sequence[Record], fewest_steps: int) -> None:
        self._format, self._fewest_steps = stored, fewest_steps
        *self._info, raws = transposed(records)
        self._raws = transposed(raws)
        self._columns: dict[int, NDArray[Any]] = {}
        self._oldest: dict[int, Ints] = {}
        lengths = self._lengths(stored.rows_position)
        self._require(lengths > 0, "it has no rows")
        self._item_ends: Ints = lengths.cumsum()  # each item's last row
        self._item_starts: Ints = self._item_ends - lengths + 1

    @functools.cached_property
    def steps(self) -> Ints:
        """How many steps of its own each item has."""
        if self._format.record_type:
            return np.frombuffer(b"".join(map(bytes, self._raws[-1])), np.int32).astype(np.int64)
        ends = self._item_ends
        if IS_LAST in self._format.positions:  # padding may follow an episode's last row
            last_rows = np.append(np.flatnonzero(self._column(IS_LAST)), self._item_ends[-1])
            ends = np.minimum(ends, last_rows[last_rows.searchsorted(self._item_starts)])
        return ends - self._item_starts

    @functools.cached_property
    def start_counts(self) -> Ints:
        """How many of each item's steps the view can start at."""
        if self._fewest_steps == 1:
            return self.steps
        runs = self._runs
        return np.diff(runs.starts_before[runs.first_of_item], append=runs.starts_before[-1])

    @functools.cached_property
    def info(self) -> SampleInfo:
        """What the server said of each item."""
        return SampleInfo(
            *(np.array(x, leaf.dtype) for x, leaf in zip(self._info, INFO_SPEC, strict=True))
        )

    def locate(self, item: Ints, nth: Ints) -> Starts:
        """The nth of the starts that `start_counts` counts. Faster if `item` is sorted."""
        runs = self._runs
        number = runs.starts_before[runs.first_of_item][item] + nth
        run = runs.starts_before.searchsorted(number, "right") - 1
        row = number + (runs.first_row - runs.starts_before[:-1])[run]
        ends = self._item_ends if self._format.record_type else self._item_starts + self.steps
        return Starts(item, row, runs.last_row[run] - row, ends[item] - row + 1)

    def rows(self, indices: Ints) -> Ints:
        return indices

    def read(self, column: int, rows: Ints) -> NDArray[Any]:
        values = self._column(column)
        if column < 0:
            return values[rows]
        leaf, buffers = self._format.leaves[column], self._format.buffers
        shape = (*rows.shape, *leaf.fixed_shape)
        if column not in self._format.positions:
            packed: NDArray[Any] = values[rows.ravel()].view(leaf.dtype) if leaf.nbytes else values
            return packed.reshape(shape) if leaf.nbytes else np.empty(shape, leaf.dtype)
        batch = buffers.empty((rows.size, *leaf.fixed_shape), leaf.dtype)
        if leaf.frame_stack_axis is None:
            values.take(rows.ravel(), axis=0, out=batch, mode="clip")
        else:
            oldest = self._oldest_frames(leaf.older_frames + 1)[rows.ravel()]
            frames.gather_stacks(batch, values, oldest, leaf.frame_stack_axis + 1)
        return batch.reshape(shape)

    @functools.cached_property
    def _runs(self) -> _Runs:
        is_end = self._column(IS_LAST).copy()
        is_end[self._item_ends] = True
        last_row = np.flatnonzero(is_end)
        first_row = np.concatenate([[1], last_row[:-1] + 1])
        item = self._item_ends.searchsorted(last_row)
        first_of_item = first_row.searchsorted(self._item_starts)
        steps = last_row - first_row
        before = steps.cumsum() - steps
        # An item's own steps come first. Those after them are there only to complete windows.
        own = np.clip(self.steps[item] - (before - before[first_of_item][item]), 0, steps)
        self._require(np.add.reduceat(own, first_of_item) == self.steps, "it lacks some steps")
        starts = np.clip(steps - self._fewest_steps + 1, 0, own)
        return _Runs(first_row, last_row, first_of_item, np.append(0, starts.cumsum()))

    def _column(self, column: int) -> NDArray[Any]:
        if column not in self._columns:
            self._columns[column] = self._decode(column)
        return self._columns[column]

    def _decode(self, column: int) -> NDArray[Any]:
        stored = self._format
        if column in stored.positions:
            leaf = stored.leaves[column] if column >= 0 else items.FLAG
            depth = leaf.older_frames + 1
            ends = self._oldest_frames(depth)[self._item_ends] if depth > 1 else self._item_ends
            lengths = self._lengths(stored.positions[column])
            is_whole = lengths == np.diff(ends, prepend=0)
            self._require(is_whole | (not leaf.nbytes), "its columns differ in length")
            return self._joined(stored.positions[column], depth)
        if stored.record_type is None:  # an episode, whose last row is its item's
            is_last = np.zeros(self._item_ends[-1] + 1, bool)
            is_last[self._item_ends] = True
            return is_last
        assert stored.record_type.fields
        field, offset, *_ = stored.record_type.fields[_FLAG_FIELDS.get(column, str(column))]
        values = self._records[:, offset : offset + field.itemsize]
        # As one opaque value a row, which NumPy gathers far faster than a row of numbers.
        return (
            values.view(f"V{field.itemsize}" if column >= 0 else bool)[:, 0]
            if values.size
            else values
        )

    @functools.cached_property
    def _records(self) -> NDArray[Any]:
        return self._joined(self._format.rows_position, 1)

    def _oldest_frames(self, depth: int) -> Ints:
        if depth not in self._oldest:
            is_first = self._column(START_OF_EPISODE).copy()
            is_first[self._item_starts] = True
            self._oldest[depth] = frames.oldest_frames(is_first, depth, len(is_first) * depth)
        return self._oldest[depth]

    def _lengths(self, position: int) -> Ints:
        raws = self._raws[position]
        sizes = np.fromiter(map(len, raws), np.int64, len(raws))
        return sizes // max(1, self._format.stored_leaves[position].raw_size)

    def _joined(self, position: int, zero_rows: int) -> NDArray[Any]:
        leaf, raws = self._format.stored_leaves[position], self._raws[position]
        offsets = list(itertools.accumulate(map(len, raws), initial=zero_rows * leaf.raw_size))
        rows = offsets[-1] // leaf.raw_size if leaf.nbytes else int(self._item_ends[-1]) + 1
        values = self._format.buffers.empty((rows, *leaf.fixed_shape[1:]), leaf.dtype)
        values[:zero_rows] = nests.zero_of(leaf.dtype)
        work = Work(self._info[0])
        work.copy(raws, values, offsets)
        work.run()
        return values

    def _require(self, is_sound: NDArray[np.bool_], problem: str) -> None:
        if not is_sound.all():
            raise ItemError(self._info[0][int(is_sound.argmin())], f"it is damaged: {problem}")


class _Runs(NamedTuple):
    first_row: Ints
    last_row: Ints
    first_of_item: Ints  # by item: its first run
    starts_before: Ints  # the starts in all earlier runs; one more entry holds the total
