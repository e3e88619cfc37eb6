"""The steps that no item holds yet: `close` stores them, and whatever drops one says so."""

import itertools

import dm_env
import numpy as np
import pytest
import tree

import replaysvc
from replaysvc.checks.rehearsal import rehearsal_adder
from tests import model
from tests.adders.staging.test_items import ENDINGS, OBSERVATIONS, contents
from tests.harness import eventually, running_server
from tests.model import Episode, assert_same_items, expected_items, leaf

KINDS = [
    {"n_step": {"steps": 1, "discount": 0.9}},
    {"n_step": {"steps": 3, "discount": 0.9}},
    {"n_step": {"steps": 3, "discount": 0.9, "short_starts": False}},
    *(
        {"sequence": {"length": length, "period": period, "end_of_episode": end, "pad_start": pad}}
        for length, period, pad in [(4, 2, 0), (2, 4, 0), (5, 2, 2)]
        for end in ENDINGS
    ),
]
WHOLE_EPISODES = {"episode": {"max_length": 99}}
STEPS = range(1, 10)


def table(kind, observation="small", **more):
    environment = {"observation": OBSERVATIONS[observation][1], "action": leaf(dtype="int32")}
    return {
        "environment": environment,
        "extras": {"state": leaf(2)},
        "max_size": 999,
        **kind,
        **more,
    }


TABLES = {
    f"{observation}{index}": table(kind, observation)
    for observation in ("large", "stack_last")
    for index, kind in enumerate(KINDS)
} | {
    "kept": table(KINDS[1]),
    "episodes": table(WHOLE_EPISODES),
    "queue": table(KINDS[1], queue=True, max_size=4),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    with running_server({"tables": TABLES}, data_dir=data, journal=False) as server:
        yield replaysvc.connect(server.address, 30)


@pytest.fixture
def replay(client):
    yield client
    for name, info in client.tables().items():
        if info.size:
            client.clear(name)


def episode_of(steps, observation="small"):
    return Episode(
        np.random.default_rng(steps), steps, terminal=False, **OBSERVATIONS[observation][0]
    )


def play_without_an_end(episode, adder):
    adder.add_first(dm_env.restart(episode.observations[0]))
    for action, timestep, extras in episode.steps():
        adder.add(action, timestep._replace(step_type=dm_env.StepType.MID), extras)


def stored(replay, names):
    with replaysvc.open_checkpoint(replay.checkpoint()) as saved:
        return {
            name: [tree.map_structure(lambda x: x[0], each) for each in saved.batches(name, 1)]
            for name in names
        }


@pytest.mark.parametrize("observation", ["large", "stack_last"])
def test_close_stores_what_a_truncation_would(replay, observation):
    names = [f"{observation}{index}" for index in range(len(KINDS))]
    episodes = [episode_of(steps, observation) for steps in STEPS]
    for episode in episodes:
        with replay.adder(names, priority=lambda item: 2 + abs(item.reward.sum())) as adder:
            play_without_an_end(episode, adder)
        assert adder.stats().items_acknowledged == adder.stats().items_sent
    singles = stored(replay, names)
    for name, samples in singles.items():
        expected = [item for each in episodes for item in expected_items(TABLES[name], [each])]
        assert_same_items([sample.data for sample in samples], expected)
        priorities = [2 + abs(item.reward.sum()) for item in expected]
        np.testing.assert_allclose([x.info.priority for x in samples], priorities, rtol=1e-5)
        replay.clear(name)

    with replay.vector_adder(names, len(episodes)) as adder:
        adder.add_first(np.stack([each.observations[0] for each in episodes]))
        for t in range(max(STEPS)):
            steps = [list(each.steps())[min(t, len(each.actions) - 1)] for each in episodes]
            actions, (_, rewards, discounts, seen), extras = model.stack(steps)
            no, mask = np.zeros(len(episodes), bool), t < np.array(STEPS)
            adder.add(actions, seen, rewards, no, no, extras=extras, discounts=discounts, mask=mask)
    for name, samples in stored(replay, names).items():
        assert contents(samples) == contents(singles[name])


@pytest.mark.parametrize("ending", ["dropped", "error"])
def test_an_adder_that_is_never_closed_stores_its_tail_too(replay, ending):
    adder = replay.adder("kept", priority=replaysvc.adders.BlockPriority(lambda x: x.discount))
    play_without_an_end(episode_of(4), adder)
    if ending == "error":
        with pytest.raises(OSError), adder:
            raise OSError
    del adder
    eventually(lambda: replay.tables()["kept"].size == 6)


def test_close_says_which_tables_lose_a_tail_and_waits_for_no_limiter(replay, caplog):
    with replay.adder(["kept", "episodes", "queue"]) as adder:
        play_without_an_end(episode_of(4), adder)
    assert [replay.tables()[name].size for name in ("kept", "episodes", "queue")] == [6, 0, 4]
    assert [text.partition(":")[0] for text in caplog.messages] == [
        "table 'episodes'",
        "table 'queue'",
    ]


def steps_in(items, episode):
    """The numbers of the episode's steps that start a transition, or that a window holds."""
    keys = [observation.tobytes() for observation in episode.observations[:-1]]
    rows = (row for item in items for row in np.reshape(item.observation, (-1, 3)))
    return {keys.index(row.tobytes()) for row in rows if row.tobytes() in keys}


@pytest.mark.parametrize("kind", [*KINDS, WHOLE_EPISODES], ids=str)
def test_reset_warns_only_if_it_drops_a_step(kind, caplog):
    config = replaysvc.Config(tables={"t": table(kind)})
    long = episode_of(30)
    for steps in (0, *STEPS):
        caplog.clear()
        with rehearsal_adder(config.tables, strict=False) as adder:
            adder.add_first(dm_env.restart(long.observations[0]))
            for step in itertools.islice(long.steps(), steps):
                adder.add(*step)
            adder.reset()
        items = expected_items(table(kind), [long])
        lost = steps_in(items, long) - steps_in(items[: adder.stats().items_sent], long)
        assert len(caplog.messages) == any(step < steps for step in lost), steps


def test_under_continue_a_reset_before_any_step_drops_nothing(replay, caplog):
    name, episodes = "large6", [episode_of(steps, "large") for steps in (2, 4)]
    with replay.adder(name) as adder:
        for episode in episodes:
            adder.add_first(dm_env.restart(np.zeros(300)))
            adder.reset()
            episode.play(adder)
    found = [sample.data for sample in stored(replay, [name])[name]]
    assert_same_items(found, expected_items(TABLES[name], episodes))
    assert not caplog.messages

    with replay.adder(name) as adder:
        episodes[0].play(adder)
    assert "closed before its last steps made an item" in caplog.text
