"""Records to batches: stacking, padding, masks and frame stacks."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.config import items
from replaysvc.datasets.filling import Buffers, ItemError, Work
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import INFO_SPEC, ReplaySample, SampleInfo
from replaysvc.trajectories import frames
from replaysvc.wire.codec.compression import CompressedColumn
from replaysvc.wire.codec.decode import Decoder, Raw, Record


class Batcher:
    """Pads columns of open length with zeros, to `pad_to` or else to the batch's longest.

    `mask` adds a mask to items that store none. `with_lengths` makes open items a pair: the
    items, and for each open column every item's length.
    """

    def __init__(
        self, item: Nest, pad_to: int | None = None, mask: bool = False, with_lengths: bool = False
    ) -> None:
        self.signature = items.stored_spec(item)
        self.item, self._pad_to = item, pad_to
        self._columns: list[tuple[str, Leaf]] = list(nests.labelled_leaves(item))
        Decoder(self.signature)  # refuses a type that cannot be decoded
        self._buffers = Buffers()
        self.build = nests.builder(item)
        labels = [label for label, _ in self._columns]
        self._open = [i for i, (_, leaf) in enumerate(self._columns) if _is_open(leaf)]
        self._with_lengths = with_lengths and self.is_open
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

        data = nests.map_leaves(padded, self.item)
        if self._adds_mask:
            data = _with_mask(data, items.FLAG.with_leading(self._pad_to))
        if self._with_lengths:
            data = data, tuple(Leaf((), np.dtype("int64")) for _ in self._open)
        sample: ReplaySample = nests.map_leaves(
            lambda leaf: leaf.with_leading(batch_size), ReplaySample(INFO_SPEC, data)
        )
        return sample

    def assemble(self, records: Sequence[Record]) -> ReplaySample:
        """Raises ItemError if one of the items cannot be part of a batch."""
        *info, raws = zip(*records, strict=True)
        keys, columns = info[0], list(zip(*raws, strict=True))
        arrays: list[Any] = []
        lengths: dict[int, list[int]] = {}
        work = Work(keys)
        for index, ((label, leaf), column) in enumerate(zip(self._columns, columns, strict=True)):
            if leaf.frame_stack_axis is not None and self._starts is not None:
                starts = columns[self._starts]
                array, lengths[index] = self._stack_sequences(leaf, label, column, starts, work)
            elif leaf.frame_stack_axis is not None:
                array = self._stacks(leaf, column, work)
            elif _is_open(leaf):
                array, lengths[index] = self._padded(leaf, label, column, work)
            else:
                array = self._fixed(leaf, column, work)
            arrays.append(array)
        work.run()
        data = self.build(arrays)
        if self._adds_mask:
            model = self._starts if self._starts in self._open else self._open[0]
            assert model is not None
            rows = np.arange(arrays[model].shape[1])
            data = _with_mask(data, rows < np.array(lengths[model])[:, None])
        if self._with_lengths:
            data = data, tuple(np.array(lengths[index], np.int64) for index in self._open)
        typed = (np.array(values, leaf.dtype) for values, leaf in zip(info, INFO_SPEC, strict=True))
        return ReplaySample(SampleInfo(*typed), data)

    def _fixed(self, leaf: Leaf, column: Sequence[Raw], work: Work) -> NDArray[Any]:
        shape = (len(column), *leaf.fixed_shape)
        if leaf.dtype.hasobject:
            return np.array([string for raw in column for string in raw], object).reshape(shape)
        if CompressedColumn not in map(type, column):
            return np.frombuffer(bytearray().join(column), leaf.dtype).reshape(shape)
        batch = self._buffers.empty(shape, leaf.dtype)
        work.copy(column, batch)
        return batch

    def _padded(
        self, leaf: Leaf, label: str, column: Sequence[Raw], work: Work
    ) -> tuple[NDArray[Any], list[int]]:
        row_shape = leaf.fixed_shape[1:]
        row_size = math.prod(row_shape) if leaf.dtype.hasobject else leaf.nbytes
        lengths = [len(raw) // max(1, row_size) for raw in column]
        shape = (len(column), self._width(label, lengths, work), *row_shape)
        if leaf.dtype.hasobject:
            batch = np.full(shape, b"", object)
            for strings, raw in zip(batch.reshape(len(batch), -1), column, strict=True):
                strings[: len(raw)] = raw
        else:
            batch = np.zeros(shape, leaf.dtype)
            work.copy(column, batch)
        return batch, lengths

    def _stacks(self, leaf: Leaf, column: Sequence[Raw], work: Work) -> NDArray[Any]:
        axis, shape = leaf.frame_stack_axis or 0, leaf.fixed_shape
        run_shape = (shape[axis], *shape[:axis], *shape[axis + 1 :])
        runs = self._buffers.empty((len(column), *run_shape), leaf.dtype)
        batch = self._buffers.empty((len(column), *shape), leaf.dtype)

        def stack(items: range) -> None:
            part = slice(items.start, items.stop)
            frames.fill_layers(batch[part], runs[part].swapaxes(0, 1), axis + 1)

        work.copy(column, runs)
        work.then(stack)
        return batch

    def _stack_sequences(
        self, leaf: Leaf, label: str, column: Sequence[Raw], starts: Sequence[Raw], work: Work
    ) -> tuple[NDArray[Any], list[int]]:
        axis, shape = leaf.frame_stack_axis or 0, leaf.fixed_shape
        frame = Leaf(shape[1:axis] + shape[axis + 1 :], leaf.dtype)
        counts = [len(raw) // max(1, frame.nbytes) for raw in column]
        oldest_of = [
            frames.oldest_frames(np.frombuffer(bytes(flags), bool), shape[axis], count)
            for flags, count in zip(starts, counts, strict=True)
        ]
        lengths = [len(oldest) for oldest in oldest_of]
        width = leaf.shape[0] or self._width(label, lengths, work)
        runs = self._buffers.empty((len(column), max(counts), *frame.fixed_shape), leaf.dtype)
        batch = self._buffers.empty((len(column), width, *shape[1:]), leaf.dtype)

        def stack(items: range) -> None:
            for i in items:
                frames.fill_stacks(batch[i, : lengths[i]], runs[i], oldest_of[i], axis)
                batch[i, lengths[i] :] = 0

        work.copy(column, runs)
        work.then(stack)
        return batch, lengths

    def _width(self, label: str, lengths: list[int], work: Work) -> int:
        longest = max(lengths)
        if self._pad_to is not None and longest > self._pad_to:
            problem = f"its {label} has {longest} rows, but pad_to is {self._pad_to}"
            raise ItemError(work.keys[lengths.index(longest)], problem)
        return self._pad_to or longest


def split(sample: ReplaySample, parts: int, build: Callable[[Any], Nest]) -> list[ReplaySample]:
    """Equal parts of a batch, as views of it. `build` is `nests.builder` of its data."""
    if parts == 1:
        return [sample]
    size = len(sample.info.key) // parts
    info, data = (
        zip(*(x.reshape(parts, size, *x.shape[1:]) for x in nests.leaves(nest)), strict=True)
        for nest in sample
    )
    return list(map(ReplaySample, map(SampleInfo._make, info), map(build, data)))


def select(sample: ReplaySample, rows: object) -> ReplaySample:
    selected: ReplaySample = nests.map_leaves(lambda array: array[rows], sample)
    return selected


def interleave(parts: Sequence[ReplaySample]) -> ReplaySample:
    """One batch, in which each slice, such as one device's, has its share of every part."""
    ranks = np.concatenate([(np.arange(n) + 0.5) / n for n in (len(p.info.key) for p in parts)])
    return _joined(parts, np.argsort(np.argsort(ranks, kind="stable")))


