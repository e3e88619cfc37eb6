"""Adders store what the plain model says, by every path: inline, shared chunks and frame stacks."""

import itertools

import dm_env
import numpy as np
import pytest
import tree
from hypothesis import given
from hypothesis import strategies as st

import replaysvc
from replaysvc.adders.sending import flow_control
from replaysvc.config.kinds import Sequence
from replaysvc.trajectories import windows
from tests import model
from tests.harness import running_server
from tests.model import Episode, assert_same_items, drain, expected_items, few_examples, leaf, queue

OBSERVATIONS = {
    "small": ({"size": 3}, leaf(3)),
    "large": ({"size": 300}, leaf(300)),
    "stack_first": ({"frames": 3, "axis": 0}, leaf(3, 2, 3, dtype="uint8", frame_stack_axis=0)),
    "stack_last": ({"frames": 4, "axis": 2}, leaf(2, 3, 4, dtype="uint8", frame_stack_axis=-1)),
}
ENDINGS = ("zero_pad", "truncate", "write", "continue")
KINDS = [
    {"n_step": {"steps": 1, "discount": 1.0}},
    {"n_step": {"steps": 3, "discount": 0.9}},
    {"n_step": {"steps": 6, "discount": 0.5, "short_starts": False}},
    {"episode": {"max_length": 100}},
    {"episode": {"max_length": 100, "mask": True}},
    {"sequence": {"length": 4, "period": 2, "mask": True, "first_row_only": ["state"]}},
    {"sequence": {"length": 1, "period": 1}},
    *(
        {
            "sequence": {
                "length": length,
                "period": period,
                "end_of_episode": end,
                "mask": period == 2,
            }
        }
        for length, period in [(3, 2), (2, 5), (21, 1), (20, 10)]
        for end in ENDINGS
    ),
    *(
        {"sequence": {"length": 6, "pad_start": 3, "end_of_episode": end, **more}}
        for more in ({"period": 2, "first_row_only": ["state"]}, {"period": 1})
        for end in ENDINGS
    ),
]
PADDED_STARTS = [i for i, kind in enumerate(KINDS) if "pad_start" in kind.get("sequence", ())]
TABLES = {
    f"{name}{index}": queue(
        environment={"observation": observation, "action": leaf(dtype="int32")}, **kind
    )
    for name, (_, observation) in OBSERVATIONS.items()
    for index, kind in enumerate(KINDS)
}

episode_lengths = st.lists(st.integers(1, 6) | st.integers(1, 45), min_size=1, max_size=4)
table_choices = st.tuples(
    st.sampled_from(sorted(OBSERVATIONS)),
    st.lists(st.integers(0, len(KINDS) - 1), min_size=1, max_size=3, unique=True),
)


@pytest.fixture(scope="module")
def replay():
    config = {"extras": {"state": leaf(2)}, "tables": TABLES}
    with running_server(config) as server, replaysvc.connect(server.address, 30) as client:
        yield client


@pytest.fixture(autouse=True)
def small_rings(monkeypatch):
    """So that short episodes wrap and grow the history, as long runs do."""
    monkeypatch.setattr(flow_control, "_BLOCK_ROWS", 1)


def make_episodes(seed, lengths, observation):
    rng = np.random.default_rng(seed)
    shape = OBSERVATIONS[observation][0]
    return [Episode(rng, length, terminal=length % 2, **shape) for length in lengths]


@few_examples
@given(table_choices, episode_lengths, st.booleans(), st.booleans())
def test_a_single_adder_stores_what_the_model_does(replay, choice, lengths, delta, in_blocks):
    observation, indices = choice
    names = [f"{observation}{index}" for index in indices]
    episodes = make_episodes(sum(lengths), lengths, observation)
    with replay.adder(names, delta_encoded=delta, max_in_flight_items=1000) as adder:
        for episode in episodes:
            adder.add_first(dm_env.restart(episode.observations[0]))
            send_in_blocks(adder, in_blocks)
            for step in episode.steps():
                adder.add(*step)
    for name in names:
        found = [sample.data for sample in drain(replay, name)]
        assert_same_items(found, expected_items(TABLES[name], episodes))


