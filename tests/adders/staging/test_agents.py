"""Environments and agents that do not take part in every step."""

import itertools
import uuid

import dm_env
import numpy as np
import pytest
import tree
from hypothesis import given
from hypothesis import strategies as st

import replaysvc
from replaysvc.adders.sending import flow_control
from tests import model
from tests.harness import eventually
from tests.model import Episode, drain, expected_items, few_examples, leaf, queue

OBSERVATION = {
    "frames": leaf(3, 2, 3, dtype="uint8", frame_stack_axis=0),
    "text": leaf(dtype="string"),
}
KINDS = {
    "transitions": {"n_step": {"steps": 3, "discount": 0.9}},
    "episodes": {"episode": {"max_length": 9}},
    "padded": {"sequence": {"length": 4, "period": 2, "pad_start": 1}},
    "joined": {"sequence": {"length": 3, "period": 2, "end_of_episode": "continue"}},
}
SCALARS = {"environment": {"observation": leaf(), "action": leaf()}, "extras": {}}
CONFIG = {
    "environment": {"observation": OBSERVATION, "action": leaf(dtype="int32")},
    "extras": {"state": leaf(2)},
    "tables": {name: queue(**kind) for name, kind in KINDS.items()}
    | {"agents": queue(n_step={"steps": 3, "discount": 1, "short_starts": False}, **SCALARS)},
}
JUNK = {"frames": np.full((3, 2, 3), 255, np.uint8), "text": None}
IGNORED_STEP = np.nan, JUNK, np.nan, np.nan, {"state": np.full(2, np.nan)}


@pytest.fixture(autouse=True)
def small_rings(monkeypatch):
    monkeypatch.setattr(flow_control, "_BLOCK_ROWS", 1)


def episode_with_text(rng, actions):
    episode = Episode(rng, actions, frames=3, terminal=actions % 2)
    texts = (np.array(rng.bytes(rng.integers(1, 9)), object) for _ in itertools.count())
    episode.observations = [{"frames": x, "text": next(texts)} for x in episode.observations]
    return episode


def turns(episodes, mode):
    """One member's calls: the method, its values, whether it ends, and any final observation."""
    for before, episode, after in zip(
        [None, *episodes], episodes, [*episodes[1:], episodes[0]], strict=False
    ):
        if before is None or mode == "disabled":
            yield "add_first", episode.observations[0]
        elif mode == "next_step":
            yield "add", ((np.nan, episode.observations[0], *IGNORED_STEP[2:]), False, None)
        for action, (kind, reward, discount, seen), extras in episode.steps():
            restarts = kind.last() and mode == "same_step"
            values = action, after.observations[0] if restarts else seen, reward, discount, extras
            yield "add", (values, kind.last(), seen if restarts else None)


@few_examples
@given(
    st.lists(st.lists(st.integers(1, 8), min_size=1, max_size=3), min_size=1, max_size=3),
    st.sampled_from(["next_step", "same_step", "disabled"]),
    st.integers(0, 99),
)
def test_members_that_did_not_step_are_left_out(replay, lengths, mode, seed):
    rng, name = np.random.default_rng(seed), uuid.uuid4().hex
    members = [[episode_with_text(rng, actions) for actions in own] for own in lengths]
    pending = [list(turns(episodes, mode)) for episodes in members]
    settings = {"autoreset_mode": mode, "name": name, "max_in_flight_items": 999}
    with replay.vector_adder(list(KINDS), len(members), **settings) as adder:
        while any(pending):
            method = rng.choice([own[0][0] for own in pending if own])
            mask = [bool(own) and own[0][0] == method and rng.random() < 0.6 for own in pending]
            idle = JUNK if method == "add_first" else (IGNORED_STEP, rng.random() < 0.5, None)
            calls = [own.pop(0)[1] if x else idle for own, x in zip(pending, mask, strict=True)]
            if method == "add_first":
                adder.add_first(model.stack(calls), mask)
                continue
            values, ended, finals = zip(*calls, strict=True)
            actions, seen, rewards, discounts, extras = model.stack(values)
            step = actions, seen, rewards, ended, np.zeros(len(ended)), {"final_obs": finals}
            adder.add(*step, extras=extras, discounts=discounts, mask=mask)

    for table, kind in KINDS.items():
        found = [tree.map_structure(as_array, sample.data) for sample in drain(replay, table)]
        expected = [item for episodes in members for item in expected_items(kind, episodes)]
        model.assert_same_items(sorted(found, key=identity), sorted(expected, key=identity))
    episodes = list(itertools.chain(*members))
    actor = eventually(
        lambda: (x := replay.actors().get(name)) and x.episodes == len(episodes) and x
    )
    assert actor.steps == adder.stats().steps == sum(map(sum, lengths))
    assert actor.mean_return == pytest.approx(np.mean([sum(x.rewards) for x in episodes]), abs=1e-5)
    assert actor.mean_length == pytest.approx(actor.steps / len(episodes))


def as_array(value):
    return np.array(value, object) if isinstance(value, bytes) else value


def identity(item):
    observations = item.observation, getattr(item, "next_observation", item.observation)
    return [each["frames"].tobytes() for each in observations]


@pytest.mark.parametrize("recipe", ["an adder for each", "a mask"])
def test_an_agent_that_is_truncated_early_keeps_its_discounts(replay, recipe):
    """Red is truncated after five steps, and blue terminates after eight."""
    ends = {5: dm_env.truncation, 8: dm_env.termination}
    if recipe == "a mask":
        with replay.vector_adder("agents", 2, autoreset_mode="disabled") as adder:
            adder.add_first([0, 100])
            for t in range(1, 9):
                flags = [False, t == 8], [t == 5, False]
                adder.add([0, 0], [t, 100 + t], [1, 1], *flags, mask=[t <= 5, True])
    else:
        with replay.adder("agents") as red, replay.adder("agents") as blue:
            red.add_first(dm_env.restart(0))
            blue.add_first(dm_env.restart(100))
            for t in range(1, 9):
                for adder, first, last in [(red, 0, 5), (blue, 100, 8)][t > 5 :]:
                    adder.add(0, (ends[t] if t == last else dm_env.transition)(1, first + t))
    items = sorted((sample.data for sample in drain(replay, "agents")), key=lambda x: x.observation)
    assert [item.discount for item in items] == [1] * 5 + [1] * 5 + [0] * 3
    assert [item.reward for item in items] == [3, 3, 3, 2, 1] + [3] * 6 + [2, 1]


def test_final_observations_that_contradict_the_mode_are_refused(replay):
    no, zeros = np.zeros(2, bool), np.zeros(2)
    with replay.vector_adder("agents", 2, autoreset_mode="next_step") as adder:
        adder.add_first(zeros)
        with pytest.raises(replaysvc.SpecError, match=r"environments \[1\].*'final_obs'"):
            adder.add(zeros, zeros, zeros, [False, True], no, {"final_obs": [None, 5.0]})
        assert adder.stats().steps == 0
