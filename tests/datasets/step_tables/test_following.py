"""A step table is a log, which learners follow into buffers."""

import contextlib
import pickle
import threading
import time

import numpy as np
import pytest

import replaysvc
from replaysvc import ReplayError, ReplayTimeout, SpecError, views
from replaysvc.wire.rpc import messages
from tests.datasets.step_tables.oracle import COUNTED, add_counted
from tests.datasets.step_tables.playing import add_open, held, table, tick, vector_adder
from tests.harness import eventually, running_server
from tests.model import ONE_STEP, leaf
from tests.relay import Relay, port_of

RATIO = {"min_size": 1000, "samples_per_insert": 8}
TABLES = {
    "steps": table(),
    "small": table(6400),
    "prioritized": table(sampler={"prioritized": 1.0}),
    "ratio": table(rate_limit=RATIO),
    "tight": table(rate_limit={"min_size": 1, "samples_per_insert": 1, "error_buffer": 4}),
    "fresh": table(),
    "latent": table(extras={"latent": leaf(2)}),
    "items": {**ONE_STEP, "environment": COUNTED, "max_size": 1000, "sampler": {"prioritized": 1}},
}


@pytest.fixture(scope="module")
def addresses():
    with running_server({"tables": TABLES}) as first, running_server({"tables": TABLES}) as second:
        yield [first.address, second.address]


@pytest.fixture
def connect(addresses):
    """Each call gives another client, and so another learner."""
    with contextlib.ExitStack() as stack:
        with replaysvc.connect(addresses, 30) as both:
            for name, info in both.tables().items():
                if info.inserts:
                    both.clear(name)
        yield lambda to=addresses[0], timeout=30: stack.enter_context(
            replaysvc.connect(to, timeout)
        )


@pytest.fixture
def replay(connect):
    return connect()


def store(replay, name, lengths, first=0, **options):
    with replay.adder(name, **options) as adder:
        return add_counted(adder, first, lengths)


def test_thousands_of_environments_keep_all_their_steps(replay):
    with vector_adder(replay, "steps", 4096) as adder:
        for t in range(24):
            tick(adder, 4096, t)
    assert replay.tables()["steps"].size == 98_304
    assert held(replay.buffer("steps")) == [10_000 * e + t for e in range(4096) for t in range(24)]


def test_flushes_cost_no_room(replay):
    with replay.adder("small") as adder:
        add_counted(adder, 0, [10] * 300, flush=True)
    info = replay.tables()["small"]
    assert (info.size, info.inserts, info.episodes) == (3000, 3000, 300)
    assert held(replay.buffer("small")) == list(range(3000))


def test_a_flush_in_mid_episode_sends_every_step(replay, connect):
    with replay.adder("steps", max_delay=1000) as adder:
        add_open(adder, 0, 50)
        adder.flush()
        assert replay.tables()["steps"].size == 50
        (episode,) = connect().buffer("steps").episodes()
    assert (episode.length, episode.ending) == (50, "open")


def test_can_sample_is_false_until_the_readers_window_fits(replay):
    view = views.Window(32, "skip")
    with replay.adder("steps") as adder, replay.batches("steps", 4, view=view) as batches:
        add_counted(adder, 0, [10, 20, 30])
        assert not replay.can_sample("steps", 4)
        assert replay.can_sample("steps", 4, view=views.Window(8))
        add_counted(adder, 60, [31])
        assert replay.can_sample("steps", 4)
        assert set(next(batches).data.action[:, 0]) == {60}


@pytest.mark.parametrize("shards", [1, 2])
def test_one_thread_trains_evenly_under_a_ratio_and_stops_cleanly(
    connect, addresses, shards, caplog
):
    replay, counts = connect(addresses[:shards]), []
    with vector_adder(replay, "ratio", 16) as adder, replay.batches("ratio", 64) as batches:
        for t in range(200):
            tick(adder, 16, t, 50)
            counts.append(0)
            while replay.can_sample("ratio", 64):
                counts[-1] += bool(next(batches))
    # The slack, which is a tenth of 8 * min_size, comes with the first batch.
    assert counts == [0] * 62 + [13] + [2] * 137
    info = replay.tables()["ratio"]
    assert (info.inserts, info.samples) == (3200, 64 * sum(counts))
    assert not caplog.records


