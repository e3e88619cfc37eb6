"""What adders must store, written as plainly as possible, and helpers to compare with it."""

import dm_env
import numpy as np
import tree
from hypothesis import settings

from replaysvc import Step, Transition

# For a property whose every example is stored in a server and read back.
few_examples = settings(max_examples=settings.default.max_examples // 4)


def leaf(*shape, dtype="float32", **more):
    return {"shape": list(shape), "dtype": dtype, **more}


def queue(size=100_000, **settings):
    return {"max_size": size, "queue": True, **settings}


class Episode:
    """Random steps. Observations have `size` elements, or are stacks of `frames` along `axis`."""

    def __init__(self, rng, actions, size=3, frames=0, axis=0, terminal=True):
        if frames:
            run = rng.integers(1, 255, (actions + frames, 2, size)).astype(np.uint8)
            self.observations = [
                np.moveaxis(run[t : t + frames], 0, axis) for t in range(actions + 1)
            ]
        else:
            self.observations = list(rng.uniform(1, 2, (actions + 1, size)).astype(np.float32))
        self.actions = list(rng.integers(1, 99, actions).astype(np.int32))
        self.rewards = list(rng.uniform(-1, 1, actions).astype(np.float32))
        self.discounts = list(rng.uniform(0.5, 1, actions).astype(np.float32))
        self.discounts[-1] *= not terminal
        self.extras = [{"state": value} for value in rng.uniform(1, 2, (actions, 2)).astype("f")]

    def steps(self):
        """The arguments of each `add`."""
        for t, action in enumerate(self.actions):
            kind = dm_env.StepType.LAST if t + 1 == len(self.actions) else dm_env.StepType.MID
            outcome = self.rewards[t], self.discounts[t], self.observations[t + 1]
            yield action, dm_env.TimeStep(kind, *outcome), self.extras[t]

    def play(self, adder):
        adder.add_first(dm_env.restart(self.observations[0]))
        for step in self.steps():
            adder.add(*step)

    def rows(self, mask):
        rows = []
        for t, observation in enumerate(self.observations):
            is_last = t == len(self.actions)
            parts = [
                part[t - is_last]
                for part in (self.actions, self.rewards, self.discounts, self.extras)
            ]
            *outcome, extras = zeros(parts) if is_last else parts
            if mask:
                extras = {**extras, "mask": np.True_, "is_last": np.bool_(is_last)}
            rows.append(Step(observation, *outcome, np.bool_(t == 0), extras))
        return rows


def zeros(nest):
    def zero(value):
        return np.full_like(value, b"" if np.asarray(value).dtype.hasobject else 0)

    return tree.map_structure(zero, nest)


def stack(rows):
    return tree.map_structure(lambda *values: np.stack(values), *rows)


def expected_items(table, episodes):
    if "n_step" in table:
        return [item for episode in episodes for item in transitions(episode, **table["n_step"])]
    if "episode" in table:
        return [stack(episode.rows(table["episode"].get("mask"))) for episode in episodes]
    return sequences(episodes, **table["sequence"])


def transitions(episode, steps, discount, short_starts=True):
    total = len(episode.actions)
    spans = [(0, end) for end in range(1, min(steps, total))] if short_starts else []
    spans += [(start, min(start + steps, total)) for start in range(total)]
    for start, end in spans:
        reward, weight = 0.0, 1.0
        for t in range(start, end):
            reward += weight * episode.rewards[t]
            weight *= episode.discounts[t] * (discount if t + 1 < end else 1)
        first, last = episode.observations[start], episode.observations[end]
        outcome = np.float32(reward), np.float32(weight)
        yield Transition(first, episode.actions[start], *outcome, last, episode.extras[start])


def sequences(
    episodes, length, period, end_of_episode="zero_pad", mask=False, first_row_only=(), pad_start=0
):
    runs = [episode.rows(mask or pad_start) for episode in episodes]
    if end_of_episode == "continue":
        runs = [[row for run in runs for row in run]]
    windows = []
    for rows in runs:
        rows = [zeros(rows[0])] * pad_start + rows
        start, written_to = 0, 0
        # After a burn-in there must be an action, which an episode's last row lacks.
        fewest = pad_start + 2 if pad_start and end_of_episode != "continue" else 1
        while start + max(length, fewest) <= len(rows):
            windows.append(rows[start : start + length])
            start, written_to = start + period, start + length
        tail = rows[-length:] if end_of_episode == "write" else rows[start:]
        if len(tail) < fewest or written_to == len(rows):
            continue
        if end_of_episode == "truncate" or (end_of_episode == "write" and len(tail) == length):
            windows.append(tail)
        elif end_of_episode == "zero_pad":
            windows.append(tail + [zeros(tail[0])] * (length - len(tail)))
    items = [stack(window) for window in windows]
    for item in items:
        first = item.extras["mask"].argmax() if pad_start else 0
        item.extras.update({name: item.extras[name][first] for name in first_row_only})
    return items


def drain(replay, table):
    """Every sample of a queue, one by one, unpadded and without a batch dimension."""
    with replay.batches(table, 1) as batches:
        samples = [next(batches) for _ in range(replay.tables()[table].size)]
    return [tree.map_structure(lambda array: array[0], sample) for sample in samples]


def assert_same_items(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        tree.assert_same_structure(one, other)
        for (path, ours), theirs in zip(
            tree.flatten_with_path(one), tree.flatten(other), strict=True
        ):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), path
            if path[0] in ("reward", "discount"):
                np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=str(path))
            else:
                assert np.array_equal(ours, theirs), path


NUMBERED = {"observation": leaf(dtype="int64"), "action": leaf(dtype="int32")}
ONE_STEP = {"n_step": {"steps": 1, "discount": 1}}


def step_to(number):
    """The arguments of an `add` whose transition, in a NUMBERED table, observes `number`."""
    return 0, dm_env.transition(0.0, number + 1)


def fill(replay, table, numbers, **options):
    """Adds one transition for each number of a range."""
    with replay.adder(table, **options) as adder:
        adder.add_first(dm_env.restart(numbers.start))
        for number in numbers:
            adder.add(*step_to(number))
