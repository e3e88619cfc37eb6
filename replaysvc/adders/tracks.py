"""Large columns, stored once in compressed chunks that many items point into."""

from __future__ import annotations

import bisect
import collections
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.buffer import ENV_SHIFT, History
from replaysvc.trajectories import frames
from replaysvc.wire.codec import encode
from replaysvc.wire.codec.compression import in_parts
from replaysvc.wire.codec.encode import Keys, Slice


class _Segment(NamedTuple):
    """A chunk of consecutive rows of one episode."""

    start: int  # places
    stop: int
    key: int
    # A frame stack stores one frame a row, after the older frames of an episode's first stack.
    lead: int


class Track:
    """One column's chunks. A row is compressed when the first item that needs it is cut."""

    def __init__(
        self, history: History, number: int, chunk_rows: int, keys: Keys, delta: bool
    ) -> None:
        self.chunk_rows = chunk_rows
        # How far behind an environment's newest row a later item may start.
        self.reach = 0
        self.spans_episodes = False
        # The keys of the chunks that the items of the block being built point into.
        self.used: set[int] = set()
        self._chunks: dict[int, bytes] = {}
        # The key, the episode and the rows of each chunk that is yet to be compressed.
        self._raw: list[tuple[int, int, NDArray[Any]]] = []
        self._history, self._number, self._keys, self._delta = history, number, keys, delta
        self._leaf = history.leaves[number]
        self._axis = self._leaf.frame_stack_axis
        self.older_frames = 0 if self._axis is None else self._leaf.fixed_shape[self._axis] - 1
        self.is_stack = self._axis is not None
        self._segments: dict[int, list[_Segment]] = collections.defaultdict(list)

    def slices(self, start: int, stop: int, horizon: int) -> list[Slice]:
        """Points at the rows from `start` to `stop`. A new chunk may run on to `horizon`."""
        history, segments = self._history, self._segments[start >> ENV_SHIFT]
        skipped = 0
        if self.older_frames:
            t = history.t.item(history.rows(start))
            start -= min(t, self.older_frames)
            skipped = t if t <= self.older_frames else 0
        index = max(0, bisect.bisect_left(segments, (start + 1,)) - 1)
        slices = []
        while start < stop:
            if index < len(segments) and segments[index].stop <= start:
                index += 1
            if index == len(segments) or segments[index].start > start:
                limit = segments[index].start if index < len(segments) else horizon
                segments.insert(index, self._store(start, min(limit, horizon)))
            first, end, key, lead = segments[index]
            self.used.add(key)
            end = min(end, stop)
            offset = skipped if start == first else lead + start - first
            slices.append((key, offset, lead + end - first - offset))
            start, skipped = end, 0
        return slices

    def padding(self, count: int, value: NDArray[Any] | None, place: int) -> list[Slice]:
        """Slices of `count` rows of padding for the item at a place."""
        rows = min(count, self.chunk_rows)
        block = np.zeros((rows, *self._leaf.fixed_shape), self._leaf.dtype)
        if value is not None:
            block[:] = value
        key, (episode,) = self._keys.one(), self._history.episode_ids(np.array([place])).tolist()
        self.used.add(key)
        self._raw.append((key, episode, block))
        return [(key, 0, min(rows, count - done)) for done in range(0, count, rows)]

    def used_chunks(self) -> dict[int, bytes]:
        """Compresses those that are new."""
        raw = self._raw

        def compress(part: range) -> None:
            for key, episode, rows in raw[part.start : part.stop]:
                self._chunks[key] = encode.encode_chunk(key, episode, rows, self._delta)

        in_parts(compress, len(raw), sum(rows.nbytes for _, _, rows in raw))
        self._raw = []
        return {key: self._chunks[key] for key in self.used}

    def release(self, newest: NDArray[np.int64]) -> list[int]:
        """Forgets the chunks that no later item can need, and returns the keys of the rest."""
        history = self._history
        at = history.rows(newest)
        behind = np.full_like(newest, self.reach + self.older_frames)
        if not self.spans_episodes:
            behind = np.where(history.is_last[at], -1, np.minimum(behind, history.t[at]))
        oldest_needed = (newest - behind).tolist()
        for env, segments in self._segments.items():
            segments[:] = [segment for segment in segments if segment.stop > oldest_needed[env]]
        kept = [segment.key for segments in self._segments.values() for segment in segments]
        self._chunks = {key: self._chunks[key] for key in kept}
        return kept

    def _store(self, start: int, limit: int) -> _Segment:
        history = self._history
        first, count = history.rows(start), min(limit - start, self.chunk_rows)
        t = history.t.item(first)
        # A slice of the ring needs no copy, but the chunk may wrap around its end.
        at: Any = slice(first, first + count)
        if count > 1:
            last = history.rows(start + count - 1)
            if last < first:
                at = history.rows(np.arange(start, start + count))
            if history.t.item(last) != t + count - 1:
                count = int(np.argmax(history.is_last[at])) + 1
        rows, lead = history.columns[self._number][at][:count], 0
        if self._axis is not None:
            lead = self.older_frames if t == 0 else 0
            rows = frames.new_frames(rows, self._axis + 1, with_older=t == 0)
        key = self._keys.one()
        self._raw.append((key, (start - t) ^ history.episode_salt, rows))
        return _Segment(start, start + count, key, lead)
