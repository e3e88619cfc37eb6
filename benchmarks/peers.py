"""Buffers inside the learner's own process: ours, and each peer set up as favourably as we know.

`add` takes one step of every environment, in the form that `prepared` gives. `sampler` gives a
function that draws a batch of one kind. Only we and Stable-Baselines3 sum n-step returns when
sampling. The others do so when adding, at a cost that is left out here. TorchRL's priorities need a
compiled extension, which does not load with the pinned PyTorch.
"""

import itertools

import numpy as np

import replaysvc
from benchmarks import workloads
from benchmarks.workloads import DISCOUNT, WINDOW
from replaysvc import views

EXPONENT = 0.6
VIEWS = {"3-step": views.NStep(3, DISCOUNT), "windows": views.Window(WINDOW)}


class _Buffer:
    """`kind` is "1-step", "3-step", "prioritized" or "windows"."""

    def __init__(self, data, kind, envs, size):
        self.data, self.kind, self.envs, self.size = data, kind, envs, size
        self._steps = None
        self.seen, self.acted = (workloads.ENVIRONMENTS[data][x] for x in ("observation", "action"))
        self.open()

    def prepared(self, step):
        return step

    def endless_steps(self):
        """Each call goes on where the last one stopped."""
        if self._steps is None:
            steps = workloads.transitions(self.data, self.envs)
            self._steps = itertools.cycle(list(map(self.prepared, steps)))
        return self._steps

    def finish(self):
        """Whatever was put off until the next sample."""

    def fill(self, steps):
        """With whole episodes of one environment."""
        for observations, *rest in workloads.episode_arrays(self.data, steps):
            self.add_episode(observations[:-1], rest[0], observations[1:], *rest[1:])

    def add_episode(self, *columns):
        for t in range(len(columns[0])):
            self.add(*self.prepared([column[t : t + 1] for column in columns]))


class Ours(_Buffer):
    options = {}  # noqa: RUF012

    def open(self):
        self.buffer = replaysvc.Buffer(
            self.size,
            num_envs=self.envs if self.envs > 1 else None,
            frame_stack_axis=0 if self.data == "atari_first" else None,
            priority_exponent=EXPONENT if self.kind == "prioritized" else None,
            **self.options,
        )
        self.add = self.buffer.add

    def prepared(self, step):
        before, actions, after, rewards, ends = step
        if self.envs > 1:
            return before, actions, rewards, after, ends, np.zeros_like(ends)
        return before[0], actions[0], float(rewards[0]), after[0], bool(ends[0]), False

    def finish(self):
        self.buffer.sample(1)

    def sampler(self, size):
        buffer, view, priorities = self.buffer, VIEWS.get(self.kind), np.random.rand(size)
        if self.kind == "prioritized":
            return lambda: buffer.update_priorities(buffer.sample(size).info.key, priorities)
        return lambda: buffer.sample(size, view=view)


class OursCompressed(Ours):
    options = {"compress": True}  # noqa: RUF012


class Cpprb(_Buffer):
    def open(self):
        import cpprb

        seen, acted = (
            {"shape": x["shape"] or 1, "dtype": x["dtype"]} for x in (self.seen, self.acted)
        )
        fields = {"obs": seen, "act": acted, "rew": {}, "done": {}}
        if self.data == "atari":  # it shares frames only along the last axis
            self.buffer = cpprb.ReplayBuffer(self.size, fields, next_of="obs", stack_compress="obs")
        elif self.data == "atari_first":
            self.buffer = cpprb.ReplayBuffer(self.size, fields, next_of="obs")
        elif self.kind == "prioritized":
            fields["next_obs"] = seen
            self.buffer = cpprb.PrioritizedReplayBuffer(self.size, fields, alpha=EXPONENT)
        else:
            self.buffer = cpprb.ReplayBuffer(self.size, {**fields, "next_obs": seen})

    def add(self, before, actions, after, rewards, ends):
        self.buffer.add(obs=before, act=actions, rew=rewards, next_obs=after, done=ends)

    def add_episode(self, *columns):
        self.add(*columns)
        self.buffer.on_episode_end()

    def sampler(self, size):
        buffer, priorities = self.buffer, np.random.rand(size)
        if self.kind == "prioritized":
            return lambda: buffer.update_priorities(buffer.sample(size)["indexes"], priorities)
        return lambda: buffer.sample(size)


class TorchRL(_Buffer):
    def open(self):
        import torch
        from tensordict import TensorDict
        from torchrl import data

        torch.set_num_threads(1)
        self.torch, self.tensordict, sampler = torch, TensorDict, None
        # Windows and frame stacks are slices of steps that are stored once.
        self.rows = WINDOW if self.kind == "windows" else 1 if self.data == "small" else 5
        if self.rows > 1:
            sampler = data.SliceSampler(slice_len=self.rows, end_key="done", cache_values=True)
        self.buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(self.size), sampler=sampler)

    def add(self, before, actions, after, rewards, ends):
        arrays = {
            "observation": before,
            "action": actions,
            "reward": rewards,
            "done": ends[:, None],
        }
        if self.rows == 1:
            arrays["next_observation"] = after
        elif self.rows == 5:
            arrays["observation"] = before[:, -1]
        tensors = {key: self.torch.from_numpy(array) for key, array in arrays.items()}
        self.buffer.extend(self.tensordict(tensors, [len(ends)]))

    add_episode = add

    def sampler(self, size):
        buffer = self.buffer

        def slices():
            return buffer.sample(size * self.rows).reshape(size, self.rows)

        def stacks():
            frames = slices()["observation"]
            return frames[:, :4], frames[:, 1:]

        if self.rows > 1:
            return stacks if self.rows == 5 else slices
        return lambda: buffer.sample(size)


class SB3(_Buffer):
    def open(self):
        import torch
        from gymnasium.spaces import Box, Discrete
        from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

        torch.set_num_threads(1)
        seen = Box(0, 255, self.seen["shape"], self.seen["dtype"])
        acted = Box(-1, 1, self.acted["shape"]) if self.acted["shape"] else Discrete(9)
        arguments, self.infos = (self.size, seen, acted, "cpu", self.envs), [{}] * self.envs
        if self.kind == "3-step":
            self.buffer = NStepReplayBuffer(*arguments, n_steps=3, gamma=DISCOUNT)
        else:
            self.buffer = ReplayBuffer(*arguments)

    def add(self, before, actions, after, rewards, ends):
        self.buffer.add(before, after, actions, rewards, ends, self.infos)

    def sampler(self, size):
        return lambda: self.buffer.sample(size)


PEERS = {"cpprb": Cpprb, "TorchRL": TorchRL, "SB3": SB3}
BUFFERS = {"ours": Ours, "ours, compressed": OursCompressed, **PEERS}


def able_to(kind):
    return {"windows": ["TorchRL"], "prioritized": ["cpprb"]}.get(kind, list(PEERS))
