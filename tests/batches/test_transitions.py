"""Sequences to transitions: numbers that a reader can work out, and the n-step adder's."""

import itertools

import dm_env
import numpy as np
import pytest
import tree
from hypothesis import given
from hypothesis import strategies as st

import replaysvc
from replaysvc import SpecError
from replaysvc.batches.keys import with_priorities
from replaysvc.batches.transitions import (
    n_step_transitions,
    one_step_transitions,
    sarsa_transitions,
    split_burn_in,
    valid_transitions,
)
from replaysvc.config.model import Config
from replaysvc.specs.samples import Step
from tests.harness import running_server
from tests.model import few_examples

MASKS = [("mask", "is_last"), ("mask",), ()]


def window(rows: str, masks=(), **extras) -> Step:
    """A batch of one. F first row, m middle, t terminating step, L final observation, 0 padding."""
    kinds = np.array([list(rows)])
    acted, numbers = np.isin(kinds, list("Fmt")), np.arange(1, len(rows) + 1)
    columns = {"mask": kinds != "0", "is_last": kinds == "L"}
    return Step(
        observation=np.float32(numbers * (kinds != "0")),
        action=np.int32(numbers * acted),
        reward=np.float32(10.0 ** (numbers - 1) * acted),
        discount=np.float32(acted & (kinds != "t")),
        start_of_episode=kinds == "F",
        extras={**{key: columns[key] for key in masks}, **extras} or (),
    )


def bits(valid) -> str:
    return "".join(str(int(flag)) for flag in np.asarray(valid)[0])


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize(
    ("rows", "valid", "valid_for_sarsa"),
    [
        ("Fmmm", "111", "111"),
        ("FmtL", "111", "111"),
        ("FmmL", "111", "110"),
        ("FtL00", "1100", "1100"),
        ("FmL00", "1100", "1000"),
        ("mtLFm", "1101", "1101"),
        ("mLFmL", "1011", "0010"),
        ("L000", "000", "000"),
        ("F", "", ""),
    ],
)
def test_padding_and_episode_boundaries_are_not_valid(rows, valid, valid_for_sarsa, masks):
    assert bits(valid_transitions(window(rows, masks))) == valid
    assert bits(sarsa_transitions(window(rows, masks))[1]) == valid_for_sarsa


@pytest.mark.parametrize(("masks", "valid"), [(MASKS[0], "110"), (MASKS[1], "110"), ((), "100")])
def test_only_a_mask_tells_a_last_step_of_zeros_from_padding(masks, valid):
    sequences = window("FtL0", masks)
    sequences.observation[0, 2] = sequences.action[0, 1] = 0
    assert bits(valid_transitions(sequences)) == "110"  # The reward still shows it.
    sequences.reward[0, 1] = 0
    assert bits(valid_transitions(sequences)) == valid


def test_one_step_and_sarsa():
    sequences = window("FmtL", MASKS[0], log_prob=np.float32([[-1, -2, -3, 0]]))
    transitions, _ = one_step_transitions(sequences)
    expected = (
        [1, 2, 3],
        [1, 2, 3],
        [1, 10, 100],
        [1, 1, 0],
        [2, 3, 4],
        {"log_prob": [-1, -2, -3]},
    )
    assert tree.map_structure(lambda array: array[0].tolist(), transitions) == expected
    assert sarsa_transitions(sequences)[0].next_action.tolist() == [[2, 3, 0]]


def test_n_step_returns_stop_at_the_end_of_an_episode_and_of_the_window():
    transitions, valid = n_step_transitions(window("FmmmLFmm"), steps=3, discount=0.5)
    assert bits(valid) == "1111011"
    assert transitions.reward[valid].tolist() == [31, 310, 600, 1000, 600_000, 1_000_000]
    assert transitions.discount[valid].tolist() == [0.25, 0.25, 0.5, 1, 0.5, 1]
    assert transitions.next_observation[valid].tolist() == [4, 5, 5, 5, 8, 8]


def test_burn_in_with_a_state_in_every_row():
    state = (np.arange(8).reshape(1, 4, 2),)
    initial, burn_in, rest = split_burn_in(window("Fmmm", core=state), 1, "core")
    assert initial[0].tolist() == [[0, 1]]
    assert burn_in.observation.tolist() == [[1]]
    assert rest.observation.tolist() == [[2, 3, 4]]
    assert rest.extras["core"][0].shape == (1, 3, 2)


