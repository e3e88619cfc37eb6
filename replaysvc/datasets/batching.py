"""Records to batches: stacking, padding, masks and frame stacks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import SpecError
from replaysvc.specs import frames, items, nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import INFO_SPEC, ReplaySample, SampleInfo
from replaysvc.wire.decoding import Decoder, Raw, Record, StoredItem


class Batcher:
    """Pads columns of open length with zeros, to `pad_to` or else to the batch's longest.

    `mask` adds a mask to items that store none. `with_lengths` makes the data a pair: the items,
    and for each of their open columns every item's length.
    """

    def __init__(
        self, item: Nest, pad_to: int | None = None, mask: bool = False, with_lengths: bool = False
    ) -> None:
        self.signature = items.stored_spec(item)
        self._item, self._pad_to, self._with_lengths = item, pad_to, with_lengths
        self._columns: list[tuple[str, Leaf]] = list(nests.labelled_leaves(item))
        self._decoder = Decoder(self.signature)
        self._build = nests.builder(item)
        labels = [label for label, _ in self._columns]
        self._open = [i for i, (_, leaf) in enumerate(self._columns) if _is_open(leaf)]
        self._starts = labels.index("start_of_episode") if "start_of_episode" in labels else None
        self._adds_mask = mask and "extras['mask']" not in labels
        if pad_to is not None and not self._open:
            raise SpecError("pad_to is for items of open length, and these have a fixed one")
        if self._adds_mask:
            if not self._open:
                raise SpecError(
                    "a mask can be added only to items of open length. For padded sequences, "
                    "declare `mask: true` on the table."
                )
            _with_mask(item, None)

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def spec(self, batch_size: int | None) -> ReplaySample:
        def padded(leaf: Leaf) -> Leaf:
            shape = (self._pad_to, *leaf.shape[1:]) if _is_open(leaf) else leaf.shape
            return dataclasses.replace(leaf, shape=shape)

        data = nests.map_leaves(padded, self._item)
        if self._adds_mask:
            data = _with_mask(data, items.FLAG.with_leading(self._pad_to))
        if self._with_lengths:
            data = data, tuple(Leaf((), np.dtype("int64")) for _ in self._open)
        sample: ReplaySample = nests.map_leaves(
            lambda leaf: leaf.with_leading(batch_size), ReplaySample(INFO_SPEC, data)
        )
        return sample

    def from_stored(self, stored: Sequence[StoredItem]) -> ReplaySample:
        return self.assemble([self._decoder.decode(item) for item in stored])

    def assemble(self, records: Sequence[Record]) -> ReplaySample:
        *info, raws = zip(*records, strict=True)
        columns = list(zip(*raws, strict=True))
        arrays: list[Any] = []
        lengths: dict[int, list[int]] = {}
        for index, ((label, leaf), column) in enumerate(zip(self._columns, columns, strict=True)):
            if leaf.frame_stack_axis is not None:
                array, lengths[index] = self._stacks(leaf, label, column, columns)
            elif _is_open(leaf):
                array, lengths[index] = self._padded(leaf, label, column)
            else:
                array = _elements(column, leaf.dtype).reshape(len(column), *leaf.fixed_shape)
            arrays.append(array)
        data = self._build(arrays)
        if self._adds_mask:
            model = self._starts if self._starts in self._open else self._open[0]
            assert model is not None
            rows = np.arange(arrays[model].shape[1])
            data = _with_mask(data, rows < np.array(lengths[model])[:, None])
        if self._with_lengths:
            data = data, tuple(np.array(lengths[index], np.int64) for index in self._open)
        typed = (np.array(values, leaf.dtype) for values, leaf in zip(info, INFO_SPEC, strict=True))
        return ReplaySample(SampleInfo(*typed), data)

    def _padded(
        self, leaf: Leaf, label: str, column: Sequence[Raw]
    ) -> tuple[NDArray[Any], list[int]]:
        row_shape = leaf.fixed_shape[1:]
        parts = [_elements([raw], leaf.dtype, copy=False) for raw in column]
        lengths = [len(part) // max(1, math.prod(row_shape)) for part in parts]
        batch = np.zeros((len(parts), self._width(label, lengths), *row_shape), leaf.dtype)
        if leaf.dtype.hasobject:
            batch[...] = b""
        for rows, part, length in zip(batch, parts, lengths, strict=True):
            rows[:length] = part.reshape(length, *row_shape)
        return batch, lengths

    def _stacks(
        self, leaf: Leaf, label: str, column: Sequence[Raw], columns: Sequence[Sequence[Raw]]
    ) -> tuple[NDArray[Any], list[int]]:
        axis, shape = leaf.frame_stack_axis or 0, leaf.fixed_shape
        depth, frame_shape = shape[axis], shape[:axis] + shape[axis + 1 :]
        if self._starts is None:
            runs = _elements(column, leaf.dtype).reshape(len(column), depth, *frame_shape)
            return frames.stacked(runs.swapaxes(0, 1), axis + 1), []
        runs_of = [_elements([raw], leaf.dtype, copy=False) for raw in column]
        runs_of = [run.reshape(-1, *frame_shape[1:]) for run in runs_of]
        oldest_of = [
            frames.oldest_frames(np.frombuffer(starts, bool), depth, len(run))
            for starts, run in zip(columns[self._starts], runs_of, strict=True)
        ]
        lengths = [len(oldest) for oldest in oldest_of]
        width = leaf.shape[0] or self._width(label, lengths)
        batch = np.empty((len(column), width, *shape[1:]), leaf.dtype)
        for rows, run, oldest in zip(batch, runs_of, oldest_of, strict=True):
            frames.fill_stacks(rows[: len(oldest)], run, oldest, axis)
            rows[len(oldest) :] = 0
        return batch, lengths

    def _width(self, label: str, lengths: list[int]) -> int:
        longest = max(lengths)
        if self._pad_to is not None and longest > self._pad_to:
            raise SpecError(f"an item's {label} has {longest} rows, but pad_to is {self._pad_to}")
        return self._pad_to or longest


def _is_open(leaf: Leaf) -> bool:
    return leaf.shape[:1] == (None,)


def _elements(column: Sequence[Raw], dtype: np.dtype[Any], copy: bool = True) -> NDArray[Any]:
    """The elements of several raw columns in a row. A copy is writable."""
    if dtype.hasobject:
        return np.array([string for strings in column for string in strings], object)
    return np.frombuffer(bytearray().join(column) if copy else column[0], dtype)


def _with_mask(item: Nest, mask: Any) -> Nest:
    holder = item.extras if hasattr(item, "extras") else item
    if not isinstance(holder, Mapping) and nests.children(holder) != []:
        raise SpecError("a mask is added to extras, so extras must be a mapping or absent")
    masked = {**(holder or {}), "mask": mask}
    return item._replace(extras=masked) if hasattr(item, "extras") else masked
