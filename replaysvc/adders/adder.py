"""The adder for one environment."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from replaysvc import lifecycle
from replaysvc.adders import tables
from replaysvc.adders.base import BaseAdder
from replaysvc.adders.buffer import ENDED, NewRows
from replaysvc.adders.recording import Recording
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.specs.arguments import checks_keywords
from replaysvc.specs.nests import Nest

if TYPE_CHECKING:
    from dm_env import TimeStep

# dm_env.StepType
_FIRST, _LAST = 0, 2


class Adder(BaseAdder):
    """Records the dm_env time steps of one environment. It copies whatever it is given.

    A call that is refused changes nothing. One that is interrupted has recorded its step or not,
    as `stats().steps` shows. One thread at a time may add; any may flush, close or ask for stats.
    """

    def add_first(self, timestep: TimeStep) -> None:
        """Starts an episode.

        Args:
            timestep: What the environment's `reset` gave.
        """
        self._require_usable()
        with self._in_use:
            if _step_type(timestep, "add_first") != _FIRST:
                raise SpecError("add_first needs an episode's FIRST time step; others go to add")
            recording = self._recording
            if self._held or (recording and recording.buffer.cursor.t != ENDED):
                raise SpecError(
                    "add_first came in mid-episode: end it with a LAST step, or reset()"
                )
            if recording := recording or self._start_if_declared(timestep.observation):
                _begin(recording, timestep.observation)

    def add(self, action: Nest, next_timestep: TimeStep, extras: Nest = ()) -> None:
        """Records one step.

        Args:
            action: What the agent did.
            next_timestep: What the environment's `step` gave for it.
            extras: Whatever else the table declares for each step, such as a log-probability.
        """
        self._require_usable()
        with self._in_use:
            step_type = _step_type(next_timestep, "add")
            if step_type == _FIRST:
                raise SpecError("add got a FIRST time step, which belongs to add_first")
            observation, reward = next_timestep.observation, next_timestep.reward
            if self._origin.weights:
                extras = self._origin.stamp(extras)
            step = observation, action, reward, next_timestep.discount, extras
            recording = self._recording
            if recording is None or recording.buffer.cursor.t == ENDED or self._held:
                recording = self._start_from(Row(*step))
            _add(recording, step, bool(step_type == _LAST))

    @checks_keywords()
    def reset(self, timeout_ms: int | None = None) -> None:
        """Gives up the episode in progress, if there is one, and counts it.

        Args:
            timeout_ms: If given, also flushes within this time.
        """
        if self._in_use.locked():
            self._refuse_second_thread()
        with self._in_use:
            self._held = None
            if self._recording and self._recording.buffer.cursor.t != ENDED:
                lifecycle.refuse_after_fork()
                self._recording.abandon(warn=True)
        if timeout_ms is not None:
            self.flush(timeout_ms / 1000)

    def _start_from(self, step: Row) -> Recording:
        """Where no table is declared, the first step says what a row is."""
        if not self._held:
            raise SpecError("add came outside an episode: call add_first with a FIRST time step")
        spec, observation = self._held
        row = tables.inferred_row(self._targets, spec, step)
        self._try_storing(row, step)
        recording = self._recording or self._start(row)
        if recording.buffer.cursor.t == ENDED:
            _begin(recording, observation)
        self._held = None
        return recording


def _begin(recording: Recording, observation: Nest) -> None:
    buffer = recording.buffer
    if buffer.cursor.clock >= buffer.reserved_until:
        recording.sender.make_room()
    index = buffer.cursor.newest + 1
    row = buffer.ring.rows(index)
    try:
        buffer.stage_first(observation, row)
    except SpecError as error:
        raise SpecError(f"{recording.label}: {error}") from None
    recording.commit(NewRows(index, row, index, 0))


def _add(recording: Recording, step: tuple[Any, ...], last: bool) -> None:
    buffer = recording.buffer
    cursor = buffer.cursor
    index, t = cursor.newest + 1, cursor.t + 1
    if t >= recording.max_rows:
        recording.abandon()
        raise recording.too_long()
    if cursor.clock >= buffer.reserved_until:
        recording.sender.make_room()
    ring = buffer.ring
    wrap = ring.capacity - 1
    row, next_row = (index - 1) & wrap, index & wrap
    try:
        buffer.stage(step, row, next_row, t, last)
        if ring.stacks:
            ring.require_shifted_stacks(row, next_row)
    except SpecError as error:
        raise SpecError(f"{recording.label}: {error}") from None
    if last:
        ring.mark_last(next_row)
    if last or (items := recording.cached_counts.get(t)) is None:
        items = recording.count_one(t, index - cursor.run_start, last)
    fields = index, next_row, index, ENDED if last else t, 1, items, 1
    recording.commit(tuple.__new__(NewRows, fields))  # twice as fast as `NewRows(...)`
    if last:
        recording.note_episode_ends(t)


def _step_type(timestep: Any, call: str) -> Any:
    try:
        return timestep.step_type
    except AttributeError:
        raise SpecError(
            f"{call} got a {type(timestep).__name__}, expected a dm_env.TimeStep: make one with "
            "dm_env.restart, transition or termination, or use replaysvc.gym.record"
        ) from None
