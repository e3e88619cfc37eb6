"""Any sequence of calls leaves a buffer as the oracle says, through every view."""

import os
import pickle
import random

import dm_env
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replaysvc import Buffer, views
from replaysvc.buffer import ring
from tests.buffer.oracle import KINDS, Episode, Oracle, assert_holds, environment, stacked

VIEWS = st.one_of(
    st.none(),
    st.builds(views.NStep, st.integers(1, 5) | st.just(40), st.sampled_from([0.5, 1.0])),
    st.builds(
        views.Window,
        st.integers(1, 9),
        st.sampled_from(["zero_pad", "continue", "skip"]),
        st.sampled_from([(), ("observation",), ("state",)]),
    ),
)
FEWER = settings(max_examples=settings.default.max_examples // 3)
STORIES = given(
    seed=st.integers(0, 2**16),
    max_size=st.sampled_from([1, 2, 5, 16, 70]),
    ends=st.sampled_from([0.0, 0.1, 0.4, 1.0]),
    kind=st.sampled_from(list(KINDS)),
    chosen=st.lists(VIEWS, min_size=2, max_size=2),
    storage=st.sampled_from(["raw", "raw", "compress", "path", "both"]),
    exponent=st.sampled_from([None, 0.6]),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ring, "_FEWEST_PAGE_STEPS", 7)
        patch.setattr(os, "fsync", lambda descriptor: None)  # hundreds of saves
        yield tmp_path_factory.mktemp("buffers")


def make(max_size, kind, storage, exponent, folder, **options):
    return Buffer(
        max_size,
        environment=environment(kind),
        priority_exponent=exponent,
        seed=0,
        compress=storage in ("compress", "both"),
        path=folder / "columns" if storage in ("path", "both") else None,
        **options,
    )


def ending(chance, ends):
    return chance.choice(["terminated", "truncated"]) if chance.random() < ends else "open"


def disturb(buffer, oracle, chance, chosen, folder=None):
    """Now and then: checks, deletes, writes back, or goes on with a copy."""
    roll, held = chance.random(), [each for each in oracle.episodes if oracle.held(each)]
    if roll < 0.15:
        assert_holds(buffer, oracle, chance.choice(chosen))
    elif roll < 0.21 and held:
        by_action = {buffer.get(each.keys).action[0]: each for each in buffer.episodes()}
        assert sorted(by_action) == sorted(each.steps[oracle.held(each)[0]] for each in held)
        episode = chance.choice(held)
        steps = [episode.steps[t] for t in oracle.held(episode)]
        listed = by_action[steps[0]]
        assert listed[1:] == (
            len(steps),
            sum(oracle.rewards[step] for step in steps),
            episode.ending,
            steps[0] == episode.steps[0],
        )
        if roll < 0.18 and episode.ending != "open":
            buffer.delete(listed.keys[chance.randrange(len(listed.keys))])
            episode.is_deleted = True
        else:
            buffer.update(listed.keys, reward=np.full(len(listed.keys), 8))
            oracle.rewards |= dict.fromkeys(steps, 8)
    elif roll < 0.25 and folder:
        buffer.save(folder)
        return Buffer.load(folder)
    elif roll < 0.27 and folder:
        return pickle.loads(pickle.dumps(buffer))
    return buffer


@STORIES
def test_one_environment(folder, seed, max_size, ends, kind, chosen, storage, exponent):
    chance, oracle = random.Random(seed), Oracle(max_size, kind)
    buffer = make(max_size, kind, storage, exponent, folder)
    for step in range(60):
        if step > 8 and chance.random() < 0.04:  # the loop resets, and may not say so
            oracle.cut(0)
            # After seven steps the images are those that the next episode starts with.
            if chance.random() < 0.5 or len(oracle.episodes[-1].steps) == 7:
                buffer.reset()
        *arguments, extras = oracle.step(0, ending(chance, ends))
        buffer.add(*arguments, extras=extras)
        buffer = disturb(buffer, oracle, chance, chosen, folder / "saved")
    for view in chosen:
        assert_holds(buffer, oracle, view)


def vector_step(oracle, chance, ends, mode, resetting, count=3):
    """One call's values for each environment. Some do not step, and some only reset."""
    rows, mask, finals = [], [], []
    for env in range(count):
        junk = oracle.observation(Episode(99), 0)
        mask.append(chance.random() < 0.8)
        if not mask[-1]:
            row = [junk, -1, np.nan, junk, True, False, {"state": np.float32(np.nan)}]
        elif env in resetting:
            after = oracle.observation(oracle.begin(env), 0)
            row = [resetting.pop(env), -1, 0.0, after, False, False, {"state": np.float32(0)}]
        else:
            row = list(oracle.step(env, ending(chance, ends)))
        finals.append(row[3])
        if mask[-1] and (row[4] or row[5]) and mode == "next_step":
            resetting[env] = row[3]
        elif mask[-1] and (row[4] or row[5]) and mode == "same_step":
            row[3] = oracle.observation(oracle.begin(env), 0)
        rows.append(row)
    columns = [stacked(column) for column in zip(*rows, strict=True)]
    return (
        columns,
        None if all(mask) else mask,
        {"final_obs": finals} if mode == "same_step" else {},
    )


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@FEWER
@STORIES
def test_environments_that_stop_and_start(
    folder, mode, seed, max_size, ends, kind, chosen, storage, exponent
):
    chance, oracle, resetting = random.Random(seed), Oracle(max_size, kind), {}
    buffer = make(max_size, kind, storage, exponent, folder, num_envs=3, autoreset_mode=mode)
    for _ in range(25):
        (*arguments, extras), mask, info = vector_step(oracle, chance, ends, mode, resetting)
        buffer.add(*arguments, info, extras=extras, mask=mask)
        buffer = disturb(buffer, oracle, chance, chosen, folder / "saved")
    for view in chosen:
        assert_holds(buffer, oracle, view)


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
@FEWER
@STORIES
def test_a_vector_adder_beside_adders_that_come_and_go(
    folder, mode, seed, max_size, ends, kind, chosen, storage, exponent
):
    chance, oracle, resetting = random.Random(seed), Oracle(max_size, kind), {}
    buffer = make(max_size, kind, storage, exponent, folder)
    vector, agents = buffer.vector_adder(3, autoreset_mode=mode), {}

    def start(envs):
        firsts = [oracle.begin(env) if env in envs else Episode(99) for env in range(3)]
        vector.add_first(
            stacked([oracle.observation(each, 0) for each in firsts]), np.isin(range(3), envs)
        )

    start([0, 1, 2])
    for turn in range(30):
        if turn % 2 == 0:
            (_, *values, extras), mask, info = vector_step(oracle, chance, ends, mode, resetting)
            actions, rewards, observations, *flags = values
            vector.add(actions, observations, rewards, *flags, info, extras=extras, mask=mask)
            if mode == "disabled":
                start([env for env in range(3) if oracle.current[env].ending != "open"])
        elif chance.random() < 0.15 and agents:
            name = chance.choice(list(agents))
            agents.pop(name).close()
            oracle.cut(name)
        else:
            name = chance.choice([*agents, *agents, f"agent {turn}"])
            adder = agents[name] = agents.get(name) or buffer.adder()
            is_first = not oracle.begin(name).steps
            before, action, reward, after, *flags, extras = oracle.step(name, ending(chance, ends))
            if is_first:
                adder.add_first(dm_env.restart(before))
            kind = dm_env.StepType.LAST if any(flags) else dm_env.StepType.MID
            adder.add(action, dm_env.TimeStep(kind, reward, 1 - flags[0], after), extras)
        disturb(buffer, oracle, chance, chosen)
    for view in chosen:
        assert_holds(buffer, oracle, view)
