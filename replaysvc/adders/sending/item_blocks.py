"""Turns a stage's committed steps into blocks, and remembers how far it has come."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from replaysvc.adders.sending.block_priorities import BlockPriorities, PendingBlock
from replaysvc.adders.sending.chunking import ChunkEncoder
from replaysvc.adders.staging.item_makers import ItemMaker, StagedItems
from replaysvc.adders.staging.ring import StagingRing
from replaysvc.adders.staging.stage import Cursor, Stage, completed_steps
from replaysvc.trajectories.windows import Ints
from replaysvc.watching.peek_samples import RecentBlocks
from replaysvc.wire.codec.keys import Keys
from replaysvc.wire.inflight import NO_BLOCK, EncodedBlock


class _Progress(NamedTuple):
    """How far the stage has been encoded. It is replaced whole, so no interrupt can split it."""

    cursor: Cursor
    job: PendingBlock  # the last block


class BlockMaker:
    """Encodes the stage's complete items as blocks for `priorities`. Any thread may call it."""

    def __init__(self, stage: Stage, priorities: BlockPriorities, delta: bool) -> None:
        self.made_at, self.recent = 0.0, RecentBlocks()
        self._progress = _Progress(stage.cursor, PendingBlock(NO_BLOCK, {}))
        self._stage, self._makers, self._priorities = stage, stage.makers, priorities
        self._salt, self._delta = Keys().one(), delta
        self._encoder: ChunkEncoder | None = None
        # Reentrant, since a signal handler may close the adder.
        self._lock = threading.RLock()

    @property
    def complete_items(self) -> int:
        """How many items the stage has completed, whether or not they are in a block yet."""
        cursor, job = self._progress
        return job.block.total_items + self._stage.cursor.items - cursor.items

    @property
    def unsent_items(self) -> int:
        """How many items are complete and in no block yet."""
        return self._stage.cursor.items - self._progress.cursor.items

    @property
    def newest_block(self) -> EncodedBlock:
        return self._progress.job.block

    @property
    def newest_encoded(self) -> Ints:
        """For each environment, the newest row whose items are in a block."""
        return np.array(self._progress.cursor.newest, ndmin=1)

    def rows_to_keep(self) -> int:
        """How many of an environment's newest rows a later item may need."""
        cursor = self._stage.cursor
        rows = cursor.newest + 1 - self._oldest_needed(cursor)
        return int(rows.max()) + max((x.older_frames for x in self._stage.ring.leaves), default=0)

    def make(self) -> int:
        """Submits the complete items as a block. Returns the total of items in all blocks."""
        with self._lock:
            self._stage.copy_waiting()
            before, cursor = self._progress, self._stage.cursor
            self._submit(before.job)  # again, in case an interrupt cut the last call short
            ring, job = self._stage.ring, before.job
            if cursor.items > before.cursor.items:
                steps = completed_steps(ring, before.cursor, cursor)
                found = {
                    maker: maker.items(ring, steps, cursor.run_start) for maker in self._makers
                }
                found = {maker: items for maker, items in found.items() if len(items.start)}
                job = self._encode(ring, found, self._oldest_needed(cursor), job) if found else job
            if self._progress is before:  # skipped if a signal handler made this block meanwhile
                self._progress = _Progress(cursor, job)
                self._submit(job)
            return self._progress.job.block.total_items

    def add(
        self, ring: StagingRing, found: Mapping[ItemMaker, StagedItems], oldest_needed: Ints
    ) -> None:
        """Submits a block of items from a copy of the ring, whose chunks no other block may use."""
        with self._lock:
            self._encoder = None
            job = self._encode(ring, found, oldest_needed, self._progress.job)
            self._encoder, self._progress = None, self._progress._replace(job=job)
            self._submit(job)

    def _submit(self, job: PendingBlock) -> None:
        self._priorities.submit(job)
        self.recent.add(job.block)

    def _encode(
        self,
        ring: StagingRing,
        found: Mapping[ItemMaker, StagedItems],
        oldest_needed: Ints,
        previous: PendingBlock,
    ) -> PendingBlock:
        items = {
            maker: (each, maker.prioritizer.of_items(each.step)) for maker, each in found.items()
        }
        unprioritized = {
            maker.prioritizer: maker.builder.batch(ring, each.start, each.length, each.lead)
            for maker, each in found.items()
            if maker.prioritizer.block_function
        }
        # An interrupt could leave the encoder half updated, so it is kept only on success.
        encoder, self._encoder = self._encoder, None
        encoder = encoder or ChunkEncoder(ring, self._makers, self._salt, self._delta)
        block = encoder.next_block(ring, items, oldest_needed, previous.block)
        self._encoder, self.made_at = encoder, time.monotonic()
        return PendingBlock(block, unprioritized)

    def _oldest_needed(self, cursor: Cursor) -> Ints:
        """For each environment, the first row that a later item can hold."""
        positions = [np.atleast_1d(field) for field in cursor[:3]]
        of_items = (maker.oldest_needed(*positions) for maker in self._makers)
        return functools.reduce(np.minimum, of_items)
