"""A buffer as a plain list of episodes, and every kind of field to fill it with."""

import dataclasses

import numpy as np
import tree

from replaysvc import Ragged, Step, Transition, views

ACTION = {"shape": [], "dtype": "int64"}


def _stack(axis, frame=(3, 2)):
    def at(episode, t):
        frames = [np.full(frame, 0, np.uint8) + (7 * episode + t + k) % 251 for k in range(4)]
        return np.stack(frames, axis)

    shape = list(at(0, 0).shape)
    return {"shape": shape, "dtype": "uint8", "frame_stack_axis": axis}, at


# For each kind: its declaration, and the observation at row t of an episode.
KINDS = {
    "vector": ({"shape": [2], "dtype": "float32"}, lambda e, t: np.array([e, t], np.float32)),
    "large": ({"shape": [300], "dtype": "int32"}, lambda e, t: np.arange(300, dtype="i4") * e + t),
    "stack first": _stack(0),
    "stack last": _stack(-1),
    "large stack": _stack(1, (40, 30)),
    "text": ({"dtype": "string"}, lambda e, t: f"{e}:{'x' * t}".encode()),
    "list": (
        {"shape": [None], "dtype": "int32", "max_length": 6},
        lambda e, t: np.array([e, t, 1, 2, 3, 4][: 2 + t % 5], np.int32),
    ),
    # A flat grey survives JPEG exactly.
    "jpeg": (
        {"shape": [8, 8], "dtype": "uint8", "codec": {"jpeg": 100}},
        lambda e, t: np.full((8, 8), 1 + (7 * e + t) % 250, np.uint8),
    ),
}
KINDS["nest"] = (
    {"a": KINDS["vector"][0], "b": [KINDS["stack last"][0], KINDS["text"][0]]},
    lambda e, t: {
        "a": KINDS["vector"][1](e, t),
        "b": (KINDS["stack last"][1](e, t), KINDS["text"][1](e, t)),
    },
)


def environment(kind):
    return {"observation": KINDS[kind][0], "action": ACTION}


@dataclasses.dataclass
class Episode:
    number: int
    steps: list = dataclasses.field(default_factory=list)  # the action, which names each step
    ending: str = "open"
    following: "Episode | None" = None
    is_deleted: bool = False


class Oracle:
    """A step's action is its count among all steps, from 1. Its other values follow from that."""

    def __init__(self, max_size, kind="vector"):
        self.max_size, self.kind = max_size, kind
        self.episodes, self.current, self.count = [], {}, 0
        self.rewards = {}

    def observation(self, episode, t):
        return KINDS[self.kind][1](episode.number, t)

    def begin(self, env):
        """The episode that the environment's next step will be of."""
        episode = self.current.get(env)
        if episode is None or episode.ending != "open":
            self.current[env] = Episode(1 + len(self.episodes))
            self.episodes.append(self.current[env])
            if episode:
                episode.following = self.current[env]
        return self.current[env]

    def step(self, env, ending="open"):
        """The arguments of `Buffer.add`, and then the extras."""
        episode, self.count = self.begin(env), self.count + 1
        t, episode.ending = len(episode.steps), ending
        episode.steps.append(self.count)
        self.rewards[self.count] = np.float32(self.count % 5 - 1.5)
        before, after = self.observation(episode, t), self.observation(episode, t + 1)
        flags = ending == "terminated", ending == "truncated"
        extras = {"state": np.float32(-self.count)}
        return before, self.count, self.rewards[self.count], after, *flags, extras

    def cut(self, env):
        if env in self.current and self.current[env].ending == "open":
            self.current[env].ending = "truncated"

    def held(self, episode):
        oldest = self.count - self.max_size
        steps = enumerate(episode.steps)
        return [] if episode.is_deleted else [t for t, number in steps if number > oldest]

    def __len__(self):
        return sum(len(self.held(episode)) for episode in self.episodes)

    def samples(self, view, as_ended=False):
        """By the action of its first step, each sample that the view can give."""
        make = self._window if isinstance(view, views.Window) else self._transition
        found = (
            (episode.steps[t], make(episode, t, view or views.NStep(1, 1.0), as_ended))
            for episode in self.episodes
            for t in self.held(episode)
        )
        return {action: sample for action, sample in found if sample is not None}

    def _discount(self, episode, t):
        return np.float32(not (episode.ending == "terminated" and t == len(episode.steps) - 1))

    def _transition(self, episode, t, view, as_ended):
        end = min(t + view.steps, len(episode.steps))
        if end < t + view.steps and episode.ending == "open" and not as_ended:
            return None
        reward, weight = 0.0, 1.0
        for k in range(t, end):
            reward += weight * self.rewards[episode.steps[k]]
            weight *= self._discount(episode, k) * (view.discount if k + 1 < end else 1)
        action, seen = episode.steps[t], [self.observation(episode, k) for k in (t, end)]
        return Transition(seen[0], action, reward, weight, seen[1], {"state": -action})

    def _window(self, episode, t, view, as_ended):
        rows, untimed = [], "observation" in view.first_row_only
        first = self.observation(episode, t)
        padding = Step(None, 0, 0, 0, False, {"state": 0, "mask": False, "is_last": False})
        while episode and episode.steps and not episode.is_deleted and len(rows) < view.length:
            for k, action in list(enumerate(episode.steps))[t:]:
                extras = {"state": -action, "mask": True, "is_last": False}
                outcome = self.rewards[action], self._discount(episode, k)
                rows.append(Step(self.observation(episode, k), action, *outcome, k == 0, extras))
            if episode.ending == "open" and len(rows) < view.length and not as_ended:
                return None
            if not untimed:
                final = self.observation(episode, len(episode.steps))
                extras = {"state": 0, "mask": True, "is_last": True}
                rows.append(Step(final, 0, 0, 0, False, extras))
            if len(rows) < view.length and view.end_of_episode == "skip":
                return None
            rows += [padding] * untimed
            episode, t = view.end_of_episode == "continue" and episode.following, 0
        rows = (rows + [padding] * view.length)[: view.length]
        window = Step(*zip(*rows, strict=True))
        extras = {key: [each[key] for each in window.extras] for key in padding.extras}
        if "state" in view.first_row_only:
            extras["state"] = extras["state"][0]
        return window._replace(observation=first if untimed else window.observation, extras=extras)


