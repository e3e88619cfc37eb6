"""Environments for the Gymnasium tests. Worker processes import this file, so it stays light."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """Keeps a log of its own steps. Episodes terminate, truncate or do both, in turn."""

    observation_space = spaces.Dict(
        walker=spaces.Discrete(8),
        place=spaces.Tuple([spaces.Box(0, 99, (), np.int32), spaces.Box(0, 9, (1,), np.float32)]),
    )
    action_space = spaces.Discrete(3)

    def __init__(self, walker=0):
        self.walker, self.episode, self.time, self.log = walker, -1, 0, []

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self._observe(), {}

    def step(self, action):
        before = (self.walker, self.episode, self.time)
        self.time += 1
        last = self.time == 1 + (self.walker + self.episode) % 4
        terminated, truncated = last and self.episode % 3 != 1, last and self.episode % 3 != 0
        reward = 10.0 * self.time + action
        after = (self.walker, self.episode, self.time)
        self.log.append((before, int(action), reward, float(not terminated), after))
        return self._observe(), reward, terminated, truncated, {}

    def _observe(self):
        place = (np.array(self.episode, np.int32), np.float32([self.time]))
        return {"walker": self.walker, "place": place}


class Talker(Walk):
    action_space = spaces.Dict(say=spaces.Sequence(spaces.Discrete(5)))


class Sloppy(Walk):
    observation_space = spaces.Box(0, 1, (2,), np.float32)

    def _observe(self):
        return np.zeros(2, np.float64)


def many_walks():
    return gymnasium.vector.SyncVectorEnv([Walk])


class TwoGoals(Walk):
    """Of MO-Gymnasium's form."""

    reward_space = spaces.Box(0, 99, (2,), np.float32)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.float32([reward, 1]), *rest


def summed_goals():
    return gymnasium.wrappers.TransformReward(TwoGoals(), np.sum)


class Race:
    """Of PettingZoo's parallel form. The hare terminates at once, and the tortoise is truncated."""

    possible_agents = ("hare", "tortoise")

    def observation_space(self, agent):
        return spaces.Box(1, 9, (len(agent),), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(len(agent))

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 1
        return self._observe(), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        observations, rewards = self._observe(), dict.fromkeys(self.agents, 1.0)
        terminated = {agent: agent == "hare" for agent in self.agents}
        truncated = dict.fromkeys(self.agents, self.time == 3)
        self.agents = [x for x in self.agents if not (terminated[x] or truncated[x])]
        return observations, rewards, terminated, truncated, {}

    def close(self):
        pass

    def _observe(self):
        return {agent: np.full(len(agent), self.time, np.float32) for agent in self.agents}


class RaceInTurns(Race):
    def agent_iter(self):
        return iter(self.agents)
