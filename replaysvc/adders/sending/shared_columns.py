"""Large columns, stored once in compressed chunks that many items point into."""

from __future__ import annotations

import bisect
import collections
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.staging.ring import ENV_SHIFT, StagingRing
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf
from replaysvc.trajectories import frames
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec import encode
from replaysvc.wire.codec.compression import in_parts
from replaysvc.wire.codec.encode import Slice
from replaysvc.wire.codec.keys import Keys


class _Chunk(NamedTuple):
    """Consecutive rows of one environment."""

    start: int  # step indices
    stop: int
    key: int
    # A frame stack stores one frame a row. An episode's first stack also has this many older ones.
    older: int


class SharedColumn:
    """One column's chunks. A row is compressed when the first item that needs it is encoded."""

    def __init__(
        self, column: int, leaf: Leaf, chunk_rows: int, keys: Keys, salt: int, delta: bool
    ) -> None:
        self.chunk_rows = chunk_rows
        self._column, self._leaf, self._keys, self._delta = column, leaf, keys, delta
        self._salt, self._older_frames = salt, leaf.older_frames
        self._chunks: dict[int, list[_Chunk]] = collections.defaultdict(list)  # by environment
        self._encoded: dict[int, bytes] = {}  # by key
        # For the block being built: the keys that its items use, and the chunks that are new.
        self._used: set[int] = set()
        self._new: list[tuple[int, int, NDArray[Any]]] = []
        # Cached results of `slices`, since one transition's next observation is another's first.
        self._slices: dict[tuple[int, int], list[Slice]] = {}

    @property
    def is_stack(self) -> bool:
        return self._leaf.frame_stack_axis is not None

    def slices(self, ring: StagingRing, start: int, stop: int, limit: int) -> list[Slice]:
        """The chunk slices for rows `start` to `stop`. A new chunk may extend to `limit`."""
        if (known := self._slices.get((start, stop))) is None:
            known = self._slices[start, stop] = self._find_slices(ring, start, stop, limit)
        return known.copy()

    def padding(self, count: int, value: NDArray[Any] | None, episode: int) -> list[Slice]:
        """Slices of `count` rows of padding. Those of a frame stack start with a whole stack."""
        if not count:
            return []
        count += self._older_frames
        rows, key = min(count, self.chunk_rows), self._keys.one()
        block = nests.zeros((rows, *self._leaf.frame.fixed_shape), self._leaf.dtype)
        if value is not None:
            block[:] = value
        self._used.add(key)
        self._new.append((key, episode, block))
        return [(key, 0, min(rows, count - done)) for done in range(0, count, rows)]

    def finish_block(self) -> dict[int, bytes]:
        """The chunks that the block's items use, by key. Compresses those that are new."""
        new, used = self._new, self._used
        self._new, self._used, self._slices = [], set(), {}

        def compress(part: range) -> None:
            for key, episode, rows in new[part.start : part.stop]:
                self._encoded[key] = encode.encode_chunk(key, episode, rows, self._delta)

        in_parts(compress, len(new), sum(rows.nbytes for _, _, rows in new))
        return {key: self._encoded[key] for key in used}

    def release(self, ring: StagingRing, oldest_needed: Ints) -> list[int]:
        """Forgets the chunks that no later item can need, and returns the keys of the rest."""
        older = np.clip(ring.t[ring.rows(oldest_needed)], 0, self._older_frames)
        first = (oldest_needed - older).tolist()
        for env, chunks in self._chunks.items():
            chunks[:] = [chunk for chunk in chunks if chunk.stop > first[env]]
        kept = [chunk.key for chunks in self._chunks.values() for chunk in chunks]
        self._encoded = {key: self._encoded[key] for key in kept}
        return kept

    def _find_slices(self, ring: StagingRing, start: int, stop: int, limit: int) -> list[Slice]:
        chunks, skipped = self._chunks[start >> ENV_SHIFT], 0
        if self._older_frames:
            t = ring.t.item(ring.rows(start))
            start -= min(t, self._older_frames)
            skipped = t if t <= self._older_frames else 0
        index = max(0, bisect.bisect_left(chunks, (start + 1,)) - 1)
        slices = []
        while start < stop:
            if index < len(chunks) and chunks[index].stop <= start:
                index += 1
            if index == len(chunks) or chunks[index].start > start:
                gap_end = chunks[index].start if index < len(chunks) else limit
                chunks.insert(index, self._new_chunk(ring, start, min(gap_end, limit)))
            first, end, key, older = chunks[index]
            self._used.add(key)
            end = min(end, stop)
            offset = skipped if start == first else older + start - first
            slices.append((key, offset, older + end - first - offset))
            start, skipped = end, 0
        return slices

    def _new_chunk(self, ring: StagingRing, start: int, limit: int) -> _Chunk:
        """A chunk from `start`. It stays within one episode, as Reverb counts episodes by chunk."""
        first, count = ring.rows(start), min(limit - start, self.chunk_rows)
        t = ring.t.item(first)
        # A slice of the ring needs no copy, but the chunk may wrap around the ring's end.
        rows: Any = slice(first, first + count * ring.num_envs, ring.num_envs)
        if count > 1:
            last = ring.rows(start + count - 1)
            if last < first:
                rows = ring.rows(np.arange(start, start + count))
            if ring.t.item(last) != t + count - 1:
                count = int(np.argmax(ring.t[rows][1:] == 0)) + 1
        values, axis = ring.columns[self._column][rows][:count], self._leaf.frame_stack_axis
        if axis is not None:
            values = frames.new_frames(values, axis + 1, with_older=t == 0)
        key = self._keys.one()
        self._new.append((key, (start - t) ^ self._salt, values))
        return _Chunk(start, start + count, key, self._older_frames if t == 0 else 0)
