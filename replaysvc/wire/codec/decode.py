"""The general decoder: any writer's items to the raw bytes of their columns.

An item has a column for each leaf of its table's signature. A column is a list of slices, each of
some rows of one tensor in a chunk.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.wire.codec import encode, schema
from replaysvc.wire.codec.compression import decompressed, join_slices
from replaysvc.wire.generated.reverb_pb2 import Chunk, Item, Trajectory
from replaysvc.wire.generated.tensors_pb2 import Shape, Tensor

MAX_ITEM_BYTES = 2**32
# The most that Snappy can compress: its densest element turns three bytes into 64.
_MAX_EXPANSION = 22
# Tensors of this size and above stay compressed, to be decompressed straight into their batch.
_DEFERRED_BYTES = 4096

# A column's elements in C order: a buffer, a `CompressedColumn`, or for strings a list of bytes.
Raw: TypeAlias = Any
# An item's key, probability, table size, priority and times sampled, then its raw columns. A
# plain tuple, since one is made for each sample.
RawItem: TypeAlias = tuple[int, float, int, float, int, Sequence[Raw]]


class StoredItem(NamedTuple):
    """An item with the chunks that it points into, from a server or a checkpoint."""

    item: Item
    chunks: Mapping[int, Chunk]
    probability: float = 1.0
    table_size: int = 0


class _TypeMismatch(Exception):
    """Valid data of another type than the signature's."""


class _Damaged(Exception):
    """Data that contradicts itself."""


class TensorType(NamedTuple):
    """What a tensor's dtype and shape imply. Sizes count bytes, or for strings elements."""

    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    rows: int
    row_size: int
    size: int
    # What comes before the values if they are stored uncompressed.
    literal_prefix: bytes


class Decoder:
    """Checks every size against the signature and the bytes at hand before it allocates."""

    def __init__(self, signature: Nest) -> None:
        self._columns = list(nests.labelled_leaves(signature))
        for label, leaf in self._columns:
            if None in leaf.shape[1:]:
                raise SpecError(f"{label} is {leaf}: only a first dimension may be open")

    def decode(self, stored: StoredItem) -> RawItem:
        """Raises SpecError for an item of another type, and ReplayError for a damaged one."""
        item = stored.item
        try:
            columns = self.columns(item.flat_trajectory, stored.chunks)
        except _TypeMismatch as error:
            raise SpecError(f"item {item.key} of {item.table!r}: {error}") from None
        except _Damaged as error:
            raise ReplayError(f"item {item.key} of {item.table!r} is damaged: {error}") from None
        info = stored.probability, stored.table_size, item.priority, item.times_sampled
        return (item.key, *info, columns)

    def fits(self, trajectory: Trajectory, chunks: Mapping[int, Chunk]) -> bool:
        """Whether the item is undamaged and has the signature's type."""
        try:
            self.columns(trajectory, chunks)
        except (_TypeMismatch, _Damaged):
            return False
        return True

    def columns(self, trajectory: Trajectory, chunks: Mapping[int, Chunk]) -> list[Raw]:
        if len(trajectory.columns) != len(self._columns):
            raise _TypeMismatch(
                f"has {len(trajectory.columns)} columns, expected {len(self._columns)}"
            )
        tensors: dict[tuple[int, int], tuple[Any, int, TensorType]] = {}
        columns, bytes_left = [], MAX_ITEM_BYTES
        for column, (label, leaf) in zip(trajectory.columns, self._columns, strict=True):
            sources, ranges, rows = [], [], 0
            first: TensorType | None = None
            for index, chunk_slice in enumerate(column.chunk_slices):
                tensor_id = chunk_slice.chunk_key, chunk_slice.index
                if tensor_id not in tensors:
                    tensors[tensor_id] = _read_tensor(chunks, *tensor_id)
                source, deferred_size, layout = tensors[tensor_id]
                start, length, size = chunk_slice.offset, chunk_slice.length, layout.row_size
                if start < 0 or length < 0 or start + length > layout.rows:
                    raise _Damaged(f"{label} wants {length} rows from {start} of {layout.rows}")
                first = first or layout
                if first is not layout and first[:2] != layout[:2]:
                    raise _Damaged(f"the parts of {label} differ in type")
                sources.append(source)
                ranges.append((index, deferred_size, start * size, (start + length) * size))
                rows += length
            if first is None or (column.squeeze and rows != 1):
                raise _Damaged(f"{label} has {rows} rows")
            bytes_left -= rows * first.row_size
            if bytes_left < 0:
                raise _Damaged(f"it is larger than the limit of {MAX_ITEM_BYTES} bytes")
            shape = first.row_shape if column.squeeze else (rows, *first.row_shape)
            has_shape = shape == leaf.shape or _fits_open_length(shape, leaf)
            if first.dtype != leaf.dtype or not has_shape:
                raise _TypeMismatch(f"{label} is {Leaf(shape, first.dtype)}, expected {leaf}")
            columns.append(join_slices(sources, ranges, rows * first.row_size))
        return columns


def _fits_open_length(shape: tuple[int, ...], leaf: Leaf) -> bool:
    return bool(shape) and leaf.shape == (None, *shape[1:])