def concatenate(parts: Sequence[ReplaySample]) -> ReplaySample:
    return parts[0] if len(parts) == 1 else _joined(parts, None)


def _joined(parts: Sequence[ReplaySample], positions: NDArray[Any] | None) -> ReplaySample:
    """Pads arrays of open length to the longest."""
    ends = np.cumsum([len(part.info.key) for part in parts]).tolist()
    rows: list[Any] = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
    rows = rows if positions is None else [positions[each] for each in rows]

    def join(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        shapes = {array.shape[1:] for array in arrays}
        whole = np.empty((ends[-1], *max(shapes)), arrays[0].dtype)
        if len(shapes) > 1:
            whole[...] = b"" if whole.dtype.hasobject else 0
        for own, array in zip(rows, arrays, strict=True):
            whole[(own, *map(slice, array.shape[1:2]))] = array
        return whole

    leaves = zip(*map(nests.leaves, parts), strict=True)
    sample: ReplaySample = nests.builder(parts[0])([join(arrays) for arrays in leaves])
    return sample


def _is_open(leaf: Leaf) -> bool:
    return leaf.shape[:1] == (None,)


def _with_mask(item: Nest, mask: Any) -> Nest:
    holder = item.extras if hasattr(item, "extras") else item
    if not isinstance(holder, Mapping) and nests.children(holder) != []:
        raise SpecError("a mask is added to extras, so extras must be a mapping or absent")
    masked = {**(holder or {}), "mask": mask}
    return item._replace(extras=masked) if hasattr(item, "extras") else masked
