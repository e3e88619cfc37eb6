"""The fast decoder: cached plans of where an item's columns lie in the bytes of its chunks.

Once chunk keys are replaced by stand-ins, all items of one layout have equal trajectories. The
general decoder checks the first of them; for the rest, a look-up finds the plan. Whatever has no
plan is left to the general decoder.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from replaysvc.wire import decoding, encoding
from replaysvc.wire.caches import remember
from replaysvc.wire.compressed import Cut, Deferred
from replaysvc.wire.decoding import Decoder, Raw
from replaysvc.wire.forms import Form, Forms
from replaysvc.wire.generated.reverb_pb2 import Chunk, Trajectory

_MAX_PLANS = 4096
_MAX_CHUNKS = 256  # of one item
_Cutter = Callable[[bytes], Sequence[bytes]]


class _Column(NamedTuple):
    size: int
    cuts: list[Cut]
    # Which of the item's chunks holds it in one uncompressed piece, and where; or None.
    chunk: int
    place: slice | None


class _InlinePlan(NamedTuple):
    framing: Callable[[bytes], Hashable]
    expected_framing: Hashable
    cutter: _Cutter


class Planner:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._keys: list[int] = encoding.Keys().many(_MAX_CHUNKS).tolist()
        self._stand_ins = [encoding.varint(key) for key in self._keys]
        self._forms = Forms()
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
        forms = self._forms.of(chunks)
        if forms is None:
            return None
        sources = [data[form.skipped :] for data, form in zip(chunks, forms, strict=True)]
        kinds = [form.kind for form in forms]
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
                if (plan := self._locate(trajectory, chunks[start:end], forms[start:end])) is None:
                    return None
                remember(self._shared_plans, pattern, plan, _MAX_PLANS)
            own = sources[start:end]
            columns: list[Raw] = []
            for size, cuts, chunk, place in plan:
                columns.append(own[chunk][place] if place else Deferred(own, cuts, size))
            items.append(columns)
        return items if end == count else None

    def _plan_inline(self, pattern: tuple[bytes, int], data: bytes) -> _InlinePlan | None:
        forms = self._forms.of([data])
        if forms is None or not (columns := self._locate(pattern[0], [data], forms)):
            return None
        places = [column.place for column in columns if column.place]
        if len(places) < len(columns):
            return None
        plan = _InlinePlan(forms[0].framing, forms[0].expected_framing, _cutter(places))
        return remember(self._inline_plans, pattern, plan, _MAX_PLANS)

    def _locate(
        self, pattern: bytes, chunks: list[bytes], forms: list[Form]
    ) -> list[_Column] | None:
        trajectory, keys = Trajectory.FromString(pattern), self._keys[: len(chunks)]
        parsed = [Chunk(data=Chunk.Data.FromString(data)) for data in chunks]
        if not self._decoder.fits(trajectory, dict(zip(keys, parsed, strict=True))):
            return None
        columns = []
        for column in trajectory.columns:
            cuts: list[Cut] = []
            for part in column.chunk_slices:
                index = keys.index(part.chunk_key)
                tensor, form = parsed[index].data.tensors[part.index], forms[index]
                row_size = decoding.tensor_layout(tensor.dtype, tensor.tensor_shape).row_size
                first = form.starts[part.index] + part.offset * row_size
                cuts.append((index, form.expanded_size, first, first + part.length * row_size))
            index, expanded_size, first, last = cuts[0]
            place = None if expanded_size or len(cuts) > 1 else slice(first, last)
            columns.append(_Column(sum(cut[3] - cut[2] for cut in cuts), cuts, index, place))
        return columns


def _cutter(places: list[slice]) -> _Cutter:
    if len(places) == 1:
        return lambda data: (data[places[0]],)
    return operator.itemgetter(*places)
