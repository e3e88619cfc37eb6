"""The adder for one environment."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from replaysvc.adders.base import BaseAdder
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Nest
from replaysvc.steps.calls import ENDED, OUTSIDE_AN_EPISODE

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
            if self._first_observations or (recording and recording.phase != ENDED):
                raise SpecError(
                    "add_first came in mid-episode: end it with a LAST step, or reset()"
                )
            self._begin(timestep.observation, True)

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
            if self._origin and self._origin.weights:
                extras = self._origin.stamp(extras)
            step = observation, action, reward, next_timestep.discount, extras
            recording = self._recording
            if self._first_observations:
                recording = self._start_from_step(Row(*step))
            if recording is None:
                raise SpecError(OUTSIDE_AN_EPISODE)
            recording.add(step, bool(step_type == _LAST))

    def reset(self, timeout_ms: int | None = None) -> None:
        """Gives up the episode in progress, if there is one, and counts it.

        Args:
            timeout_ms: If given, also flushes within this time.
        """
        self._abandon(True)
        if timeout_ms is not None:
            self.flush(timeout_ms / 1000)


def _step_type(timestep: Any, call: str) -> Any:
    try:
        return timestep.step_type
    except AttributeError:
        raise SpecError(
            f"{call} got a {type(timestep).__name__}, expected a dm_env.TimeStep: make one with "
            "dm_env.restart, transition or termination, or use replaysvc.gym.record"
        ) from None