@pytest.mark.parametrize("batches_a_turn", [0, 40])
@pytest.mark.parametrize("how", ["buffer", "mixture", "one shard down"])
def test_one_thread_that_ignores_the_ratio_is_told_and_not_held(
    connect, addresses, how, batches_a_turn, caplog
):
    relay = Relay(port_of(addresses[1]))
    replay = connect([addresses[0], relay.address][: 2 if how == "one shard down" else 1], 10)
    store(replay, "steps", [10], shard=0)
    relay.close()
    with replay.buffer("ratio", num_envs=100) as buffer:
        now, never = np.arange(100), np.zeros(100, bool)
        assert not buffer.can_sample()
        for t in range(30):
            buffer.add(now + t, now + t, now, now + t + 1, never, never)
            for _ in range((batches_a_turn or t == 10) * (t >= 10)):
                if how == "mixture":  # which is drawn on another thread
                    replay.sample({"ratio": 0.5, "steps": 0.5}, 128)
                else:
                    buffer.sample(64)
    assert replay.tables()["ratio"].inserts == 3000
    (warning,) = [record.message for record in caplog.records if "127.0.0.1" not in record.message]
    assert f"this thread {'samples' if batches_a_turn else 'adds'} more than its" in warning


def test_a_ratio_binds_all_learners_together_and_catching_up_earns_nothing(connect):
    store(connect(), "ratio", [1050])
    buffers, drawn = [connect(timeout=0.7).buffer("ratio") for _ in range(3)], []

    def learn(buffer):
        with contextlib.suppress(ReplayTimeout):
            while True:
                drawn.append(len(buffer.sample(100).info.key))

    threads = [threading.Thread(target=learn, args=(buffer,)) for buffer in buffers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for buffer in buffers:  # one that timed out may have been given its share since
        while buffer.can_sample(100):
            drawn.append(len(buffer.sample(100).info.key))
    assert sum(drawn) == 8 * 1050 - 7200
    assert not connect().buffer("ratio").can_sample(100)


def test_a_batch_larger_than_the_slack_does_not_stall_both_sides(connect):
    actor = threading.Thread(target=store, args=(connect(), "tight", [200]))
    buffer, sampled = connect().buffer("tight"), 0
    actor.start()
    while sampled < 180:
        sampled += len(buffer.sample(20).info.key)
    while actor.is_alive():
        if buffer.can_sample(20):
            buffer.sample(20)
    actor.join()
    assert connect().tables()["tight"].inserts == 200


def test_a_buffer_adds_to_its_table_and_every_learner_gets_that(replay, connect):
    buffer, other = replay.buffer("steps"), connect().buffer("steps")
    for n in range(20):
        buffer.add(n, n, 1.0, n + 1, n == 9, False)
    assert buffer.can_sample()
    buffer.close()
    other.sync()
    assert held(buffer) == held(other) == list(range(20))
    assert [episode.ending for episode in other.episodes()] == ["terminated", "truncated"]
    with pickle.loads(pickle.dumps(buffer)) as sent:  # as to an actor's process
        sent.add(20, 20, 1.0, 21, True, False)
    assert held(sent) == held(other) == list(range(21))


def test_the_same_seed_and_steps_give_the_same_batches(replay, connect):
    store(replay, "steps", [30, 70])
    first, second, third = (
        connect().buffer("steps", seed=seed).sample(50).data.action for seed in (1, 1, 2)
    )
    assert first.tolist() == second.tolist() != third.tolist()
    assert replay.sample("steps", 50, seed=1).data.action.tolist() == first.tolist()
    assert replay.sample("steps", 50, seed=1).data.action.tolist() != first.tolist()
    with pytest.raises(SpecError, match="The server draws an item table's samples"):
        replay.batches("items", 4, seed=1)


def test_priorities_belong_to_the_learners_copy(replay, connect):
    store(replay, "prioritized", [100], priority="max")
    other = connect().buffer("prioritized")
    (episode,) = replay.buffer("prioritized").episodes()
    replay.update_priorities("prioritized", episode.keys[:100], [0.0] * 98 + [1.0, 3.0])
    info, data = replay.sample("prioritized", 1000)
    assert set(zip(data.action, info.probability, strict=True)) == {(98, 0.25), (99, 0.75)}
    assert len(set(other.sample(1000).data.action)) > 90
    with pytest.raises(SpecError, match="samples uniformly"):
        replay.update_priorities("steps", episode.keys, np.ones(101))


def test_a_mixture_with_items_takes_priorities_for_both(replay):
    store(replay, ["prioritized", "items"], [50])
    shares = {"prioritized": 0.5, "items": 0.5}
    assert replay.can_sample(shares, 1000) and not replay.can_sample({"steps": 1, "items": 1}, 8)
    replay.update_priorities(shares, replay.sample(shares, 4000).info.key, np.full(4000, 7.0))
    replay.flush()
    assert set(replay.sample(shares, 100).info.priority) == {7}


def test_an_update_of_the_table_reaches_every_learner_and_one_of_a_buffer_does_not(replay, connect):
    with replay.buffer("latent") as buffer:
        for n in range(4):
            buffer.add(n, n, 0.0, n + 1, False, False, extras={"latent": [0, 0]})
    early, keys = connect().buffer("latent"), buffer.episodes()[0].keys[:4]
    assert len(early) == 4
    replay.update("latent", keys[:2], reward=[5, 6], extras={"latent": [[1, 2], [3, 4]]})
    buffer.update(keys[3:], reward=[9])
    assert buffer.get(keys).reward.tolist() == [5, 6, 0, 9]
    for other in (early, connect().buffer("latent")):
        assert other.get(keys).reward.tolist() == [5, 6, 0, 0]
        assert other.get(keys).extras["latent"][1].tolist() == [3, 4]
    with pytest.raises(SpecError, match="update is for step tables"):
        replay.update("items", keys, reward=np.ones(4))


def test_delete_removes_whole_episodes_everywhere_and_the_count_follows(replay, connect):
    with vector_adder(replay, "steps", 3) as adder:
        for t in range(20):
            tick(adder, 3, t, 10)
            adder.flush()
    buffer, small = replay.buffer("steps"), connect().buffer("steps", max_size=12)
    assert len(small) == 12
    key = buffer.episodes()[4].keys[:1]
    for _ in range(2):
        replay.delete("steps", key)
        assert replay.tables()["steps"].size == 50
    for each in (buffer, small, connect().buffer("steps")):
        assert not {*held(each)} & {*range(10_010, 10_020)}
    assert (len(buffer), len(small)) == (50, 8)


def test_clear_empties_every_follower_of_every_shard(connect, addresses):
    replay, buffer = connect(addresses), connect(addresses).buffer("steps")
    for first in (0, 1000, 2000):
        for shard in (0, 1):
            store(replay, "steps", [5], first + 100 * shard, shard=shard)
        assert sorted(held(buffer)) == [first + n for n in (*range(5), *range(100, 105))]
        replay.clear("steps")
        assert len(buffer) == 0


def test_samples_from_before_a_clear_are_not_counted_after_it(replay):
    store(replay, "steps", [5])
    replay.sample("steps", 64)
    replay.clear("steps")
    assert replay.tables()["steps"].samples == 0


def test_parts_share_out_the_environments(replay, connect):
    with vector_adder(replay, "steps", 5) as adder:
        for t in range(10):
            tick(adder, 5, t)
    for index in range(4):
        store(replay, "steps", [10], 100_000 + 10 * index)
    parts = [held(connect().buffer("steps", part=(rank, 3))) for rank in range(3)]
    assert [len(part) for part in parts] == [30] * 3
    assert sorted(n for part in parts for n in part) == sorted(held(replay.buffer("steps")))


def test_the_first_actors_of_two_shards_go_to_two_parts(connect, addresses):
    for shard in range(2):
        store(connect(addresses), "fresh", [3], 10 * shard, shard=shard)
    parts = [held(connect(addresses).buffer("fresh", part=(rank, 2))) for rank in range(2)]
    assert parts == [[0, 1, 2], [10, 11, 12]]
    with pytest.raises(ReplayTimeout, match=r"no environment .* part=\(2, 3\)"):
        connect(addresses, 1).buffer("fresh", part=(2, 3)).sample(1)


def test_a_client_has_one_copy(replay):
    store(replay, "steps", [100])
    assert (
        held(replay.buffer("steps", max_size=10))
        == held(replay.buffer("steps"))
        == [*range(90, 100)]
    )
    assert replay.sample("steps", 200).data.action.min() == 90
    for options, message in [
        ({"max_size": 20}, "has max_size=10, not 20"),
        ({"part": (2, 2)}, "0 <= rank < world"),
        ({"part": 1}, "expected .rank, world."),
    ]:
        with pytest.raises(SpecError, match=message):
            replay.buffer("steps", **options)
    with pytest.raises(SpecError, match="holds items"):
        replay.buffer("items")


def test_a_resumed_copy_keeps_its_priorities_and_fetches_only_what_is_new(
    replay, connect, addresses, tmp_path
):
    with vector_adder(replay, "prioritized", 1000) as adder:
        for t in range(30):
            tick(adder, 1000, t)
        adder.flush()
        buffer = connect().buffer("prioritized")
        keys = buffer.episodes()[0].keys[:1]
        buffer.update_priorities(keys, [1e-9])
        buffer.save(tmp_path)
        tick(adder, 1000, 30)
    # The whole table would take a minute.
    with Relay(port_of(addresses[0]), rate=30_000) as relay:
        resumed = connect(relay.address).buffer("prioritized", resume=tmp_path)
        assert held(resumed) == [10_000 * env + t for env in range(1000) for t in range(31)]
    assert next(resumed.scan(2)).info.priority.tolist() == [1e-9, 1]
    assert len(replaysvc.Buffer.load(tmp_path)) == 30_000
    with pytest.raises(SpecError, match="holds other steps"):
        connect().buffer("latent", resume=tmp_path)


def test_a_learner_behind_a_cut_link_samples_on_stalls_nobody_and_counts_what_it_missed(
    replay, connect, addresses
):
    store(replay, "small", [100])
    with Relay(port_of(addresses[0])) as relay:
        buffer = connect(relay.address).buffer("small")
        assert len(buffer) == 100
        relay.close()
        store(replay, "small", [1000] * 10, 100)
        assert buffer.sample(10).data.action.max() < 100
        relay.reopen()
        buffer.sync()
    assert held(buffer) == list(range(3700, 10_100))
    assert buffer.steps_missed == 3600


@pytest.mark.slow
def test_one_learner_too_many_is_told_and_gets_the_next_free_place():
    with running_server({"tables": {"steps": table()}}) as server:
        clients = [replaysvc.connect(server, 60) for _ in range(len(messages.MAILBOXES) + 1)]
        assert {len(client.buffer("steps")) for client in clients[1:]} == {0}
        with pytest.raises(ReplayError, match="at most 64 copies"):
            len(clients[0].buffer("steps"))
        clients.pop().close()

        def is_served():
            with contextlib.suppress(ReplayError):
                return len(clients[0].buffer("steps")) == 0

        eventually(is_served)
        for client in clients:
            client.close()


def test_a_buffer_that_only_adds_follows_nothing_and_a_closed_client_leaves_no_thread(addresses):
    def followers():
        return sum(thread.name == "replaysvc-follower" for thread in threading.enumerate())

    before = followers()
    with replaysvc.connect(addresses, 30) as replay:
        with replay.buffer("steps") as buffer:
            buffer.add(0, 0, 0, 1, True, False)
        assert followers() <= before
        assert len(replay.buffer("steps")) > 0
    eventually(lambda: followers() <= before)


def test_closing_an_iterator_ends_its_wait(replay):
    batches, results = replay.batches("steps", 4), []
    thread = threading.Thread(target=lambda: results.append(next(batches, "ended")))
    thread.start()
    time.sleep(0.2)
    batches.close()
    thread.join()
    assert results == ["ended"]


def test_ctrl_c_while_a_copy_starts_leaves_no_follower(replay, monkeypatch):
    started, start = [], threading.Thread.start

    def interrupted(thread):
        start(thread)
        if thread.name == "replaysvc-follower":
            started.append(thread)
            raise KeyboardInterrupt

    buffer = replay.buffer("steps")
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with contextlib.suppress(KeyboardInterrupt):
        len(buffer)
    monkeypatch.undo()
    eventually(lambda: not started[0].is_alive(), seconds=10)
    assert len(buffer) == 0


def test_delete_reaches_steps_that_only_a_copy_still_holds(connect, addresses):
    replay = connect(addresses)
    buffer = replay.buffer("small")  # with room for both shards
    for first in (0, 6400):
        store(replay, "small", [10, 6390], first, shard=0)
        assert len(buffer) == first + 6400
    replay.delete("small", buffer.episodes()[0].keys[:1])
    assert held(buffer) == list(range(10, 12_800))


def test_peek_looks_past_deleted_steps(replay):
    store(replay, "steps", [10])
    store(replay, "steps", [10], 10)
    replay.delete("steps", replay.buffer("steps").episodes()[1].keys)
    assert replay.peek("steps", 3).action.tolist() == [7, 8, 9]


def test_a_slow_learner_with_small_batches_does_not_starve_one_with_large_ones(connect):
    store(connect(), "ratio", [1100])  # all the slack, which is 1,600 samples
    small, large, done = connect().buffer("ratio"), connect(timeout=5).buffer("ratio"), []

    def learn_slowly():
        while not done:
            small.sample(1)
            time.sleep(0.1)

    small.sample(1)
    learner = threading.Thread(target=learn_slowly)
    learner.start()
    try:
        assert len(large.sample(1200).info.key) == 1200
    finally:
        done.append(True)
        learner.join()


def test_a_copy_whose_disk_was_full_loses_no_step(replay, tmp_path, monkeypatch):
    buffer, failures = replay.buffer("steps", path=tmp_path), []
    column = buffer._store.ring.columns[0]

    def fail(rows, values):
        failures.append(rows)
        raise ReplayError("no space left")

    monkeypatch.setattr(column, "put", fail)
    store(replay, "steps", [10])
    eventually(lambda: failures)
    store(replay, "steps", [10], 10)
    count = len(failures)
    eventually(lambda: len(failures) > count + 1)
    monkeypatch.undo()

    def recovered():
        with contextlib.suppress(ReplayError):
            return held(buffer)

    assert eventually(recovered) == list(range(20))


def test_a_mixture_of_buffers_asks_each_for_its_share(replay):
    store(replay, "ratio", [1000])  # which allows 800 samples
    store(replay, "steps", [10])
    both = replaysvc.mix({replay.buffer("ratio"): 0.5, replay.buffer("steps"): 0.5})
    assert [both.can_sample(size) for size in (1600, 1602)] == [True, False]


def test_what_is_flushed_just_after_an_outage_is_in_the_copy(connect, addresses):
    with Relay(port_of(addresses[0])) as relay:
        buffer = connect(relay.address).buffer("steps")
        assert len(buffer) == 0
        relay.close()
        time.sleep(1)  # by when it tries only now and then
        relay.reopen()
        store(connect(), "steps", [10])
        assert len(buffer) == 10