def _read_tensor(chunks: Mapping[int, Chunk], key: int, index: int) -> tuple[Any, int, TensorType]:
    """A tensor's content, its full size if it is still compressed (else 0), and its type."""
    chunk = chunks.get(key)
    if chunk is None:
        raise _Damaged(f"chunk {key} is missing")
    tensors = chunk.data.tensors
    if not 0 <= index < len(tensors):
        raise _Damaged(f"chunk {key} has no tensor {index}")
    tensor = tensors[index]
    layout, content = tensor_type(tensor.dtype, tensor.tensor_shape), tensor.tensor_content
    dtype, row_shape, rows, _, size, literal_prefix = layout
    if dtype.hasobject:
        try:
            return split_strings(content, size), 0, layout
        except ReplayError as error:
            raise _Damaged(str(error)) from None
    is_delta = chunk.delta_encoded and size and encode.is_delta_encodable(dtype, 1 + len(row_shape))
    if not is_delta and _is_literal(content, layout):
        return content[len(literal_prefix) :], 0, layout
    if not _may_decompress(content, layout):
        raise _Damaged(f"chunk {key} does not hold the {size} bytes that its shape needs")
    if size >= _DEFERRED_BYTES and not is_delta:
        return content, size, layout
    try:
        raw = decompressed(content, size)
    except ReplayError as error:
        raise _Damaged(str(error)) from None
    if is_delta:
        numbers = np.frombuffer(raw, dtype).reshape(rows, -1)
        np.cumsum(numbers, axis=0, dtype=dtype, out=numbers)
    return raw, 0, layout


def uncompressed_size(tensor: Tensor) -> int | None:
    """The size of an uncompressed tensor. None for any other."""
    with contextlib.suppress(_Damaged):
        layout = tensor_type(tensor.dtype, tensor.tensor_shape)
        return layout.size if _is_literal(tensor.tensor_content, layout) else None
    return None


def decompressed_size(tensor: Tensor) -> int | None:
    """The size that a compressed tensor decompresses to, if that is plausible. Otherwise None."""
    with contextlib.suppress(_Damaged):
        layout, content = tensor_type(tensor.dtype, tensor.tensor_shape), tensor.tensor_content
        if _may_decompress(content, layout) and not _is_literal(content, layout):
            return layout.size
    return None


def _is_literal(content: bytes, layout: TensorType) -> bool:
    """Whether the content is one Snappy literal, which is how we store values uncompressed."""
    prefix = layout.literal_prefix
    is_whole = len(content) == len(prefix) + layout.size
    return is_whole and content.startswith(prefix) and not layout.dtype.hasobject


def _may_decompress(content: bytes, layout: TensorType) -> bool:
    """Whether the content could decompress to the tensor's size."""
    # All Snappy data begins with its size, which is a literal's prefix less five bytes.
    has_size = content.startswith(layout.literal_prefix[:-5]) and not layout.dtype.hasobject
    return has_size and layout.size <= _MAX_EXPANSION * len(content)


@functools.lru_cache(maxsize=4096)
def tensor_type(code: int, shape: bytes) -> TensorType:
    try:
        dtype = schema.dtype_of(code)
        sizes = tuple(dim.size for dim in Shape.FromString(shape).dim)
    except (SpecError, DecodeError) as error:
        raise _Damaged(str(error)) from None
    if not 0 < len(sizes) <= 32 or min(sizes) < 0:
        raise _Damaged(f"a tensor has the shape {sizes[:32]}")
    row_size = math.prod(sizes[1:]) * (1 if dtype.hasobject else dtype.itemsize)
    size = sizes[0] * row_size
    if size >= MAX_ITEM_BYTES:
        raise _Damaged(f"a tensor claims {size} bytes")
    return TensorType(dtype, sizes[1:], sizes[0], row_size, size, encode.literal_prefix(size))


def split_strings(content: bytes, count: int) -> list[bytes]:
    """The reverse of `encode.join_strings`."""
    lengths: list[int] = []
    position = length = shift = 0
    while len(lengths) < count:
        if position == len(content) or shift > 63:
            raise ReplayError("a tensor of strings is cut short")
        length |= (content[position] & 0x7F) << shift
        shift += 7
        if content[position] < 0x80:
            lengths.append(length)
            length = shift = 0
        position += 1
    bounds = list(itertools.accumulate(lengths, initial=position))
    if bounds[-1] != len(content):
        raise ReplayError("a tensor's strings do not match their lengths")
    return [content[start:end] for start, end in itertools.pairwise(bounds)]


def arrays_of(raws: Sequence[Raw], signature: Nest) -> list[NDArray[Any]]:
    """One item's raw columns as NumPy arrays."""
    arrays = []
    for raw, leaf in zip(raws, nests.leaves(signature), strict=True):
        flat = (
            np.array(raw, object) if leaf.dtype.hasobject else np.frombuffer(bytes(raw), leaf.dtype)
        )
        rows = len(raw) // max(1, leaf.raw_size)
        arrays.append(flat.reshape([rows if size is None else size for size in leaf.shape]))
    return arrays
