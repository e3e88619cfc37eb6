"""The steps that are added, and the tables that take them."""

import functools
import itertools
import tempfile
import time
import types
from pathlib import Path
from typing import NamedTuple

import dm_env
import numpy as np

from replaysvc import views

STEPS, DISCOUNT, LENGTH, PERIOD = 5, 0.99, 80, 40
EPISODE, WINDOW = 1000, 64
_ATARI_FRAMES = 4 * EPISODE + 16

ENVIRONMENTS = {
    "small": {
        "observation": {"shape": [17], "dtype": "float32"},
        "action": {"shape": [6], "dtype": "float32"},
    },
    "atari": {
        "observation": {"shape": [84, 84, 4], "dtype": "uint8"},
        "action": {"shape": [], "dtype": "int32"},
    },
    "atari_first": {
        "observation": {"shape": [4, 84, 84], "dtype": "uint8"},
        "action": {"shape": [], "dtype": "int32"},
    },
}
KINDS = {
    "transitions": {"n_step": {"steps": STEPS, "discount": DISCOUNT}},
    "sequences": {"sequence": {"length": LENGTH, "period": PERIOD}},
    "three": {"n_step": {"steps": 3, "discount": DISCOUNT}},
    "steps": {"steps": {}},
}
VIEWS = {"steps": views.NStep(3, DISCOUNT)}


class Work(NamedTuple):
    data: str
    kind: str
    # Declares the observation a frame stack. Peers cannot, and use a plain table.
    frames_once: bool = False
    envs: int = 1
    episode: int = EPISODE

    def table(self, writer):
        """Each writer has a table of its own, so that its readers get its own layout."""
        once = "_once" if self.frames_once and writer == "ours" else ""
        return f"{writer}_{self.data}_{self.kind}{once}"


def config(max_size=2_000_000, only=None, **settings):
    """`only` is the kinds of table that are wanted."""
    tables, kinds = {}, only or ("transitions", "sequences")
    for writer, data, kind in itertools.product(("ours", "acme"), ENVIRONMENTS, kinds):
        table = {**KINDS[kind], "environment": ENVIRONMENTS[data], "max_size": max_size}
        tables[Work(data, kind).table(writer)] = table | settings
        tables[Work(data, kind).table("structured")] = {
            "signature": "unchecked",
            "max_size": max_size,
        }
    for (data, axis), kind in itertools.product({"atari": -1, "atari_first": 0}.items(), kinds):
        stacked = {**ENVIRONMENTS[data]["observation"], "frame_stack_axis": axis}
        environment = {**ENVIRONMENTS[data], "observation": stacked}
        table = {**KINDS[kind], "environment": environment, "max_size": max_size}
        tables[Work(data, kind, True).table("ours")] = table
    return {"tables": tables}


@functools.cache
def episodes(data, length=EPISODE):
    """Episodes made beforehand: (first time step, [(action, time step), ...])."""
    rng, made = np.random.default_rng(0), []
    for index in range(4):
        if data == "small":
            observations = rng.standard_normal((length + 1, 17), np.float32)
            actions = rng.uniform(-1, 1, (length, 6)).astype(np.float32)
        else:
            frames = atari_frames()[index * length :]
            axis = -1 if data == "atari" else 0
            observations = [np.stack(frames[t : t + 4], axis=axis) for t in range(length + 1)]
            actions = rng.integers(0, 9, length, np.int32)
        kinds = [dm_env.StepType.MID] * (length - 1) + [dm_env.StepType.LAST]
        rewards, one = rng.standard_normal(length, np.float32), np.float32(1)
        steps = zip(kinds, rewards, itertools.repeat(one), observations[1:])
        timesteps = [dm_env.TimeStep(*step) for step in steps]
        made.append((dm_env.restart(observations[0]), list(zip(actions, timesteps, strict=True))))
    return made


