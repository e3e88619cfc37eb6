"""Steps are equally likely, a batch is an independent sample, and limits count steps."""

import itertools
import time

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc import ReplayTimeout, SpecError, lifecycle, views
from tests.datasets.step_tables.oracle import COUNTED, add_counted
from tests.harness import eventually, running_server
from tests.interrupts import Interrupter
from tests.model import ONE_STEP, fill, queue

STEPS = {"steps": {}, "max_size": 100_000}
CONFIG = {
    "environment": COUNTED,
    "tables": {
        "steps": STEPS,
        "other": STEPS,
        "small": {**STEPS, "max_size": 160, "rate_limit": {"min_size": 40}},
        "ratio": {**STEPS, "rate_limit": {"min_size": 100, "samples_per_insert": 8}},
        "roomy": {
            **STEPS,
            "rate_limit": {"min_size": 100, "samples_per_insert": 8, "error_buffer": 1024},
        },
        "episodes": {"episode": {"max_length": 200}, "max_size": 1000},
        "queue": {**queue(**ONE_STEP), "max_size": 100},
        "paced": {**ONE_STEP, "max_size": 10_000, "rate_limit": {"samples_per_insert": 4}},
        "items": {**ONE_STEP, "max_size": 1000},
    },
}
LENGTHS = [1, 1, 2, 40, 3, 17, 1, 64, 5, 16]


@pytest.fixture(scope="module")
def addresses():
    with running_server(CONFIG) as first, running_server(CONFIG) as second:
        yield [first.address, second.address]


@pytest.fixture
def replay(addresses):
    with replaysvc.connect(addresses, 30) as both:
        for table in CONFIG["tables"]:
            both.clear(table)
    with replaysvc.connect(addresses[0], 30) as client:
        yield client


def store(replay, table, lengths, first=0, flush=False, **options):
    with replay.adder(table, **options) as adder:
        return add_counted(adder, first, lengths, flush)


def starts(batches, count):
    """The number of the step that each sample starts at, as [batches, batch size]."""
    samples = itertools.islice(batches, count)
    return np.stack([data.action.reshape(len(data.action), -1)[:, 0] for _, data in samples])


def unevenness(draws, expected):
    """Chi-squared over its degrees of freedom: near 1 for independent draws that are even."""
    counts = np.bincount(draws.ravel(), minlength=max(expected) + 1)
    assert counts[expected].sum() == draws.size
    return counts[expected].var() * len(expected) / counts[expected].mean() / (len(expected) - 1)


@pytest.mark.parametrize("table", ["steps", pytest.param("episodes", marks=pytest.mark.slow)])
def test_steps_are_equally_likely_whatever_their_episodes(replay, table):
    total = store(replay, table, LENGTHS, flush=True)
    with replay.batches(table, 500, view=views.NStep(2, 1), reuse=1) as batches:
        # With 149 degrees of freedom, chance passes 1.8 about once in a hundred million runs.
        assert unevenness(starts(batches, 40), range(total)) < 1.8


@pytest.mark.parametrize("table", ["steps", "episodes"])
def test_even_an_iterators_first_batch_is_an_independent_even_sample(replay, table):
    total, draws = store(replay, table, LENGTHS, flush=True), []
    for _ in range(20):
        with replay.batches(table, 500, view=views.NStep(2, 1), read_ahead=0) as batches:
            draws.append(starts(batches, 1))
    assert unevenness(np.stack(draws), range(total)) < 1.8


@pytest.mark.parametrize("table", ["steps", pytest.param("episodes", marks=pytest.mark.slow)])
def test_rare_long_items_have_their_share_from_the_start(replay, table):
    short = store(replay, table, [1] * 256, flush=True)
    store(replay, table, [64], first=short)
    draws = []
    for _ in range(40):
        with replay.batches(table, 16, view=views.NStep(1, 1), reuse=4, read_ahead=0) as batches:
            draws.append(starts(batches, 4))
    assert np.mean(np.stack(draws) >= short) == pytest.approx(0.2, abs=0.07)


@pytest.mark.slow
def test_over_many_batches_the_default_reuse_is_even_too(replay):
    total = store(replay, "episodes", LENGTHS, flush=True)
    with replay.batches("episodes", 500, view=views.NStep(1, 1)) as batches:
        draws = starts(batches, 16 * 40)
    assert unevenness(draws[::16], range(total)) < 1.8
    assert unevenness(draws[7::16], range(total)) < 1.8


