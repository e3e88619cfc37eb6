"""The recent steps of an adder for item tables, and the count of the items that they complete.

A call is first written to rows that nothing reads yet. It is then committed, by replacing the
cursor in one assignment. So a call that is refused or interrupted has either added its whole step
or changed nothing, and other threads can read committed rows without a lock.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from replaysvc.adders.staging.item_makers import ItemMaker
from replaysvc.adders.staging.rows import ENV_SHIFT, FIRST_INDEX, StagingRing
from replaysvc.config import limits
from replaysvc.errors import SpecError
from replaysvc.steps.calls import ENDED, PLAYING
from replaysvc.steps.writer import Events, StepWriter, Tick
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.encode import stored_bytes

# Strings may be far larger than estimated, so a block also ends after this many bytes of them.
_BLOCK_STRING_BYTES = 8 << 20
_MOST_CACHED_COUNTS = 1 << 14


class EpisodeTooLong(Exception):
    """Its argument flags the environments whose step would pass a table's `max_length`."""


class Cursor(NamedTuple):
    """What is committed. The first three are arrays for a vector of environments, and else ints."""

    newest: Any  # the step index of the newest row
    t: Any  # that row's position in its episode, or `ENDED` between episodes
    run_start: Any  # the step index of the first row since a reset
    clock: int = 0  # no environment has added more rows than this
    steps: int = 0
    items: int = 0  # completed, and kept to be sent
    dropped: int = 0  # completed, and dropped for lack of room


