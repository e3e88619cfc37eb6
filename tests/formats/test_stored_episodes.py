"""Putting a saved table's episodes together. It needs no format's library."""

import collections

import dm_env
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import replaysvc
from replaysvc.datasets.offline.saved import episodes_of

NUMBER = {"dtype": "int64"}
# A step's action says which it is. Observations are all alike, so they cannot tell what follows.
ENVIRONMENT = {"observation": {"shape": [300], "dtype": "float32"}, "action": NUMBER}
TABLES = {
    "steps": {"steps": {}, "max_size": 3000},
    "wide": {"steps": {}, "max_size": 3000},
    "small": {"steps": {}, "max_size": 40},
    "episodes": {"episode": {"max_length": 50}, "max_size": 1000},
    "masked": {"episode": {"max_length": 50, "mask": True}, "max_size": 1000},
}
SEEN = np.ones(300, np.float32)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    config = replaysvc.Config(environment=ENVIRONMENT, tables=TABLES)
    with (
        replaysvc.serve(config, data_dir=tmp_path_factory.mktemp("data")) as server,
        replaysvc.connect(server.address, 60) as replay,
    ):
        yield replay


@pytest.fixture
def replay(served):
    clear(served)
    return served


def clear(replay):
    for table in TABLES:
        replay.clear(table)


def stored(replay, *tables):
    """For each table: each piece's actions, and whether it has its start and its end."""
    with replaysvc.open_checkpoint(replay.checkpoint()) as saved:
        found = [list(episodes_of(saved, table)) for table in tables]
    assert all((x.rows.observation == 1).all() for pieces in found for x in pieces)
    return [
        [(x.rows.action[: x.steps].tolist(), x.has_start, x.has_end) for x in pieces]
        for pieces in found
    ]


def play(adder, actions, ends=True):
    adder.add_first(dm_env.restart(SEEN))
    for action in actions:
        make = dm_env.termination if ends and action == actions[-1] else dm_env.transition
        adder.add(action, make(0.0, SEEN))


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from("ssssef")), max_size=120))
def test_interleaved_adders_episodes_come_back_whole(served, script):
    clear(served)
    tables = ["steps", "wide", "small", "episodes", "masked"]
    adders = [served.adder(tables) for _ in range(3)]
    playing, played = collections.defaultdict(list), []
    for action, (who, what) in enumerate([*script, (0, "e"), (1, "e"), (2, "e")]):
        if what == "f":
            adders[who].flush()
            continue
        if not playing[who]:
            adders[who].add_first(dm_env.restart(SEEN))
        playing[who].append(action)
        ends = what == "e" or len(playing[who]) == 49
        adders[who].add(action, (dm_env.termination if ends else dm_env.transition)(0.0, SEEN))
        if ends:
            played.append(playing.pop(who))
    for adder in adders:
        adder.close()
    found = dict(zip(tables, stored(served, *tables), strict=True))
    for actions, has_start, has_end in found.pop("small"):  # which has evicted some
        (whole,) = (episode for episode in played if actions[-1] in episode)
        assert (actions, has_start, has_end) == (whole[-len(actions) :], actions == whole, True)
    for pieces in found.values():
        assert sorted(pieces) == sorted((episode, True, True) for episode in played)


def test_a_vector_adders_environments_are_told_apart(replay):
    count, seen = 20, np.ones((20, 300), np.float32)
    with replay.vector_adder("wide", count) as adder:
        adder.add_first(seen)
        for t in range(11):
            flags = np.full(count, t == 10)
            adder.add(np.arange(count) * 100 + t, seen, np.zeros(count), flags, ~flags & flags)
    expected = [(list(range(env * 100, env * 100 + 11)), True, True) for env in range(count)]
    assert sorted(stored(replay, "wide")[0]) == expected


def test_episodes_keep_their_order_from_one_adder_to_the_next(replay):
    for first in range(0, 80, 10):
        with replay.adder("steps") as adder:
            play(adder, range(first, first + 5))
            play(adder, range(first + 5, first + 10))
    assert [actions[0] for actions, *_ in stored(replay, "steps")[0]] == list(range(0, 80, 5))


def test_an_episode_in_progress_has_no_end(replay):
    with replay.adder("steps") as adder:
        play(adder, range(9), ends=False)
        adder.flush()
        assert stored(replay, "steps") == [[(list(range(9)), True, False)]]


def test_an_empty_table_has_no_episodes(replay):
    assert stored(replay, "steps", "episodes") == [[], []]
