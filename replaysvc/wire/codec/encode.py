"""Items to the bytes of insert requests: the general encoder.

Serialised requests can be concatenated, since protobuf appends to repeated fields. So a request
is built by joining the results of the `encode_` functions.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import cramjam
import numpy as np
from numpy.typing import NDArray

from replaysvc.wire.codec import schema
from replaysvc.wire.generated.reverb_pb2 import Chunk, InsertRequest

# A chunk's key, and an offset and a length along its first dimension.
Slice: TypeAlias = tuple[int, int, int]

# A varint has seven bits in each byte, and the eighth says that another byte follows.
_SHIFTS = np.arange(0, 70, 7, dtype=np.uint64)
_CONTINUES = np.array([0x80] * 9 + [0], np.uint8)


class Inline(NamedTuple):
    """A column that each item carries itself."""

    values: NDArray[Any]  # [items, rows, ...]
    squeeze: bool  # An item has one row, and the sample has no dimension for it.
    # The rows that each item uses, where that varies.
    lengths: NDArray[np.int64] | None = None


class Shared(NamedTuple):
    """A column that points into chunks which many items use."""

    slices: Sequence[Sequence[Slice]]  # for each item
    squeeze: bool


@dataclasses.dataclass(frozen=True)
class Items:
    """Items for one table. Consecutive items share the chunk that holds their inline columns."""

    table: str
    keys: NDArray[np.uint64]
    priorities: NDArray[np.float64]
    columns: Sequence[Inline | Shared]
    # For each of those chunks: its number of items, its key and its episode's id.
    chunk_sizes: NDArray[np.int64]
    chunk_keys: NDArray[np.uint64]
    chunk_episodes: NDArray[np.uint64]


def encode_items(items: Items, delta: bool = False, compress: bool = False) -> bytes:
    """The items, and the chunks of their inline columns. `delta` implies `compress`."""
    request = InsertRequest()
    keys, priorities = items.keys.tolist(), items.priorities.tolist()
    inline = [column for column in items.columns if isinstance(column, Inline)]
    first = 0
    for size, chunk_key, episode in zip(
        items.chunk_sizes.tolist(),
        items.chunk_keys.tolist(),
        items.chunk_episodes.tolist(),
        strict=True,
    ):
        indices = range(first, first + size)
        first += size
        if inline:
            tensors = [_rows_of(column, indices) for column in inline]
            _fill_chunk(request.chunks.add(), chunk_key, episode, tensors, compress or delta, delta)
        offsets = [0] * len(inline)
        for position in indices:
            item = request.items.add(
                key=keys[position], table=items.table, priority=priorities[position]
            )
            add_column = item.flat_trajectory.columns.add
            index = 0
            for column in items.columns:
                add_slice = add_column(squeeze=column.squeeze).chunk_slices.add
                if isinstance(column, Shared):
                    for key, offset, length in column.slices[position]:
                        add_slice(chunk_key=key, offset=offset, length=length)
                    continue
                rows = (
                    column.values.shape[1] if column.lengths is None else column.lengths[position]
                )
                add_slice(chunk_key=chunk_key, offset=offsets[index], length=rows, index=index)
                offsets[index] += rows
                index += 1
    return request.SerializeToString()


def encode_chunk(key: int, episode: int, rows: NDArray[Any], delta: bool = False) -> bytes:
    """A compressed chunk of one column."""
    request = InsertRequest()
    _fill_chunk(request.chunks.add(), key, episode, [rows], True, delta)
    return request.SerializeToString()


def encode_keep(keys: Iterable[int]) -> bytes:
    """Names the chunks that the server must keep for later requests on this stream."""
    return InsertRequest(keep_chunk_keys=keys).SerializeToString()


def only_items(request: bytes, keys: set[int]) -> bytes:
    """The request with all its chunks, but only the items that have these keys."""
    whole = InsertRequest.FromString(request)
    kept = [item for item in whole.items if item.key in keys]
    return InsertRequest(chunks=whole.chunks, items=kept).SerializeToString()


def with_priorities(request: bytes, priorities: Mapping[str, NDArray[np.float64]]) -> bytes:
    """The request with new priorities for the items of some tables."""
    parsed = InsertRequest.FromString(request)
    for table, values in priorities.items():
        items = [item for item in parsed.items if item.table == table]
        for item, priority in zip(items, values.tolist(), strict=True):
            item.priority = priority
    return parsed.SerializeToString()


@functools.lru_cache(maxsize=4096)
def literal_prefix(size: int) -> bytes:
    """The header that makes `size` uncompressed bytes valid Snappy, which Reverb expects.

    Such a tensor takes no time to compress, and its values are always at the same offset.
    """
    if not size:
        return varint(0)
    return varint(size) + b"\xfc" + (size - 1).to_bytes(4, "little")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def join_strings(strings: Sequence[bytes]) -> bytes:
    """TensorFlow's encoding: every length as a varint, then every string."""
    return b"".join([*map(varint, map(len, strings)), *strings])


