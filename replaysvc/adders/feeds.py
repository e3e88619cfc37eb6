"""How the steps in a buffer become the items of one table."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.priorities import Prioritizer
from replaysvc.adders.ring import ENV_SHIFT, Ring
from replaysvc.trajectories.builders import Builder
from replaysvc.trajectories.windows import Flags, Ints, Windowing
from replaysvc.wire.codec.keys import Keys
from replaysvc.wire.tables import TableInfo


class Items(NamedTuple):
    """Items of one table, as runs of a ring's rows."""

    step: Ints  # the step index of the row that completed each
    start: Ints  # a step index
    length: Ints
    ends_episode: Flags
    own_steps: Ints | None = None  # of segments, whose last own step is `step`


class Feed:
    # The most rows that an item usually spans, and the steps between two items.
    reach: int
    period: int
    crosses_episodes: bool

    def __init__(self, table: TableInfo, builder: Builder, prioritizer: Prioritizer) -> None:
        self.table, self.builder, self.prioritizer = table, builder, prioritizer

    def leaves(self, ring: Ring, items: Items, skip: Collection[int]) -> list[Any]:
        leaves: list[Any] = self.builder.leaves(ring, items.start, items.length, skip)
        return leaves

    def keys(self, items: Items, fresh: Keys) -> NDArray[np.uint64]:
        return fresh.many(len(items.start))


class ItemFeed(Feed):
    """For a table of transitions, sequences or episodes, each of which some step completes."""

    def __init__(
        self, table: TableInfo, windowing: Windowing, builder: Builder, prioritizer: Prioritizer
    ) -> None:
        super().__init__(table, builder, prioritizer)
        self._count, self._spans, self._has_tail = windowing[:3]
        self.reach, self.period, self.crosses_episodes = windowing[3:]

    def count(self, t: Any, run: Any, last: Any) -> Any:
        """How many items new rows complete. `run` is their position since the last reset."""
        return self._count(run if self.crosses_episodes else t, last)

    def has_tail(self, t: Any, run: Any) -> Any:
        """Whether episodes that stopped at these rows would leave a step out of their items."""
        return self._has_tail(run if self.crosses_episodes else t)

    def items(self, ring: Ring, steps: Ints, run_start: Any) -> Items:
        """The items that the rows with these step indices completed."""
        rows = ring.rows(steps)
        t, last = ring.t.take(rows), ring.is_last.take(rows)
        if self.crosses_episodes:
            t = steps - np.atleast_1d(run_start)[steps >> ENV_SHIFT]
        step, start, length = self._spans(t, last)
        ends_episode = last[step]
        ends_episode[:-1] &= step[:-1] != step[1:]
        return Items(steps[step], (steps - t)[step] + start, length, ends_episode)

    def oldest_needed(self, newest: Ints, t: Ints, run_start: Ints) -> Ints:
        """For each environment, the first row that a later item can hold."""
        first = run_start if self.crosses_episodes else newest - np.maximum(t, -1)
        return np.maximum(first, newest - self.reach)