class NewRows(NamedTuple):
    """What one call has written, and is yet to commit."""

    newest: Any  # for the cursor, as is `t`
    t: Any
    steps: int = 0
    items: int = 0
    # The step indices of the rows that complete those items, and their places in the ring.
    indices: Any = None
    rows: Any = None
    lengths: Any = None  # of the episodes that end, if any do
    reward_rows: Any = None  # of a vector: where each environment's reward is, or a zero
    most_rows: int = 1  # of any one environment: 2 if an episode may both end and start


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
        # `reserve` is due when the clock reaches this.
        self.reserved_until = 0
        # Items are checked for too much text only once this many more bytes of it have come.
        self.text_room = limits.MAX_ITEM_BYTES
        self._string_bytes = 0  # since old ones were last dropped
        self._has_strings = writer.has_strings
        # The writer checks each call against the one before, so a commit leaves its tick here.
        self._ticks = writer.ticks
        self._all = np.ones(batch, bool)
        # How many items a row completes: by its `t`, or if it is last by `-t`.
        self._counts: dict[int, int] = {}
        self._can_cache = not any(maker.crosses_episodes for maker in makers)
        self._is_plain = not (batch or self._has_strings)

    def reserve(self, older_rows: int, new_rows: int) -> None:
        """Makes room for `new_rows` an environment, which must not overwrite its `older_rows`."""
        # One call can add two rows, and write one more.
        if (needed := older_rows + new_rows + 3) > self.ring.capacity:
            self.ring = self.ring.grown(needed, np.atleast_1d(self.cursor.newest))
        if self._string_bytes > _BLOCK_STRING_BYTES:
            self.ring.drop_strings(older_rows + 1, np.atleast_1d(self.cursor.newest))
            self._string_bytes = 0
        self.reserved_until = self.cursor.clock + new_rows

    def commit_plain_step(self, tick: Tick, most_items: int) -> int | None:
        """`write` and `commit` in half the time, for one environment's step in mid-episode.

        Returns how many items it completes. None, with nothing changed, if the call is of another
        kind, or would bring the count of items to `most_items`.
        """
        newest, t, run_start, clock, steps, items, dropped = self.cursor
        step, outcome, events, _, _, _ = tick
        if events or not step or not self._is_plain or clock >= self.reserved_until:
            return None
        count = self._counts.get(t + 1)
        if count is None or (count and items + count >= most_items):
            return None
        ring = self.ring
        row = (newest + 1) & (ring.capacity - 1)
        ring.write(step, outcome, newest & (ring.capacity - 1), row, t + 1)
        if count:
            ring.marks[2][row] = clock + 1
        fields = newest + 1, t + 1, run_start, clock + 1, steps + 1, items + count, dropped
        # `Cursor(...)` takes twice as long.
        self.cursor, self._ticks[-1] = tuple.__new__(Cursor, fields), tick
        return count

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
        if self._has_strings:
            self._require_room_for_text(tick, index)
        if (count := self._counts.get(key := -t if is_last else t)) is None:
            count = int(self._count(t, index - cursor.run_start, is_last))
            if self._can_cache and t <= _MOST_CACHED_COUNTS:
                self._counts[key] = count
        if is_last:
            ring.mark_last(row)
            return NewRows(index, ENDED, 1, count, index, row, lengths=t)
        return NewRows(index, t, 1, count, index, row)

    def prioritize(self, new: NewRows, encoded: Ints) -> None:
        """Runs the priority functions of single items, on the items that new rows complete."""
        for maker in self.makers:
            if maker.prioritizer.item_function:
                items = maker.items(self.ring, np.atleast_1d(new.indices), self.cursor.run_start)
                maker.prioritize(self.ring, items, encoded)

    def commit(self, tick: Tick, new: NewRows, is_kept: bool) -> None:
        """Makes the new rows part of the stage. Their items are to be sent, or dropped."""
        _, _, run_start, clock, steps, kept, dropped = self.cursor
        clock += new.most_rows
        if is_kept:
            self.ring.completed_at[new.rows] = clock
            kept += new.items
        else:
            dropped += new.items
        cursor = Cursor(new.newest, new.t, run_start, clock, steps + new.steps, kept, dropped)
        self.cursor, self._ticks[-1] = cursor, tick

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
        self.cursor, self._ticks[-1] = cursor, tick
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
        rows, next_rows, steps = ring.rows(cursor.newest), ring.rows(newest), self.num_envs
        reward_rows = rows
        if stepped is not True:
            rows[~stepped] = next_rows[~stepped] = ring.scrap_row
            reward_rows, steps = np.minimum(rows, ring.zero_row), int(np.count_nonzero(stepped))
        ring.write(tick.step, tick.outcome, rows, next_rows, t)
        if self._has_strings:
            self._require_room_for_text(tick, newest)
        counts = self._count(t, newest - cursor.run_start, ends) * (self._all & stepped)
        some, lengths = counts > 0, None
        if ends is not False:
            ring.mark_last(next_rows[ends])
            lengths, t = t[ends], np.where(ends, ENDED, t)
        items = int(counts.sum())
        return NewRows(newest, t, steps, items, newest[some], next_rows[some], lengths, reward_rows)

    def _write_first(self, tick: Tick, rows: Any) -> None:
        self.ring.write(None, tick.observation, rows, rows, 0)
        if self._has_strings:
            self._count_strings(tick.observation or ())

    def _count(self, t: Any, run: Any, last: Any) -> Any:
        """How many items new rows complete, over all the tables."""
        return sum(maker.count(t, run, last) for maker in self.makers)

    def _count_strings(self, packed: Iterable[Any]) -> None:
        size = sum(stored_bytes(leaf) for leaf in packed if type(leaf) is not bytes)
        self._string_bytes += size
        self.text_room -= size
        if self._string_bytes > _BLOCK_STRING_BYTES:
            self.reserved_until = 0

    def _require_room_for_text(self, tick: Tick, newest: Any) -> None:
        """No declaration bounds an item's text. Takes the step indices of the rows just written."""
        assert tick.step is not None and tick.outcome is not None
        self._count_strings([*tick.step[len(tick.outcome) :], *tick.outcome])
        if self.text_room >= 0:
            return
        ring, newest = self.ring, np.atleast_1d(newest)
        t, run = ring.t[ring.rows(newest)], newest - self.cursor.run_start
        earlier = np.zeros_like(newest)
        for maker in self.makers:
            position = run if maker.crosses_episodes else t
            earlier = np.maximum(earlier, np.minimum(position, maker.reach - 1))
        sizes = ring.text_bytes(newest, earlier)
        if sizes.max() > limits.MAX_ITEM_BYTES:
            rows = earlier[sizes.argmax()] + 1
            raise SpecError(
                f"with this step, {rows} rows hold {sizes.max():,} bytes of text, and the limit "
                "for an item is 1 GiB: shorten the texts or the items"
            )
        self.text_room = limits.MAX_ITEM_BYTES - int(sizes.max())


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
