"""Environments for `--env tests.checks.environments:NAME`, most of them with a planted fault."""

import collections

import dm_env
import numpy as np
from dm_env import specs

FILE = """\
environment:
  observation:
    position: {shape: [2], dtype: float32, minimum: -0.1, maximum: 0.1}
    frames: {shape: [3], dtype: uint8, frame_stack_axis: 0}
  action: {shape: [], dtype: int32, minimum: 0, maximum: 3}
extras:
  log_prob: {shape: [], dtype: float32}
tables:
  transitions:
    n_step: {steps: 3, discount: 0.9}
    max_size: 1000
  rollouts:
    episode: {max_length: 7}
    max_size: 10
"""


class Walk(dm_env.Environment):
    """Fits FILE, unless `spoil` changes the timestep of step 2."""

    def __init__(self, spoil=None, length=6, position=None, actions=4):
        self.spoil, self.length, self.actions = spoil, length, actions
        self.position = position or specs.BoundedArray((2,), np.float32, -0.1, 0.1)
        self.taken = []

    def reset(self):
        self.time = 0
        return dm_env.restart(self._observation())

    def step(self, action):
        print("noise from the environment")
        self.taken.append(int(self.action_spec().validate(action)))
        self.time += 1
        make = dm_env.termination if self.time == self.length else dm_env.transition
        timestep = make(1.0, self._observation())
        return self.spoil(timestep) if self.spoil and self.time == 2 else timestep

    def observation_spec(self):
        return {"position": self.position, "frames": specs.Array((3,), np.uint8)}

    def action_spec(self):
        return specs.DiscreteArray(self.actions)

    def _observation(self):
        return {
            "position": np.full(self.position.shape, 0.1, self.position.dtype),
            "frames": np.arange(self.time, self.time + 3).astype(np.uint8),
        }


def observing(**values):
    return lambda timestep: timestep._replace(observation=timestep.observation | values)


def doubles():
    return Walk(position=specs.Array((2,), np.float64))


class Luck(Walk):
    """Only every tenth episode is long."""

    episodes = 0

    def reset(self):
        self.episodes += 1
        self.length = 6 if self.episodes % 10 else 30
        return super().reset()


Memory = collections.namedtuple("Memory", "hidden cell")
STATE = Memory(np.zeros(8, np.float32), np.zeros(8))


def recurrent_extras():
    print("noise from the agent")
    return {"log_prob": -0.5, "state": STATE}


def shouting():
    def spoil(timestep):
        raise RuntimeError("50%\n::error::forged \x1b[2J <&>")

    return Walk(spoil)


class AgentsWalk(Walk):
    """Gives timesteps of TF-Agents' form: a class of its own, with arrays for step types."""

    TimeStep = collections.namedtuple("TimeStep", "step_type reward discount observation")

    def reset(self):
        return self.TimeStep(np.int32(0), np.float32(0), np.float32(1), super().reset().observation)

    def step(self, action):
        step_type, *rest = super().step(action)
        return self.TimeStep(np.array(step_type, np.int32), *rest)
