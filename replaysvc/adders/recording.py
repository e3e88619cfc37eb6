"""An adder that has started: its buffer, its sender, and the rules of its tables for episodes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from replaysvc.adders import tables
from replaysvc.adders.buffer import NewRows, StepBuffer
from replaysvc.adders.feeds import Feed, ItemFeed
from replaysvc.adders.options import Plan
from replaysvc.adders.priorities import Prioritizer
from replaysvc.adders.segmenting import SegmentFeed
from replaysvc.adders.sender import Sender
from replaysvc.config.items import Row
from replaysvc.config.model import Episode, Sequence, Steps
from replaysvc.errors import SpecError
from replaysvc.trajectories.builders import builder_for
from replaysvc.trajectories.windows import Flags, Ints, windowing_of
from replaysvc.wire.priorities import largest_priority
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.tables import refuse_step_table

_MOST_CACHED_COUNTS = 1 << 14


class Recording:
    def __init__(
        self, plan: Plan, targets: list[tables.Target], row: Row, batch: tuple[int, ...]
    ) -> None:
        for target in targets:
            tables.require_fit(target, row, plan.padding_fn is not None)
        feeds = [_feed(plan, target, row) for target in targets]
        self._feeds = [feed for feed in feeds if isinstance(feed, ItemFeed)]
        self.has_item_tables = bool(self._feeds)
        self.label = f"table {', '.join(repr(target.table.name) for target in targets)}"
        self.short_episodes = self.abandoned_episodes = 0
        kinds = {target.table.name: target.kind for target in targets}
        limits = (kind.max_length for kind in kinds.values() if isinstance(kind, Episode))
        self.max_rows = min(limits, default=2**62)
        # A shorter episode gives nothing to a table that takes only whole windows.
        self._fewest_rows = {
            name: kind.length
            for name, kind in kinds.items()
            if isinstance(kind, Sequence) and kind.end_of_episode == "write"
        }
        self._has_item_functions = any(feed.prioritizer.item_function for feed in self._feeds)
        self._can_cache = not any(feed.crosses_episodes for feed in self._feeds)
        # By `t`, what `count` gave in mid-episode. Asking again would be a fifth of an `add`.
        self.cached_counts: dict[int, int] = {}
        self.buffer = StepBuffer(row, batch, plan.options.strict)
        for feed in feeds:
            if feed.table.has_steps and feed.table.max_size < self.buffer.num_envs:
                log.warning(
                    "table %r holds %d segments, fewer than the %d environments, so some steps "
                    "are evicted as they arrive: raise max_size, or lower steps.segment",
                    *(feed.table.name, feed.table.max_size, self.buffer.num_envs),
                )
        self.sender = Sender(self.buffer, feeds, plan)

    def count(self, t: Any, run: Any, last: Any) -> Any:
        """How many items new rows complete, over all the tables."""
        return sum(feed.count(t, run, last) for feed in self._feeds)

    def count_one(self, t: int, run: int, last: bool) -> int:
        count = int(self.count(t, run, last))
        if self._can_cache and not last and t <= _MOST_CACHED_COUNTS:
            self.cached_counts[t] = count
        return count

    def commit(self, new: NewRows) -> None:
        """Commits what is staged, once there is room for the items that it completes."""
        sender = self.sender
        is_kept = new.items > 0 and sender.admit()
        if is_kept and self._has_item_functions:
            self._prioritize(np.atleast_1d(new.indices))
        self.buffer.commit(new, is_kept)
        if sender.is_closed:  # by another thread, whose last flush may have missed this step
            sender.require_open()
        if is_kept or (sender.has_segments and sender.writer.timer_at == math.inf):
            sender.note_commit(new.items)

    def _prioritize(self, steps: Ints) -> None:
        """Runs the priority functions of single items, on the items that staged rows complete."""
        ring, run_start = self.buffer.ring, self.buffer.cursor.run_start
        encoded = np.atleast_1d(self.sender.blocks.progress.cursor.newest)
        for feed in self._feeds:
            if feed.prioritizer.item_function:
                step, start, length, *_ = feed.items(ring, steps, run_start)
                items = feed.builder.each(ring, start, length) if len(step) else []
                feed.prioritizer.stage(step, items, encoded)

    def note_episode_ends(self, t: Any) -> None:
        """Takes the positions of last rows in their episodes."""
        if self._fewest_rows and (short := np.sum(t + 1 < max(self._fewest_rows.values()))):
            if not self.short_episodes:
                for table, rows in self._fewest_rows.items():
                    log.warning("table %r: episodes under %d rows are dropped", table, rows)
            self.short_episodes += int(short)

    def abandon(self, chosen: Flags | bool = True, warn: bool = False) -> None:
        """Gives up the chosen environments' episodes. A step table keeps them, as truncated."""
        if self.has_item_tables and np.any(chosen & (self.buffer.cursor.t >= 0)):
            self.sender.send()
        self.sender.episodes.give_up(chosen)
        if (tails := self.buffer.end_episodes(chosen)) and self.has_item_tables:
            if warn and not self.abandoned_episodes:
                log.warning(
                    "%s: an episode was given up, and its unfinished tail dropped", self.label
                )
            self.abandoned_episodes += tails

    def close(self, timeout: float | None) -> None:
        sender = self.sender
        if not sender.is_closed:
            try:
                sender.is_closed = True  # first, so that no other thread adds behind the flush
                if sender.has_segments:  # their last steps can leave once the episodes have ended
                    self.abandon()
                sender.flush(timeout)
                self.abandon()
            except BaseException:
                sender.is_closed = False
                raise
        sender.stop()

    def too_long(self) -> SpecError:
        return SpecError(
            f"{self.label}: the episode is longer than max_length ({self.max_rows} rows, one more "
            "than its actions) and was dropped; start the next with add_first"
        )


def _feed(plan: Plan, target: tables.Target, row: Row) -> Feed:
    table, kind = target
    largest = functools.partial(largest_priority, plan.shards.connections, table.name)
    prioritizer = Prioritizer(plan.priorities[table.name], table, largest)
    if isinstance(kind, Steps):
        if plan.priorities[table.name] is not None:
            refuse_step_table(table, "priorities")
        return SegmentFeed(table, row, kind, prioritizer)
    return ItemFeed(table, windowing_of(kind), builder_for(row, kind, plan.padding_fn), prioritizer)
