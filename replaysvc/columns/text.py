"""Text, and what all columns of strings have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns.dense import Check, Column, DamagedRow, Shape
from replaysvc.config import limits
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.samples import Ragged


class TextColumn(Column):
    def encode(self, value: Any, batch: Shape, check: Check) -> NDArray[Any]:
        parts, shape = parts_of(value, (*batch, *self.leaf.shape), self.label)
        return strings_array([as_bytes(part, self.label) for part in parts], shape)


def as_bytes(value: Any, label: str) -> bytes:
    if getattr(value, "shape", None) == () and not isinstance(value, str | bytes):
        value = np.asarray(value).item()
    if isinstance(value, str):
        try:
            value = value.encode()
        except UnicodeEncodeError as error:
            raise SpecError(f"{label} is not valid text: {error}") from None
    elif not isinstance(value, bytes | bytearray):
        raise SpecError(f"{label} is {_kind_of(value)}, expected str or bytes")
    if len(value) > limits.MAX_TEXT_BYTES:
        raise SpecError(f"{label} has {len(value):,} bytes, and the limit is 16 MiB a string")
    return bytes(value)


def strings_array(strings: list[bytes], shape: tuple[int, ...]) -> NDArray[Any]:
    return np.array(strings, object).reshape(shape)


def parts_of(value: Any, shape: Shape, label: str) -> tuple[list[Any], tuple[int, ...]]:
    """What nested lists or arrays hold under these dimensions, in order, and their sizes."""
    parts, sizes = [value], list[int]()
    for size in shape:
        lists = [entries_of(part, label) for part in parts]
        if size is None:
            size = len(lists[0]) if lists else 0
        for entries in lists:
            if len(entries) != size:
                raise SpecError(
                    f"{label} has {len(entries)} entries in dimension {len(sizes)}, expected {size}"
                )
        parts = [entry for entries in lists for entry in entries]
        sizes.append(size)
    return parts, tuple(sizes)


def entries_of(value: Any, label: str) -> list[Any]:
    """The parts along the first dimension of a list, an array or a `Ragged`."""
    if isinstance(value, Ragged):
        values, lengths = entries_of(value.values, label), as_array(value.lengths, label)
        if lengths.shape[:1] != (len(values),):
            raise SpecError(
                f"{label} has {len(values)} lists, but lengths of shape {lengths.shape}"
            )
        return list(map(Ragged, values, lengths))
    if hasattr(value, "to_list"):  # a tf.RaggedTensor, or a column of pandas
        value = value.to_list()
    elif getattr(value, "is_nested", False):  # a nested tensor of PyTorch
        value = value.unbind()
    elif hasattr(value, "shape"):  # fetched from its device once, and not entry by entry
        value = as_array(value, label) if hasattr(value, "detach") else np.asarray(value)
    is_list = hasattr(value, "__getitem__") and getattr(value, "ndim", 1) > 0
    if not is_list or isinstance(value, str | bytes | Mapping):
        raise SpecError(f"{label} has {_kind_of(value)} where a list or an array is expected")
    return list(value)


def encode_chosen(
    column: Column, value: Any, is_chosen: NDArray[np.bool_], check: Check
) -> NDArray[Any]:
    """The rows of a batch of which only some values count. The others may be anything."""
    parts, shape = parts_of(value, is_chosen.shape, column.label)
    rows = nests.zeros((*shape, *column.leaf.encoded.fixed_shape), nests.STRING)
    if chosen := [part for part, counts in zip(parts, is_chosen, strict=True) if counts]:
        rows[is_chosen] = column.encode(chosen, (len(chosen),), check)
    return rows


def damaged(rows: NDArray[Any], index: int, problem: str) -> DamagedRow:
    """The error for a damaged string, which is at `index` in `rows.flat`."""
    return DamagedRow(problem, int(np.unravel_index(index, rows.shape or (1,))[0]))


def _kind_of(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