def test_burn_in_with_a_state_stored_once_that_is_as_wide_as_the_window():
    sequences = window("Fmmm", MASKS[0], core=np.float32([[5, 6, 7, 8]]))
    initial, _, rest = split_burn_in(sequences, 2, "core", first_row_only=["core"])
    assert initial.tolist() == [[5, 6, 7, 8]]
    assert set(rest.extras) == {"mask", "is_last"}
    assert one_step_transitions(rest)[0].reward.tolist() == [[100]]


def test_a_state_that_may_be_either_is_refused_until_it_is_named():
    sequences = window("Fmmm", core=np.float32([[5, 6, 7, 8]]))
    with pytest.raises(SpecError, match="may be one state of width 4, or a number for each row"):
        split_burn_in(sequences, 2, "core")
    assert split_burn_in(sequences, 2, "core", first_row_only=[])[0].tolist() == [5]


def test_the_state_after_a_padded_start_is_that_of_the_first_real_row():
    sequences = window("00FmtL", MASKS[0], core=np.arange(12).reshape(1, 6, 2))
    state, _, rest = split_burn_in(sequences, 2, "core")
    assert state.tolist() == [[4, 5]]
    assert (bits(valid_transitions(sequences)), bits(valid_transitions(rest))) == ("00111", "111")


def test_priorities_with_time_first_are_refused():
    with pytest.raises(SpecError, match="transpose"):
        with_priorities(np.zeros((2, 3), np.uint64), np.ones((3, 2)))


