"""Items to the bytes of insert requests: the fast encoder.

Where inline columns have a fixed shape, the items of a table have only a few byte layouts. The
general encoder writes one example of each with marker values; a request is then a matrix of copies
of that example with the real values assigned over the markers.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.wire.codec import encode
from replaysvc.wire.codec.encode import Inline, Items, Shared
from replaysvc.wire.generated.reverb_pb2 import Chunk, InsertRequest

# Marker values, which are searched for in an example to find where each field lies.
_KEY, _CHUNK_KEY, _EPISODE = 0xF1E2D3C4B5A69788, 0xF8E9DACBBCAD9E8F, 0xFDB97531ECA86420
_PRIORITY = -1.2345678912345e-291
# For each inline column: one item's shape and dtype, and whether it is squeezed.
_InlineColumns: TypeAlias = tuple[tuple[tuple[int, ...], np.dtype[Any], bool], ...]
# For each shared column: its index, its number of slices, and whether it is squeezed.
_SharedColumns: TypeAlias = tuple[tuple[int, int, bool], ...]
# Items must be grouped by their number of slices, or by their length. For fewer than this, the
# general encoder is faster.
_MIN_ITEMS_TO_GROUP = 24


class _SliceTooLong(Exception):
    """An offset or a length does not fit the one byte that a template gives it."""


class _ItemTemplate(NamedTuple):
    """A serialised item, [1, bytes], and where the fields that vary lie in it."""

    example: NDArray[np.uint8]
    key: slice
    priority: slice
    # Where each slice's chunk key lies, for each column.
    chunk_keys: list[list[slice]]


class _ChunkTemplate(NamedTuple):
    """A serialised chunk, [1, bytes], and where the fields that vary lie in it."""

    example: NDArray[np.uint8]
    key: slice
    episode: slice
    tensors: list[slice]


def encode_items(items: Items, delta: bool = False) -> list[bytes | memoryview]:
    """Pieces of a request that mean the same as `encode.encode_items` gives."""
    inline = [column for column in items.columns if isinstance(column, Inline)]
    if any(column.values.dtype.hasobject for column in inline):  # strings have no fixed layout
        return [encode.encode_items(items, delta)]
    has_shared = len(inline) < len(items.columns)
    is_regular = not delta and all(column.lengths is None for column in inline)
    if is_regular and not (has_shared and len(items.keys) < _MIN_ITEMS_TO_GROUP):
        layout = _layout(inline)
        with contextlib.suppress(_SliceTooLong):
            if has_shared:
                return _chunks(items, layout, inline) + _items_with_shared_columns(items, layout)
            return [*_chunks(items, layout, inline), _item_matrix(items, layout).data]
    if (
        not (delta or has_shared)
        and len(items.keys) == len(items.chunk_keys) >= _MIN_ITEMS_TO_GROUP
    ):
        lengths = [column.lengths for column in inline if column.lengths is not None]
        distinct = np.unique(lengths).tolist()
        if all(each is lengths[0] for each in lengths) and 8 * len(distinct) <= len(items.keys):
            return _items_of_few_lengths(items, inline, lengths[0], distinct)
    return [encode.encode_items(items, delta)]


def _layout(inline: list[Inline]) -> _InlineColumns:
    return tuple((c.values.shape[1:], c.values.dtype, c.squeeze) for c in inline)


def _items_of_few_lengths(
    items: Items, inline: list[Inline], lengths: NDArray[np.int64], distinct: list[int]
) -> list[bytes | memoryview]:
    """Items with a chunk each, such as episodes. Those of one length share their templates."""
    chunks, rows = [], np.empty(len(lengths), object)
    for length in distinct:
        (chosen,) = np.nonzero(lengths == length)
        columns = [
            Inline(c.values[chosen] if c.lengths is None else c.values[chosen, :length], c.squeeze)
            for c in inline
        ]
        of_chunks = (
            items.chunk_sizes[chosen],
            items.chunk_keys[chosen],
            items.chunk_episodes[chosen],
        )
        group = Items(
            items.table, items.keys[chosen], items.priorities[chosen], columns, *of_chunks
        )
        chunks += _chunks(group, _layout(columns), columns)
        rows[chosen] = _as_bytes(_item_matrix(group, _layout(columns)))
    return [*chunks, *rows]


def _as_bytes(matrix: NDArray[np.uint8]) -> NDArray[Any]:
    return matrix.view(f"V{matrix.shape[1]}").ravel().astype(object)


def _chunks(items: Items, layout: _InlineColumns, inline: list[Inline]) -> list[bytes | memoryview]:
    """The chunks of the inline columns: one matrix for the chunks of each size."""
    count, sizes = len(items.keys), items.chunk_sizes
    firsts = np.cumsum(sizes) - sizes
    chunk_keys = encode.long_varints(items.chunk_keys)
    episodes = encode.long_varints(items.chunk_episodes)
    raw = [np.ascontiguousarray(c.values).reshape(count, -1).view(np.uint8) for c in inline]
    pieces: list[bytes | memoryview] = []
    for size in set(sizes.tolist()) if inline else ():
        (chosen,) = np.nonzero(sizes == size)
        indices = firsts[chosen, None] + np.arange(size)
        chunk = _chunk_template(layout, size)
        matrix = chunk.example.repeat(len(chosen), axis=0)
        matrix[:, chunk.key] = chunk_keys[chosen]
        matrix[:, chunk.episode] = episodes[chosen]
        for span, values in zip(chunk.tensors, raw, strict=True):
            rows = values if len(chosen) * size == count else values.take(indices, axis=0)
            matrix[:, span] = rows.reshape(len(chosen), -1)
        pieces.append(matrix.data)
    return pieces


def _items_with_shared_columns(items: Items, layout: _InlineColumns) -> list[bytes | memoryview]:
    """Items with shared columns, in order. Those with equally many slices share a template."""
    shared = {i: column for i, column in enumerate(items.columns) if isinstance(column, Shared)}
    groups = collections.defaultdict(list)
    slice_counts = [map(len, column.slices) for column in shared.values()]
    for index, counts in enumerate(zip(*slice_counts, strict=True)):
        groups[counts].append(index)
    rows = np.empty(len(items.keys), object)
    for counts, indices in groups.items():
        sharing = tuple((i, n, shared[i].squeeze) for i, n in zip(shared, counts, strict=True))
        rows[indices] = _as_bytes(_item_matrix(items, layout, sharing, indices))
    return list(rows)


def _item_matrix(
    items: Items, layout: _InlineColumns, sharing: _SharedColumns = (), indices: Any = slice(None)
) -> NDArray[np.uint8]:
    """The serialised items at `indices`, one in each row."""
    template, sizes = _item_template(layout, sharing, items.table), items.chunk_sizes
    own_chunk_keys = encode.long_varints(items.chunk_keys).repeat(sizes, axis=0)[indices]
    first_in_chunk = (np.cumsum(sizes) - sizes).repeat(sizes)
    index_in_chunk = (np.arange(len(items.keys)) - first_in_chunk)[indices]
    matrix = template.example.repeat(len(index_in_chunk), axis=0)
    matrix[:, template.key] = encode.long_varints(items.keys[indices])
    matrix[:, template.priority] = items.priorities[indices].astype("<f8")[:, None].view(np.uint8)
    # A chunk key is followed by the offset's tag and value, and then by the length's.
    for column, keys in zip(items.columns, template.chunk_keys, strict=True):
        if isinstance(column, Inline):
            matrix[:, keys[0]] = own_chunk_keys
            matrix[:, keys[0].stop + 1] = index_in_chunk * column.values.shape[1]
            continue
        slices = np.array([column.slices[index] for index in indices], np.uint64)
        if slices[..., 1:].max() > 0x7F:
            raise _SliceTooLong
        for key, chunk_slice in zip(keys, slices.swapaxes(0, 1), strict=True):
            matrix[:, key] = encode.long_varints(chunk_slice[:, 0])
            matrix[:, [key.stop + 1, key.stop + 3]] = chunk_slice[:, 1:]
    return matrix


def _example(
    layout: _InlineColumns, table: str, size: int, sharing: _SharedColumns = ()
) -> InsertRequest:
    """`size` items in one chunk, with marker values, as the general encoder writes them."""
    columns: list[Inline | Shared] = [
        Inline(np.zeros((size, *shape), dtype), squeeze) for shape, dtype, squeeze in layout
    ]
    for index, count, squeeze in sharing:
        columns.insert(index, Shared([[(_CHUNK_KEY, 1, 1)] * count] * size, squeeze))
    items = Items(
        table,
        keys=np.full(size, _KEY, np.uint64),
        priorities=np.full(size, _PRIORITY),
        columns=columns,
        chunk_sizes=np.array([size]),
        chunk_keys=np.array([_CHUNK_KEY], np.uint64),
        chunk_episodes=np.array([_EPISODE], np.uint64),
    )
    return InsertRequest.FromString(encode.encode_items(items))


@functools.lru_cache(maxsize=256)
def _item_template(layout: _InlineColumns, sharing: _SharedColumns, table: str) -> _ItemTemplate:
    item = _example(layout, table, 1, sharing).items[0]
    columns = item.flat_trajectory.columns
    for column in columns:
        column.chunk_slices[0].offset = 1  # a zero would be left off the wire
    example = InsertRequest(items=[item]).SerializeToString()
    chunk_keys = iter(_find_all(example, encode.varint(_CHUNK_KEY)))
    return _ItemTemplate(
        np.frombuffer(example, np.uint8)[None],
        key=_find_all(example, encode.varint(_KEY))[0],
        priority=_find_all(example, struct.pack("<d", _PRIORITY))[0],
        chunk_keys=[[next(chunk_keys) for _ in column.chunk_slices] for column in columns],
    )


@functools.lru_cache(maxsize=256)
def _chunk_template(layout: _InlineColumns, size: int) -> _ChunkTemplate:
    chunk = _example(layout, "", size).chunks[0]
    example = InsertRequest(chunks=[chunk]).SerializeToString()
    data_start = example.index(chunk.data.SerializeToString())
    sizes = [size * int(np.prod(shape)) * dtype.itemsize for shape, dtype, _ in layout]
    return _ChunkTemplate(
        np.frombuffer(example, np.uint8)[None],
        key=_find_all(example, encode.varint(_CHUNK_KEY))[0],
        episode=_find_all(example, encode.varint(_EPISODE))[0],
        tensors=value_spans(chunk.data, sizes, data_start),
    )


def value_spans(data: Chunk.Data, sizes: Sequence[int], start: int = 0) -> list[slice]:
    """Where each uncompressed tensor's values lie in the serialised data: at the tensor's end."""
    spans, end = [], start
    for tensor, size in zip(data.tensors, sizes, strict=True):
        end += 1 + len(encode.varint(tensor.ByteSize())) + tensor.ByteSize()
        spans.append(slice(end - size, end))
    return spans


def _find_all(example: bytes, marker: bytes) -> list[slice]:
    return [slice(*match.span()) for match in re.finditer(re.escape(marker), example)]