def stored_bytes(values: NDArray[Any]) -> int:
    """The size of the values, before any compression."""
    return sum(map(len, values.flat)) if values.dtype.hasobject else values.nbytes


def long_varints(values: NDArray[np.uint64]) -> NDArray[np.uint8]:
    """Each value as a varint of ten bytes, [values, 10]. Protobuf accepts padded ones."""
    groups: NDArray[np.uint8] = (values[:, None] >> _SHIFTS).astype(np.uint8)
    groups |= _CONTINUES
    return groups


def is_delta_encodable(dtype: np.dtype[Any], dimensions: int) -> bool:
    """Whether Reverb stores such a tensor as differences between rows, in a delta-encoded chunk."""
    return dtype.kind in "iu" and dimensions >= 2


def _rows_of(column: Inline, indices: range) -> NDArray[Any]:
    values = column.values[indices.start : indices.stop]
    if column.lengths is None:
        return values.reshape(len(values) * values.shape[1], *values.shape[2:])
    if len(indices) == 1:
        return values[0, : column.lengths[indices.start]]
    return np.concatenate([column.values[i, : column.lengths[i]] for i in indices])


def _fill_chunk(
    chunk: Chunk,
    key: int,
    episode: int,
    tensors: Sequence[NDArray[Any]],
    compress: bool,
    delta: bool,
) -> None:
    chunk.MergeFromString(
        _chunk_without_values(tuple([(t.dtype, t.shape) for t in tensors]), delta)
    )
    chunk.chunk_key = key
    chunk.sequence_range.episode_id = episode
    for message, tensor in zip(chunk.data.tensors, tensors, strict=True):
        if tensor.dtype.hasobject:  # Reverb never compresses strings
            message.tensor_content = content = join_strings(tensor.ravel().tolist())
            chunk.data_uncompressed_size += len(content)
            continue
        if delta and is_delta_encodable(tensor.dtype, tensor.ndim):
            tensor = np.concatenate([tensor[:1], tensor[1:] - tensor[:-1]])
        raw = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data
        if compress:
            message.tensor_content = bytes(cramjam.snappy.compress_raw(raw))
        else:
            message.tensor_content = literal_prefix(len(raw)) + raw


@functools.lru_cache(maxsize=4096)
def _chunk_without_values(
    types: tuple[tuple[np.dtype[Any], tuple[int, ...]], ...], delta: bool
) -> bytes:
    """The part of a chunk that its tensors' dtypes and shapes decide."""
    chunk = Chunk(delta_encoded=delta, data_tensors_len=len(types))
    chunk.sequence_range.end = types[0][1][0] - 1
    for dtype, shape in types:
        chunk.data_uncompressed_size += math.prod(shape) * dtype.itemsize
        sizes = schema.encode_shape(shape).SerializeToString()
        chunk.data.tensors.add(dtype=schema.dtype_code(dtype), tensor_shape=sizes)
    return chunk.SerializeToString()
