"""Records to batches: stacking, padding, masks and frame stacks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns import ItemError, NestDecoder, column_for
from replaysvc.columns.array_pool import ArrayPool
from replaysvc.config import items
from replaysvc.datasets.item_tables.filling import BatchFiller, transposed
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import INFO_SPEC, ReplaySample, SampleInfo
from replaysvc.wire.codec.decode import Decoder, Raw, RawItem


class _Assembly(BatchFiller):
    """One batch in the making. Implements `columns.Assembly`."""

    def __init__(
        self,
        keys: Sequence[int],
        pool: ArrayPool,
        starts: Sequence[Raw] | None,
        pad_to: int | None,
    ) -> None:
        super().__init__(keys)
        self.pool, self.starts, self._pad_to = pool, starts, pad_to

    def width(self, label: str, lengths: list[int]) -> int:
        longest = max(lengths)
        if self._pad_to is not None and longest > self._pad_to:
            problem = f"its {label} has {longest} rows, but pad_to is {self._pad_to}"
            raise ItemError(self.keys[lengths.index(longest)], problem)
        return self._pad_to or longest


class Batcher:
    """Pads columns of open length with zeros, to `pad_to` or else to the batch's longest.

    `mask` adds a mask to items that store none. `with_lengths` makes open items a pair: the
    items, and for each open column every item's length. `pad_lists` pads lists to `max_length`.
    """

    def __init__(
        self,
        item: Nest,
        pad_to: int | None = None,
        mask: bool = False,
        with_lengths: bool = False,
        pad_lists: bool = False,
    ) -> None:
        self.signature = items.stored_spec(item)
        self.item, self._pad_to, self._pad_lists = item, pad_to, pad_lists
        self._columns = [column_for(leaf, label) for label, leaf in nests.labelled_leaves(item)]
        Decoder(self.signature)  # refuses a type that cannot be decoded
        self._pool = ArrayPool()
        self._decode = NestDecoder(item, pad_lists)
        self._build_encoded, self.build = nests.builder(item), self._decode.build
        labels = [column.label for column in self._columns]
        self._open = [i for i, column in enumerate(self._columns) if column.leaf.is_open]
        self.with_lengths = with_lengths and bool(self._open)
        self._starts = labels.index("start_of_episode") if "start_of_episode" in labels else None
        self._adds_mask = mask and not {"extras['mask']", "['mask']"} & {*labels}
        if pad_to is not None and not self._open:
            has_lists = any(leaf.max_length is not None for leaf in nests.leaves(item))
            fix = ". Lists take pad_lists=True" if has_lists else ""
            raise SpecError(f"pad_to is for items of open length, and these have a fixed one{fix}")
        if self._adds_mask:
            if not self._open:
                raise SpecError(
                    "a mask can be added only to items of open length. For padded sequences, "
                    "declare `mask: true` on the table. Lists come with their lengths."
                )
            _with_mask(item, None)

    @property
    def is_open(self) -> bool:
        """Whether batches may differ in shape."""
        return bool(self._open) or self._decode.has_open_lists

    def spec(self, batch_size: int | None) -> ReplaySample:
        def padded(leaf: Leaf) -> Leaf:
            shape = (self._pad_to, *leaf.shape[1:]) if leaf.is_open else leaf.shape
            return dataclasses.replace(leaf, shape=shape)

        data = NestDecoder(nests.map_leaves(padded, self.item), self._pad_lists).spec
        if self._adds_mask:
            data = _with_mask(data, items.FLAG.with_leading(self._pad_to))
        if self.with_lengths:
            data = data, tuple(Leaf((), np.dtype("int64")) for _ in self._open)
        sample: ReplaySample = nests.map_leaves(
            lambda leaf: leaf.with_leading(batch_size), ReplaySample(INFO_SPEC, data)
        )
        return sample

    def assemble(self, records: Sequence[RawItem]) -> ReplaySample:
        """Raises ItemError if one of the items cannot be part of a batch."""
        *info, by_item = transposed(records)
        keys, raws = info[0], transposed(by_item)
        starts = None if self._starts is None else raws[self._starts]
        assembly = _Assembly(keys, self._pool, starts, self._pad_to)
        stacked = [x.stack(raw, assembly) for x, raw in zip(self._columns, raws, strict=True)]
        arrays, lengths = zip(*stacked, strict=True)
        assembly.run()
        data = self._decode(self._build_encoded(arrays), keys)
        if self._adds_mask:
            data = _with_mask(data, self._mask(arrays, lengths, keys))
        if self.with_lengths:
            data = data, tuple(np.array(lengths[index], np.int64) for index in self._open)
        typed = (np.array(values, leaf.dtype) for values, leaf in zip(info, INFO_SPEC, strict=True))
        return ReplaySample(SampleInfo(*typed), data)

    def _mask(
        self, arrays: Sequence[NDArray[Any]], lengths: Sequence[list[int]], keys: Sequence[int]
    ) -> NDArray[np.bool_]:
        """The mask of real rows. For a `Step` it follows time; else all open columns must agree."""
        first, *others = [i for i in self._open if i == self._starts] or self._open
        for other in others:
            for key, ours, theirs in zip(keys, lengths[first], lengths[other], strict=True):
                if ours != theirs:
                    raise ItemError(
                        key,
                        f"no one mask fits its {self._columns[first].label} of {ours} rows and its "
                        f"{self._columns[other].label} of {theirs}. Read without a mask, or give "
                        "each a `max_length`, so that it comes with its own lengths",
                    )
        return np.arange(arrays[first].shape[1]) < np.array(lengths[first])[:, None]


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


def _with_mask(item: Nest, mask: Any) -> Nest:
    holder = item.extras if hasattr(item, "extras") else item
    if not isinstance(holder, Mapping) and nests.children(holder) != []:
        raise SpecError("a mask is added to extras, so extras must be a mapping or absent")
    masked = {**(holder or {}), "mask": mask}
    return item._replace(extras=masked) if hasattr(item, "extras") else masked
