"""Decides how items are laid out in chunks, and packs them into blocks for the writer.

Server memory is mostly overhead for each chunk, while a sample ships every chunk that it touches,
whole. So small columns travel inside the item, a few items to a chunk, and large ones are stored
once on a track.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.buffer import ENV_SHIFT, History
from replaysvc.adders.cutters import Cut, Cutter, Source
from replaysvc.adders.tracks import Track
from replaysvc.config import chunk_sizes
from replaysvc.trajectories.windows import Flags, Ints
from replaysvc.wire.codec import encode_fast
from replaysvc.wire.codec.encode import Inline, Items, Keys, Shared
from replaysvc.wire.inflight import Block

# The server's check of a stream's live chunks is quadratic in their number.
_MAX_LIVE_CHUNKS = 4096


class Packer:
    def __init__(self, history: History, cutters: dict[str, Cutter], delta: bool) -> None:
        self._history, self._cutters, self._delta = history, cutters, delta
        self._keys = Keys()
        self._tracks: list[Track] = []
        self._tracks_of: dict[str, list[Track | None]] = {}
        by_number: dict[int, Track] = {}
        # Transitions first: they want the smallest chunks, which sequences can share.
        for table, cutter in sorted(cutters.items(), key=lambda entry: entry[1].period):
            self._tracks_of[table] = [self._track(cutter, s, by_number) for s in cutter.sources]

    def pack(self, cuts: dict[str, tuple[Cut, NDArray[np.float64]]], newest: Ints) -> Block:
        """One block of each table's items and priorities. `newest` is each environment's place."""
        pieces, keys = [], {}
        for track in self._tracks:
            track.used = set()
        for table, (cut, priorities) in cuts.items():
            items = self._items(table, cut, priorities)
            pieces += encode_fast.encode_items(items, self._delta)
            keys[table] = items.keys.tolist()
        chunks = {key: data for track in self._tracks for key, data in track.used_chunks().items()}
        keep = frozenset(key for track in self._tracks for key in track.release(newest))
        return Block(b"".join(pieces), keys, chunks, keep)

    def _track(self, cutter: Cutter, source: Source, by_number: dict[int, Track]) -> Track | None:
        number = source.number
        if number is None or number < 0:
            return None
        chunk_rows = self._chunk_rows(cutter, source, number)
        if not chunk_rows:
            return None
        track = by_number.get(number)
        if track is None or (
            cutter.reach * self._history.num_envs > _MAX_LIVE_CHUNKS * track.chunk_rows
            and chunk_rows > track.chunk_rows
        ):
            track = by_number[number] = Track(
                self._history, number, chunk_rows, self._keys, self._delta
            )
            self._tracks.append(track)
        track.reach = max(track.reach, cutter.reach)
        track.spans_episodes |= cutter.spans_episodes
        return track

    def _chunk_rows(self, cutter: Cutter, source: Source, number: int) -> int:
        """The rows of a chunk on the column's track, or 0 to keep the column inline."""
        leaf = self._history.leaves[number]
        size, axis = leaf.nbytes, leaf.frame_stack_axis
        is_large = size >= chunk_sizes.LARGE_ROW_BYTES or axis is not None
        size = max(1, size if axis is None else size // leaf.fixed_shape[axis])
        if source.rows != "all":
            most = min(
                chunk_sizes.TRANSITION_CHUNK_ROWS, chunk_sizes.TRANSITION_CHUNK_BYTES // size
            )
            return max(1, most) if is_large and cutter.period == 1 else 0
        if (
            not is_large
            and size * (cutter.reach - 1 - cutter.period) <= chunk_sizes.MAX_REPEATED_BYTES
        ):
            return 0
        # Even parts of a period, so that few chunks straddle the start of a window.
        rows = cutter.period * math.ceil(16 / cutter.period)
        return math.ceil(rows / math.ceil(rows / max(1, chunk_sizes.SEQUENCE_CHUNK_BYTES // size)))

    def _items(self, table: str, cut: Cut, priorities: NDArray[np.float64]) -> Items:
        cutter, tracks = self._cutters[table], self._tracks_of[table]
        values = cutter.columns(cut, [track is None for track in tracks])
        lengths = cut.length if cutter.width is None else None
        columns: list[Inline | Shared] = []
        for source, track, column in zip(cutter.sources, tracks, values, strict=True):
            if track:
                columns.append(self._shared(cutter, source, track, cut))
            elif column is not None and source.rows == "all":
                columns.append(Inline(column, False, lengths))
            elif column is not None:
                columns.append(Inline(column[:, None], True))
        sizes = items_in_each_chunk(cut.ends_episode, items_per_chunk(columns))
        episodes = self._history.episode_ids(cut.start[np.cumsum(sizes) - 1])
        keys, chunk_keys = self._keys.many(len(priorities)), self._keys.many(len(sizes))
        return Items(table, keys, priorities, columns, sizes, chunk_keys, episodes)

    def _shared(self, cutter: Cutter, source: Source, track: Track, cut: Cut) -> Shared:
        starts = cut.start + cut.length if source.rows == "end" else cut.start
        stops = starts + cut.length if source.rows == "all" else starts + 1
        # Observations are known one row further than the rest, up to a transition's end.
        has_ends = Source(source.number, "end") in cutter.sources
        envs = (starts >> ENV_SHIFT).tolist()
        horizons: dict[int, int] = {}
        for env, stop in zip(envs, (cut.start + cut.length + has_ends).tolist(), strict=True):
            horizons[env] = max(stop, horizons.get(env, stop))
        slices = []
        for env, start, stop in zip(envs, starts.tolist(), stops.tolist(), strict=True):
            slices.append(track.slices(start, stop, horizons[env]))
            missing = (cutter.width or 0) - (stop - start)
            # A reader tells a frame stack's padding from the frames that are absent.
            if missing > 0 and source.rows == "all" and not track.is_stack:
                assert source.number is not None
                slices[-1] += track.padding(missing, cutter.padding.get(source.number), start)
        return Shared(slices, squeeze=source.rows != "all" and not track.is_stack)


def items_per_chunk(columns: Sequence[Inline | Shared]) -> int:
    inline = [column for column in columns if isinstance(column, Inline)]
    if any(column.lengths is not None for column in inline):
        return 1
    size = sum(column.values[0].nbytes for column in inline)
    rows = max((column.values.shape[1] for column in inline), default=1)
    limits = (
        chunk_sizes.INLINE_CHUNK_ITEMS,
        chunk_sizes.INLINE_CHUNK_BYTES // max(1, size),
        chunk_sizes.INLINE_CHUNK_ROWS // rows,
    )
    return max(1, min(limits))


def items_in_each_chunk(ends_episode: Flags, most: int) -> Ints:
    """Runs of up to `most` items. One ends with each episode, which Reverb counts by chunk."""
    index = np.arange(len(ends_episode))
    starts_run = np.concatenate([[True], ends_episode[:-1]])
    since_start = index - np.maximum.accumulate(index * starts_run)
    return np.diff(index[since_start % most == 0], append=len(index))
