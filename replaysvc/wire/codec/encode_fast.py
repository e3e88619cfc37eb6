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

_KEY, _CHUNK_KEY, _EPISODE = 0xF1E2D3C4B5A69788, 0xF8E9DACBBCAD9E8F, 0xFDB97531ECA86420
_PRIORITY = -1.2345678912345e-291
# One item's part of a column: its shape and dtype, and whether it is squeezed.
_ColumnTypes: TypeAlias = tuple[tuple[tuple[int, ...], np.dtype[Any], bool], ...]
# For each shared column: its place among the columns, its slices, and whether it is squeezed.
_Sharing: TypeAlias = tuple[tuple[int, int, bool], ...]
# Grouping items by their number of slices has a fixed cost, which fewer would not repay.
_FEWEST_SHARING_ITEMS = 24


class _LongSlice(Exception):
    """An offset or a length does not fit the one byte that a template gives it."""


class _ItemTemplate(NamedTuple):
    example: NDArray[np.uint8]
    key: slice
    priority: slice
    # Where each slice's chunk key lies, for each column.
    chunk_keys: list[list[slice]]


class _ChunkTemplate(NamedTuple):
    example: NDArray[np.uint8]
    key: slice
    episode: slice
    tensors: list[slice]


def encode_items(items: Items, delta: bool = False) -> list[bytes | memoryview]:
    """Pieces of a request that mean the same as `encode.encode_items` gives."""
    inline = [column for column in items.columns if isinstance(column, Inline)]
    is_sharing = len(inline) < len(items.columns)
    is_regular = not delta and all(column.lengths is None for column in inline)
    if is_regular and not (is_sharing and len(items.keys) < _FEWEST_SHARING_ITEMS):
        layout = tuple((c.values.shape[1:], c.values.dtype, c.squeeze) for c in inline)
        with contextlib.suppress(_LongSlice):
            if is_sharing:
                return _chunks(items, layout, inline) + _sharing_items(items, layout)
            return [*_chunks(items, layout, inline), _item_matrix(items, layout).data]
    return [encode.encode_items(items, delta)]


def _chunks(items: Items, layout: _ColumnTypes, inline: list[Inline]) -> list[bytes | memoryview]:
    count, sizes = len(items.keys), items.chunk_sizes
    firsts = np.cumsum(sizes) - sizes
    chunk_keys = encode.long_varints(items.chunk_keys)
    episodes = encode.long_varints(items.chunk_episodes)
    raw = [np.ascontiguousarray(c.values).reshape(count, -1).view(np.uint8) for c in inline]
    pieces: list[bytes | memoryview] = []
    for size in set(sizes.tolist()) if inline else ():
        (chosen,) = np.nonzero(sizes == size)
        members = firsts[chosen, None] + np.arange(size)
        chunk = _chunk_template(layout, size)
        matrix = chunk.example.repeat(len(chosen), axis=0)
        matrix[:, chunk.key] = chunk_keys[chosen]
        matrix[:, chunk.episode] = episodes[chosen]
        for place, values in zip(chunk.tensors, raw, strict=True):
            rows = values if len(chosen) * size == count else values.take(members, axis=0)
            matrix[:, place] = rows.reshape(len(chosen), -1)
        pieces.append(matrix.data)
    return pieces


def _sharing_items(items: Items, layout: _ColumnTypes) -> list[bytes | memoryview]:
    """One matrix for the items with each number of slices, and their rows put back in order."""
    shared = {i: column for i, column in enumerate(items.columns) if isinstance(column, Shared)}
    groups = collections.defaultdict(list)
    slice_counts = [map(len, column.slices) for column in shared.values()]
    for member, counts in enumerate(zip(*slice_counts, strict=True)):
        groups[counts].append(member)
    rows = np.empty(len(items.keys), object)
    for counts, members in groups.items():
        sharing = tuple((i, n, shared[i].squeeze) for i, n in zip(shared, counts, strict=True))
        matrix = _item_matrix(items, layout, sharing, members)
        rows[members] = matrix.view(f"V{matrix.shape[1]}").ravel().astype(object)
    return list(rows)


