"""`peek` and `replaysvc inspect ADDRESS`."""

import concurrent.futures
import json

import dm_env
import numpy as np
import pytest
import tree

import replaysvc
from replaysvc import ReplayError, SpecError, views
from replaysvc.checks import inspection
from replaysvc.server.watching import peek_cache
from replaysvc.wire.generated.watching_pb2 import Copy
from replaysvc.wire.rpc.shards import shards_of
from tests.columns import story
from tests.harness import cli, eventually, numbers, running_server
from tests.model import NUMBERED, ONE_STEP, Episode, expected_items, fill, leaf, queue, transitions
from tests.relay import Relay, port_of
from tests.watching.run import HOSTILE

KINDS = {
    "n_step": {"n_step": {"steps": 3, "discount": 0.9}},
    "sequence": {"sequence": {"length": 4, "period": 2, "end_of_episode": "zero_pad"}},
    "episode": {"episode": {"max_length": 50}},
    "steps": {"steps": {}},
}
# The keywords of `Episode`, and the observation that they give.
OBSERVATIONS = {
    "inline": ({}, leaf(3)),
    "shared": ({"size": 400}, leaf(400)),
    "frames": ({"size": 600, "frames": 3}, leaf(3, 2, 600, dtype="uint8", frame_stack_axis=0)),
}
TABLES = {
    f"{kind} {layout}": {
        **KINDS[kind],
        "max_size": 1000,
        "environment": {"observation": observation, "action": leaf(dtype="int32")},
        "extras": {"state": leaf(2)},
    }
    for kind in KINDS
    for layout, (_, observation) in OBSERVATIONS.items()
}
FLOATS = {**NUMBERED, "observation": leaf(2)}
OTHERS = {
    "queue": queue(50, **ONE_STEP),
    "ratio": {
        **ONE_STEP,
        "max_size": 99,
        "rate_limit": {"min_size": 50, "samples_per_insert": 1, "error_buffer": 10},
    },
    "cleared": {**ONE_STEP, "max_size": 99},
    "inserted": numbers(),
    "stock": numbers(),
    "unchecked": {"signature": "unchecked", "max_size": 9},
    "huge": {
        **ONE_STEP,
        "max_size": 2,
        "environment": {**NUMBERED, "observation": leaf(1_200_000)},
    },
    "wide": {**ONE_STEP, "max_size": 9, "environment": {**NUMBERED, "observation": leaf(10_000)}},
}


@pytest.fixture(scope="module")
def served():
    with running_server({"environment": NUMBERED, "tables": TABLES | OTHERS}) as server:
        yield server


def peeked(replay, table, count, **options):
    """Waits for the copies, which a busy machine may deliver later than `peek` waits for."""

    def look():
        try:
            data = replay.peek(table, count, **options)
        except ReplayError as error:
            assert "no copies" in str(error)
            return None
        return len(tree.flatten(data)[0]) == count and [data]

    return eventually(look)[0]


