"""Sample responses to records, by a fast path where the data allows and else the general one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from replaysvc.errors import ReplayError
from replaysvc.specs.nests import Nest
from replaysvc.wire import decoding, encoding, templates
from replaysvc.wire.decoding import Decoder, Record, StoredItem
from replaysvc.wire.generated.reverb_pb2 import Chunk, SampleColumns, SampleResponse, Trajectory

_MAX_PLANS = 4096
# After the fast path fails, this many responses skip it: trying costs a second parse.
_RESPONSES_BETWEEN_TRIES = 16


class _Plan(NamedTuple):
    """Where an item's columns lie in the bytes of its one uncompressed chunk."""

    # Everything in the chunk but the values. It must be as it was when the plan was made.
    framing: Callable[[bytes], Sequence[bytes]]
    expected_framing: Sequence[bytes]
    columns: Callable[[bytes], Sequence[bytes]]


class ResponseReader:
    """Reads the responses of one stream, in order."""

    def __init__(self, signature: Nest) -> None:
        self._decoder = Decoder(signature)
        # With this in place of their chunk's key, items of one layout have equal trajectories.
        self._stand_in = encoding.Keys().one()
        self._plans: dict[tuple[bytes, int], _Plan] = {}
        self._skips = 0
        self._parts: list[SampleResponse.Entry] = []

    def read(self, response: bytes) -> Sequence[Record | ReplayError]:
        """Each sample that ends in this response, or the error that names it."""
        try:
            if self._skips or self._parts:
                self._skips = max(0, self._skips - 1)
            elif (records := self.read_fast(response)) is not None:
                return records
            else:
                self._skips = _RESPONSES_BETWEEN_TRIES
            return self.read_general(response)
        except DecodeError as error:
            raise ReplayError(f"a response of {len(response)} bytes is damaged: {error}") from None

    def restart(self) -> None:
        """Forgets a sample that a broken stream left unfinished."""
        self._parts = []

    def read_general(self, response: bytes) -> list[Record | ReplayError]:
        results: list[Record | ReplayError] = []
        for entry in SampleResponse.FromString(response).entries:
            self._parts.append(entry)
            if entry.end_of_sequence:
                info = self._parts[0].info
                chunks = {chunk.chunk_key: chunk for part in self._parts for chunk in part.data}
                self._parts = []
                try:
                    stored = StoredItem(info.item, chunks, info.probability, info.table_size)
                    results.append(self._decoder.decode(stored))
                except ReplayError as error:
                    results.append(error)
        return results

    def read_fast(self, response: bytes) -> list[Record] | None:
        """None unless every sample is whole and in one uncompressed chunk."""
        entries = SampleColumns.FromString(response).entries
        info, item, chunks = entries.info, entries.info.item, entries.data
        fields = (item.key, info.probability, info.table_size, item.priority, item.times_sampled)
        others = (item.flat_trajectory, chunks.chunk_key, chunks.data, entries.end_of_sequence)
        if chunks.delta_encoded or len({len(field) for field in (*fields, *others)}) != 1:
            return None
        if not all(entries.end_of_sequence):
            return None
        chunk_keys = encoding.long_varints(np.array(chunks.chunk_key[:], np.uint64))
        stand_in, plans, columns = encoding.varint(self._stand_in), self._plans, []
        for trajectory, key, data in zip(
            item.flat_trajectory[:],
            chunk_keys.view("V10").ravel().tolist(),
            chunks.data[:],
            strict=True,
        ):
            layout = trajectory.replace(key, stand_in), len(data)
            plan = plans.get(layout) or self._make_plan(layout, data)
            if plan is None or plan.framing(data) != plan.expected_framing:
                return None
            columns.append(plan.columns(data))
        keys, probabilities, sizes, priorities, uses = (field[:] for field in fields)
        return list(zip(keys, probabilities, sizes, priorities, uses, columns, strict=True))

    def _make_plan(self, layout: tuple[bytes, int], data: bytes) -> _Plan | None:
        trajectory, parsed = Trajectory.FromString(layout[0]), Chunk.Data.FromString(data)
        parts = [part for column in trajectory.columns for part in column.chunk_slices]
        if (
            len(parts) != len(trajectory.columns)
            or {part.index for part in parts} != set(range(len(parsed.tensors)))
            or not self._decoder.fits(trajectory, {self._stand_in: Chunk(data=parsed)})
        ):
            return None
        layouts = [decoding.tensor_layout(t.dtype, t.tensor_shape) for t in parsed.tensors]
        sizes = [rows * row_size for _, rows, _, row_size in layouts]
        parsed.DiscardUnknownFields()
        if parsed.SerializeToString() != data or not all(
            tensor.tensor_content.startswith(encoding.literal_prefix(size)) and not dtype.hasobject
            for tensor, size, (dtype, *_) in zip(parsed.tensors, sizes, layouts, strict=True)
        ):
            return None
        values = templates.raw_places(parsed, sizes)
        gaps = zip([0, *(place.stop for place in values)], values, strict=False)
        framing = _cutter([slice(start, place.start) for start, place in gaps])
        places = []
        for part in parts:
            row_size = layouts[part.index][3]
            start = values[part.index].start + part.offset * row_size
            places.append(slice(start, start + part.length * row_size))
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        plan = self._plans[layout] = _Plan(framing, framing(data), _cutter(places))
        return plan


def _cutter(places: list[slice]) -> Callable[[bytes], Sequence[bytes]]:
    if len(places) == 1:
        return lambda data: (data[places[0]],)
    return operator.itemgetter(*places)
