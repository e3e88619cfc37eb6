"""Stable-Baselines3 with our replay buffer and with its own: memory, and whole training runs.

The `trial_` functions run in the contender's own process.
"""

import functools
import time
import types

import gymnasium
import numpy as np

from benchmarks import workloads
from benchmarks.harness import Bench, heading, row, times
from benchmarks.trials import resident_bytes
from benchmarks.workloads import Stopwatch

NAMES = ("ours", "SB3")
MEMORY_STEPS = 50_000
# The algorithm, the environment, how many of those, the steps, and the model's options.
RUNS = {
    "SAC on Pendulum": ("SAC", "Pendulum-v1", 1, 2000, {}),
    "SAC, 3-step returns": ("SAC", "Pendulum-v1", 1, 2000, {"n_steps": 3}),
    "SAC, 8 environments": ("SAC", "Pendulum-v1", 8, 16_000, {}),
    "DQN on CartPole": ("DQN", "CartPole-v1", 1, 20_000, {}),
    "DQN on Atari frames": ("DQN", "frames", 1, 1500, {}),
}


class Frames(gymnasium.Env):
    """Plays recorded Atari frames. An emulator would hide more of the cost of a buffer."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(9)

    def __init__(self, render_mode=None):
        self._frames, self._time = workloads.atari_frames()[..., None], 0

    def reset(self, *, seed=None, options=None):
        return self._frames[self._time % len(self._frames)], {}

    def step(self, action):
        self._time += 1
        return self.reset()[0], 0.0, self._time % 500 == 0, False, {}


def model_for(name, algorithm, env_id, envs, **options):
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    from replaysvc.sb3 import ReplayBuffer

    torch.set_num_threads(1)
    if name == "ours":
        options["replay_buffer_class"] = ReplayBuffer
    elif env_id == "frames":
        options["optimize_memory_usage"] = True
        options["replay_buffer_kwargs"] = {"handle_timeout_termination": False}
    if env_id == "frames":
        policy, env = "CnnPolicy", VecFrameStack(make_vec_env(Frames, envs), 4)
    else:
        policy, env = "MlpPolicy", make_vec_env(env_id, envs)
    options = {"buffer_size": MEMORY_STEPS, "seed": 0, "device": "cpu"} | options
    return getattr(stable_baselines3, algorithm)(policy, env, **options)


def trial_bytes(name):
    warm, model = (model_for(name, "DQN", "frames", 1, learning_starts=10**9) for _ in range(2))
    warm.learn(100).replay_buffer.sample(32)
    before = resident_bytes()
    model.learn(MEMORY_STEPS).replay_buffer.sample(32)
    return (resident_bytes() - before) / MEMORY_STEPS


def trial_run(name, algorithm, env_id, envs, steps, options):
    """Steps a second, and the percentage of the CPU time spent in the buffer."""
    model, spent = model_for(name, algorithm, env_id, envs, **options), []

    def timed(call, *arguments, **keywords):
        began = time.thread_time()
        result = call(*arguments, **keywords)
        spent.append(time.thread_time() - began)
        return result

    for call in (model.replay_buffer.add, model.replay_buffer.sample):
        setattr(model.replay_buffer, call.__name__, functools.partial(timed, call))
    with Stopwatch() as watch:
        timed(model.learn, steps)
        watch.count = steps
    return types.SimpleNamespace(rate=watch.result.rate, cpu=100 * sum(spent[:-1]) / spent[-1])


def sb3_memory(bench):
    heading("SB3: bytes a step", "work", "ours", "optimize_memory_usage", "ours as a share")
    with Bench(1, bench.seconds) as fresh:  # a process that has freed memory would use that again
        ours, theirs = (fresh.call(trial_bytes, name) for name in NAMES)
    row("Atari frames under VecFrameStack", ours, theirs, times(ours, theirs))


def sb3_training(bench):
    shares = (f"% in the buffer, {name}" for name in NAMES)
    heading("SB3: whole runs, in steps a second", "work", *NAMES, "ratio", *shares)
    for label, run in RUNS.items():
        for name in NAMES:  # loads the libraries
            bench.call(trial_run, name, *run[:3], 200, run[4])
        found = bench.medians(NAMES, lambda name, run=run: bench.call(trial_run, name, *run))
        (ours, our_share), (theirs, their_share) = found.values()
        row(label, ours, theirs, times(ours, theirs), our_share, their_share)