def test_windows_that_fit_are_equally_likely(replay):
    store(replay, "steps", LENGTHS, flush=True)
    firsts = np.cumsum([0, *LENGTHS])
    fitting = [n for first, end in itertools.pairwise(firsts) for n in range(first, end - 4)]
    with replay.batches("steps", 500, view=views.Window(6, "skip"), reuse=1) as batches:
        assert unevenness(starts(batches, 40), fitting) < 1.9


def test_steps_are_equally_likely_over_uneven_shards(replay, addresses):
    with replaysvc.connect(addresses, 30) as both:
        middle = store(both, "steps", [64, 64], shard=0)
        total = store(both, "steps", [1, 2, 3] * 4, middle, flush=True, shard=1)
        with both.batches("steps", 500, reuse=1) as batches:
            assert unevenness(starts(batches, 40), range(total)) < 1.8
            assert next(batches).info.table_size[0] == total


@pytest.mark.parametrize("reuse", [1, 4, None])
def test_a_fetch_gives_reuse_draws_and_never_two_in_a_batch(replay, reuse):
    store(replay, "episodes", [199] * 4)
    view = views.NStep(1, 1)
    with replay.batches("episodes", 64, view=view, reuse=reuse, read_ahead=0) as batches:
        infos = [info for info, _ in itertools.islice(batches, 32)]
    fetches = [set(zip(info.key, info.times_sampled, strict=True)) for info in infos]
    assert {len(batch) for batch in fetches} == {64}
    assert len(set.union(*fetches)) == 32 * 64 // (reuse or 32)
    assert set(infos[0].table_size) == {796}
    np.testing.assert_allclose(infos[0].probability, 1 / 796)


def test_sizes_are_in_steps_and_the_oldest_are_evicted(replay, addresses):
    store(replay, "small", [32])
    with pytest.raises(ReplayTimeout, match="it holds 32 steps and samples start at 40"):
        next(replaysvc.connect(addresses[0], 0.3).batches("small", 1))
    store(replay, "small", [288], first=32)
    table = replay.tables()["small"]
    assert (table.size, table.max_size, table.inserts) == (160, 160, 320)
    with replay.batches("small", 4000, reuse=1) as batches:
        assert set(starts(batches, 1).ravel()) == set(range(160, 320))


def play(adder, lengths):
    """Yields after each step."""
    for length in lengths:
        adder.add_first(dm_env.restart(0))
        for t in range(length):
            adder.add(t, (dm_env.termination if t == length - 1 else dm_env.transition)(0, t + 1))
            yield