def send_in_blocks(adder, in_blocks):
    """Queues keep the order that these tests need, but would otherwise get items one by one."""
    if in_blocks:
        sender = adder._recording
        sender.flow = sender.flow._replace(block_items=500, burst_seconds=None)


@few_examples
@given(table_choices, episode_lengths, st.integers(1, 60))
def test_calls_that_skip_the_checks_never_pass_the_size_of_a_block(
    replay, monkeypatch, choice, lengths, block_items
):
    monkeypatch.setattr(flow_control, "_BLOCK_ROWS", 1024)
    observation, indices = choice
    names = [f"{observation}{index}" for index in indices]
    episodes = make_episodes(sum(lengths), lengths * 3, observation)
    with replay.adder(names, max_in_flight_items=10_000, max_delay=60) as adder:
        for episode in episodes:
            adder.add_first(dm_env.restart(episode.observations[0]))
            sender = adder._recording
            sender.flow = sender.flow._replace(block_items=block_items, burst_seconds=None)
            for step in episode.steps():
                adder.add(*step)
                sender._stage.copy_waiting()
                assert sender._blocks.unsent_items < block_items
    for name in names:
        found = [sample.data for sample in drain(replay, name)]
        assert_same_items(found, expected_items(TABLES[name], episodes))


def vector_steps(streams, mode):
    """What a vector environment would show of each environment's episodes: (method, arguments)."""
    pending = [iter(stream) for stream in streams]
    current = [next(episodes) for episodes in pending]
    t = [0] * len(streams)
    yield "add_first", (np.stack([e.observations[0] for e in current]),), {}
    while True:
        rows, finals, ended = [], np.full(len(streams), None), np.zeros(len(streams), bool)
        for env, episode in enumerate(current):
            if t[env] == len(episode.actions):  # under next_step, the step that only resets
                current[env], t[env] = next(pending[env]), 0
                rows.append(
                    (np.int32(-7), current[env].observations[0], 0.0, 1.0, episode.extras[0])
                )
                continue
            now, t[env] = t[env], t[env] + 1
            ended[env], seen = t[env] == len(episode.actions), episode.observations[now + 1]
            if ended[env] and mode != "next_step":
                current[env], t[env] = next(pending[env]), 0
                if mode == "same_step":
                    finals[env], seen = seen, current[env].observations[0]
            outcome = episode.rewards[now], episode.discounts[now], episode.extras[now]
            rows.append((episode.actions[now], seen, *outcome))
        actions, observations, rewards, discounts, extras = model.stack(rows)
        step = actions, observations, rewards, ended, np.zeros_like(ended), {"final_obs": finals}
        yield "add", step, {"extras": extras, "discounts": discounts}
        if mode == "disabled" and ended.any():
            yield "add_first", (np.stack([e.observations[0] for e in current]), ended), {}


@few_examples
@given(
    table_choices,
    st.lists(episode_lengths, min_size=1, max_size=3),
    st.sampled_from(["next_step", "same_step", "disabled"]),
    st.integers(1, 40),
)
def test_a_vector_adder_stores_what_single_adders_do(replay, choice, plans, mode, calls):
    observation, indices = choice
    names = [f"{observation}{index}" for index in indices[:2]]
    streams = [
        make_episodes(env, itertools.islice(itertools.cycle(lengths), calls + 2), observation)
        for env, lengths in enumerate(plans)
    ]
    singles = [replay.adder(names, max_in_flight_items=1000) for _ in streams]
    vector = replay.vector_adder(names, len(streams), autoreset_mode=mode, max_in_flight_items=1000)
    steps_of = np.zeros(len(streams), int)
    with vector:
        for method, arguments, keywords in itertools.islice(vector_steps(streams, mode), calls + 1):
            getattr(vector, method)(*arguments, **keywords)
            send_in_blocks(vector, True)
            if method == "add":
                steps_of += arguments[0] != -7
    from_vector = {name: drain(replay, name) for name in names}
    for adder, stream, left in zip(singles, streams, steps_of, strict=True):
        with adder:
            for episode in itertools.takewhile(lambda _: adder.stats().steps < left, stream):  # noqa: B023
                adder.add_first(dm_env.restart(episode.observations[0]))
                for step in itertools.islice(episode.steps(), left - adder.stats().steps):
                    adder.add(*step)
    assert vector.stats().steps == steps_of.sum()
    for name in names:
        assert contents(from_vector[name]) == contents(drain(replay, name))


