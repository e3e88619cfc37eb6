"""Gymnasium's and PettingZoo's environments behind dm_env's interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import dm_env
import numpy as np

from replaysvc.specs import nests
from replaysvc.specs.nests import Nest
from replaysvc.specs.spaces import spec_from_space

_ZERO, _ONE = np.float32(0), np.float32(1)
_REWARD_SPEC = dm_env.specs.Array((), np.float32)
_DISCOUNT_SPEC = dm_env.specs.BoundedArray((), np.float32, 0, 1)


def timestep_from(observation: Any, reward: Any, terminated: Any, truncated: Any) -> Any:
    """A Gymnasium step as a timestep. The discount is 0 if terminated, even if also truncated."""
    step_type = dm_env.StepType.LAST if terminated or truncated else dm_env.StepType.MID
    return dm_env.TimeStep(step_type, reward, _ZERO if terminated else _ONE, observation)


class DmEnvironment(dm_env.Environment):  # type: ignore[misc]
    """Passes observations and rewards on as they come, so that a check sees their own types."""

    def __init__(self, env: Any, seed: int | None = None) -> None:
        self._observation_spec = spec_from_space(env.observation_space, "observation")
        self._action_spec = spec_from_space(env.action_space, "action")
        self._reward_spec = _reward_spec(env, seed)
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
        timestep = timestep_from(*self._env.step(_with_scalars(action))[:4])
        self._in_episode = not timestep.last()
        return timestep

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def reward_spec(self) -> Nest:
        return self._reward_spec

    def discount_spec(self) -> Nest:
        return _DISCOUNT_SPEC

    def close(self) -> None:
        self._env.close()


class DmParallelEnvironment(dm_env.Environment):  # type: ignore[misc]
    """A PettingZoo parallel environment, with each field a mapping by agent.

    An agent that is not playing keeps its last observation, with a reward and a discount of zero.
    """

    def __init__(self, env: Any, seed: int | None = None) -> None:
        self._env = env
        self._seed = seed
        self._observation_spec = self._specs(env.observation_space, "observation")
        self._action_spec = self._specs(env.action_space, "action")
        self._observations: dict[str, Nest] = {}
        self.absent_agents: set[str] = set()  # those that were not playing in some step
        self._in_episode = False

    def reset(self) -> Any:
        observations, _ = self._env.reset(seed=self._seed)
        self._seed = None  # Seeding again would repeat the episode.
        self._in_episode = True
        # An agent that joins later has no observation yet.
        self._observations = nests.map_leaves(lambda x: x.generate_value(), self._observation_spec)
        return dm_env.restart(self._observe(observations))

    def step(self, action: Nest) -> Any:
        if not self._in_episode:
            return self.reset()
        playing = {agent: _with_scalars(action[str(agent)]) for agent in self._env.agents}
        self.absent_agents |= self._action_spec.keys() - set(map(str, playing))
        observations, rewards, terminated, _, _ = self._env.step(playing)
        self._in_episode = bool(self._env.agents)
        return dm_env.TimeStep(
            dm_env.StepType.MID if self._in_episode else dm_env.StepType.LAST,
            self._by_agent(lambda agent: rewards.get(agent, _ZERO)),
            self._by_agent(lambda agent: _ZERO if terminated.get(agent, True) else _ONE),
            self._observe(observations),
        )

    def observation_spec(self) -> Nest:
        return self._observation_spec

    def action_spec(self) -> Nest:
        return self._action_spec

    def reward_spec(self) -> Nest:
        return self._by_agent(lambda _: _REWARD_SPEC)

    def discount_spec(self) -> Nest:
        return self._by_agent(lambda _: _DISCOUNT_SPEC)

    def close(self) -> None:
        self._env.close()

    def _by_agent(self, value_of: Callable[[Any], Nest]) -> dict[str, Nest]:
        return {str(agent): value_of(agent) for agent in self._env.possible_agents}

    def _specs(self, space_of: Callable[[Any], Any], field: str) -> dict[str, Nest]:
        return self._by_agent(lambda agent: spec_from_space(space_of(agent), f"{field}[{agent!r}]"))

    def _observe(self, new: Mapping[Any, Nest]) -> dict[str, Nest]:
        last = self._observations
        self._observations = self._by_agent(lambda agent: new.get(agent, last[str(agent)]))
        return self._observations


def _reward_spec(env: Any, seed: int | None) -> Nest:
    """The reward's spec. MO-Gymnasium's rewards are vectors, unless a wrapper sums them.

    Such a wrapper leaves `reward_space` as it was, so only a step shows the shape.
    """
    if not hasattr(getattr(env, "unwrapped", env), "reward_space"):
        return _REWARD_SPEC
    env.reset(seed=seed)
    _, reward, *_ = env.step(env.action_space.sample())
    return dm_env.specs.Array(np.shape(reward), np.float32)


def _with_scalars(action: Nest) -> Nest:
    """Turns 0-d arrays into scalars, which tabular environments can hash, and bytes into `str`."""

    def scalar(leaf: Any) -> Any:
        value = np.asarray(leaf)[()]
        return value.decode() if isinstance(value, bytes) else value

    return nests.map_leaves(scalar, action)
