"""Lays items out in Reverb's chunks, and encodes them.

Server memory is mostly overhead for each chunk, while a sample ships every chunk that it touches,
whole. So small columns are inline: inside the item, a few items to a chunk. Large ones are shared:
stored once, in chunks that many items point into.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.sending.shared_columns import SharedColumn
from replaysvc.adders.staging.item_makers import ItemMaker, StagedItems
from replaysvc.adders.staging.ring import ENV_SHIFT, StagingRing
from replaysvc.config import chunk_sizes
from replaysvc.specs.nests import Leaf
from replaysvc.trajectories.builders import Field
from replaysvc.trajectories.windows import Flags, Ints
from replaysvc.wire.codec import encode, encode_fast
from replaysvc.wire.codec.encode import Inline, Shared
from replaysvc.wire.codec.keys import Keys
from replaysvc.wire.inflight import EncodedBlock

# The server's check of a stream's live chunks is quadratic in their number.
_MAX_LIVE_CHUNKS = 4096


class ChunkEncoder:
    """Remembers shared chunks from one block to the next, so that each row is compressed once."""

    def __init__(
        self, ring: StagingRing, makers: Sequence[ItemMaker], salt: int, delta: bool
    ) -> None:
        # An episode's id is the step index of its first row, mixed with the salt.
        self._salt, self._delta, self._keys = salt, delta, Keys()
        self._shared: list[SharedColumn] = []
        self._shared_of: dict[ItemMaker, dict[int, SharedColumn]] = {maker: {} for maker in makers}
        latest: dict[int, SharedColumn] = {}
        # Transitions first: they want the smallest chunks, which sequences can share.
        for maker in sorted(makers, key=lambda maker: maker.period):
            for column, which in maker.builder.fields:
                if column is None or column < 0:
                    continue
                leaf, known = ring.leaves[column], latest.get(column)
                if not (rows := _shared_chunk_rows(leaf, maker, which == "all")):
                    continue
                live_rows = maker.reach * ring.num_envs
                if not known or known.chunk_rows < min(rows, live_rows / _MAX_LIVE_CHUNKS):
                    latest[column] = SharedColumn(column, leaf, rows, self._keys, salt, delta)
                    self._shared.append(latest[column])
                self._shared_of[maker][column] = latest[column]

    def next_block(
        self,
        ring: StagingRing,
        items: Mapping[ItemMaker, tuple[StagedItems, NDArray[np.float64]]],
        oldest_needed: Ints,
        previous: EncodedBlock,
    ) -> EncodedBlock:
        """Encodes items with their priorities. No later block holds rows before `oldest_needed`."""
        pieces, keys = [], {}
        for maker, (spans, priorities) in items.items():
            encodable = self._lay_out(ring, maker, spans, priorities)
            pieces += encode_fast.encode_items(encodable, self._delta)
            keys[maker.table.name] = encodable.keys.tolist()
        chunks = {key: data for each in self._shared for key, data in each.finish_block().items()}
        keep = frozenset(key for each in self._shared for key in each.release(ring, oldest_needed))
        return previous.followed_by(b"".join(pieces), keys, chunks, keep)

    def _lay_out(
        self, ring: StagingRing, maker: ItemMaker, items: StagedItems, priorities: Any
    ) -> encode.Items:
        builder, shared = maker.builder, self._shared_of[maker]
        leaves = maker.leaves(ring, items, skip=shared)
        lengths = items.lead + items.length if builder.width is None else None
        columns: list[Inline | Shared] = []
        for field, leaf in zip(builder.fields, leaves, strict=True):
            if leaf is None:
                columns.append(self._point_into(ring, maker, field, items))
            elif field.rows == "all":
                columns.append(Inline(leaf, False, lengths))
            else:
                columns.append(Inline(leaf[:, None], True))
        sizes = items_in_each_chunk(items.ends_episode, most_items_a_chunk(columns))
        episodes = self._episode_ids(ring, items.start[np.cumsum(sizes) - 1])
        keys, chunk_keys = self._keys.many(len(items.start)), self._keys.many(len(sizes))
        return encode.Items(
            maker.table.name, keys, priorities, columns, sizes, chunk_keys, episodes
        )

    def _point_into(
        self, ring: StagingRing, maker: ItemMaker, field: Field, items: StagedItems
    ) -> Shared:
        assert field.column is not None
        builder, shared = maker.builder, self._shared_of[maker][field.column]
        ends = items.start + items.length
        starts = ends if field.rows == "next" else items.start
        stops = ends if field.rows == "all" else starts + 1
        # A chunk may hold any row that this block needs. A transition needs one more observation.
        envs, limits = (starts >> ENV_SHIFT).tolist(), dict[int, int]()
        has_next = Field(field.column, "next") in builder.fields
        for env, end in zip(envs, (ends + has_next).tolist(), strict=True):
            limits[env] = max(end, limits.get(env, end))
        slices = [
            shared.slices(ring, start, stop, limits[env])
            for env, start, stop in zip(envs, starts.tolist(), stops.tolist(), strict=True)
        ]
        if field.rows == "all":
            before = np.broadcast_to(items.lead, starts.shape)
            # A frame stack is not padded at its end: its reader sees which frames are absent.
            width = 0 if shared.is_stack else builder.width or 0
            after = np.maximum(width - before - items.length, 0)
            value = builder.padding.get(field.column)
            for i in np.flatnonzero(before + after).tolist():
                episode = int(self._episode_ids(ring, starts[i : i + 1])[0])
                slices[i][:0] = shared.padding(int(before[i]), value, episode)
                slices[i] += shared.padding(int(after[i]), value, episode)
        return Shared(slices, squeeze=field.rows != "all" and not shared.is_stack)

    def _episode_ids(self, ring: StagingRing, indices: Ints) -> NDArray[np.uint64]:
        first_rows: Ints = indices - ring.t[ring.rows(indices)]
        return first_rows.astype(np.uint64) ^ np.uint64(self._salt)


def _shared_chunk_rows(leaf: Leaf, maker: ItemMaker, has_time: bool) -> int:
    """The rows in each of a column's shared chunks, or 0 to keep the column inline."""
    reach, period = maker.reach, maker.period
    is_large, size = chunk_sizes.is_large(leaf), max(1, leaf.frame.nbytes)
    if not has_time:
        most = min(chunk_sizes.TRANSITION_CHUNK_ROWS, chunk_sizes.TRANSITION_CHUNK_BYTES // size)
        return max(1, most) if is_large and period == 1 else 0
    if not is_large and size * (reach - 1 - period) <= chunk_sizes.MAX_REPEATED_BYTES:
        return 0
    # Even parts of a period, so that few chunks straddle the start of a window.
    rows = period * math.ceil(16 / period)
    return math.ceil(rows / math.ceil(rows / max(1, chunk_sizes.SEQUENCE_CHUNK_BYTES // size)))


def most_items_a_chunk(columns: Sequence[Inline | Shared]) -> int:
    inline = [column for column in columns if isinstance(column, Inline)]
    if any(column.lengths is not None for column in inline):
        return 1
    size = sum(encode.stored_bytes(column.values) // len(column.values) for column in inline)
    rows = max((column.values.shape[1] for column in inline), default=1)
    return chunk_sizes.inline_items(size, rows)


def items_in_each_chunk(ends_episode: Flags, most: int) -> Ints:
    """Each chunk's item count, at most `most`. Chunks end with episodes, so Reverb counts them."""
    index = np.arange(len(ends_episode))
    starts_run = np.concatenate([[True], ends_episode[:-1]])
    since_start = index - np.maximum.accumulate(index * starts_run)
    return np.diff(index[since_start % most == 0], append=len(index))
