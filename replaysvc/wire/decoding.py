"""Stored items to raw columns: the general decoder, for any writer's data."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import cramjam
import numpy as np
from google.protobuf.message import DecodeError

from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.wire import encoding, signatures
from replaysvc.wire.generated.reverb_pb2 import Chunk, Item, Trajectory
from replaysvc.wire.generated.tensors_pb2 import Shape

MAX_ITEM_BYTES = 2**32
# Snappy's densest element turns three bytes into 64.
_MAX_EXPANSION = 22

# A column's elements in C order: a buffer, or for strings a list of bytes.
Raw: TypeAlias = Any
# An item's key, probability, table size, priority and times sampled, then its raw columns. A
# plain tuple, since one is made for each sample.
Record: TypeAlias = tuple[int, float, int, float, int, Sequence[Raw]]


class StoredItem(NamedTuple):
    item: Item
    chunks: Mapping[int, Chunk]
    probability: float = 1.0
    table_size: int = 0


class _Misfit(Exception):
    """Sound data of another type than the signature's."""


class _Damage(Exception):
    """Data that contradicts itself."""


class _Tensor(NamedTuple):
    raw: Raw
    rows: int
    row_size: int  # in bytes, or in strings
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Decoder:
    """Checks every size against the signature and the bytes at hand before it allocates."""

    def __init__(self, signature: Nest) -> None:
        self._columns = list(nests.labelled_leaves(signature))
        for label, leaf in self._columns:
            if None in leaf.shape[1:]:
                raise SpecError(f"{label} is {leaf}: only a first dimension may be open")

    def decode(self, stored: StoredItem) -> Record:
        item = stored.item
        try:
            columns = self.columns(item.flat_trajectory, stored.chunks)
        except _Misfit as error:
            raise SpecError(f"item {item.key} of {item.table!r}: {error}") from None
        except _Damage as error:
            raise ReplayError(f"item {item.key} of {item.table!r} is damaged: {error}") from None
        info = stored.probability, stored.table_size, item.priority, item.times_sampled
        return (item.key, *info, columns)

    def fits(self, trajectory: Trajectory, chunks: Mapping[int, Chunk]) -> bool:
        try:
            self.columns(trajectory, chunks)
        except (_Misfit, _Damage):
            return False
        return True

    def columns(self, trajectory: Trajectory, chunks: Mapping[int, Chunk]) -> list[Raw]:
        if len(trajectory.columns) != len(self._columns):
            raise _Misfit(f"has {len(trajectory.columns)} columns, expected {len(self._columns)}")
        tensors: dict[tuple[int, int], _Tensor] = {}
        columns, budget = [], MAX_ITEM_BYTES
        for column, (label, leaf) in zip(trajectory.columns, self._columns, strict=True):
            pieces, rows = [], 0
            tensor: _Tensor | None = None
            for part in column.chunk_slices:
                place, previous = (part.chunk_key, part.index), tensor
                tensor = tensors.get(place)
                if tensor is None:
                    tensor = tensors[place] = _unpack(chunks, *place)
                start, length, size = part.offset, part.length, tensor.row_size
                if start < 0 or length < 0 or start + length > tensor.rows:
                    raise _Damage(f"{label} wants {length} rows from {start} of {tensor.rows}")
                if previous and previous[3:] != tensor[3:]:
                    raise _Damage(f"the parts of {label} differ in type")
                pieces.append(tensor.raw[start * size : (start + length) * size])
                rows += length
                budget -= length * size
            if tensor is None or (column.squeeze and rows != 1):
                raise _Damage(f"{label} has {rows} rows")
            if budget < 0:
                raise _Damage(f"it is larger than the limit of {MAX_ITEM_BYTES} bytes")
            shape = tensor.row_shape if column.squeeze else (rows, *tensor.row_shape)
            if tensor.dtype != leaf.dtype or not (shape == leaf.shape or _fits_open(shape, leaf)):
                raise _Misfit(f"{label} is {Leaf(shape, tensor.dtype)}, expected {leaf}")
            columns.append(pieces[0] if len(pieces) == 1 else _joined(pieces))
        return columns


def _fits_open(shape: tuple[int, ...], leaf: Leaf) -> bool:
    return bool(shape) and leaf.shape == (None, *shape[1:])


def _joined(pieces: list[Raw]) -> Raw:
    if isinstance(pieces[0], list):
        return [string for piece in pieces for string in piece]
    return b"".join(pieces)


def _unpack(chunks: Mapping[int, Chunk], key: int, index: int) -> _Tensor:
    chunk = chunks.get(key)
    if chunk is None:
        raise _Damage(f"chunk {key} is missing")
    tensors = chunk.data.tensors
    if not 0 <= index < len(tensors):
        raise _Damage(f"chunk {key} has no tensor {index}")
    tensor = tensors[index]
    dtype, rows, row_shape, row_size = tensor_layout(tensor.dtype, tensor.tensor_shape)
    content, size = tensor.tensor_content, rows * row_size
    if dtype.hasobject:
        return _Tensor(_strings(content, size), rows, row_size, row_shape, dtype)
    try:
        if size > _MAX_EXPANSION * len(content) or size != cramjam.snappy.decompress_raw_len(
            content
        ):
            raise _Damage(f"chunk {key} does not hold the {size} bytes that its shape needs")
        array = np.empty(size, np.uint8)
        if size:
            cramjam.snappy.decompress_raw_into(content, array.data)
    except cramjam.DecompressionError as error:
        raise _Damage(f"chunk {key} does not decompress: {error}") from None
    if size and chunk.delta_encoded and encoding.is_delta_encodable(dtype, 1 + len(row_shape)):
        numbers = array.view(dtype).reshape(rows, -1)
        np.cumsum(numbers, axis=0, dtype=dtype, out=numbers)
    return _Tensor(array.data, rows, row_size, row_shape, dtype)


@functools.lru_cache(maxsize=4096)
def tensor_layout(code: int, shape: bytes) -> tuple[np.dtype[Any], int, tuple[int, ...], int]:
    """A tensor's dtype, its number of rows, and the shape and size of one row."""
    try:
        dtype = signatures.dtype_of(code)
        sizes = tuple(dim.size for dim in Shape.FromString(shape).dim)
    except (SpecError, DecodeError) as error:
        raise _Damage(str(error)) from None
    if not 0 < len(sizes) <= 32 or min(sizes) < 0:
        raise _Damage(f"a tensor has the shape {sizes[:32]}")
    element_size = 1 if dtype.hasobject else dtype.itemsize
    return dtype, sizes[0], sizes[1:], math.prod(sizes[1:]) * element_size


def _strings(content: bytes, count: int) -> list[bytes]:
    """TensorFlow's encoding: every length as a varint, then every string."""
    lengths: list[int] = []
    position = length = shift = 0
    while len(lengths) < count:
        if position == len(content) or shift > 63:
            raise _Damage("a tensor of strings is cut short")
        length |= (content[position] & 0x7F) << shift
        shift += 7
        if content[position] < 0x80:
            lengths.append(length)
            length = shift = 0
        position += 1
    if position + sum(lengths) != len(content):
        raise _Damage("a tensor's strings do not match their lengths")
    strings = []
    for length in lengths:
        strings.append(content[position : position + length])
        position += length
    return strings