def assert_equal(data, items):
    for index, item in enumerate(items):
        for got, wanted in zip(tree.flatten(data), tree.flatten(item), strict=True):
            np.testing.assert_allclose(got[index], wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("table", TABLES)
def test_peek_gives_the_newest_items_as_a_learner_would_get_them(replay, table):
    kind, layout = table.split()
    empty = replay.peek(table)
    assert {len(array) for array in tree.flatten(empty)} == {0}
    rng = np.random.default_rng(0)
    episodes = [Episode(rng, 6, **OBSERVATIONS[layout][0]) for _ in range(2)]
    with replay.adder(table) as adder:
        for episode in episodes:
            episode.play(adder)
    items = expected_items(ONE_STEP if kind == "steps" else KINDS[kind], episodes)[-7:]
    eventually(lambda: all(x.state == "closed" for x in replay.actors().values()))
    data = peeked(replay, table, len(items))
    assert_equal(data, items)
    assert [x.dtype for x in tree.flatten(data)] == [x.dtype for x in tree.flatten(empty)]
    assert_equal(replay.peek(table, 1), items[-1:])
    if kind in ("steps", "episode"):
        viewed = replay.peek(table, 6, view=views.NStep(3, 0.9))
        assert_equal(viewed, list(transitions(episodes[1], 3, 0.9))[-6:])
    assert replay.tables()[table].samples == 0


@pytest.mark.parametrize("table", ["queue", "ratio"])
def test_peek_takes_no_item_and_no_credit_and_waits_for_no_limiter(replay, table):
    fill(replay, table, range(20))
    before = replay.tables()[table]
    assert peeked(replay, table, 20).observation.tolist() == list(range(20))
    assert len(replay.peek(table, 10**30).observation) == 20
    assert replay.tables()[table] == before


def test_inserted_items_are_shown_though_nobody_is_listed_for_them(replay):
    listed = replay.actors().keys()
    for start in range(0, 9, 3):
        replay.insert("inserted", np.arange(start, start + 3))
    peeked(replay, "inserted", 9)
    assert replay.peek("inserted", 5).tolist() == [4, 5, 6, 7, 8]
    assert replay.actors().keys() == listed


def test_text_lists_and_images_are_decoded_as_in_a_batch():
    tables = {"items": queue(9, **ONE_STEP), "steps": {"steps": {}, "max_size": 999}}
    tables = {name: {**table, "origin": "w"} for name, table in tables.items()}
    config = {"environment": story.ENVIRONMENT, "extras": story.EXTRAS, "weights": ["w"]}
    with running_server({**config, "tables": tables}) as server:
        replay = replaysvc.connect(server.address, 30)
        empty = replay.peek("steps")
        with replay.adder(list(tables)) as adder:
            story.play(adder, 1, 5)
        seen = [peeked(replay, table, 5) for table in tables]
        document = inspection.inspect_server(shards_of(replay))["tables"]
        with replay.batches("items", 5) as batches:
            batch = next(batches).data
    tree.assert_same_structure(empty, batch)
    for data in seen:
        tree.map_structure(np.testing.assert_array_equal, data, batch)
    for table in document.values():
        assert (table["examined"], table["nans_by_actor"]) == (5, [])
        assert table["fields"]["observation['tokens']"]["maximum"] == 9


def test_a_cleared_table_shows_only_what_came_since(replay):
    fill(replay, "cleared", range(5))
    peeked(replay, "cleared", 5)
    replay.clear("cleared")
    assert replay.peek("cleared").observation.tolist() == []
    fill(replay, "cleared", range(7, 9))
    peeked(replay, "cleared", 2)
    assert replay.peek("cleared").observation.tolist() == [7, 8]


def test_many_threads_each_get_their_own_answer(replay):
    replay.clear("queue")
    fill(replay, "queue", range(12))
    peeked(replay, "queue", 12)
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        answers = pool.map(lambda n: replay.peek("queue", n).observation.tolist(), range(1, 13))
    assert list(answers) == [list(range(12 - n, 12)) for n in range(1, 13)]


def test_where_nothing_can_be_shown_the_error_says_why(replay, served, server):
    server.port = port_of(served.address)
    server.insert("stock", [1])
    with pytest.raises(ReplayError, match="no copies of the items of table 'stock'"):
        replay.peek("stock")
    with pytest.raises(SpecError, match="has no signature"):
        replay.peek("unchecked")
    with pytest.raises(SpecError, match="did you mean 'queue'"):
        replay.peek("qeueu")
    with pytest.raises(SpecError, match="n is 0"):
        replay.peek("queue", 0)
    noise = np.random.default_rng(0).random((2, 1_200_000), np.float32)
    with replay.adder("huge") as adder:
        adder.add_first(dm_env.restart(noise[0]))
        adder.add(0, dm_env.termination(0, noise[1]))
    eventually(lambda: all(x.state == "closed" for x in replay.actors().values()))
    with pytest.raises(ReplayError, match=r"items of 9.6 MB, and only those up to 8.39 MB"):
        replay.peek("huge")


def test_copies_of_large_items_are_a_small_part_of_the_traffic_and_pass_a_slow_link(replay, served):
    noise = np.random.default_rng(0).random((1001, 10_000), np.float32)
    with replay.adder("wide") as adder:
        adder.add_first(dm_env.restart(noise[0]))
        for t in range(1, 1001):
            adder.add(t, dm_env.transition(0, noise[t]))
            if t % 20 == 0:
                adder.flush()
                replay.actors()  # a chance to copy
    with Relay(port_of(served.address), rate=1_000_000) as relay:
        data = replaysvc.connect(relay.address).peek("wide", 1000)
    assert 3 <= len(data.action) <= 40
    assert np.array_equal(data.next_observation, noise[data.action])


def test_the_supervisor_keeps_a_bounded_number_and_drops_from_the_largest_table():
    kept = peek_cache.Copies(["small", "large"])
    for _ in range(100):
        kept.add(Copy(table="small", request=b"x", items=256), 1)
        kept.add(Copy(table="large", request=bytes(1 << 20), items=1), 1)
    assert sum(copy.items for copy in kept.newest("small", 10**9, 0)) == peek_cache.MAX_ITEMS
    assert 30 <= len(kept.newest("large", 10**9, 0)) <= peek_cache.MAX_BYTES >> 20


def test_inspect_shows_statistics_and_names_the_actor_that_sends_nans(tmp_path):
    kinds = {kind: {**KINDS[kind], "max_size": 999, "origin": "w"} for kind in KINDS}
    tables = {**kinds, "empty": numbers(), "unchecked": OTHERS["unchecked"]}
    config = {"environment": FLOATS, "weights": ["w"], "tables": tables}
    with running_server(config, data_dir=tmp_path) as server:
        replay = replaysvc.connect(server.address, 30)
        for name, last in (("sound", 1.0), (HOSTILE, np.nan)):
            with replay.adder(list(KINDS), name=name) as adder:
                adder.add_first(dm_env.restart([3, 3]))
                adder.add(1, dm_env.transition(2, [3, 3]))
                adder.add(1, dm_env.termination(4, [3, last]))
        eventually(lambda: [x.state for x in replay.actors().values()] == ["closed"] * 2)
        document = json.loads(cli("inspect", server.address, "--json").stdout)["tables"]
        text = cli("inspect", server.address)
        assert not any(table.samples for table in replay.tables().values())
    for kind in KINDS:
        assert [each["actor"] for each in document[kind]["nans_by_actor"]] == [HOSTILE]
    steps = document["steps"]
    assert (steps["examined"], steps["fields"]["reward"]["mean"]) == (4, 3)
    assert steps["nans_by_actor"][0]["fields"] == ["next_observation"]
    assert (steps["nans_by_actor"][0]["with_nan"], steps["nans_by_actor"][0]["examined"]) == (1, 2)
    assert document["episode"]["fields"]["reward"]["minimum"] == 2
    assert (document["empty"]["examined"], document["empty"]["nans_by_actor"]) == (0, None)
    assert (text.returncode, text.stdout.count(HOSTILE)) == (0, 4)
    assert "it has no signature" in text.stdout


def test_inspect_of_an_address_where_nothing_listens_says_so(server):
    address = server.start({"t": numbers()}, keep=False).address
    server.stop()
    result = cli("inspect", address, "--timeout", 0.5)
    assert (result.returncode, f"no answer from {address}" in result.stderr) == (1, True)
