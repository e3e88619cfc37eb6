"""The recent steps of an adder for item tables, and the count of the items that they complete.

A call is first written to rows that nothing reads yet. It is then committed, by replacing the
cursor in one assignment. So a call that is refused or interrupted has either added its whole step
or changed nothing, and other threads can read committed rows without a lock.

Most calls for one environment need no check here. They are committed by appending them to the
writer's ticks, and `copy_waiting` later copies many of them into the ring at once.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaysvc.adders.staging.item_makers import ItemMaker
from replaysvc.adders.staging.ring import ENV_SHIFT, FIRST_INDEX, StagingRing
from replaysvc.adders.staging.strings import StringBudget
from replaysvc.steps.calls import ENDED, PLAYING
from replaysvc.steps.writer import Events, StepWriter, Tick
from replaysvc.trajectories.windows import Flags, Ints


class EpisodeTooLong(Exception):
    """Its argument flags the environments whose step would pass a table's `max_length`."""


class Cursor(NamedTuple):
    """What is committed. The first three are arrays for a vector of environments, and else ints."""

    newest: Any  # the step index of the newest row
    t: Any  # that row's position in its episode, or `ENDED` between episodes
    run_start: Any  # the step index of the first row since a reset
    clock: int = 0  # no environment has added more rows than this
    items: int = 0  # completed, and kept to be sent
    dropped: int = 0  # completed, and dropped for lack of room


class NewRows(NamedTuple):
    """What one call has written, and is yet to commit."""

    newest: Any  # the cursor's next `newest` and `t`
    t: Any
    items: int = 0
    # The step indices of the rows that complete those items, and their places in the ring.
    indices: Any = None
    rows: Any = None
    lengths: Any = None  # the steps in each episode that ends, if any does
    reward_rows: Any = None  # for a vector: the ring row of each reward, or the row of zeros
    most_rows: int = 1  # the most that one environment adds: 2 if it may end and restart


