"""A Gymnasium environment in dm_env's terms."""

from __future__ import annotations

from typing import Any

import dm_env
import numpy as np

from replaysvc.gym.spaces import spec_from_space
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest

_ZERO, _ONE = np.float32(0), np.float32(1)


def timestep_from(observation: Any, reward: Any, terminated: Any, truncated: Any) -> Any:
    """Only termination has a discount of zero, and it wins over truncation."""
    step_type = dm_env.StepType.LAST if terminated or truncated else dm_env.StepType.MID
    return dm_env.TimeStep(step_type, reward, _ZERO if terminated else _ONE, observation)


class DmEnvironment(dm_env.Environment):  # type: ignore[misc]
    """Passes observations and rewards on as they come, so that a check sees their own types."""

    def __init__(self, env: Any, seed: int | None = None) -> None:
        self._observation_spec = spec_from_space(env.observation_space, "observation")
        self._action_spec = spec_from_space(env.action_space, "action")
        self._env = env
        self._seed = seed
        self._in_episode = False

    def reset(self) -> Any:
        observation, _ = self._env.reset(seed=self._seed)
        self._seed = None  # Seeding again would repeat the episode.
        self._in_episode = True
        return dm_env.restart(observation)

    def step(self, action: Nest) -> Any:
        if not self._in_episode:
            return self.reset()
        # Tabular environments look their actions up, and an array does not hash.
        action = nests.map_leaves(lambda leaf: np.asarray(leaf)[()], action)
        timestep = timestep_from(*self._env.step(action)[:4])
        self._in_episode = not timestep.last()
        return timestep

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def reward_spec(self) -> Nest:
        return dm_env.specs.Array((), np.float32)

    def discount_spec(self) -> Nest:
        return dm_env.specs.BoundedArray((), np.float32, 0, 1)

    def close(self) -> None:
        self._env.close()