@pytest.mark.parametrize(
    ("table", "view", "length", "batch_size"),
    [
        pytest.param("ratio", None, 1, 64, marks=pytest.mark.slow),
        pytest.param("ratio", views.Window(8, "skip"), 10, 64, marks=pytest.mark.slow),
        ("roomy", views.Window(8, "skip"), 10, 64),
        ("roomy", views.NStep(3, 1), 50, 1000),
    ],
)
def test_one_thread_keeps_the_ratio_and_never_waits_for_itself(
    replay, table, view, length, batch_size
):
    sampled = 0
    with replay.adder(table) as adder, replay.batches(table, batch_size, view=view) as batches:
        for step, _ in enumerate(play(adder, [length] * (6000 // length))):
            while step % 20 == 0 and replay.can_sample(table, batch_size):
                sampled += len(next(batches).info.key)
    assert sampled == pytest.approx(8 * 6000, rel=0.1)


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_nor_does_it_wait_for_itself_with_two_iterators(replay, addresses, shards):
    client, sampled = replaysvc.connect(addresses[:shards], 30), 0
    with (
        client.adder("ratio") as adder,
        client.batches("ratio", 64) as batches,
        client.batches("ratio", 64) as idle,
    ):
        for step, _ in enumerate(play(adder, [50] * 60)):
            while step % 10 == 0 and client.can_sample("ratio", 64):
                sampled += len(next(batches).info.key)
        next(idle)
    assert sampled == pytest.approx(8 * 3000, rel=0.1)


def test_clear_reaches_a_mixture_with_a_queue_and_costs_it_no_item(replay):
    store(replay, "steps", [96])
    fill(replay, "queue", range(5000, 5008))
    with replay.batches({"steps": 0.5, "queue": 0.5}, 4) as batches:
        next(batches)
        replay.clear("steps")
        store(replay, "steps", [96], first=1000)
        later = np.stack([next(batches).data.observation for _ in range(3)])
    assert later.min() >= 1000
    assert later[later >= 5000].tolist() == list(range(5002, 5008))


def test_a_ratio_holds_the_actor_back(replay, addresses):
    adder = replaysvc.connect(addresses[0], 0.3).adder("ratio")
    with pytest.raises(ReplayTimeout, match="waits for more samples"):
        for _ in play(adder, [10_000]):
            pass
    assert not replay.can_insert("ratio")
    assert adder.stats().steps < 500
    with replay.batches("ratio", 64) as batches:
        eventually(lambda: next(batches) and replay.can_insert("ratio"))
    with pytest.raises(KeyboardInterrupt), adder:
        raise KeyboardInterrupt


def test_nothing_fetched_before_clear_is_delivered_after_it(replay, addresses):
    store(replay, "steps", [100])
    with replay.batches("steps", 8) as batches:
        for first in (1000, 2000, 3000):
            next(batches)
            replaysvc.connect(addresses[0].replace("localhost", "127.0.0.1")).clear("steps")
            store(replay, "steps", [100], first)
            assert starts(batches, 50).min() >= first


def test_nor_does_tf_data_deliver_what_it_took_in_a_group_before_clear(replay):
    pytest.importorskip("tensorflow")
    store(replay, "steps", [100])
    batches = iter(replay.dataset("steps", 8, read_ahead=24))
    for first in (1000, 2000, 3000):
        for _ in range(13):  # one more than a group
            next(batches)
            time.sleep(0.005)
        replay.clear("steps")
        store(replay, "steps", [100], first)
        assert min(next(batches).data.action.numpy().min() for _ in range(15)) >= first


def test_steps_leave_by_themselves_in_mid_episode(replay):
    with replay.adder("steps") as adder:
        next(play(adder, [100]))
        eventually(lambda: replay.tables()["steps"].size == 1)


def test_a_real_time_actor_drops_steps_and_counts_them(replay):
    with replay.adder("ratio", when_full="drop") as adder:
        add_counted(adder, 0, [1600])
        with replay.batches("ratio", 64) as batches:
            eventually(lambda: next(batches) and replay.can_insert("ratio", 64))
            data = next(batches).data
    stats = adder.stats()
    assert stats.items_dropped > 50
    assert stats.items_dropped + stats.items_acknowledged == 1600
    assert (data.next_observation == data.action + 1).all()


def test_many_environments_lose_no_step(replay):
    now, never = np.arange(200) * 40, np.zeros(200, bool)
    with replay.vector_adder("steps", 200) as adder:
        adder.add_first(now)
        for t in range(40):
            adder.add(now + t, now + t + 1, np.ones(200), never, never)
    assert adder.stats().items_acknowledged == 8000
    with replay.batches("steps", 8000) as batches:
        assert set(starts(batches, 30).ravel()) == set(range(8000))


def test_an_adder_and_a_reader_go_on_across_a_restart(server):
    server.start({"steps": {**STEPS, "environment": COUNTED}})
    replay = replaysvc.connect(server.address, 30)
    with replay.adder("steps") as adder, replay.batches("steps", 2000, reuse=1) as batches:
        add_counted(adder, 0, [50], flush=True)
        next(batches)
        add_counted(adder, 50, [50])
        server.stop()
        add_counted(adder, 100, [50])
        server.start()
        adder.flush()
        eventually(lambda: set(starts(batches, 2).ravel()) == set(range(150)))


def test_in_mid_episode_only_steps_whose_windows_are_whole_are_drawn(replay):
    with replay.adder("steps") as adder:
        for _ in itertools.islice(play(adder, [100]), 12):
            pass
        adder.flush()
        with replay.batches("steps", 500, view=views.Window(8)) as batches:
            data = next(batches).data
    assert set(data.action[:, 0]) == set(range(5))
    assert (data.action == data.action[:, :1] + np.arange(8)).all()


def test_a_thread_that_waits_for_its_own_steps_gets_them(replay):
    with replay.adder("steps") as adder, replay.batches("steps", 100) as batches:
        add_counted(adder, 0, [3])
        assert set(next(batches).data.action) == {0, 1, 2}


def test_a_window_that_never_fits_says_so(replay, addresses):
    store(replay, "steps", [3, 3])
    batches = replaysvc.connect(addresses[0], 0.5).batches("steps", 4, view=views.Window(8, "skip"))
    with pytest.raises(ReplayTimeout, match="none of its 6 steps can start the view"):
        next(batches)
    store(replay, "steps", [7], first=6)
    assert set(next(batches).data.action[:, 0]) == {6}


def test_a_mixture_takes_step_tables_and_item_tables(replay):
    store(replay, "steps", [96])
    store(replay, "episodes", [50], first=1000)
    fill(replay, "items", range(2000, 2010))
    shares = {"steps": 0.5, "episodes": 0.3, "items": 0.2}
    with replay.batches(shares, 10, view=views.NStep(3, 1)) as batches:
        for info, data in itertools.islice(batches, 50):
            assert np.bincount(data.observation // 1000).tolist() == [5, 3, 2]
            assert (data.next_observation - data.observation).max() == 3
            assert info.table_size[0] == 96 + 50 + 10


def test_what_belongs_to_other_tables_is_refused(replay):
    for call in (
        lambda: replay.adder("steps", priority=2),
        lambda: replay.insert("steps", replaysvc.Transition(*[[0]] * 5)),
    ):
        with pytest.raises(SpecError, match="use an n_step, sequence or episode table"):
            call()
    for setting in ({"queue": True}, {"sampler": "fifo"}, {"max_times_sampled": 2}):
        with pytest.raises(SpecError, match="use an n_step, sequence or episode table"):
            replaysvc.Config(environment=COUNTED, tables={"t": STEPS | setting})


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_under_ctrl_c_each_step_is_stored_once(replay):
    with replay.adder("steps") as adder, Interrupter(0, within=0.002) as interrupter:
        adder.add_first(dm_env.restart(0))
        for n in range(2000):
            while adder.stats().steps == n:
                interrupter.survives(adder.add, n, dm_env.transition(1, n + 1))
            if n % 97 == 0:
                interrupter.survives(adder.flush)
    with replay.batches("steps", 50_000, reuse=1) as batches, Interrupter(1, 0.1) as reading:
        for _ in range(5):
            reading.survives(next, batches)
        data = next(batches).data
    assert interrupter.count > 50
    assert (data.next_observation == data.action + 1).all()
    assert unevenness(data.action, range(2000)) < 1.25


@pytest.mark.parametrize("view", [views.NStep(1, 1), None])
def test_an_open_reader_never_serves_a_deleted_episode_again(replay, view):
    table = "episodes"
    store(replay, table, [199, 199])
    with replay.batches(table, 8, view=view) as batches:
        key = next(batches).info.key[0]
        replay.delete(table, [key])
        assert not any(key in info.key for info, _ in itertools.islice(batches, 50))


@pytest.mark.parametrize("steps", [3, 198])
def test_a_view_refuses_padding_that_it_cannot_tell_from_steps(replay, steps):
    store(replay, "episodes", [steps], first=1, padding_fn=np.zeros)
    with pytest.raises(SpecError, match="without `mask: true`"):
        replay.sample("episodes", 4, view=views.NStep(1, 1))


@pytest.mark.parametrize("table", ["paced", "queue"])
def test_one_thread_that_adds_items_and_samples_them_can_close(replay, table, monkeypatch, caplog):
    monkeypatch.setattr(lifecycle, "EXIT_SECONDS", 0.5)
    with replay.batches(table, 1, read_ahead=0) as batches:
        adder = replay.adder(table, max_in_flight_items=10_000)
        add_counted(adder, 0, [2000])
        next(batches)
        adder.close()
    stats = adder.stats()
    assert stats.items_acknowledged + stats.items_dropped == 2000
    assert (
        ("that the server never took" in caplog.text)
        == bool(stats.items_dropped)
        == (table == "queue")
    )