class Stage:
    """One thread at a time may write and commit. Others read `cursor` first, and then `ring`."""

    def __init__(self, writer: StepWriter, makers: list[ItemMaker]) -> None:
        batch = writer.packer.batch
        self.ring, self.num_envs = StagingRing(writer.layout.row, batch), writer.num_envs
        self.makers = makers
        self.max_rows = min(maker.max_rows for maker in makers)
        self.cursor = Cursor(FIRST_INDEX - 1, ENDED, FIRST_INDEX)
        if batch:
            first = (np.arange(self.num_envs, dtype=np.int64) << ENV_SHIFT) + FIRST_INDEX
            self.cursor = Cursor(first - 1, np.full(batch, ENDED), first)
        # None if a step has no strings.
        self.strings = StringBudget(makers) if writer.has_strings else None
        self._reserved_until = 0  # by the clock
        # `_ticks[0]` is in the ring already. Later ticks wait for `copy_waiting`.
        self._ticks = writer.ticks
        self._lets_calls_wait = not (batch or self.strings)
        # An episode's end counts as this many steps. One that may be too short is always checked.
        self._steps_an_end = max(sys.maxsize if x.min_rows else x.steps_an_end for x in makers)
        self._copying = threading.RLock()  # reentrant, since a signal handler may flush
        self._all = np.ones(batch, bool)

    @property
    def is_full(self) -> bool:
        """Whether `reserve` must be called before the next `write`."""
        has_many_strings = self.strings is not None and self.strings.fill_a_block
        return self.cursor.clock >= self._reserved_until or has_many_strings

    def reserve(self, older_rows: int, new_rows: int) -> None:
        """Makes room for `new_rows` an environment, which must not overwrite its `older_rows`."""
        newest = np.atleast_1d(self.cursor.newest)
        # One call can add two rows, and write one more.
        if (needed := older_rows + new_rows + 3) > self.ring.capacity:
            self.ring = self.ring.grown(needed, newest)
        if self.strings:
            self.strings.free_old(self.ring, older_rows + 1, newest)
        self._reserved_until = self.cursor.clock + new_rows

    def calls_that_may_wait(self, most_items: int) -> tuple[int, int]:
        """How many more calls need no check, and how many of those may end an episode.

        Together, those calls complete at most `most_items` items.
        """
        if not self._lets_calls_wait:
            return 0, 0
        newest, t, run_start, clock, _, _ = self.cursor
        each, run = most_items // len(self.makers), newest - run_start
        steps = min([maker.steps_within(each, t, run) for maker in self.makers])
        to_ring_end = self.ring.capacity - 1 - self.ring.rows(newest)
        calls = min(steps, self._reserved_until - clock, self.max_rows - 1 - t, to_ring_end)
        return calls, (steps - calls) // self._steps_an_end

    def copy_waiting(self) -> None:
        """Brings the ring and the cursor up to date with the ticks. Any thread may call it."""
        if len(self._ticks) == 1:
            return
        with self._copying:
            if not (waiting := self._ticks[1:]):
                return
            # While ticks wait, only the holder of the lock moves the cursor.
            old, size = self.cursor, len(waiting)
            steps, _, events, observations, phases, _ = zip(*waiting, strict=True)
            is_first, is_last = _are_none(steps), ~_are_none(events)
            after = np.arange(1, size + 1)
            t = after - np.maximum.accumulate(np.where(is_first, after, -old.t))
            counts = self._count(t, after + (old.newest - old.run_start), is_last) * ~is_first
            self.ring.write_run(steps, observations, old.newest, t, is_last, counts)
            new = old._replace(
                newest=old.newest + size,
                t=t.item(-1) if phases[-1] == PLAYING else ENDED,
                clock=old.clock + size,
                items=old.items + int(counts.sum()),
            )
            if self.cursor is old:  # skipped if a signal handler copied them meanwhile
                self.cursor, self._ticks[:size] = new, []

    def write(self, tick: Tick) -> NewRows:
        """Copies a first observation or a step into the ring."""
        ring, cursor = self.ring, self.cursor
        if ring.batch:
            return self._write_vector(tick)
        index, t, is_last = cursor.newest + 1, cursor.t + 1, tick.events is not None
        row = ring.rows(index)
        if tick.step is None:
            self._write_first(tick, row)
            return NewRows(index, 0)
        if t >= self.max_rows:
            raise EpisodeTooLong(True)
        ring.write(tick.step, tick.outcome, ring.rows(index - 1), row, t)
        if self.strings:
            self.strings.add_step(tick, ring, index, cursor.run_start)
        count = int(self._count(t, index - cursor.run_start, is_last))
        if is_last:
            ring.mark_last(row)
            return NewRows(index, ENDED, count, index, row, lengths=t)
        return NewRows(index, t, count, index, row)

    def prioritize(self, new: NewRows, encoded: Ints) -> None:
        """Runs the priority functions of single items, on the items that new rows complete."""
        for maker in self.makers:
            if maker.prioritizer.item_function:
                items = maker.items(self.ring, np.atleast_1d(new.indices), self.cursor.run_start)
                maker.prioritize(self.ring, items, encoded)

    def commit(self, tick: Tick, new: NewRows, is_kept: bool) -> None:
        """Makes the new rows part of the stage. Their items are to be sent, or dropped."""
        _, _, run_start, clock, kept, dropped = self.cursor
        clock += new.most_rows
        if is_kept:
            self.ring.completed_at[new.rows] = clock
            kept += new.items
        else:
            dropped += new.items
        cursor = Cursor(new.newest, new.t, run_start, clock, kept, dropped)
        self.cursor, self._ticks[:] = cursor, [tick]

    def cut_episodes(self, tick: Tick, chosen: Any) -> int:
        """Cuts off the chosen environments' episodes. Returns how many of those had a step."""
        old = self.cursor
        newest, t, run_start = map(np.atleast_1d, old[:3])
        has_steps = chosen & (t > 0)
        self.ring.mark_last(self.ring.rows(newest[has_steps]))
        newest = newest - (chosen & (t == 0))  # a first observation alone is no episode
        run_start = np.where(has_steps, newest + 1, run_start)
        ended = newest, np.where(chosen, ENDED, t), run_start
        cursor = Cursor._make([*(x if self.ring.batch else int(x[0]) for x in ended), *old[3:]])
        self.cursor, self._ticks[:] = cursor, [tick]
        return int(np.count_nonzero(has_steps))

    def _write_vector(self, tick: Tick) -> NewRows:
        cursor = self.cursor
        new = NewRows(cursor.newest, cursor.t) if tick.step is None else self._write_steps(tick)
        if tick.step is not None and not tick.events:  # all stepped, and none ended
            return new
        # Episodes start after `add_first`, and after either kind of autoreset.
        if not np.count_nonzero(starts := (tick.phase == PLAYING) & (new.t <= 0)):
            return new
        newest = new.newest + (starts & (new.t < 0))
        self._write_first(tick, np.where(starts, self.ring.rows(newest), self.ring.scrap_row))
        most_rows = 1 if new.lengths is None else 2
        return new._replace(newest=newest, t=np.where(starts, 0, new.t), most_rows=most_rows)

    def _write_steps(self, tick: Tick) -> NewRows:
        ring, cursor = self.ring, self.cursor
        stepped, ends, _ = tick.events or Events()
        newest, t = cursor.newest + stepped, cursor.t + stepped
        if np.count_nonzero(too_long := t >= self.max_rows):
            raise EpisodeTooLong(too_long)
        rows, next_rows = ring.rows(cursor.newest), ring.rows(newest)
        reward_rows = rows
        if stepped is not True:
            rows[~stepped] = next_rows[~stepped] = ring.scrap_row
            reward_rows = np.minimum(rows, ring.zero_row)
        ring.write(tick.step, tick.outcome, rows, next_rows, t)
        if self.strings:
            self.strings.add_step(tick, ring, newest, cursor.run_start)
        counts = self._count(t, newest - cursor.run_start, ends) * (self._all & stepped)
        some, lengths = counts > 0, None
        if ends is not False:
            ring.mark_last(next_rows[ends])
            lengths, t = t[ends], np.where(ends, ENDED, t)
        items = int(counts.sum())
        return NewRows(newest, t, items, newest[some], next_rows[some], lengths, reward_rows)

    def _write_first(self, tick: Tick, rows: Any) -> None:
        self.ring.write(None, tick.observation, rows, rows, 0)
        if self.strings:
            self.strings.add(tick.observation or ())

    def _count(self, t: Any, run: Any, last: Any) -> Any:
        """How many items new rows complete, over all the tables."""
        return sum([maker.count(t, run, last) for maker in self.makers])


def _are_none(values: Sequence[Any]) -> Flags:
    return np.array([value is None for value in values])


def completed_steps(ring: StagingRing, since: Cursor, until: Cursor) -> Ints:
    """The step indices of the rows between two cursors that completed items, oldest first."""
    offsets = np.arange(1, until.clock - since.clock + 1)
    if not ring.batch:
        indices = since.newest + offsets[: max(0, until.newest - since.newest)]
        return indices[ring.completed_at.take(ring.rows(indices)) > 0]  # type: ignore[no-any-return]
    indices = since.newest + offsets[:, None]
    indices = indices[indices <= until.newest]
    times = ring.completed_at.take(ring.rows(indices))
    return indices[np.argsort(times, kind="stable")[np.count_nonzero(times == 0) :]]  # type: ignore[no-any-return]
