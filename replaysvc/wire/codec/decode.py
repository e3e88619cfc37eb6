"""Stored items to raw columns: the general decoder, for any writer's data."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.wire.codec import encode, schema
from replaysvc.wire.codec.compression import expanded, joined
from replaysvc.wire.generated.reverb_pb2 import Chunk, Item, Trajectory
from replaysvc.wire.generated.tensors_pb2 import Shape, Tensor

MAX_ITEM_BYTES = 2**32
# Snappy's densest element turns three bytes into 64.
_MAX_EXPANSION = 22
# Larger tensors stay compressed until their batch has a place for them.
_DEFERRED_BYTES = 4096

# A column's elements in C order: a buffer, a `CompressedColumn`, or for strings a list of bytes.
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


class TensorType(NamedTuple):
    """A tensor's type. Sizes are in bytes, or in strings."""

    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    rows: int
    row_size: int
    size: int
    literal_prefix: bytes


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
        tensors: dict[tuple[int, int], tuple[Any, int, TensorType]] = {}
        columns, budget = [], MAX_ITEM_BYTES
        for column, (label, leaf) in zip(trajectory.columns, self._columns, strict=True):
            sources, ranges, rows = [], [], 0
            first: TensorType | None = None
            for index, part in enumerate(column.chunk_slices):
                place = part.chunk_key, part.index
                if place not in tensors:
                    tensors[place] = _read_tensor(chunks, *place)
                source, deferred_size, layout = tensors[place]
                start, length, size = part.offset, part.length, layout.row_size
                if start < 0 or length < 0 or start + length > layout.rows:
                    raise _Damage(f"{label} wants {length} rows from {start} of {layout.rows}")
                first = first or layout
                if first is not layout and first[:2] != layout[:2]:
                    raise _Damage(f"the parts of {label} differ in type")
                sources.append(source)
                ranges.append((index, deferred_size, start * size, (start + length) * size))
                rows += length
            if first is None or (column.squeeze and rows != 1):
                raise _Damage(f"{label} has {rows} rows")
            budget -= rows * first.row_size
            if budget < 0:
                raise _Damage(f"it is larger than the limit of {MAX_ITEM_BYTES} bytes")
            shape = first.row_shape if column.squeeze else (rows, *first.row_shape)
            if first.dtype != leaf.dtype or not (shape == leaf.shape or _fits_open(shape, leaf)):
                raise _Misfit(f"{label} is {Leaf(shape, first.dtype)}, expected {leaf}")
            columns.append(joined(sources, ranges, rows * first.row_size))
        return columns


def _fits_open(shape: tuple[int, ...], leaf: Leaf) -> bool:
    return bool(shape) and leaf.shape == (None, *shape[1:])


def _read_tensor(chunks: Mapping[int, Chunk], key: int, index: int) -> tuple[Any, int, TensorType]:
    """Its content, the size that it has yet to be expanded to (or 0), and its layout."""
    chunk = chunks.get(key)
    if chunk is None:
        raise _Damage(f"chunk {key} is missing")
    tensors = chunk.data.tensors
    if not 0 <= index < len(tensors):
        raise _Damage(f"chunk {key} has no tensor {index}")
    tensor = tensors[index]
    layout, content = tensor_type(tensor.dtype, tensor.tensor_shape), tensor.tensor_content
    dtype, row_shape, rows, _, size, literal_prefix = layout
    if dtype.hasobject:
        return _strings(content, size), 0, layout
    is_delta = chunk.delta_encoded and size and encode.is_delta_encodable(dtype, 1 + len(row_shape))
    if not is_delta and _is_literal(content, layout):
        return content[len(literal_prefix) :], 0, layout
    if not _may_hold(content, layout):
        raise _Damage(f"chunk {key} does not hold the {size} bytes that its shape needs")
    if size >= _DEFERRED_BYTES and not is_delta:
        return content, size, layout
    try:
        raw = expanded(content, size)
    except ReplayError as error:
        raise _Damage(str(error)) from None
    if is_delta:
        numbers = np.frombuffer(raw, dtype).reshape(rows, -1)
        np.cumsum(numbers, axis=0, dtype=dtype, out=numbers)
    return raw, 0, layout


def literal_size(tensor: Tensor) -> int | None:
    """The size of a tensor whose values are stored as they are, and else None."""
    with contextlib.suppress(_Damage):
        layout = tensor_type(tensor.dtype, tensor.tensor_shape)
        return layout.size if _is_literal(tensor.tensor_content, layout) else None
    return None


def expanded_size(tensor: Tensor) -> int | None:
    """The size of a compressed tensor that is sound as far as can be told without expanding it."""
    with contextlib.suppress(_Damage):
        layout, content = tensor_type(tensor.dtype, tensor.tensor_shape), tensor.tensor_content
        if _may_hold(content, layout) and not _is_literal(content, layout):
            return layout.size
    return None


def _is_literal(content: bytes, layout: TensorType) -> bool:
    prefix = layout.literal_prefix
    is_whole = len(content) == len(prefix) + layout.size
    return is_whole and content.startswith(prefix) and not layout.dtype.hasobject


def _may_hold(content: bytes, layout: TensorType) -> bool:
    # Snappy begins with the size, as the prefix of a literal does.
    has_size = content.startswith(layout.literal_prefix[:-5]) and not layout.dtype.hasobject
    return has_size and layout.size <= _MAX_EXPANSION * len(content)


@functools.lru_cache(maxsize=4096)
def tensor_type(code: int, shape: bytes) -> TensorType:
    try:
        dtype = schema.dtype_of(code)
        sizes = tuple(dim.size for dim in Shape.FromString(shape).dim)
    except (SpecError, DecodeError) as error:
        raise _Damage(str(error)) from None
    if not 0 < len(sizes) <= 32 or min(sizes) < 0:
        raise _Damage(f"a tensor has the shape {sizes[:32]}")
    row_size = math.prod(sizes[1:]) * (1 if dtype.hasobject else dtype.itemsize)
    size = sizes[0] * row_size
    if size >= MAX_ITEM_BYTES:
        raise _Damage(f"a tensor claims {size} bytes")
    return TensorType(dtype, sizes[1:], sizes[0], row_size, size, encode.literal_prefix(size))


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