def vector_steps(work):
    """Endless arguments for a vector adder. Environments end at different times."""
    rng, envs = np.random.default_rng(0), work.envs
    observations = rng.standard_normal((50, envs, 17), np.float32)
    actions = rng.uniform(-1, 1, (50, envs, 6)).astype(np.float32)
    rewards, never = rng.standard_normal((50, envs)), np.zeros(envs, bool)
    ends = np.arange(work.episode)[:, None] == rng.integers(1, work.episode - 1, envs)
    steps = [
        (actions[t % 50], observations[t % 50], rewards[t % 50], end, never)
        for t, end in enumerate(ends)
    ]
    return observations[0], itertools.cycle(steps)


def episode_arrays(data, steps):
    """Whole episodes as arrays: observations, actions, rewards, and whether each step ends one."""
    return itertools.islice(itertools.cycle(_episode_arrays(data)), steps // EPISODE)


@functools.cache
def _episode_arrays(data):
    return [
        (
            np.stack([first.observation, *(timestep.observation for _, timestep in rest)]),
            np.stack([action for action, _ in rest]),
            np.array([timestep.reward for _, timestep in rest], np.float64),
            np.arange(len(rest)) == len(rest) - 1,
        )
        for first, rest in episodes(data)
    ]


def transitions(data, envs):
    """A cycle of (observations, actions, next observations, rewards, ends), as Gymnasium's.

    Several environments end at different times, and the step after an end only resets.
    """
    if envs == 1:
        ((seen, actions, rewards, ends),) = episode_arrays(data, EPISODE)
        columns = seen[:-1], actions, seen[1:], rewards, ends
        return [[column[t : t + 1] for column in columns] for t in range(EPISODE)]
    steps = list(itertools.islice(vector_steps(Work(data, "steps", envs=envs))[1], EPISODE))
    return [
        (before[1], actions, after, rewards * ~before[3], ends)
        for before, (actions, after, rewards, ends, _) in itertools.pairwise([steps[-1], *steps])
    ]


@functools.cache
def atari_frames():
    """Ms. Pac-Man under random play: every fourth screen, in grey, at 84 by 84."""
    cache = Path(tempfile.gettempdir(), f"replaysvc-mspacman-{_ATARI_FRAMES}.npy")
    if not cache.exists():
        import ale_py
        import gymnasium
        from PIL import Image

        gymnasium.register_envs(ale_py)
        env, frames = gymnasium.make("ALE/MsPacman-v5", obs_type="grayscale"), []
        env.reset(seed=0)
        env.action_space.seed(0)
        while len(frames) < _ATARI_FRAMES:
            screen, _, terminated, truncated, _ = env.step(env.action_space.sample())
            frames.append(np.asarray(Image.fromarray(screen).resize((84, 84), Image.BILINEAR)))
            if terminated or truncated:
                env.reset()
        np.save(cache, frames)
    return np.load(cache)


class Stopwatch:
    """Times a block. `count` is what it got done."""

    def __enter__(self):
        self.count = 0
        self._wall, self._cpu = time.perf_counter(), time.process_time()
        return self

    @property
    def elapsed(self):
        return time.perf_counter() - self._wall

    def __exit__(self, *exception):
        cpu = time.process_time() - self._cpu
        self.result = types.SimpleNamespace(
            rate=self.count / self.elapsed, cpu=1e6 * cpu / max(1, self.count)
        )


def play(adders, work, keep_going):
    """Steps adders in turn, 50 steps each, while `keep_going(steps so far)`. Returns the steps."""
    scripts = [_script(adder, episodes(work.data, work.episode)) for adder in adders]
    done = 0
    for script in itertools.cycle(scripts):
        done += next(script)
        if not keep_going(done):
            return done


def _script(adder, made, stride=50):
    for first, steps in itertools.cycle(made):
        adder.add_first(first)
        for start in range(0, len(steps), stride):
            part = steps[start : start + stride]
            for action, timestep in part:
                adder.add(action, timestep)
            yield len(part)
