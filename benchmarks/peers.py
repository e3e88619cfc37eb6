"""Buffers inside the learner's own process, each set up as favourably as we know how.

`add` takes one step of every environment. `sampler` fills the buffer and gives a function that
draws a batch. Only Stable-Baselines3 sums n-step returns as it samples. The others do so as they
add, at a cost that is left out here: their adding is measured with one-step transitions.
"""

import numpy as np

from benchmarks import workloads
from benchmarks.workloads import DISCOUNT, WINDOW


def _spaces(work):
    return [workloads.ENVIRONMENTS[work.data][key] for key in ("observation", "action")]


def _episodes(work, steps):
    """Whole episodes as arrays: observations, actions, rewards, and whether each step ends one."""
    made = [
        (
            np.stack([first.observation, *(timestep.observation for _, timestep in rest)]),
            np.stack([action for action, _ in rest]),
            np.array([timestep.reward for _, timestep in rest]),
            np.arange(len(rest)) == len(rest) - 1,
        )
        for first, rest in workloads.episodes(work.data, work.episode)
    ]
    return [made[index % len(made)] for index in range(steps // work.episode)]


class Cpprb:
    def __init__(self, work, size):
        import cpprb

        seen, acted = ({"shape": x["shape"] or 1, "dtype": x["dtype"]} for x in _spaces(work))
        fields = {"obs": seen, "act": acted, "rew": {}, "done": {}}
        self._work = work
        if work.data == "atari":  # it shares frames only along the last axis
            self._buffer = cpprb.ReplayBuffer(size, fields, next_of="obs", stack_compress="obs")
        else:
            self._buffer = cpprb.ReplayBuffer(size, {**fields, "next_obs": seen})

    def add(self, before, actions, after, rewards, ends):
        self._buffer.add(obs=before, act=actions, rew=rewards, next_obs=after, done=ends)

    def sampler(self, steps, batch_size):
        for observations, actions, rewards, ends in _episodes(self._work, steps):
            self.add(observations[:-1], actions, observations[1:], rewards, ends)
            self._buffer.on_episode_end()
        return lambda: self._buffer.sample(batch_size)


class TorchRL:
    def __init__(self, work, size):
        import torch
        from tensordict import TensorDict
        from torchrl import data

        torch.set_num_threads(1)
        self._work, self._torch, self._tensordict = work, torch, TensorDict
        # Windows and frame stacks are slices of steps that are stored once.
        self._rows = WINDOW if work.kind == "windows" else 1 if work.data == "small" else 5
        slices = data.SliceSampler(slice_len=self._rows, end_key="done", cache_values=True)
        self._buffer = data.ReplayBuffer(
            storage=data.LazyTensorStorage(size), sampler=slices if self._rows > 1 else None
        )

    def add(self, before, actions, after, rewards, ends):
        arrays = {"observation": before, "action": actions, "reward": rewards, "done": ends}
        if self._rows == 1:
            arrays["next_observation"] = after
        tensors = {key: self._torch.from_numpy(array) for key, array in arrays.items()}
        self._buffer.extend(self._tensordict(tensors, [len(ends)]))

    def sampler(self, steps, batch_size):
        axis = (
            workloads.ENVIRONMENTS[self._work.data]["observation"]["shape"].index(4) + 1
            if self._rows == 5
            else 0
        )
        for observations, actions, rewards, ends in _episodes(self._work, steps):
            seen = observations.take(-1, axis) if axis else observations
            self.add(seen[:-1], actions, seen[1:], rewards, ends[:, None])

        def slices():
            return self._buffer.sample(batch_size * self._rows).reshape(batch_size, self._rows)

        def stacks():
            frames = slices()["observation"]
            if axis == 1:
                return frames[:, :4], frames[:, 1:]
            return [self._torch.stack(frames[:, i : i + 4].unbind(1), -1) for i in (0, 1)]

        if self._rows == 1:
            return lambda: self._buffer.sample(batch_size)
        return stacks if axis else slices


class SB3:
    def __init__(self, work, size):
        import torch
        from gymnasium.spaces import Box, Discrete
        from stable_baselines3.common.buffers import NStepReplayBuffer

        torch.set_num_threads(1)
        seen, acted = _spaces(work)
        self._work, self._infos = work, [{}] * work.envs
        self._buffer = NStepReplayBuffer(
            size,
            Box(0, 255, seen["shape"], seen["dtype"]),
            Box(-1, 1, acted["shape"]) if acted["shape"] else Discrete(9),
            "cpu",
            work.envs,
            n_steps=3,
            gamma=DISCOUNT,
        )

    def add(self, before, actions, after, rewards, ends):
        self._buffer.add(before, after, actions, rewards, ends, self._infos)

    def sampler(self, steps, batch_size):
        for observations, *rest in _episodes(self._work, steps):
            for t, (action, reward, end) in enumerate(zip(*rest, strict=True)):
                self.add(observations[t], action, observations[t + 1], reward, end)
        return lambda: self._buffer.sample(batch_size)


PEERS = {"cpprb": Cpprb, "TorchRL": TorchRL, "SB3": SB3}


def can_do(peer, work):
    if work.kind == "windows":
        return peer == "TorchRL"
    return not (peer == "cpprb" and work.data == "atari_first")
