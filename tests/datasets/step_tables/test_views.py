"""Each view against a plain oracle, over random episodes, flushes and kinds of table."""

import itertools

import dm_env
import numpy as np
import pytest
import tree
from hypothesis import given
from hypothesis import strategies as st

from replaysvc import SpecError, views
from replaysvc.adders.sending import flow_control
from tests.adders.staging.test_items import vector_steps
from tests.datasets.step_tables import oracle
from tests.model import Episode, assert_same_items, drain, few_examples, leaf, queue

OBSERVATIONS = {
    "small": ({"size": 3}, leaf(3)),
    "medium": ({"size": 200}, leaf(200)),
    "large": ({"size": 300}, leaf(300)),
    "frames_first": ({"frames": 3}, leaf(3, 2, 3, dtype="uint8", frame_stack_axis=0)),
    "frames_last": ({"frames": 4, "axis": 2}, leaf(2, 3, 4, dtype="uint8", frame_stack_axis=2)),
}
WINDOW = 7
KINDS = {
    "steps": {"steps": {}},
    "episodes": {"episode": {"max_length": 30}},
    "masked": {"episode": {"max_length": 30, "mask": True}},
}
N_STEP = {"steps": 3, "discount": 0.9, "short_starts": False}
GOALS = {key: leaf(2, dtype="int64") for key in ("achieved_goal", "desired_goal", "state")}
TABLES = {
    f"{name}_{kind}": {
        **settings,
        "environment": {"observation": observation, "action": leaf(dtype="int32")},
        "extras": {"state": leaf(2)},
    }
    for name, (_, observation) in OBSERVATIONS.items()
    for kind, settings in [
        *((kind, {**settings, "max_size": 10_000}) for kind, settings in KINDS.items()),
        ("n_step", queue(n_step=N_STEP)),
    ]
} | {
    f"goals_{kind}": {
        **KINDS[kind],
        "max_size": 10_000,
        "environment": {"observation": GOALS, "action": leaf(dtype="int64")},
    }
    for kind in ("steps", "episodes")
}

observations = st.sampled_from(sorted(OBSERVATIONS))
kinds = st.sampled_from(sorted(KINDS))
step_kinds = st.just("steps")
lengths = st.lists(st.integers(1, 25), min_size=1, max_size=5)
flushes = st.sets(st.integers(0, 60), max_size=4)
CONFIG = {"tables": TABLES}


@pytest.fixture(autouse=True)
def small_rings(monkeypatch):
    """So that short episodes wrap and grow the ring, as long runs do."""
    monkeypatch.setattr(flow_control, "_BLOCK_ROWS", 1)


def make_episodes(observation, lengths):
    rng, shape = np.random.default_rng(sum(lengths)), OBSERVATIONS[observation][0]
    return oracle.numbered_actions([Episode(rng, n, terminal=n % 2, **shape) for n in lengths])


def store(replay, tables, episodes, flush_at=()):
    replay.clear(tables[0])
    steps = itertools.count()
    with replay.adder(tables) as adder:
        for episode in episodes:
            adder.add_first(dm_env.restart(episode.observations[0]))
            for step in episode.steps():
                adder.add(*step)
                if next(steps) in flush_at:
                    adder.flush()


def assert_gives(replay, table, view, expected):
    """Draws until every expected step has come, and checks the first sample of each."""
    found = {}
    with replay.batches(table, 256, view=view) as batches:
        for _, data in itertools.islice(batches, 2000):
            numbers, rows = np.unique(data.action.reshape(256, -1)[:, 0], return_index=True)
            for number, row in zip(numbers.tolist(), rows, strict=True):
                if number not in found:
                    found[number] = tree.map_structure(lambda x, row=row: x[row], data)
            if len(found) >= len(expected):
                break
    assert sorted(found) == sorted(expected)
    assert_same_items([found[number] for number in expected], list(expected.values()))


@few_examples
@given(observations, kinds, lengths, flushes, st.integers(1, WINDOW - 1))
def test_n_step_is_as_the_oracle_says(replay, observation, kind, lengths, flush_at, steps):
    table, episodes = f"{observation}_{kind}", make_episodes(observation, lengths)
    store(replay, [table], episodes, flush_at)
    assert_gives(replay, table, views.NStep(steps, 0.9), oracle.transitions(episodes, steps, 0.9))


@few_examples
@given(observations, step_kinds, lengths, flushes)
def test_n_step_equals_an_n_step_table(replay, observation, kind, lengths, flush_at):
    tables = [f"{observation}_{kind}", f"{observation}_n_step"]
    store(replay, tables, make_episodes(observation, lengths), flush_at)
    stored = {int(sample.data.action): sample.data for sample in drain(replay, tables[1])}
    assert len(stored) == sum(lengths)
    assert_gives(replay, tables[0], views.NStep(3, 0.9), stored)


@few_examples
@given(
    observations,
    kinds,
    lengths,
    flushes,
    st.integers(1, WINDOW),
    st.sampled_from(["zero_pad", "skip"]),
    st.sets(st.sampled_from(["observation", "state"])),
)
def test_windows_are_as_the_oracle_says(
    replay, observation, kind, lengths, flush_at, length, ending, untimed
):
    table, episodes = f"{observation}_{kind}", make_episodes(observation, [*lengths, WINDOW])
    store(replay, [table], episodes, flush_at)
    expected = oracle.windows(episodes, length, ending, untimed)
    assert_gives(replay, table, views.Window(length, ending, untimed), expected)


