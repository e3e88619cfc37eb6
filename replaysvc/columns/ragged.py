"""Lists of any length. Each is stored as one string, with no padding."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns.dense import Check, Column, Shape
from replaysvc.columns.text import TextColumn, damaged, entries_of, parts_of, strings_array
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Leaf
from replaysvc.specs.samples import Ragged
from replaysvc.wire.codec.decode import split_strings
from replaysvc.wire.codec.encode import join_strings

_LENGTH = np.dtype("int32")


class RaggedColumn(Column):
    """Lists of numbers. Each list is stored as the bytes of its array."""

    def __init__(self, leaf: Leaf, label: str) -> None:
        super().__init__(leaf, label)
        assert leaf.max_length
        self._max_length, self._outer = leaf.max_length, leaf.encoded.shape
        self._entry = Leaf(leaf.shape[len(self._outer) + 1 :], leaf.dtype)

    def encode(self, value: Any, batch: Shape, check: Check) -> NDArray[Any]:
        lists, shape = parts_of(value, (*batch, *self._outer), self.label)
        strings = []
        for index, entries in zip(np.ndindex(shape), lists, strict=True):
            label = self.label + "".join(f"[{i}]" for i in index)
            if isinstance(entries, Ragged):
                entries = _unpadded(entries, label)
            # An empty list cannot say what shape its entries would have.
            is_empty = isinstance(entries, list | tuple) and not entries
            strings.append(b"" if is_empty else self._join(entries, label, check))
        return strings_array(strings, shape)

    def decode(self, rows: NDArray[Any], pad_lists: bool) -> Ragged:
        lists = self._split(rows)
        entry_size = self._entry.raw_size
        lengths, rest = np.divmod(np.fromiter(map(len, lists), np.int64, len(lists)), entry_size)
        if np.any(is_wrong := (rest > 0) | (lengths > self._max_length)):
            raise damaged(rows, int(is_wrong.argmax()), f"its {self.label} is not {self.leaf}")
        width = self._max_length if pad_lists else int(lengths.max(initial=0))
        values = nests.zeros((*rows.shape, width, *self._entry.fixed_shape), self.leaf.dtype)
        flat, stride = values.reshape(-1), width * entry_size
        target = flat if values.dtype.hasobject else flat.view(np.uint8).data
        for index, raw in enumerate(lists):
            target[index * stride : index * stride + len(raw)] = raw
        return Ragged(values, lengths.astype(_LENGTH).reshape(rows.shape))

    def spec(self, pad_lists: bool) -> Ragged:
        shape = (*self._outer, self._max_length if pad_lists else None, *self._entry.shape)
        values = dataclasses.replace(self.leaf, shape=shape, max_length=None)
        return Ragged(values, Leaf(self._outer, _LENGTH, 0, self._max_length))

    def _join(self, entries: Any, label: str, check: Check) -> bytes:
        array = as_array(entries, label)
        if not array.ndim:
            raise SpecError(f"{label} is one number, expected a list")
        self._require_fit(len(array), label)
        return check(array, (len(array), *self._entry.shape), label).tobytes()

    def _split(self, rows: NDArray[Any]) -> list[Any]:
        """Each list's bytes, or its strings."""
        lists: list[bytes] = rows.ravel().tolist()
        return lists

    def _require_fit(self, length: int, label: str) -> None:
        if length > self._max_length:
            raise SpecError(f"{label} has {length} entries, but max_length is {self._max_length}")


class RaggedTextColumn(RaggedColumn):
    """Lists of text. Each list is stored as its count in four bytes, and then its strings."""

    def _join(self, entries: Any, label: str, check: Check) -> bytes:
        entries = entries_of(entries, label)
        self._require_fit(len(entries), label)
        strings = TextColumn(self._entry, label).encode(entries, (len(entries),), check)
        return strings.size.to_bytes(4, "little") + join_strings(strings.ravel().tolist())

    def _split(self, rows: NDArray[Any]) -> list[Any]:
        lists = []
        for index, raw in enumerate(rows.flat):
            try:
                lists.append(split_strings(raw[4:], int.from_bytes(raw[:4], "little")))
            except ReplayError as error:
                raise damaged(rows, index, f"in its {self.label}, {error}") from None
        return lists


def _unpadded(one: Ragged, label: str) -> Any:
    values, length = one.values, as_array(one.lengths, f"the length of {label}")
    values = values if getattr(values, "ndim", 0) else entries_of(values, label)
    if length.shape or length.dtype.kind not in "iu" or not 0 <= length <= len(values):
        found = f"of shape {length.shape}" if length.shape else length
        raise SpecError(f"{label} has a length {found}, expected a count from 0 to {len(values)}")
    return values[: int(length)]
