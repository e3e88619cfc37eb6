"""The tables that the tests of TensorFlow devices, JAX and PyTorch read."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from replaysvc.config.model import Config
from replaysvc.specs.samples import Transition

SIZE = 16
_ONE_STEP = {"n_step": {"steps": 1, "discount": 1}, "max_size": 100}
_SCREENS = {
    "observation": {"shape": [256, 256], "dtype": "uint8"},
    "action": {"shape": [], "dtype": "int32"},
}
CONFIG = Config.model_validate(
    {
        "environment": {
            "observation": {
                "pixels": {"shape": [2, 2], "dtype": "uint8"},
                "ram": {"shape": [2], "dtype": "uint8"},
                "speed": {"shape": [], "dtype": "bfloat16"},
            },
            "action": {"shape": [], "dtype": "int64"},
        },
        "extras": {"map": {"shape": [2, 2], "dtype": "uint8"}},
        "tables": {
            "items": {**_ONE_STEP, "sampler": {"prioritized": 1}},
            "queue": {**_ONE_STEP, "queue": True},
            "other_queue": {**_ONE_STEP, "queue": True},
            "empty": _ONE_STEP,
            "screens": {**_ONE_STEP, "environment": _SCREENS, "extras": {}},
        },
    }
)


def numbered(numbers):
    """Item n has the action n, and pixels of 15 n."""
    numbers = np.asarray(numbers)
    pixels = np.ones((1, 2, 2), np.uint8) * np.uint8(15 * (numbers % 17))[:, None, None]
    observation = {"pixels": pixels, "ram": pixels[:, 0], "speed": np.float32(numbers % 17)}
    reward = np.float32(numbers % 17 + 1 / 3)
    return Transition(observation, numbers, reward, reward, observation, {"map": pixels})


def refill(replay):
    for table in CONFIG.tables:
        replay.clear(table)
    replay.insert("items", numbered(range(SIZE)))
    replay.insert("queue", numbered(range(SIZE)))


def fill_screens(replay):
    """Every pixel of an item equals its action."""
    numbers = np.arange(SIZE, dtype=np.int32)
    screens = np.ones((1, 256, 256), np.uint8) * np.uint8(numbers)[:, None, None]
    zeros = np.zeros(SIZE, np.float32)
    replay.insert("screens", Transition(screens, numbers, zeros, zeros, screens, {}))


def check_scaled(sample, dtype, to_float):
    """Only the pixels of observations changed."""
    data = sample.data
    expected = numbered(to_float(data.action).astype(int))
    for observation in (data.observation, data.next_observation):
        assert observation["pixels"].dtype == dtype
        pixels = to_float(observation["pixels"])
        np.testing.assert_allclose(pixels, expected.observation["pixels"] / 255, rtol=2**-8)
        assert np.array_equal(to_float(observation["ram"]), expected.observation["ram"])
        assert np.array_equal(to_float(observation["speed"]), expected.observation["speed"])
    assert np.array_equal(to_float(data.extras["map"]), expected.extras["map"])
    assert np.array_equal(to_float(data.reward), expected.reward)


def check_keys_reach_their_items(replay, keys, actions):
    replay.update_priorities("items", keys, np.full(len(actions), 2.0))
    replay.flush()
    with replay.batches("items", 2000, read_ahead=0) as batches:
        sample = next(batches)
    assert set(sample.data.action[sample.info.priority == 2]) == set(actions)
    replay.mutate_priorities("items", dict.fromkeys(sample.info.key.tolist(), 1.0))


def in_new_process(function, *arguments):
    """Runs a function of a test module where no framework has been imported or set up."""
    call = f"from {function.__module__} import *; {function.__name__}(*{arguments!r})"
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", call]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr[-4000:]