@few_examples
@given(observations, step_kinds, lengths, st.integers(1, WINDOW))
def test_a_continued_window_runs_into_the_next_episode(replay, observation, kind, lengths, length):
    table, episodes = f"{observation}_{kind}", make_episodes(observation, lengths)
    store(replay, [table], episodes)
    expected = oracle.windows(episodes, length, "continue")
    assert_gives(replay, table, views.Window(length, "continue"), expected)


def test_a_flush_does_not_cut_a_continued_window(replay):
    episodes = make_episodes("small", [5, 6])
    store(replay, ["small_steps"], episodes, flush_at=[4])
    expected = oracle.windows(episodes, 4, "continue")
    assert_gives(replay, "small_steps", views.Window(4, "continue"), expected)


@few_examples
@given(observations, step_kinds, lengths)
def test_reset_and_close_keep_an_episode_as_a_truncated_one(replay, observation, kind, lengths):
    table, episodes = f"{observation}_{kind}", make_episodes(observation, lengths)
    replay.clear(table)
    with replay.adder(table) as adder:
        for episode in episodes:
            for _ in range(2):  # an episode with no step leaves nothing
                adder.reset()
                adder.add_first(dm_env.restart(episode.observations[0]))
            for action, timestep, extras in episode.steps():
                adder.add(action, timestep._replace(step_type=dm_env.StepType.MID), extras)
    assert adder.stats().episodes_abandoned == 0
    assert_gives(
        replay, table, views.Window(5, "continue"), oracle.windows(episodes, 5, "continue")
    )


@few_examples
@given(observations, step_kinds, st.sampled_from(["next_step", "same_step", "disabled"]), flushes)
def test_a_vector_adder_keeps_each_environments_steps_in_order(
    replay, observation, kind, mode, flush_at
):
    table, calls = f"{observation}_{kind}", 40
    lengths = np.random.default_rng(len(flush_at)).integers(1, 12, 3 * calls).tolist()
    episodes = make_episodes(observation, lengths)
    streams, actions = [episodes[env::3] for env in range(3)], set()
    replay.clear(table)
    with replay.vector_adder(table, 3, autoreset_mode=mode) as adder:
        script = itertools.islice(vector_steps(streams, mode), calls)
        for call, (method, arguments, keywords) in enumerate(script):
            getattr(adder, method)(*arguments, **keywords)
            actions |= set(arguments[0].tolist()) if method == "add" else set()
            if call in flush_at:
                adder.flush()
    for episode in episodes:  # closing cut the last of each stream short
        steps = len(actions.intersection(episode.actions))
        del episode.actions[steps:], episode.observations[steps + 1 :]
    assert_gives(replay, table, views.NStep(4, 0.5), oracle.transitions(episodes, 4, 0.5))


def distance_reward(achieved, goal):
    return -np.abs(achieved - goal).sum(axis=-1)


@pytest.mark.parametrize("kind", ["steps", "episodes"])
def test_hindsight_takes_goals_from_later_in_the_episode(replay, kind):
    def seen(episode, t):
        return {"achieved_goal": [episode, t], "desired_goal": [-1, -1], "state": [episode, t]}

    with replay.adder(f"goals_{kind}") as adder:
        for episode in range(4):
            adder.add_first(dm_env.restart(seen(episode, 0)))
            for t in range(12):
                make = dm_env.termination if t == 11 else dm_env.transition
                adder.add(t, make(7.0, seen(episode, t + 1)))
    view = views.Hindsight(distance_reward, share=0.75)
    with replay.batches(f"goals_{kind}", 20_000, view=view, reuse=1) as batches:
        data = next(batches).data
    now, after = data.observation, data.next_observation
    is_new = now["desired_goal"][:, 0] >= 0
    assert is_new.mean() == pytest.approx(0.75, abs=0.02)
    assert np.array_equal(now["desired_goal"], after["desired_goal"])
    assert np.array_equal(after["achieved_goal"], now["state"] + [0, 1])
    rewards = distance_reward(after["achieved_goal"], after["desired_goal"])
    assert np.array_equal(data.reward, np.where(is_new, rewards, 7))
    (episode, t), (goal_episode, goal_t) = now["state"][is_new].T, now["desired_goal"][is_new].T
    assert np.array_equal(goal_episode, episode)
    for start in (0, 8, 11):
        counts = np.bincount(goal_t[t == start] - start)
        assert (counts[0], len(counts) - 1) == (0, 12 - start)
        np.testing.assert_allclose(counts[1:], counts[1:].mean(), rtol=0.6)
    for bad in (lambda achieved, goal: 0.0, lambda achieved, goal: np.full(len(goal), np.nan)):
        with pytest.raises(SpecError, match=r"compute_reward gave .* one for each row"):
            next(replay.batches(f"goals_{kind}", 64, view=views.Hindsight(bad)))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("small_steps", {"view": views.Window(2, "skip", "stat")}, "did you mean 'state'"),
        ("small_steps", {"view": views.Hindsight(len)}, "it must be a mapping"),
        ("goals_steps", {"view": views.Hindsight(len, goal="desired")}, "'desired_goal'"),
        ("small_steps", {"view": views.NStep}, r"expected a views\.NStep, Window or"),
        ("small_steps", {"reuse": 0}, "reuse is 0"),
        ("small_steps", {"pad_to": 4}, "pad_to is for items of open length"),
        ("small_n_step", {"view": views.Window(2)}, "are for a `steps` table"),
        ("small_episodes", {"reuse": 2}, "an `episode` table with a view"),
    ],
)
def test_a_reading_that_cannot_work_says_what_to_use(replay, table, options, message):
    with pytest.raises(SpecError, match=f"table '{table}': .*{message}|^reuse is 0"):
        replay.batches(table, 4, **options)
