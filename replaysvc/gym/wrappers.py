"""The wrappers that `record` returns. Importing this file imports Gymnasium."""

from __future__ import annotations

from typing import Any

import dm_env
import gymnasium

from replaysvc.errors import SpecError
from replaysvc.gym.timesteps import timestep_from
from replaysvc.specs.nests import Nest


class _Recording:
    """What recording one environment and recording many have in common."""

    env: Any

    def __init__(self, env: Any, adder: Any) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self.adder = adder
        self._extras: Nest = ()
        # False while the adder has not seen the observation that the environment is at.
        self._in_step = False

    def set_extras(self, extras: Nest) -> None:
        """Stores `extras`, such as a log-probability, with the next step and only that one."""
        self._extras = extras

    def close(self, **options: Any) -> None:
        try:
            self.adder.close()
        finally:
            self.env.close(**options)

    def _begin_step(self) -> Nest:
        """Returns the step's extras. A step that then fails must not be bridged in silence."""
        if not self._in_step:
            raise SpecError(
                "call reset() first: no episode has started, or the last step was not recorded"
            )
        extras, self._extras, self._in_step = self._extras, (), False
        return extras


class Recorder(_Recording, gymnasium.Wrapper):  # type: ignore[misc]
    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._in_step = False
        self.adder.reset()
        observation, info = self.env.reset(seed=seed, options=options)
        self.adder.add_first(dm_env.restart(observation))
        self._in_step = True
        return observation, info

    def step(self, action: Any) -> Any:
        extras = self._begin_step()
        outcome = self.env.step(action)
        timestep = timestep_from(*outcome[:4])
        self.adder.add(action, timestep, extras)
        self._in_step = not timestep.last()
        return outcome


class VectorRecorder(_Recording, gymnasium.vector.VectorWrapper):  # type: ignore[misc]
    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        mask = (options or {}).get("reset_mask")
        others_in_step, self._in_step = self._in_step or mask is None or mask.all(), False
        # A copy, since Gymnasium takes the mask out of the options that it is given.
        observations, info = self.env.reset(seed=seed, options=options and dict(options))
        self.adder.reset(mask)
        self.adder.add_first(observations, mask)
        self._in_step = others_in_step
        return observations, info

    def step(self, actions: Any) -> Any:
        extras = self._begin_step()
        outcome = self.env.step(actions)
        self.adder.add(actions, *outcome, extras=extras)
        self._in_step = True
        return outcome