def _part(batch, index):
    def pick(node):
        if isinstance(node, Ragged):
            return Ragged(node.values[index], node.lengths[index])
        return np.asarray(node[index], node.dtype) if isinstance(node, np.ndarray) else None

    return tree.traverse(pick, batch)


def _assert_observation(found, expected):
    if isinstance(found, Ragged):
        assert not found.values[found.lengths :].any()
        found, expected = found.values[: found.lengths], [] if expected is None else expected
    if isinstance(found, dict | tuple):
        for key in found if isinstance(found, dict) else range(len(found)):
            _assert_observation(found[key], expected and expected[key])
    elif expected is None:
        assert not found.any()
    else:
        assert np.array_equal(found, np.array(expected, found.dtype))


def assert_batch(data, expected, view=None):
    """Returns the action of each sample's first step."""
    actions = data.action.reshape(len(data.action), -1)[:, 0].tolist()
    for action, index in {action: index for index, action in enumerate(actions)}.items():
        assert action in expected, f"step {action} was drawn, and the view cannot start there"
        found, wanted = _part(data, index), expected[action]
        for name, ours, theirs in zip(wanted._fields, found, wanted, strict=True):
            if isinstance(wanted, Step) and name not in view.first_row_only and name[0] == "o":
                for t, row in enumerate(theirs):
                    _assert_observation(_part(ours, t), row)
            elif "observation" in name:
                _assert_observation(ours, theirs)
            elif name == "extras":
                assert {key: value.tolist() for key, value in ours.items()} == theirs
            else:
                assert np.allclose(ours, theirs, atol=1e-5), (name, action)
    return actions


def assert_holds(buffer, oracle, view=None, size=48):
    """Its size, a batch, and a whole pass."""
    expected = oracle.samples(view)
    assert len(buffer) == len(oracle)
    assert buffer.can_sample(view=view) == bool(expected)
    if expected:
        info, data = buffer.sample(size, view=view)
        assert_batch(data, expected, view)
        assert np.allclose(info.probability, 1 / len(expected))
        assert (info.table_size == len(oracle)).all()
    every = oracle.samples(view, as_ended=True)
    passed = [a for _, data in buffer.scan(17, view=view) for a in assert_batch(data, every, view)]
    assert sorted(passed) == sorted(every)


def stacked(values):
    """One value for each environment, as a vector environment gives them."""
    first = values[0]
    if isinstance(first, dict):
        return {key: stacked([each[key] for each in values]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(stacked, zip(*values, strict=True)))
    is_plain = not isinstance(first, bytes) and len({np.shape(each) for each in values}) == 1
    return np.stack(values) if is_plain else list(values)
