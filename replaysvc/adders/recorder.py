"""What single and vector adders share: a history that feeds an outbox."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from replaysvc.adders import tables as targeting
from replaysvc.adders.buffer import History, Row
from replaysvc.adders.cutters import PaddingFn, make_cutter
from replaysvc.adders.options import Options, block_steps
from replaysvc.adders.priorities import Prioritizer, Priority
from replaysvc.adders.sender import Feed, Outbox
from replaysvc.adders.tables import Target
from replaysvc.config.model import Episode, Sequence
from replaysvc.errors import SpecError
from replaysvc.wire.priorities import largest_priority
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.writer import Writer

_KNOWN_COUNTS = 1 << 14


class Plan(NamedTuple):
    """Everything that an adder was told."""

    shards: Shards
    priorities: Mapping[str, Priority]  # by table
    options: Options
    home: int
    padding_fn: PaddingFn | None = None
    writer_class: Callable[..., Writer] = Writer


class Recorder:
    def __init__(self, plan: Plan, targets: list[Target], row: Row, batch: tuple[int, ...]) -> None:
        for target in targets:
            targeting.require_fit(target, row, plan.padding_fn is not None)
        history = self.history = History(row, math.prod(batch))
        feeds = [_feed(plan, target, history) for target in targets]
        self.cutters = [feed.cutter for feed in feeds]
        self.steps = self.short_episodes = self.abandoned_episodes = 0
        self.label = f"table {', '.join(repr(target.table.name) for target in targets)}"
        kinds = [target.kind for target in targets]
        self.max_rows = min((k.max_length for k in kinds if isinstance(k, Episode)), default=2**62)
        # Episodes with fewer rows give nothing to a table that writes only whole windows.
        self._fewest_rows = {
            target.table.name: target.kind.length
            for target in targets
            if isinstance(target.kind, Sequence) and target.kind.end_of_episode == "write"
        }
        self._batch, self._strict = batch, plan.options.strict
        self._spans_episodes = any(cutter.spans_episodes for cutter in self.cutters)
        self._reach = max(cutter.reach for cutter in self.cutters)
        self._older_frames = history.most_frames - 1
        self._block_steps = block_steps(plan.options, history.row_bytes, history.num_envs)
        # What `count` gave for rows in mid-episode, by `t`. Asking again is a fifth of an `add`.
        self.known_counts: dict[int, int] = {}
        # Rows that an environment may add before `make_room` is due.
        self.room = 0
        self.stores = self.single_stores = history.stores(batch, self._strict)

        def make_writer(on_alarm: Callable[[], None]) -> Writer:
            tables = [target.table for target in targets]
            follows = "max" in [p for p in plan.priorities.values() if isinstance(p, str)]
            return plan.writer_class(plan.shards, tables, plan.home, on_alarm, follows)

        self.outbox = Outbox(history, feeds, plan.options, plan.shards.timeout, make_writer)

    def make_room(self) -> None:
        """Sends what is finished, so that the ring may overwrite all but what items still need."""
        history, outbox = self.history, self.outbox
        outbox.send()
        so_far = history.t[history.rows(outbox.newest)].max()
        if self._spans_episodes:
            so_far = (outbox.newest - outbox.run_starts).max()
        needed = min(self._reach + self._older_frames, int(so_far) + 1) + self._block_steps + 2
        if needed > history.capacity:
            history.grow(needed, outbox.newest)
            self.stores = history.stores(self._batch, self._strict)
            self.single_stores = history.stores((), self._strict)
        self.room = self._block_steps

    def count(self, t: Any, run: Any, last: Any) -> Any:
        """How many items arriving rows finish, over all the tables."""
        total = 0
        for cutter in self.cutters:
            total += cutter.count(run if cutter.spans_episodes else t, last)
        return total

    def count_one(self, t: int, run: int, last: bool) -> int:
        count = int(self.count(t, run, last))
        if not last and not self._spans_episodes and t <= _KNOWN_COUNTS:
            self.known_counts[t] = count
        return count

    def note_episode_ends(self, t: Any) -> None:
        """Takes the indices of last rows in their episodes."""
        if self._fewest_rows and (short := np.sum(t + 1 < max(self._fewest_rows.values()))):
            if not self.short_episodes:
                for table, rows in self._fewest_rows.items():
                    log.warning("table %r: episodes under %d rows are dropped", table, rows)
            self.short_episodes += int(short)

    def abandon(self, envs: Any, warn: bool) -> None:
        """Gives up the episodes in progress in some environments. Finished items are kept."""
        history, outbox = self.history, self.outbox
        outbox.send()
        rows = history.rows(outbox.newest[envs])
        if tails := np.count_nonzero(history.t[rows] > 0):
            if warn and not self.abandoned_episodes:
                log.warning(
                    "%s: an episode was given up, and its unfinished tail dropped", self.label
                )
            self.abandoned_episodes += int(tails)
        history.is_last[rows] = True
        outbox.run_starts[envs] = outbox.newest[envs] + 1

    def too_long(self) -> SpecError:
        return SpecError(
            f"{self.label}: the episode is longer than max_length ({self.max_rows} rows, one more "
            "than its actions) and was dropped; start the next with add_first"
        )


def _feed(plan: Plan, target: Target, history: History) -> Feed:
    table = target.table
    cutter = make_cutter(history, target.item_spec(history.spec), target.kind, plan.padding_fn)
    largest = functools.partial(largest_priority, plan.shards.connections, table.name)
    return Feed(table, cutter, Prioritizer(plan.priorities[table.name], table, cutter, largest))
