"""Turns a stage's committed steps into blocks, and remembers how far it has come."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from replaysvc.adders.sending.block_priorities import PendingBlock
from replaysvc.adders.sending.chunking import BlockEncoder
from replaysvc.adders.staging.item_makers import ItemMaker, Items
from replaysvc.adders.staging.rows import StagingRing
from replaysvc.adders.staging.stage import Cursor, Stage, completed_steps
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.keys import Keys
from replaysvc.wire.inflight import NO_BLOCK


class Progress(NamedTuple):
    """How far the stage has been encoded. It is replaced whole, so no interrupt can split it."""

    cursor: Cursor
    job: PendingBlock  # the last block


class BlockMaker:
    """Any thread may call it. `submit` takes each block, and must ignore one that it has had."""

    def __init__(
        self,
        stage: Stage,
        makers: list[ItemMaker],
        delta: bool,
        submit: Callable[[PendingBlock], None],
    ) -> None:
        self.progress = Progress(stage.cursor, PendingBlock(NO_BLOCK, {}))
        self.made_at = 0.0
        self._stage, self._submit = stage, submit
        self._makers = makers
        self._new_encoder = functools.partial(BlockEncoder, stage.ring, makers, Keys().one(), delta)
        self._encoder: BlockEncoder | None = None
        # Reentrant, since a signal handler may close the adder.
        self._lock = threading.RLock()

    @property
    def complete_items(self) -> int:
        """All so far, in blocks or not."""
        cursor, job = self.progress
        return job.block.total_items + self._stage.cursor.items - cursor.items

    def rows_to_keep(self) -> int:
        """How many of an environment's newest rows a later item may need."""
        cursor = self._stage.cursor
        rows = cursor.newest + 1 - self._oldest_needed(cursor)
        return int(rows.max()) + max((x.older_frames for x in self._stage.ring.leaves), default=0)

    def make(self) -> int:
        """Submits all that is complete, and returns how many items that makes in all."""
        with self._lock:
            before, cursor = self.progress, self._stage.cursor
            self._submit(before.job)  # again, in case an interrupt cut the last call short
            ring, job = self._stage.ring, before.job
            if cursor.items > before.cursor.items:
                steps = completed_steps(ring, before.cursor, cursor)
                found = {
                    maker: maker.items(ring, steps, cursor.run_start) for maker in self._makers
                }
                found = {maker: items for maker, items in found.items() if len(items.start)}
                job = self._encode(ring, found, self._oldest_needed(cursor), job) if found else job
            if self.progress is before:  # or else a signal handler has made this block meanwhile
                self.progress = Progress(cursor, job)
                self._submit(job)
            return self.progress.job.block.total_items

    def add(self, ring: StagingRing, found: Mapping[ItemMaker, Items], oldest_needed: Ints) -> None:
        """Submits a block of items from a copy of the ring, whose chunks no other block may use."""
        with self._lock:
            self._encoder = None
            job = self._encode(ring, found, oldest_needed, self.progress.job)
            self._encoder, self.progress = None, self.progress._replace(job=job)
            self._submit(job)

    def _encode(
        self,
        ring: StagingRing,
        found: Mapping[ItemMaker, Items],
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
        # Taken out while it works: if that is interrupted, the next block starts a new one.
        encoder, self._encoder = self._encoder or self._new_encoder(), None
        block = encoder.next_block(ring, items, oldest_needed, previous.block)
        self._encoder, self.made_at = encoder, time.monotonic()
        return PendingBlock(block, unprioritized)

    def _oldest_needed(self, cursor: Cursor) -> Ints:
        """For each environment, the first row that a later item can hold."""
        positions = [np.atleast_1d(field) for field in cursor[:3]]
        of_items = (maker.oldest_needed(*positions) for maker in self._makers)
        return functools.reduce(np.minimum, of_items)
