"""What becomes of the steps that no item holds yet, when their episode is cut off."""

from __future__ import annotations

from typing import Any

import numpy as np

from replaysvc.adders.sending.blocks import BlockMaker
from replaysvc.adders.sending.item_makers import Feed, Items
from replaysvc.adders.staging.stage import Cursor, StepBuffer
from replaysvc.errors import log


class Tails:
    def __init__(self, buffer: StepBuffer, feeds: list[Feed], blocks: BlockMaker) -> None:
        self._buffer, self._blocks = buffer, blocks
        self._feeds = [feed for feed in feeds if isinstance(feed, Feed)]
        self._stored_at: Cursor | None = None
        self._warned: set[Feed] = set()

    def note_reset(self, chosen: Any) -> None:
        cursor = self._buffer.cursor
        for feed in self._feeds:
            if np.any(chosen & (cursor.t > 0) & feed.has_tail(cursor)):
                self._warn(feed, "an episode was given up, and its unfinished tail dropped")

    def store(self) -> None:
        """Makes the items that a truncation would add. The adder's complete items must be sent."""
        cursor = self._buffer.cursor
        newest, t, run_start = map(np.atleast_1d, cursor[:3])
        if cursor is self._stored_at:  # by a `close` that timed out
            return
        # A part of an episode is no episode, and a limiter may hold items back for ever.
        feeds = [x for x in self._feeds if not (x.has_whole_episodes or x.table.is_rate_limited)]
        run = newest - run_start
        found: dict[Feed, Items] = {}
        added = (x.count(t, run, True) - x.count(t, run, False) for x in feeds)
        # After a step was refused for its text, the tail is about as large as the refused item.
        if self._buffer.text_room >= 0 and any(np.any(count[t > 0]) for count in added):
            # On a copy, since another thread may be in the middle of an `add`.
            ring = self._buffer.ring.grown(self._buffer.ring.capacity, newest)
            ring.mark_last(ring.rows(newest[t > 0]))
            for feed in feeds:
                items = feed.tail_items(ring, newest[t > 0], run_start)
                if len(items.step):
                    feed.prioritize(ring, items, newest - 1)
                    found[feed] = items
            if found:
                self._blocks.add(ring, found, newest + 1)
        self._stored_at = cursor
        for feed in self._feeds:
            is_stored = np.isin(newest, found[feed].step if feed in found else ())
            if np.any(feed.has_tail(cursor) & ~is_stored):
                self._warn(feed, "the adder closed before its last steps made an item")

    def _warn(self, feed: Feed, problem: str) -> None:
        if feed not in self._warned:
            self._warned.add(feed)
            log.warning("table %r: %s", feed.table.name, problem)
