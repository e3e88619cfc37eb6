"""Turns a buffer's committed steps into blocks, and remembers how far it has come."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from replaysvc.adders.block_priorities import Job
from replaysvc.adders.chunking import BlockEncoder
from replaysvc.adders.feeds import Feed, ItemFeed, Items
from replaysvc.adders.ring import Ring
from replaysvc.adders.segmenting import SegmentFeed
from replaysvc.adders.staged import Cursor, StepBuffer, completed_steps
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.keys import Keys
from replaysvc.wire.inflight import NO_BLOCK


class Progress(NamedTuple):
    """How far the buffer has been encoded. It is replaced whole, so no interrupt can split it."""

    cursor: Cursor
    job: Job  # the last block
    # For each step table: the step index at which each environment's next segment starts.
    next_starts: Mapping[SegmentFeed, Ints]
    dropped_segments: int = 0


class BlockMaker:
    """Any thread may call it. `submit` takes each block, and must ignore one that it has had."""

    def __init__(
        self, buffer: StepBuffer, feeds: list[Feed], delta: bool, submit: Callable[[Job], None]
    ) -> None:
        first = np.atleast_1d(buffer.cursor.newest) + 1
        next_starts = {feed: first for feed in feeds if isinstance(feed, SegmentFeed)}
        self.progress = Progress(buffer.cursor, Job(NO_BLOCK, {}), next_starts)
        self.made_at = 0.0
        self._buffer, self._submit = buffer, submit
        self._item_feeds = [feed for feed in feeds if isinstance(feed, ItemFeed)]
        self._new_encoder = functools.partial(BlockEncoder, buffer.ring, feeds, Keys().one(), delta)
        self._encoder: BlockEncoder | None = None
        # Reentrant, since a signal handler may close the adder.
        self._lock = threading.RLock()

    @property
    def complete_items(self) -> int:
        """All so far, in blocks or not. A segment counts from when it is in one."""
        cursor, job, _, _ = self.progress
        return job.block.total_items + self._buffer.cursor.items - cursor.items

    def waiting_segments(self, table: str) -> int:
        """The full segments that are in no block yet."""
        starts, cursor, ring = self.progress.next_starts, self._buffer.cursor, self._buffer.ring
        feeds = (feed for feed in starts if feed.table.name == table)
        return sum(len(feed.segments(ring, cursor, starts[feed])[0].start) for feed in feeds)

    def rows_to_keep(self) -> int:
        """How many of an environment's newest rows a later item may need."""
        cursor = self._buffer.cursor
        rows = cursor.newest + 1 - self._oldest_needed(cursor, self.progress.next_starts)
        return int(rows.max()) + max((x.older_frames for x in self._buffer.ring.leaves), default=0)

    def make(self, cut_short: bool, drop_segments: bool) -> int:
        """Submits all that is complete, and returns how many items that makes in all."""
        with self._lock:
            before = self.progress
            self._submit(before.job)  # again, in case an interrupt cut the last call short
            cursor, has_more = self._buffer.cursor, True
            while has_more:
                after, has_more = self._advance(before, cursor, cut_short, drop_segments)
                if self.progress is not before:  # a signal handler has made these blocks meanwhile
                    break
                before = self.progress = after
                self._submit(after.job)
            return self.progress.job.block.total_items

    def _advance(
        self, before: Progress, cursor: Cursor, cut_short: bool, drop_segments: bool
    ) -> tuple[Progress, bool]:
        """Makes one block at most. Also tells whether more segments may be ready."""
        ring = self._buffer.ring
        found: dict[Feed, Items] = {}
        if cursor.items > before.cursor.items:
            steps = completed_steps(ring, before.cursor, cursor)
            found = {feed: feed.items(ring, steps, cursor.run_start) for feed in self._item_feeds}
        next_starts, dropped, has_more = {}, before.dropped_segments, False
        for feed, starts in before.next_starts.items():
            most = feed.most_a_block(ring)
            segments, next_starts[feed] = feed.segments(ring, cursor, starts, cut_short, most)
            has_more |= len(segments.start) == most
            if drop_segments:
                dropped += len(segments.start)
            else:
                found[feed] = segments
                feed.count_short(segments, cursor)
        job = before.job
        if found := {feed: items for feed, items in found.items() if len(items.start)}:
            job = self._encode(found, self._oldest_needed(cursor, next_starts), job)
        return Progress(cursor, job, next_starts, dropped), has_more

    def add(self, ring: Ring, found: Mapping[Feed, Items], oldest_needed: Ints) -> None:
        """Submits a block of items from a copy of the ring, whose chunks no other block may use."""
        with self._lock:
            self._encoder = None
            job = self._encode(found, oldest_needed, self.progress.job, ring)
            self._encoder, self.progress = None, self.progress._replace(job=job)
            self._submit(job)

    def _encode(
        self,
        found: Mapping[Feed, Items],
        oldest_needed: Ints,
        previous: Job,
        ring: Ring | None = None,
    ) -> Job:
        ring = ring or self._buffer.ring
        items = {feed: (each, feed.prioritizer.of_items(each.step)) for feed, each in found.items()}
        unprioritized = {
            feed.prioritizer: feed.builder.batch(ring, each.start, each.length, each.lead)
            for feed, each in found.items()
            if feed.prioritizer.block_function
        }
        # Taken out while it works: if that is interrupted, the next block starts a new one.
        encoder, self._encoder = self._encoder or self._new_encoder(), None
        block = encoder.next_block(ring, items, oldest_needed, previous.block)
        self._encoder, self.made_at = encoder, time.monotonic()
        return Job(block, unprioritized)

    def _oldest_needed(self, cursor: Cursor, next_starts: Mapping[SegmentFeed, Ints]) -> Ints:
        """For each environment, the first row that a later item can hold."""
        positions = [np.atleast_1d(field) for field in cursor[:3]]
        of_items = (feed.oldest_needed(*positions) for feed in self._item_feeds)
        return functools.reduce(np.minimum, [*of_items, *next_starts.values()])