def contents(samples):
    return sorted([array.tobytes() for array in tree.flatten(sample.data)] for sample in samples)


@pytest.mark.parametrize("name", [f"{o}{i}" for o in OBSERVATIONS for i in (1, 4, 5, 8, 10, 24)])
def test_sampled_items_can_be_inserted_again(replay, name):
    episodes = make_episodes(0, [7, 2, 4], name.rstrip("0123456789"))
    with replay.adder(name) as adder:
        for episode in episodes:
            episode.play(adder)
    with replay.batches(name, replay.tables()[name].size) as batches:
        replay.insert(name, next(batches).data, priorities=2.5)
    samples = drain(replay, name)
    assert {sample.info.priority for sample in samples} == {2.5}
    assert_same_items([s.data for s in samples], expected_items(TABLES[name], episodes))


@pytest.mark.parametrize("observation", OBSERVATIONS)
def test_a_padded_start_is_stored_and_prioritized_as_the_model_says(replay, observation):
    names = [f"{observation}{index}" for index in PADDED_STARTS]
    episodes = make_episodes(0, [1, 7, 2, 4], observation)
    by_block = replaysvc.adders.BlockPriority(lambda items: items.extras["mask"].argmax(axis=1) + 1)
    functions = itertools.cycle(
        [lambda item: item.extras["mask"].argmax() + 1] * 4 + [by_block] * 4
    )
    priority = dict(zip(names, functions, strict=False))
    with replay.adder(names, priority=priority, max_in_flight_items=1000) as adder:
        for episode in episodes:
            episode.play(adder)
    assert adder.stats().episodes_too_short == 1
    for name in names:
        samples, expected = drain(replay, name), expected_items(TABLES[name], episodes)
        assert_same_items([sample.data for sample in samples], expected)
        leads = [item.extras["mask"].argmax() for item in expected]
        assert [sample.info.priority - 1 for sample in samples] == leads


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 30), st.data())
def test_window_arithmetic_for_any_length_and_period(length, period, actions, data):
    ending, pad = data.draw(st.sampled_from(ENDINGS)), data.draw(st.integers(0, length - 1))
    settings = {"length": length, "period": period, "end_of_episode": ending, "pad_start": pad}
    episode = Episode(np.random.default_rng(0), actions)
    episode.observations = list(np.arange(1, actions + 2))
    t = np.arange(1, actions + 1)
    _, starts, lengths = windows.sequences(t, t == actions, Sequence(**settings))
    found = [range(max(s, 0) + 1, s + n + 1) for s, n in zip(starts, lengths, strict=True)]
    assert list(map(list, found)) == [
        [row for row in item.observation if row] for item in model.sequences([episode], **settings)
    ]


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 20), st.sampled_from(ENDINGS[:2]))
def test_with_a_padded_start_each_step_follows_a_burn_in_once(burn_in, period, actions, ending):
    length = burn_in + period + 1
    kind = Sequence(length=length, period=period, pad_start=burn_in, end_of_episode=ending)
    t = np.arange(1, actions + 1)
    _, starts, lengths = windows.sequences(t, t == actions, kind)
    learned = [range(s + burn_in, s + n - 1) for s, n in zip(starts, lengths, strict=True)]
    assert all(learned)
    assert list(itertools.chain(*learned)) == list(range(actions))


def test_three_step_transitions_of_five_actions():
    t = np.arange(1, 6)
    _, starts, lengths = windows.transitions(t, t == 5, 3, short_starts=True)
    pairs = [f"{start + 1}>{start + n + 1}" for start, n in zip(starts, lengths, strict=True)]
    assert pairs == ["1>2", "1>3", "1>4", "2>5", "3>6", "4>6", "5>6"]
