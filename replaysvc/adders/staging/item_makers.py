"""How the steps in a stage become the items of one table."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from replaysvc.adders.staging.priorities import Prioritizer
from replaysvc.adders.staging.ring import ENV_SHIFT, StagingRing
from replaysvc.config.items import Row
from replaysvc.config.kinds import Episode, Kind, Sequence, Steps
from replaysvc.trajectories.builders import PaddingFn, builder_for
from replaysvc.trajectories.windows import Flags, Ints, numbered, windowing_of
from replaysvc.wire.tables import TableInfo


class StagedItems(NamedTuple):
    """Items of one table, as runs of a ring's rows."""

    step: Ints  # the step index of the row that completed each
    start: Ints  # a step index
    length: Ints
    ends_episode: Flags
    lead: Ints  # the rows of padding before `start`


class ItemMaker:
    """Finds and builds the items of one table of transitions, sequences or episodes."""

    def __init__(
        self,
        table: TableInfo,
        kind: Kind,
        row: Row,
        padding_fn: PaddingFn | None,
        prioritizer: Prioritizer,
    ) -> None:
        assert not isinstance(kind, Steps)
        self.table, self.prioritizer = table, prioritizer
        self.builder, windowing = builder_for(row, kind, padding_fn), windowing_of(kind)
        self.has_whole_episodes = isinstance(kind, Episode)
        # An episode with more rows is refused, and one with fewer gives no item.
        self.max_rows = kind.max_length if isinstance(kind, Episode) else 2**62
        self.min_rows = 0
        if isinstance(kind, Sequence) and kind.end_of_episode == "write":
            self.min_rows = kind.length - kind.pad_start
        self._count, self._spans, self._has_tail = windowing[:3]
        self.reach, self._first, self.period, self.crosses_episodes = windowing[3:]
        # An episode's end adds no more items than this many steps in mid-episode would.
        self.steps_an_end = self.reach + 2 * self.period

    def count(self, t: Any, run: Any, last: Any) -> Any:
        """How many items new rows complete. `run` is their position since the last reset."""
        return self._count(run if self.crosses_episodes else t, last)

    def steps_within(self, items: int, t: int, run: int) -> int:
        """The most steps after a row that complete no more than so many items, if none is last."""
        position = run if self.crosses_episodes else t
        earlier = max(0, (position - self._first) // self.period + 1)
        return self._first + (earlier + items) * self.period - 1 - position

    def prioritize(self, ring: StagingRing, items: StagedItems, encoded: Ints) -> None:
        """Runs the per-item priority function. `encoded` is each env's newest row in a block."""
        if self.prioritizer.item_function and len(items.step):
            each = self.builder.each(ring, items.start, items.length, items.lead)
            self.prioritizer.stage(items.step, each, encoded)

    def has_tail(self, newest: Any, t: Any, run_start: Any) -> Any:
        """For each environment, whether it has a step that only a later item would hold."""
        if self.crosses_episodes:  # between episodes, the newest row is complete
            return self._has_tail(newest - run_start + (t < 0))
        return (t > 0) & self._has_tail(t)

    def tail_items(self, ring: StagingRing, steps: Ints, run_start: Any) -> StagedItems:
        """The items that these rows add by being marked as last."""
        items, t = self.items(ring, steps, run_start), ring.t.take(ring.rows(steps))
        run = steps - np.atleast_1d(run_start)[steps >> ENV_SHIFT]
        owner, nth = numbered(self.count(t, run, np.ones(len(steps), bool)))
        is_new = nth >= self.count(t, run, np.zeros(len(steps), bool))[owner]
        return StagedItems._make(each[is_new] for each in items)

    def items(self, ring: StagingRing, steps: Ints, run_start: Any) -> StagedItems:
        """The items that the rows with these step indices completed."""
        rows = ring.rows(steps)
        t, last = ring.t.take(rows), ring.is_last.take(rows)
        if self.crosses_episodes:
            t = steps - np.atleast_1d(run_start)[steps >> ENV_SHIFT]
        step, start, length = self._spans(t, last)
        ends_episode = last[step]
        ends_episode[:-1] &= step[:-1] != step[1:]
        lead = np.maximum(-start, 0)
        first = (steps - t)[step] + start + lead
        return StagedItems(steps[step], first, length - lead, ends_episode, lead=lead)

    def leaves(self, ring: StagingRing, items: StagedItems, skip: Collection[int]) -> list[Any]:
        leaves: list[Any] = self.builder.leaves(ring, items.start, items.length, skip, items.lead)
        return leaves

    def oldest_needed(self, newest: Ints, t: Ints, run_start: Ints) -> Ints:
        """For each environment, the first row that a later item can hold."""
        first = run_start if self.crosses_episodes else newest - np.maximum(t, -1)
        return np.maximum(first, newest - self.reach)
