"""Steps whose values say which they are."""

import dm_env
import numpy as np

from tests.datasets.step_tables.oracle import COUNTED


def table(max_size=100_000, **settings):
    return {"steps": {}, "environment": COUNTED, "max_size": max_size, **settings}


def tick(adder, num_envs, t, length=None):
    """Step t of each environment. Its action is its observation, which is 10,000 * env + t."""
    now = np.arange(num_envs) * 10_000 + t
    if t == 0:
        adder.add_first(now)
    ended = np.full(num_envs, bool(length and (t + 1) % length == 0))
    adder.add(
        now, now + 1, np.ones(num_envs), ended, np.zeros(num_envs, bool), {"final_obs": now + 1}
    )


def vector_adder(replay, name, num_envs, **options):
    return replay.vector_adder(name, num_envs, autoreset_mode="same_step", **options)


def add_open(adder, first, steps):
    """An episode that goes on."""
    adder.add_first(dm_env.restart(first))
    for n in range(first, first + steps):
        adder.add(n, dm_env.transition(1.0, n + 1))


def held(buffer):
    """Every step's number, episode by episode. No transition may span a gap."""
    batches = [data for _, data in buffer.scan(10_000)]
    assert all((data.next_observation == data.action + 1).all() for data in batches)
    return [number for data in batches for number in data.action.tolist()]