def _item_matrix(
    items: Items, layout: _ColumnTypes, sharing: _Sharing = (), members: Any = slice(None)
) -> NDArray[np.uint8]:
    template, sizes = _item_template(layout, sharing, items.table), items.chunk_sizes
    own_chunk_keys = encode.long_varints(items.chunk_keys).repeat(sizes, axis=0)[members]
    slots = (np.arange(len(items.keys)) - (np.cumsum(sizes) - sizes).repeat(sizes))[members]
    matrix = template.example.repeat(len(slots), axis=0)
    matrix[:, template.key] = encode.long_varints(items.keys[members])
    matrix[:, template.priority] = items.priorities[members].astype("<f8")[:, None].view(np.uint8)
    # A chunk key is followed by the offset's tag and value, and then by the length's.
    for column, keys in zip(items.columns, template.chunk_keys, strict=True):
        if isinstance(column, Inline):
            matrix[:, keys[0]] = own_chunk_keys
            matrix[:, keys[0].stop + 1] = slots * column.values.shape[1]
            continue
        slices = np.array([column.slices[member] for member in members], np.uint64)
        if slices[..., 1:].max() > 0x7F:
            raise _LongSlice
        for key, part in zip(keys, slices.swapaxes(0, 1), strict=True):
            matrix[:, key] = encode.long_varints(part[:, 0])
            matrix[:, [key.stop + 1, key.stop + 3]] = part[:, 1:]
    return matrix


def _example(layout: _ColumnTypes, table: str, size: int, sharing: _Sharing = ()) -> InsertRequest:
    columns: list[Inline | Shared] = [
        Inline(np.zeros((size, *shape), dtype), squeeze) for shape, dtype, squeeze in layout
    ]
    for place, count, squeeze in sharing:
        columns.insert(place, Shared([[(_CHUNK_KEY, 1, 1)] * count] * size, squeeze))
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
def _item_template(layout: _ColumnTypes, sharing: _Sharing, table: str) -> _ItemTemplate:
    item = _example(layout, table, 1, sharing).items[0]
    columns = item.flat_trajectory.columns
    for column in columns:
        column.chunk_slices[0].offset = 1  # a zero would be left off the wire
    example = InsertRequest(items=[item]).SerializeToString()
    chunk_keys = iter(_places(example, encode.varint(_CHUNK_KEY)))
    return _ItemTemplate(
        np.frombuffer(example, np.uint8)[None],
        key=_places(example, encode.varint(_KEY))[0],
        priority=_places(example, struct.pack("<d", _PRIORITY))[0],
        chunk_keys=[[next(chunk_keys) for _ in column.chunk_slices] for column in columns],
    )


@functools.lru_cache(maxsize=256)
def _chunk_template(layout: _ColumnTypes, size: int) -> _ChunkTemplate:
    chunk = _example(layout, "", size).chunks[0]
    example = InsertRequest(chunks=[chunk]).SerializeToString()
    data_start = example.index(chunk.data.SerializeToString())
    sizes = [size * int(np.prod(shape)) * dtype.itemsize for shape, dtype, _ in layout]
    return _ChunkTemplate(
        np.frombuffer(example, np.uint8)[None],
        key=_places(example, encode.varint(_CHUNK_KEY))[0],
        episode=_places(example, encode.varint(_EPISODE))[0],
        tensors=raw_places(chunk.data, sizes, data_start),
    )


def raw_places(data: Chunk.Data, sizes: Sequence[int], start: int = 0) -> list[slice]:
    """Where the last `size` bytes of each tensor lie in the serialised data."""
    places, end = [], start
    for tensor, size in zip(data.tensors, sizes, strict=True):
        end += 1 + len(encode.varint(tensor.ByteSize())) + tensor.ByteSize()
        places.append(slice(end - size, end))
    return places


def _places(example: bytes, marker: bytes) -> list[slice]:
    return [slice(*match.span()) for match in re.finditer(re.escape(marker), example)]
