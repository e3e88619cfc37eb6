"""The fast decoder: slices columns out of serialised chunks, without parsing each item.

Items of one shape differ only in their chunk keys and values. With the keys replaced by
placeholders, their serialised trajectories are equal, and so can look up a cached plan: the byte
ranges of each column. The general decoder checks the item that a plan is made from. A chunk's
framing, which is all of its bytes but the values, must be the same as that item's too.

Whatever has no plan gives None, and is left to the general decoder.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from replaysvc.wire.codec import decode, encode, encode_fast
from replaysvc.wire.codec.compression import ByteRange, CompressedColumn
from replaysvc.wire.codec.decode import Decoder, Raw
from replaysvc.wire.codec.keys import Keys
from replaysvc.wire.generated.reverb_pb2 import Chunk, Trajectory

# From this size on, a view of a column costs less than a copy.
_MIN_VIEW_BYTES = 4096
_MAX_PLANS = 4096
_MAX_CHUNKS_PER_ITEM = 256
# Formats are cached by a chunk's length, and compressed images come in a few thousand lengths.
_MAX_FORMATS = 8192

_Slicer = Callable[[bytes], Sequence[bytes]]
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class _ChunkFormat(NamedTuple):
    """Where the values lie in a chunk of uncompressed tensors, or of one compressed tensor."""

    # Picks out the bytes around the values. A chunk has this format if they are the expected ones.
    framing: Callable[[bytes], Hashable]
    expected_framing: Hashable
    # Equal for chunks that one plan can read.
    kind: Hashable
    # Where each tensor's values begin, once the header is dropped and the rest decompressed.
    starts: Sequence[int]
    header_size: int = 0
    full_size: int = 0  # once decompressed; 0 if it is not compressed


class _Column(NamedTuple):
    """Where one column lies in an item's chunks."""

    size: int
    ranges: list[ByteRange]
    # If it is one uncompressed slice: in which of the chunks, and where. Otherwise `span` is None.
    chunk: int
    span: slice | None


class _InlinePlan(NamedTuple):
    """How to read an item whose columns are all in one uncompressed chunk."""

    framing: Callable[[bytes], Hashable]
    expected_framing: Hashable
    slicer: _Slicer


