"""The fast decoder: cached plans of where an item's columns lie in the bytes of its chunks.

Once chunk keys are replaced by stand-ins, all items of one layout have equal trajectories. The
general decoder checks the first of them; for the rest, a look-up finds the plan. Whatever has no
plan is left to the general decoder.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from replaysvc.wire.codec import decode, encode, encode_fast
from replaysvc.wire.codec.compression import ByteRange, CompressedColumn
from replaysvc.wire.codec.decode import Decoder, Raw
from replaysvc.wire.generated.reverb_pb2 import Chunk, Trajectory

_MAX_PLANS = 4096
_MAX_CHUNKS = 256  # of one item
_Slicer = Callable[[bytes], Sequence[bytes]]


class _Column(NamedTuple):
    size: int
    ranges: list[ByteRange]
    # Which of the item's chunks holds it in one uncompressed piece, and where; or None.
    chunk: int
    place: slice | None


class _InlinePlan(NamedTuple):
    framing: Callable[[bytes], Hashable]
    expected_framing: Hashable
    slicer: _Slicer


class FastDecoder:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._keys: list[int] = encode.Keys().many(_MAX_CHUNKS).tolist()
        self._stand_ins = [encode.varint(key) for key in self._keys]
        self._formats = _ChunkFormats()
        self._inline_plans: dict[tuple[bytes, int], _InlinePlan] = {}
        self._shared_plans: dict[tuple[Hashable, ...], list[_Column]] = {}

    def inline_items(
        self, trajectories: list[bytes], keys: list[bytes], chunks: list[bytes]
    ) -> list[Sequence[Raw]] | None:
        """Items of one uncompressed chunk each. Keys are varints, and chunks their data."""
        stand_in, plans, items = self._stand_ins[0], self._inline_plans, []
        for trajectory, key, data in zip(trajectories, keys, chunks, strict=True):
            pattern = trajectory.replace(key, stand_in), len(data)
            plan = plans.get(pattern) or self._plan_inline(pattern, data)
            if plan is None or plan[0](data) != plan[1]:
                return None
            items.append(plan[2](data))
        return items

    def shared_items(
        self, trajectories: list[bytes], keys: list[bytes], chunks: list[bytes]
    ) -> list[Sequence[Raw]] | None:
        """Items of several chunks each, which follow each other in the order of their first use."""
        formats = self._formats.of(chunks)
        if formats is None:
            return None
        sources = [
            data[chunk_format.skipped :] for data, chunk_format in zip(chunks, formats, strict=True)
        ]
        kinds = [chunk_format.kind for chunk_format in formats]
        items: list[Sequence[Raw]] = []
        end, count = 0, len(keys)
        for trajectory in trajectories:
            start = end
            for stand_in in self._stand_ins:
                if end == count or keys[end] not in trajectory:
                    break
                trajectory = trajectory.replace(keys[end], stand_in)
                end += 1
            pattern = (trajectory, *kinds[start:end])
            plan = self._shared_plans.get(pattern)
            if plan is None:
                if (
                    plan := self._locate(trajectory, chunks[start:end], formats[start:end])
                ) is None:
                    return None
                remember(self._shared_plans, pattern, plan, _MAX_PLANS)
            own = sources[start:end]
            columns: list[Raw] = []
            for size, ranges, chunk, place in plan:
                columns.append(own[chunk][place] if place else CompressedColumn(own, ranges, size))
            items.append(columns)
        return items if end == count else None

    def _plan_inline(self, pattern: tuple[bytes, int], data: bytes) -> _InlinePlan | None:
        formats = self._formats.of([data])
        if formats is None or not (columns := self._locate(pattern[0], [data], formats)):
            return None
        places = [column.place for column in columns if column.place]
        if len(places) < len(columns):
            return None
        plan = _InlinePlan(formats[0].framing, formats[0].expected_framing, _slicer(places))
        return remember(self._inline_plans, pattern, plan, _MAX_PLANS)

    def _locate(
        self, pattern: bytes, chunks: list[bytes], formats: list[ChunkFormat]
    ) -> list[_Column] | None:
        trajectory, keys = Trajectory.FromString(pattern), self._keys[: len(chunks)]
        parsed = [Chunk(data=Chunk.Data.FromString(data)) for data in chunks]
        if not self._decoder.fits(trajectory, dict(zip(keys, parsed, strict=True))):
            return None
        columns = []
        for column in trajectory.columns:
            ranges: list[ByteRange] = []
            for part in column.chunk_slices:
                index = keys.index(part.chunk_key)
                tensor, chunk_format = parsed[index].data.tensors[part.index], formats[index]
                row_size = decode.tensor_type(tensor.dtype, tensor.tensor_shape).row_size
                first = chunk_format.starts[part.index] + part.offset * row_size
                ranges.append(
                    (index, chunk_format.expanded_size, first, first + part.length * row_size)
                )
            index, expanded_size, first, last = ranges[0]
            place = None if expanded_size or len(ranges) > 1 else slice(first, last)
            columns.append(_Column(sum(cut[3] - cut[2] for cut in ranges), ranges, index, place))
        return columns


def _slicer(places: list[slice]) -> _Slicer:
    if len(places) == 1:
        return lambda data: (data[places[0]],)
    return operator.itemgetter(*places)


# Compressed images come in a few thousand lengths.
_MAX_FORMATS = 8192


class ChunkFormat(NamedTuple):
    """A chunk of uncompressed tensors, or of one compressed tensor."""

    # Cuts out everything but the values, which must be as it was when the format was first seen.
    framing: Callable[[bytes], Hashable]
    expected_framing: Hashable
    # Equal for chunks that one plan can read.
    kind: Hashable
    # Where each tensor's values begin, after `skipped` bytes are dropped and the rest expanded.
    starts: Sequence[int]
    skipped: int = 0
    expanded_size: int = 0  # 0 unless compressed


class _ChunkFormats:
    def __init__(self) -> None:
        self._by_length: dict[int, ChunkFormat] = {}

    def of(self, chunks: list[bytes]) -> list[ChunkFormat] | None:
        """None if one of the chunks is neither."""
        formats = []
        for data in chunks:
            chunk_format = self._by_length.get(len(data))
            if chunk_format is None or chunk_format.framing(data) != chunk_format.expected_framing:
                if (chunk_format := _parse(data)) is None:
                    return None
                remember(self._by_length, len(data), chunk_format, _MAX_FORMATS)
            formats.append(chunk_format)
        return formats


def _parse(data: bytes) -> ChunkFormat | None:
    parsed = Chunk.Data.FromString(data)
    parsed.DiscardUnknownFields()
    if not parsed.tensors or parsed.SerializeToString() != data:
        return None
    if len(parsed.tensors) == 1 and (size := decode.expanded_size(tensor := parsed.tensors[0])):
        skipped = len(data) - len(tensor.tensor_content)
        header = operator.itemgetter(slice(skipped + len(encode.varint(size))))
        return ChunkFormat(
            header, header(data), (tensor.dtype, tensor.tensor_shape), (0,), skipped, size
        )
    sizes = [decode.literal_size(tensor) for tensor in parsed.tensors]
    if None in sizes:
        return None
    values = encode_fast.raw_places(parsed, [size or 0 for size in sizes])
    starts = [place.start for place in values]
    framing = operator.itemgetter(*map(slice, [0, *(place.stop for place in values[:-1])], starts))
    return ChunkFormat(framing, framing(data), framing(data), starts)


_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def remember(cache: dict[_Key, _Value], key: _Key, value: _Value, most: int) -> _Value:
    if len(cache) >= most:
        cache.clear()
    cache[key] = value
    return value
