"""Items to the bytes of insert requests: the fast encoder.

Where every column is inline and of fixed shape, all items of a table have one byte layout. The
general encoder writes one example with marker values; a request is then a matrix of copies of
that example with the real values assigned over the markers.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.wire import encoding
from replaysvc.wire.encoding import Inline, Items
from replaysvc.wire.generated.reverb_pb2 import Chunk, InsertRequest

_KEY, _CHUNK_KEY, _EPISODE = 0xF1E2D3C4B5A69788, 0xF8E9DACBBCAD9E8F, 0xFDB97531ECA86420
_PRIORITY = -1.2345678912345e-291
# One item's part of a column: its shape and dtype, and whether it is squeezed.
_Layout: TypeAlias = tuple[tuple[tuple[int, ...], np.dtype[Any], bool], ...]


class _ItemTemplate(NamedTuple):
    example: NDArray[np.uint8]
    key: slice
    priority: slice
    chunk_keys: list[slice]
    offsets: list[int]


class _ChunkTemplate(NamedTuple):
    example: NDArray[np.uint8]
    key: slice
    episode: slice
    tensors: list[slice]


def encode_items(items: Items, delta: bool = False) -> list[bytes | memoryview]:
    """Pieces of a request that mean the same as `encoding.encode_items` gives."""
    columns = [c for c in items.columns if isinstance(c, Inline) and c.lengths is None]
    if delta or len(columns) < len(items.columns):
        return [encoding.encode_items(items, delta)]
    layout = tuple((c.values.shape[1:], c.values.dtype, c.squeeze) for c in columns)
    count, sizes = len(items.keys), items.chunk_sizes
    firsts = np.cumsum(sizes) - sizes
    chunk_keys = encoding.long_varints(items.chunk_keys)
    episodes = encoding.long_varints(items.chunk_episodes)
    raw = [np.ascontiguousarray(c.values).reshape(count, -1).view(np.uint8) for c in columns]

    pieces: list[bytes | memoryview] = []
    for size in set(sizes.tolist()):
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

    item = _item_template(layout, items.table)
    matrix = item.example.repeat(count, axis=0)
    matrix[:, item.key] = encoding.long_varints(items.keys)
    matrix[:, item.priority] = items.priorities.astype("<f8")[:, None].view(np.uint8)
    own_chunk_keys = chunk_keys.repeat(sizes, axis=0)
    slots = np.arange(count) - firsts.repeat(sizes)
    for key, offset, (shape, _, _) in zip(item.chunk_keys, item.offsets, layout, strict=True):
        matrix[:, key] = own_chunk_keys
        matrix[:, offset] = slots * shape[0]
    return [*pieces, matrix.data]


def _example(layout: _Layout, table: str, size: int) -> InsertRequest:
    columns = [Inline(np.zeros((size, *shape), dtype), squeeze) for shape, dtype, squeeze in layout]
    items = Items(
        table,
        keys=np.full(size, _KEY, np.uint64),
        priorities=np.full(size, _PRIORITY),
        columns=columns,
        chunk_sizes=np.array([size]),
        chunk_keys=np.array([_CHUNK_KEY], np.uint64),
        chunk_episodes=np.array([_EPISODE], np.uint64),
    )
    return InsertRequest.FromString(encoding.encode_items(items))


@functools.lru_cache(maxsize=256)
def _item_template(layout: _Layout, table: str) -> _ItemTemplate:
    item = _example(layout, table, 1).items[0]
    for column in item.flat_trajectory.columns:
        column.chunk_slices[0].offset = 1  # a zero would be left off the wire
    example = InsertRequest(items=[item]).SerializeToString()
    chunk_keys = _places(example, encoding.varint(_CHUNK_KEY))
    return _ItemTemplate(
        np.frombuffer(example, np.uint8)[None],
        key=_places(example, encoding.varint(_KEY))[0],
        priority=_places(example, struct.pack("<d", _PRIORITY))[0],
        chunk_keys=chunk_keys,
        # The offset's tag and value follow the chunk key.
        offsets=[place.stop + 1 for place in chunk_keys],
    )


@functools.lru_cache(maxsize=256)
def _chunk_template(layout: _Layout, size: int) -> _ChunkTemplate:
    chunk = _example(layout, "", size).chunks[0]
    example = InsertRequest(chunks=[chunk]).SerializeToString()
    data_start = example.index(chunk.data.SerializeToString())
    sizes = [size * int(np.prod(shape)) * dtype.itemsize for shape, dtype, _ in layout]
    return _ChunkTemplate(
        np.frombuffer(example, np.uint8)[None],
        key=_places(example, encoding.varint(_CHUNK_KEY))[0],
        episode=_places(example, encoding.varint(_EPISODE))[0],
        tensors=raw_places(chunk.data, sizes, data_start),
    )


def raw_places(data: Chunk.Data, sizes: Sequence[int], start: int = 0) -> list[slice]:
    """Where the last `size` bytes of each tensor lie in the serialised data."""
    places, end = [], start
    for tensor, size in zip(data.tensors, sizes, strict=True):
        end += 1 + len(encoding.varint(tensor.ByteSize())) + tensor.ByteSize()
        places.append(slice(end - size, end))
    return places


def _places(example: bytes, marker: bytes) -> list[slice]:
    return [slice(*match.span()) for match in re.finditer(re.escape(marker), example)]
