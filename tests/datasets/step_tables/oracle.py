"""What each view gives for each step, written as plainly as possible."""

import dm_env
import numpy as np
import tree

from replaysvc import Transition
from tests.model import leaf, zeros


def numbered_actions(episodes):
    """Makes each step's action its own, so that a sample says which step it starts at."""
    number = 1
    for episode in episodes:
        episode.actions = list(np.arange(number, number + len(episode.actions), dtype=np.int32))
        number += len(episode.actions)
    return episodes


def transitions(episodes, steps, g):
    expected = {}
    for e in episodes:
        for t, action in enumerate(e.actions):
            end, reward, weight = min(t + steps, len(e.actions)), 0.0, 1.0
            for k in range(t, end):
                reward += weight * e.rewards[k]
                weight *= e.discounts[k] * (g if k + 1 < end else 1)
            outcome = np.float32(reward), np.float32(weight), e.observations[end]
            expected[int(action)] = Transition(e.observations[t], action, *outcome, e.extras[t])
    return expected


def windows(episodes, length, ending, first_row_only=()):
    """For one environment's episodes."""
    expected, rows = {}, [e.rows(mask=True) for e in episodes]
    if "observation" in first_row_only:  # a last row then holds nothing
        rows = [own[:-1] for own in rows]
    for index, own in enumerate(rows):
        reachable = [row for each in rows[index:] for row in each] if ending == "continue" else own
        for t in range(len(episodes[index].actions)):
            window = reachable[t : t + length]
            if len(window) < length and ending == "skip":
                continue
            window += [zeros(window[0])] * (length - len(window))
            item = tree.map_structure(lambda *values: np.stack(values), *window)
            if "observation" in first_row_only:
                item = item._replace(observation=own[t].observation)
            if "state" in first_row_only:
                item.extras["state"] = own[t].extras["state"]
            expected[int(own[t].action)] = item
    return expected


COUNTED = {"observation": leaf(dtype="int64"), "action": leaf(dtype="int64")}


def add_counted(adder, first, lengths, flush=False):
    """Episodes whose observations and actions count their steps from `first`."""
    for length in lengths:
        adder.add_first(dm_env.restart(first))
        for n in range(first, first + length):
            make = dm_env.termination if n == first + length - 1 else dm_env.transition
            adder.add(n, make(1.0, n + 1))
        first += length
        if flush:
            adder.flush()
    return first
