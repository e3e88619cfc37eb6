"""The fast decoder: cached plans of where an item's columns lie in the bytes of its chunks.

Once chunk keys are replaced by stand-ins, all items of one layout have equal trajectories. The
general decoder checks the first of them; for the rest, a look-up finds the plan. Whatever has no
plan is left to the general decoder.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from replaysvc.wire import decoding, encoding, templates
from replaysvc.wire.compressed import Deferred
from replaysvc.wire.decoding import Decoder, Raw
from replaysvc.wire.generated.reverb_pb2 import Chunk, Trajectory

_MAX_PLANS = 4096
_MAX_CHUNKS = 256  # of one item
_Plan = TypeVar("_Plan")
_Cutter = Callable[[bytes], Sequence[bytes]]


class _Literal(NamedTuple):
    """The layout of a chunk whose tensors are all uncompressed."""

    # Cuts out everything but the values, which must be as it was when the layout was first seen.
    framing: _Cutter
    expected_framing: Sequence[bytes]
    values: list[slice]


class _Column(NamedTuple):
    size: int
    # For each slice: which of the item's chunks, and the range of its bytes.
    ranges: list[tuple[int, int, int]]


class Planner:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._keys: list[int] = encoding.Keys().many(_MAX_CHUNKS).tolist()
        self._stand_ins = [encoding.varint(key) for key in self._keys]
        self._literals: dict[int, _Literal] = {}  # by the chunk's size
        self._inline_plans: dict[tuple[bytes, int], tuple[_Cutter, Sequence[bytes], _Cutter]] = {}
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
        items: list[Sequence[Raw]] = []
        end, count = 0, len(keys)
        for trajectory in trajectories:
            start, sources, types = end, [], []
            for stand_in in self._stand_ins:
                if end == count or keys[end] not in trajectory:
                    break
                trajectory = trajectory.replace(keys[end], stand_in)
                source, chunk_type = self._open(chunks[end])
                sources.append(source)
                types.append(chunk_type)
                end += 1
            pattern = (trajectory, *types)
            plan = self._shared_plans.get(pattern) or self._plan_shared(pattern, chunks[start:end])
            if plan is None:
                return None
            columns: list[Raw] = []
            for size, ranges in plan:
                index, first, last = ranges[0]
                if len(ranges) == 1 and type(sources[index]) is bytes:
                    columns.append(sources[index][first:last])
                else:
                    columns.append(Deferred([(sources[i], a, b) for i, a, b in ranges], size))
            items.append(columns)
        return items if end == count else None

    def _open(self, data: bytes) -> tuple[Any, Hashable]:
        """What a chunk's bytes are read from, and its type: None if no plan can use it."""
        literal = self._literals.get(len(data))
        if literal and literal.framing(data) == literal.expected_framing:
            return data, literal.expected_framing
        tensors = Chunk.Data.FromString(data).tensors
        if len(tensors) == 1:
            tensor = tensors[0]
            tensor_type = tensor.dtype, tensor.tensor_shape
            if compressed := decoding.deferrable(*tensor_type, tensor.tensor_content):
                return compressed, tensor_type
        literal = self._literal(data)
        return data, literal and literal.expected_framing

    def _literal(self, data: bytes) -> _Literal | None:
        parsed = Chunk.Data.FromString(data)
        parsed.DiscardUnknownFields()
        sizes = [decoding.literal_size(tensor) for tensor in parsed.tensors]
        if not sizes or None in sizes or parsed.SerializeToString() != data:
            return None
        values = templates.raw_places(parsed, [size or 0 for size in sizes])
        starts = [0, *(place.stop for place in values[:-1])]
        framing = _cutter([slice(a, b.start) for a, b in zip(starts, values, strict=True)])
        return _remember(self._literals, len(data), _Literal(framing, framing(data), values))

    def _plan_inline(
        self, pattern: tuple[bytes, int], data: bytes
    ) -> tuple[_Cutter, Sequence[bytes], _Cutter] | None:
        literal = self._literal(data)
        columns = literal and self._locate(pattern[0], [data])
        if not literal or not columns or any(len(column.ranges) > 1 for column in columns):
            return None
        cutter = _cutter([slice(*column.ranges[0][1:]) for column in columns])
        plan = literal.framing, literal.expected_framing, cutter
        return _remember(self._inline_plans, pattern, plan)

    def _plan_shared(self, pattern: tuple[Any, ...], chunks: list[bytes]) -> list[_Column] | None:
        columns = None if None in pattern else self._locate(pattern[0], chunks)
        return columns and _remember(self._shared_plans, pattern, columns)

    def _locate(self, pattern: bytes, chunks: list[bytes]) -> list[_Column] | None:
        trajectory, keys = Trajectory.FromString(pattern), self._keys[: len(chunks)]
        parsed = [Chunk(data=Chunk.Data.FromString(data)) for data in chunks]
        if not self._decoder.fits(trajectory, dict(zip(keys, parsed, strict=True))):
            return None
        literals = [self._literal(data) for data in chunks]
        columns = []
        for column in trajectory.columns:
            ranges = []
            for part in column.chunk_slices:
                index = keys.index(part.chunk_key)
                tensor, literal = parsed[index].data.tensors[part.index], literals[index]
                row_size = decoding.tensor_layout(tensor.dtype, tensor.tensor_shape).row_size
                first = (
                    literal.values[part.index].start if literal else 0
                ) + part.offset * row_size
                ranges.append((index, first, first + part.length * row_size))
            columns.append(_Column(sum(last - first for _, first, last in ranges), ranges))
        return columns


def _remember(cache: dict[Any, _Plan], key: Hashable, plan: _Plan) -> _Plan:
    if len(cache) >= _MAX_PLANS:
        cache.clear()
    cache[key] = plan
    return plan


def _cutter(places: list[slice]) -> _Cutter:
    if len(places) == 1:
        return lambda data: (data[places[0]],)
    return operator.itemgetter(*places)