class FastDecoder:
    """Takes a response's serialised trajectories, chunk keys (as varints) and chunk data."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._keys: list[int] = Keys().many(_MAX_CHUNKS_PER_ITEM).tolist()
        self._placeholders = [encode.varint(key) for key in self._keys]
        self._formats = _FormatCache()
        self._inline_plans: dict[tuple[bytes, int], _InlinePlan] = {}
        self._shared_plans: dict[tuple[Hashable, ...], list[_Column]] = {}

    def inline_items(
        self, trajectories: list[bytes], keys: list[bytes], chunks: list[bytes]
    ) -> list[Sequence[Raw]] | None:
        """The columns of items that have one uncompressed chunk each."""
        placeholder, plans, items = self._placeholders[0], self._inline_plans, []
        for trajectory, key, data in zip(trajectories, keys, chunks, strict=True):
            pattern = trajectory.replace(key, placeholder), len(data)
            plan = plans.get(pattern) or self._plan_inline(pattern, data)
            if plan is None or plan[0](data) != plan[1]:
                return None
            items.append(plan[2](data))
        return items

    def shared_items(
        self, trajectories: list[bytes], keys: list[bytes], chunks: list[bytes]
    ) -> list[Sequence[Raw]] | None:
        """The columns of items that have any number of chunks.

        Chunks come item by item. The first key that an item does not name starts the next item's.
        """
        formats = self._formats.of(chunks)
        if formats is None:
            return None
        sources = [
            data[chunk_format.header_size :]
            for data, chunk_format in zip(chunks, formats, strict=True)
        ]
        kinds = [chunk_format.kind for chunk_format in formats]
        items: list[Sequence[Raw]] = []
        end, count = 0, len(keys)
        for trajectory in trajectories:
            start = end
            for placeholder in self._placeholders:
                if end == count or keys[end] not in trajectory:
                    break
                trajectory = trajectory.replace(keys[end], placeholder)
                end += 1
            pattern = (trajectory, *kinds[start:end])
            plan = self._shared_plans.get(pattern)
            if plan is None:
                if (plan := self._plan(trajectory, chunks[start:end], formats[start:end])) is None:
                    return None
                _cache(self._shared_plans, pattern, plan, _MAX_PLANS)
            own = sources[start:end]
            columns: list[Raw] = []
            for size, ranges, chunk, span in plan:
                columns.append(own[chunk][span] if span else CompressedColumn(own, ranges, size))
            items.append(columns)
        return items if end == count else None

    def _plan_inline(self, pattern: tuple[bytes, int], data: bytes) -> _InlinePlan | None:
        formats = self._formats.of([data])
        if formats is None or not (columns := self._plan(pattern[0], [data], formats)):
            return None
        spans = [column.span for column in columns if column.span]
        if len(spans) < len(columns):
            return None
        plan = _InlinePlan(formats[0].framing, formats[0].expected_framing, _slicer(spans))
        return _cache(self._inline_plans, pattern, plan, _MAX_PLANS)

    def _plan(
        self, pattern: bytes, chunks: list[bytes], formats: list[_ChunkFormat]
    ) -> list[_Column] | None:
        """The plan for a trajectory with placeholder keys. None if `Decoder` refuses the item."""
        trajectory, keys = Trajectory.FromString(pattern), self._keys[: len(chunks)]
        parsed = [Chunk(data=Chunk.Data.FromString(data)) for data in chunks]
        if not self._decoder.fits(trajectory, dict(zip(keys, parsed, strict=True))):
            return None
        columns = []
        for column in trajectory.columns:
            ranges: list[ByteRange] = []
            for chunk_slice in column.chunk_slices:
                index = keys.index(chunk_slice.chunk_key)
                tensor, chunk_format = parsed[index].data.tensors[chunk_slice.index], formats[index]
                row_size = decode.tensor_type(tensor.dtype, tensor.tensor_shape).row_size
                first = chunk_format.starts[chunk_slice.index] + chunk_slice.offset * row_size
                ranges.append(
                    (index, chunk_format.full_size, first, first + chunk_slice.length * row_size)
                )
            index, full_size, first, last = ranges[0]
            span = None if full_size or len(ranges) > 1 else slice(first, last)
            columns.append(_Column(sum(each[3] - each[2] for each in ranges), ranges, index, span))
        return columns


def _slicer(spans: list[slice]) -> _Slicer:
    if len(spans) == 1:
        return lambda data: (data[spans[0]],)
    cut = operator.itemgetter(*spans)
    if max(span.stop - span.start for span in spans) < _MIN_VIEW_BYTES:
        return cut
    return lambda data: cut(memoryview(data))


class _FormatCache:
    def __init__(self) -> None:
        self._by_length: dict[int, _ChunkFormat] = {}

    def of(self, chunks: list[bytes]) -> list[_ChunkFormat] | None:
        """Each chunk's format, or None if one of them has no `_ChunkFormat`."""
        formats = []
        for data in chunks:
            chunk_format = self._by_length.get(len(data))
            if chunk_format is None or chunk_format.framing(data) != chunk_format.expected_framing:
                if (chunk_format := _parse_format(data)) is None:
                    return None
                _cache(self._by_length, len(data), chunk_format, _MAX_FORMATS)
            formats.append(chunk_format)
        return formats


def _parse_format(data: bytes) -> _ChunkFormat | None:
    parsed = Chunk.Data.FromString(data)
    parsed.DiscardUnknownFields()
    if not parsed.tensors or parsed.SerializeToString() != data:
        return None
    if len(parsed.tensors) == 1 and (size := decode.decompressed_size(tensor := parsed.tensors[0])):
        header_size = len(data) - len(tensor.tensor_content)
        header = operator.itemgetter(slice(header_size + len(encode.varint(size))))
        return _ChunkFormat(
            header, header(data), (tensor.dtype, tensor.tensor_shape), (0,), header_size, size
        )
    sizes = [decode.uncompressed_size(tensor) for tensor in parsed.tensors]
    if None in sizes:
        return None
    values = encode_fast.value_spans(parsed, [size or 0 for size in sizes])
    starts = [span.start for span in values]
    framing = operator.itemgetter(*map(slice, [0, *(span.stop for span in values[:-1])], starts))
    return _ChunkFormat(framing, framing(data), framing(data), starts)


def _cache(cache: dict[_Key, _Value], key: _Key, value: _Value, max_size: int) -> _Value:
    """Caches a value. A full cache is emptied, so that a hit costs no more than a dict's."""
    if len(cache) >= max_size:
        cache.clear()
    cache[key] = value
    return value