def test_an_actors_own_mask_of_actions_is_no_mask_of_padding():
    assert bits(valid_transitions(window("FtL0", mask=np.ones((1, 4, 4), bool)))) == "110"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: one_step_transitions(s), r"extras\['core'\] has no time dimension"),
        (lambda s: one_step_transitions(s, first_row_only=["cor"]), "'cor' is not a key"),
        (lambda s: split_burn_in(s, 3, "core"), "leave some of the 3 rows"),
        (lambda s: split_burn_in(s, 1, "state"), "'state' is not a key"),
        (lambda s: n_step_transitions(s, 0, 0.5), "steps: .* 1"),
        (lambda s: n_step_transitions(s, 2, 1.5), "discount: .*from 0 to 1"),
        (lambda s: valid_transitions((None, s)), "expected the `data` of a sample"),
        (lambda s: valid_transitions(tree.map_structure(lambda a: a[0], s)), "batch, time"),
        (lambda s: valid_transitions(s._replace(start_of_episode=[[True]])), "builtins.list"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(SpecError, match=message):
        call(window("Fmm", core=np.zeros((1, 8))))


def everything(sequences):
    return (
        n_step_transitions(sequences, 3, {"a": 0.5, "b": [0.25, 1.0]}),
        sarsa_transitions(sequences),
        split_burn_in(sequences, 2, "core"),
    )


ROWS = ("FmtL00", "mmLFmm", "00FmtL")


def mixed_batch(masks):
    windows = [window(rows, masks, core=np.arange(12.0).reshape(1, 6, 2)) for rows in ROWS]
    batch = tree.map_structure(lambda *arrays: np.concatenate(arrays), *windows)
    rewards = {"a": np.int32(batch.reward), "b": np.stack([batch.reward, -batch.reward], -1)}
    return batch._replace(reward=rewards)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:gast")
@pytest.mark.parametrize(("masks", "time"), [(MASKS[0], 6), ((), None)])
def test_tensorflow_agrees_with_numpy(masks, time, caplog):
    tf = pytest.importorskip("tensorflow")

    batch = mixed_batch(masks)
    signature = tree.map_structure(lambda a: tf.TensorSpec((3, time, *a.shape[2:]), a.dtype), batch)
    traced = tf.function(everything).get_concrete_function(signature)
    results = traced(tree.map_structure(tf.constant, batch))
    for got, expected in zip(tree.flatten(results), tree.flatten(everything(batch)), strict=True):
        np.testing.assert_array_equal(got.numpy(), expected, strict=True)
    if time:
        assert all(out.shape.is_fully_defined() for out in tree.flatten(traced.structured_outputs))
    assert "AutoGraph" not in caplog.text


@pytest.mark.filterwarnings("error::UserWarning")
def test_jax_agrees_with_numpy():
    import jax

    batch = mixed_batch(())
    results = jax.jit(everything)(batch)
    for got, expected in zip(tree.flatten(results), tree.flatten(everything(batch)), strict=True):
        np.testing.assert_array_equal(got, expected)


def leaf(dtype, *shape):
    return {"shape": shape, "dtype": dtype}


# An environment's reward and discount, and the agent's discount.
TERMS = {
    "scalar": (leaf("float32"), leaf("float32"), 0.9),
    "vector": (leaf("float32", 2, 3), leaf("float64"), [0.5, 0.9, 1.0]),
    "agents": ({"a": leaf("int16"), "b": leaf("float32", 2)}, leaf("float32"), {"a": 0.5, "b": 1}),
}
STEPS = (1, 2, 4)
WINDOWS = {
    "masked": {"length": 8, "period": 2, "mask": True},
    "bare": {"length": 8, "period": 2},
    "short": {"length": 8, "period": 2, "end_of_episode": "truncate"},
    "joined": {"length": 5, "period": 1, "end_of_episode": "continue"},
}


@pytest.fixture(scope="module")
def replay():
    tables = {}
    for name, (reward, discount, agent_discount) in TERMS.items():
        numbers = {"observation": leaf("int32"), "action": leaf("int32")}
        common = {"environment": {**numbers, "reward": reward, "discount": discount}}
        common |= {"max_size": 999, "queue": True}
        for steps in STEPS:
            kind = {"steps": steps, "discount": agent_discount, "short_starts": False}
            tables[f"{name}/{steps}"] = {"n_step": kind, **common}
        for windows, kind in WINDOWS.items():
            tables[f"{name}/{windows}"] = {"sequence": kind, **common}
    config = Config(extras={"note": leaf("int32")}, tables=tables)
    with running_server(config) as server, replaysvc.connect(server.address, timeout=60) as client:
        yield client


def add_episodes(adder, environment, episodes, random):
    """Observations are numbered from 1, so that each names its row."""

    def draw(spec, choices):
        return tree.map_structure(lambda part: random.choice(choices, part.shape), spec)

    numbers = itertools.count(1)
    for length, terminates in episodes:
        adder.add_first(dm_env.restart(next(numbers)))
        for left in reversed(range(length)):
            discount = draw(
                environment.discount, [0] if terminates and not left else [0, 0.5, 1, 1]
            )
            step_type = dm_env.StepType.MID if left else dm_env.StepType.LAST
            reward = draw(environment.reward, [0, 1, -3, 8])
            timestep = dm_env.TimeStep(step_type, reward, discount, next(numbers))
            adder.add(random.integers(2), timestep, {"note": random.integers(9)})


@few_examples
@given(
    terms=st.sampled_from(list(TERMS)),
    steps=st.sampled_from(STEPS),
    windows=st.sampled_from(list(WINDOWS)),
    episodes=st.lists(st.tuples(st.integers(1, 10), st.booleans()), min_size=3, max_size=4),
    seed=st.integers(0, 99),
)
def test_n_step_agrees_with_the_n_step_adder(replay, terms, steps, windows, episodes, seed):
    def drain(table, **options):
        with replay.batches(table, replay.tables()[table].size, **options) as batches:
            return next(batches).data

    tables = [f"{terms}/{steps}", f"{terms}/{windows}"]
    environment = replay.tables()[tables[0]].declaration.environment
    with replay.adder(tables, max_in_flight_items=999) as adder:
        add_episodes(adder, environment, episodes, np.random.default_rng(seed))
    stored, sequences = drain(tables[0]), drain(tables[1], mask=windows == "short")

    made, valid = n_step_transitions(sequences, steps, TERMS[terms][2])
    assert np.array_equal(valid, np.isin(made.observation, stored.observation))
    items = np.searchsorted(stored.observation, made.observation[valid])
    # Only the end of the window may cut a return shorter than the adder's.
    window_ends = np.broadcast_to(sequences.observation.max(1, keepdims=True), valid.shape)[valid]
    ends = np.minimum(stored.next_observation[items], window_ends)
    assert np.array_equal(made.next_observation[valid], ends)
    whole = ends == stored.next_observation[items]
    tree.assert_same_structure(made, stored)
    for got, expected in zip(tree.flatten(made), tree.flatten(stored), strict=True):
        assert (got.dtype, got.shape[2:]) == (expected.dtype, expected.shape[1:])
        np.testing.assert_allclose(got[valid][whole], expected[items][whole], atol=1e-5)
