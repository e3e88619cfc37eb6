"""What becomes of the steps that no item holds yet, when their episode is cut off."""

from __future__ import annotations

from typing import Any

import numpy as np

from replaysvc.adders.sending.item_blocks import BlockMaker
from replaysvc.adders.staging.item_makers import ItemMaker, StagedItems
from replaysvc.adders.staging.stage import Cursor, Stage
from replaysvc.errors import log


class Tails:
    def __init__(self, stage: Stage, blocks: BlockMaker) -> None:
        self.short_episodes = 0
        self._stage, self._blocks, self._makers = stage, blocks, stage.makers
        self._min_rows = max(maker.min_rows for maker in stage.makers)
        self._stored_at: Cursor | None = None
        self._warned: set[ItemMaker] = set()

    def note_ends(self, lengths: Any) -> None:
        """Counts the ended episodes that were too short for an item. `lengths` are in steps."""
        if self._min_rows and (short := int(np.count_nonzero(lengths + 1 < self._min_rows))):
            for maker in self._makers:
                if maker.min_rows and not self.short_episodes:
                    name, rows = maker.table.name, maker.min_rows
                    log.warning("table %r: episodes under %d rows are dropped", name, rows)
            self.short_episodes += short

    def note_reset(self, chosen: Any) -> None:
        cursor = self._stage.cursor
        for maker in self._makers:
            if np.any(chosen & (cursor.t > 0) & maker.has_tail(*cursor[:3])):
                self._warn(maker, "an episode was given up, and its unfinished tail dropped")

    def store(self) -> None:
        """Makes the items that a truncation would add. The adder's complete items must be sent."""
        cursor = self._stage.cursor
        newest, t, run_start = map(np.atleast_1d, cursor[:3])
        if cursor is self._stored_at:  # a `close` that timed out has stored them already
            return
        # Skip episode tables, and tables whose limiter could block `close`.
        makers = [x for x in self._makers if not (x.has_whole_episodes or x.table.is_rate_limited)]
        run = newest - run_start
        found: dict[ItemMaker, StagedItems] = {}
        added = (x.count(t, run, True) - x.count(t, run, False) for x in makers)
        # After a step was refused for its text, the tail is about as large as the refused item.
        is_too_large = self._stage.strings and self._stage.strings.has_refused
        if not is_too_large and any(np.any(count[t > 0]) for count in added):
            # Work on a copy of the ring, since another thread may be in the middle of an `add`.
            ring = self._stage.ring.grown(self._stage.ring.capacity, newest)
            ring.mark_last(ring.rows(newest[t > 0]))
            for maker in makers:
                items = maker.tail_items(ring, newest[t > 0], run_start)
                if len(items.step):
                    maker.prioritize(ring, items, newest - 1)
                    found[maker] = items
            if found:
                self._blocks.add(ring, found, newest + 1)
        self._stored_at = cursor
        for maker in self._makers:
            is_stored = np.isin(newest, found[maker].step if maker in found else ())
            if np.any(maker.has_tail(*cursor[:3]) & ~is_stored):
                self._warn(maker, "the adder closed before its last steps made an item")

    def _warn(self, maker: ItemMaker, problem: str) -> None:
        if maker not in self._warned:
            self._warned.add(maker)
            log.warning("table %r: %s", maker.table.name, problem)
