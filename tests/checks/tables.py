"""The tables of the `filled` server, and what is added to them."""

import dm_env
import numpy as np

from replaysvc.config.model import Config

# Episodes of these numbers of actions. Observations count up from 100 across all of them.
LENGTHS = (3, 6, 2, 9)
ROWS = sum(LENGTHS) + len(LENGTHS)

_TRANSITIONS = {"n_step": {"steps": 1, "discount": 0.9}, "max_size": 100}
_EPISODES = {"episode": {"max_length": 12}, "max_size": 10}
CONFIG = Config(
    environment={
        "observation": {
            "count": {"shape": [2], "dtype": "float32"},
            "frames": {"shape": [2, 3], "dtype": "uint8", "frame_stack_axis": 1},
        },
        "action": {"dtype": "int32", "minimum": 1, "maximum": 4},
    },
    extras={"state": {"shape": [4], "dtype": "float32"}},
    tables={
        "transitions": _TRANSITIONS,
        "sequences": {
            "sequence": {"length": 4, "period": 4, "mask": True, "first_row_only": "state"},
            "max_size": 100,
        },
        "truncated": {
            "sequence": {"length": 4, "period": 4, "end_of_episode": "truncate"},
            "max_size": 100,
        },
        "episodes": _EPISODES,
        "queue": _TRANSITIONS | {"queue": True},
        "copied_transitions": _TRANSITIONS,
        "copied_episodes": _EPISODES | {"queue": True},
        "copied_nothing": {"signature": "unchecked", "max_size": 1},
    },
)
FILLED = [name for name in CONFIG.tables if not name.startswith("copied_")]


def fill(replay):
    """A reward is the number of its step within the episode, and so is a transition's priority."""
    counts = iter(range(100, 100 + ROWS))

    def observation():
        count = next(counts)
        return {"count": [count, -count], "frames": np.tile(count + np.arange(3), (2, 1))}

    priority = {"transitions": lambda item: float(item.reward)}
    with replay.adder(FILLED, priority=dict.fromkeys(FILLED, 1.0) | priority) as adder:
        for length in LENGTHS:
            adder.add_first(dm_env.restart(observation()))
            for step in range(1, length + 1):
                make = dm_env.termination if step == length else dm_env.transition
                adder.add(2, make(step, observation()), {"state": np.full(4, 0.5)})
