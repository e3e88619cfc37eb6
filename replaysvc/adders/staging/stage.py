"""The steps that an adder has taken and its items may still need.

A step is first staged: its values are checked and copied into rows that nothing reads yet. It is
then committed, by replacing the cursor in one assignment. So a call that is refused or interrupted
has either added its whole step or changed nothing, and other threads can read committed rows
without a lock.
"""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from replaysvc.adders.staging.rows import ENV_SHIFT, FIRST_INDEX, StagingRing
from replaysvc.config import limits
from replaysvc.config.items import Row
from replaysvc.steps.calls import ENDED
from replaysvc.trajectories.windows import Flags, Ints

# Strings may be far larger than estimated, so a block also ends after this many bytes of them.
_BLOCK_STRING_BYTES = 8 << 20


class Cursor(NamedTuple):
    """What is committed. The first three are arrays for a vector of environments, and else ints."""

    newest: Any  # the step index of the newest row
    t: Any  # that row's position in its episode, or between episodes `ENDED` or `RESETTING`
    run_start: Any  # the step index of the first row since a reset
    clock: int = 0  # no environment has added more rows than this
    steps: int = 0
    items: int = 0  # completed, and kept to be sent
    dropped: int = 0  # completed, and dropped for lack of room


class NewRows(NamedTuple):
    """What one call has staged."""

    indices: Any  # of the rows that complete items
    rows: Any  # where those are in the ring
    newest: Any  # for the cursor, as is `t`
    t: Any
    steps: int = 0
    items: int = 0
    most_rows: int = 1  # of any one environment. Under same_step autoreset, 2


class Stage:
    """One thread at a time may stage and commit. Others read `cursor` first, and then `ring`."""

    def __init__(self, spec: Row, batch: tuple[int, ...], strict: bool) -> None:
        # Held weakly, or only the cycle collector could free the ring.
        on_strings = functools.partial(Stage._count_strings, weakref.proxy(self))
        self.ring = StagingRing(spec, batch, strict, on_strings=on_strings)
        self.num_envs = math.prod(batch)
        self.cursor = Cursor(FIRST_INDEX - 1, ENDED, FIRST_INDEX)
        if batch:
            first = (np.arange(self.num_envs, dtype=np.int64) << ENV_SHIFT) + FIRST_INDEX
            self.cursor = Cursor(first - 1, np.full(batch, ENDED), first)
        # `reserve` is due when the clock reaches this.
        self.reserved_until = 0
        self._string_bytes = 0  # since old ones were last dropped
        # This many more bytes of strings cannot make an item too large. Then its own are counted.
        self.text_room = limits.MAX_ITEM_BYTES

    def reserve(self, older_rows: int, new_rows: int) -> None:
        """Makes room for `new_rows` an environment, which must not overwrite its `older_rows`."""
        # One call can add two rows, and stage one more.
        if (needed := older_rows + new_rows + 3) > self.ring.capacity:
            self.ring = self.ring.grown(needed, np.atleast_1d(self.cursor.newest))
        if self._string_bytes > _BLOCK_STRING_BYTES:
            self.ring.drop_strings(older_rows + 1, np.atleast_1d(self.cursor.newest))
            self._string_bytes = 0
        self.reserved_until = self.cursor.clock + new_rows

    def _count_strings(self, size: int) -> None:
        self._string_bytes += size
        self.text_room -= size
        if self._string_bytes > _BLOCK_STRING_BYTES:
            self.reserved_until = 0

    def stage_first(self, observation: Any, rows: Any) -> None:
        self.ring.store.observation(observation, rows)
        self.stage_start(rows)

    def stage_start(self, rows: Any) -> None:
        """Makes rows that hold an observation the first of their episodes."""
        ring = self.ring
        ring.t[rows], ring.is_last[rows], ring.completed_at[rows] = 0, False, 0

    def stage(self, step: tuple[Any, ...], rows: Any, next_rows: Any, t: Any, last: Any) -> None:
        """Takes the parts of a `Row`. Its observation goes to `next_rows`, the rest to `rows`."""
        ring = self.ring
        observation, action, reward, discount, extras = step
        store_observation, store_action, store_reward, store_discount, store_extras = ring.store
        store_action(action, rows)
        store_reward(reward, rows)
        store_discount(discount, rows)
        store_extras(extras, rows)
        store_observation(observation, next_rows)
        positions, is_last, completed_at = ring.marks
        positions[next_rows], is_last[next_rows], completed_at[next_rows] = t, last, 0
        is_last[rows] = False  # an interrupted `end_episodes` may have set it

    def commit(self, new: NewRows, is_kept: bool) -> None:
        """Makes the staged rows part of the stage. Their items are to be sent, or dropped."""
        _, _, run_start, clock, steps, kept, dropped = self.cursor
        _, rows, newest, t, new_steps, items, most_rows = new
        clock += most_rows
        if is_kept:
            self.ring.marks[2][rows] = clock
            kept += items
        else:
            dropped += items
        # `Cursor(...)` takes twice as long, and this runs for every step.
        fields = newest, t, run_start, clock, steps + new_steps, kept, dropped
        self.cursor = tuple.__new__(Cursor, fields)

    def end_episodes(self, chosen: Flags | bool = True) -> int:
        """Cuts off the chosen environments' episodes. Returns how many of those had a step."""
        old = self.cursor
        newest, t, run_start = map(np.atleast_1d, old[:3])
        has_steps = chosen & (t > 0)
        self.ring.mark_last(self.ring.rows(newest[has_steps]))
        newest = newest - (chosen & (t == 0))  # a first observation alone is no episode
        run_start = np.where(has_steps, newest + 1, run_start)
        ended = newest, np.where(chosen, ENDED, t), run_start
        self.cursor = Cursor(*(x if self.ring.batch else int(x[0]) for x in ended), *old[3:])  # type: ignore[call-arg,arg-type]
        return int(np.count_nonzero(has_steps))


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
