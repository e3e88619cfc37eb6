"""Which steps a view can start at, and the draw among them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.buffer.episode_slots import CLOSED, OPEN
from replaysvc.buffer.ring import Ring
from replaysvc.buffer.sum_tree import SumTree
from replaysvc.trajectories.windows import Flags, Ints

_STEPS_AT_ONCE = 1 << 18


class Needs(NamedTuple):
    """How many steps a view needs from its start: in an open episode, and in an ended one."""

    open_steps: int = 1
    ended_steps: int = 1
    crosses_episodes: bool = False  # if true, the `open_steps` rows may be of several episodes


class Uniform:
    """Draws uniformly among the steps that a view can start at, and keeps a flag for each step."""

    def __init__(self, ring: Ring, needs: Needs) -> None:
        self.revision = ring.revision
        self.count = 0  # of the steps that can be drawn
        self._ring, self._needs = ring, needs
        self._can_start = np.zeros(ring.capacity, bool)
        self._version, self._next_id = -1, 0
        # The ids of the steps whose flags later steps may change.
        self._undecided: Ints = np.zeros(0, np.int64)

    @property
    def can_draw(self) -> bool:
        return self.count > 0

    def refresh(self) -> None:
        """Updates the flags of the steps that are new, or that were still undecided."""
        ring = self._ring
        if self._version == ring.version:
            return
        ids, undecided = self._undecided[self._undecided >= ring.oldest], []
        first = max(self._next_id, ring.oldest)
        for start in range(first, ring.count + (first == ring.count), _STEPS_AT_ONCE):
            ids = np.concatenate([ids, np.arange(start, min(start + _STEPS_AT_ONCE, ring.count))])
            rows = ids % ring.capacity
            can_start, is_undecided = judge(ring, rows, self._needs)
            self._set(rows, can_start)
            undecided.append(ids[is_undecided])
            ids = ids[:0]
        self._undecided = np.concatenate(undecided)
        self._version, self._next_id = ring.version, ring.count

    def note_priorities(self, rows: Ints) -> bool:
        """Notes rows whose priorities will change. False if a new selector would be cheaper."""
        return True

    def draw(self, size: int, random: np.random.Generator) -> tuple[Ints, Any]:
        """The drawn rows, and their probabilities: an array, or one number for all."""
        held = min(self._ring.count, self._ring.capacity)
        if self.count == held:
            return _below(held, size, random), 1 / held
        if size >= self.count:
            rows = np.flatnonzero(self._can_start[:held])
            return rows.take(_below(self.count, size, random)), 1 / self.count
        rows = _below(held, 8 + size * held // self.count, random)
        while len(rows := rows[self._can_start.take(rows)]) < size:
            more = 8 + 2 * (size - len(rows)) * held // self.count
            rows = np.concatenate([rows, _below(held, more, random)])
        return rows[:size], 1 / self.count

    def _set(self, rows: Ints, can_start: Flags) -> None:
        self.count += np.count_nonzero(can_start) - np.count_nonzero(self._can_start.take(rows))
        self._can_start[rows] = can_start


class EveryStep(Uniform):
    """For a one-step view of a ring that has no deleted steps, which needs no flags."""

    def refresh(self) -> None:
        self.count = len(self._ring)


class Prioritized(Uniform):
    """A step's weight is its priority to the exponent, or 0 while the view cannot start there."""

    def __init__(self, ring: Ring, needs: Needs, exponent: float) -> None:
        super().__init__(ring, needs)
        self._exponent, self._tree = exponent, SumTree(ring.capacity)
        self._changed: list[Ints] = []
        self._changes = 0

    @property
    def can_draw(self) -> bool:
        return self._tree.total > 0

    def refresh(self) -> None:
        super().refresh()
        if self._changed:
            assert self._ring.priorities is not None
            rows, self._changed, self._changes = np.concatenate(self._changed), [], 0
            weights = self._ring.priorities.take(rows) ** self._exponent
            self._tree.set(rows, weights * self._can_start.take(rows))

    def note_priorities(self, rows: Ints) -> bool:
        self._changed.append(rows)
        self._changes += len(rows) + 16
        return self._changes < max(self._ring.capacity, _STEPS_AT_ONCE)

    def draw(self, size: int, random: np.random.Generator) -> tuple[Ints, Any]:
        rows = self._tree.draw(size, random)
        return rows, self._tree.weights.take(rows) / self._tree.total

    def _set(self, rows: Ints, can_start: Flags) -> None:
        super()._set(rows, can_start)
        self._changed.append(rows)


def selector_for(ring: Ring, needs: Needs, exponent: float | None) -> Uniform:
    if exponent is not None:
        return Prioritized(ring, needs, exponent)
    return (EveryStep if needs == Needs() and not ring.deleted else Uniform)(ring, needs)


def judge(ring: Ring, rows: Ints, needs: Needs) -> tuple[Flags, Flags]:
    """Whether a view can start at each step, and whether later steps may change that."""
    episodes, slots, left = ring.episodes, ring.episode.take(rows), ring.steps_left(rows)
    is_open = episodes.state.take(slots) == OPEN
    can_start = left >= np.where(is_open, needs.open_steps, needs.ended_steps)
    is_undecided = is_open & ~can_start
    if needs.crosses_episodes:
        # Past its episode's end a window is padded if no other has begun, and else waits for it.
        missing = needs.open_steps - 1 - left.astype(np.int64)
        (steps,) = np.nonzero(can_start & ~is_open & (missing > 0))
        slots, missing = slots[steps], missing[steps]
        while len(steps):
            earlier, slots = slots, ring.episode.take(ring.link.take(slots + ring.capacity))
            is_open = episodes.state[slots] == OPEN
            missing = missing - episodes.length[slots] - ~is_open
            can_start[steps] = ~(is_open & (missing > 0))
            is_awaited = (slots == 0) & (episodes.state[earlier] != CLOSED)
            is_undecided[steps] = ~can_start[steps] | is_awaited
            goes_on = (slots > 0) & ~is_open & (missing > 0)
            steps, slots, missing = steps[goes_on], slots[goes_on], missing[goes_on]
    return can_start, is_undecided


def _below(limit: int, count: int, random: np.random.Generator) -> NDArray[np.int64]:
    """As `random.integers`, which takes three times as long for a batch."""
    return (random.random(count) * float(limit)).astype(np.int64)
