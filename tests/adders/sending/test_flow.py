"""When items leave, when `add` waits, and what happens as a process ends or forks."""

import gc
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc import ReplayTimeout
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.stream import Stream
from tests.harness import eventually
from tests.model import NUMBERED, ONE_STEP, drain, fill, leaf, queue, step_to

RATIO = {"min_size": 4, "samples_per_insert": 2, "error_buffer": 8}
TABLES = {
    "free": {**ONE_STEP, "max_size": 10_000},
    "warm_up": {**ONE_STEP, "max_size": 100, "rate_limit": {"min_size": 50}},
    "ratio": {**ONE_STEP, "max_size": 10_000, "rate_limit": RATIO},
    "wide": {
        **ONE_STEP,
        "max_size": 10_000,
        "rate_limit": RATIO,
        "environment": {**NUMBERED, "observation": leaf(10_000)},
    },
    "queue": queue(4, **ONE_STEP),
}
CONFIG = {"environment": NUMBERED, "tables": TABLES}


@pytest.fixture
def replay(address):
    client = replaysvc.connect(address, 30)
    yield client
    # Inserts that a limiter held back land as soon as there is room.
    while any(table.inserts for table in client.tables().values()):
        for name in TABLES:
            client.clear(name)
        client.update_priorities(list(TABLES), [1], [1.0])  # wakes the tables' workers
        client.flush()
        time.sleep(0.02)


@pytest.fixture
def hasty(address, replay):
    return replaysvc.connect(address, 0.5)


def started(client, table, **options):
    adder = client.adder(table, **options)
    adder.add_first(dm_env.restart(0))
    return adder


def steps_until_blocked(adder, step=step_to):
    with pytest.raises(ReplayTimeout) as timeout:
        for number in range(5000):
            adder.add(*step(number))
    return number, str(timeout.value)


def run_python(code, address, **options):
    head = f"import dm_env, replaysvc\nreplay = replaysvc.connect({address!r})\n"
    command = [sys.executable, "-c", head + textwrap.dedent(code)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def test_a_finished_item_leaves_without_another_call(replay):
    with started(replay, "free") as adder:
        adder.add(*step_to(0))
        eventually(lambda: replay.tables()["free"].size == 1)


@pytest.mark.parametrize("table", ["free", "ratio", "queue"])
def test_one_thread_that_adds_and_samples_never_waits_for_the_delay(replay, table):
    with started(replay, table, max_delay=3600) as adder, replay.batches(table, 2) as batches:
        for number in range(40):
            adder.add(*step_to(number))
            if number >= 4 and (table != "queue" or replay.can_sample(table, 2)):
                assert next(batches).data.observation.max() <= number


def test_no_item_of_a_burst_into_a_queue_waits_for_the_delay(replay):
    with started(replay, "queue", max_delay=3600) as adder:
        for number in range(3):
            adder.add(*step_to(number))
        eventually(lambda: replay.tables()["queue"].size == 3)


def test_can_sample_and_can_insert_count_this_processes_items(replay):
    with (
        started(replay, "ratio", max_delay=3600) as adder,
        replay.batches("ratio", 8, read_ahead=0) as batches,
    ):
        added = sampled = 0
        for _ in range(10):
            while replay.can_insert("ratio"):
                adder.add(*step_to(added))
                added += 1
            while replay.can_sample("ratio", 8):
                sampled += len(next(batches).info.key)
    assert (added, sampled) == (80, 160)


def test_dropping_an_adder_flushes(replay):
    adder = started(replay, "free", max_delay=3600)
    adder.add(*step_to(0))
    del adder
    gc.collect()
    assert replay.tables()["free"].size == 1


@pytest.mark.parametrize("where", ["main", "fork"])
def test_a_normal_exit_flushes(replay, address, where):
    code = f"""
        import multiprocessing, sys
        def act():
            sys.adder = replay.adder("free", max_delay=3600)
            sys.adder.add_first(dm_env.restart(0))
            sys.adder.add(0, dm_env.transition(0, 1))
        if {where == "main"}:
            act()
        else:
            child = multiprocessing.get_context("fork").Process(target=act)
            child.start(); child.join()
    """
    with run_python(code, address) as process:
        assert process.wait() == 0
    assert replay.tables()["free"].size == 1


@pytest.mark.parametrize(("limit", "ahead"), [(None, 4), (1, 1), (10, 10)])
def test_an_actor_runs_only_so_far_ahead_of_a_queue_and_then_goes_on(hasty, replay, limit, ahead):
    adder = started(hasty, "queue", max_in_flight_items=limit)
    added, message = steps_until_blocked(adder)
    assert added == 4 + ahead
    assert "the queue is full (4 items)" in message
    assert adder.stats().seconds_waiting > 0
    with replay.batches("queue", 1) as batches:
        seen = [next(batches).data.observation[0] for _ in range(added)]
        adder.add(*step_to(added))
        assert [*seen, next(batches).data.observation[0]] == list(range(added + 1))
    adder.close(30)


def test_a_limit_of_zero_makes_add_synchronous(replay):
    with started(replay, "free", max_in_flight_items=0) as adder:
        adder.add(*step_to(0))
        assert adder.stats().items_acknowledged == 1


def test_under_a_ratio_an_actor_runs_a_few_hundred_steps_ahead(hasty):
    with pytest.raises(KeyboardInterrupt), started(hasty, "ratio") as adder:
        added, message = steps_until_blocked(adder)
        raise KeyboardInterrupt
    assert added == 8 + 256
    assert "the rate limiter waits for more samples (8 inserts and 0 samples" in message
    assert adder.stats().items_dropped == 256


def test_unacknowledged_bytes_are_bounded(hasty):
    noise = np.random.default_rng(0).random((5000, 1), np.float32) + np.arange(10_000, dtype="f")
    with (
        pytest.raises(KeyboardInterrupt),
        hasty.adder("wide", max_in_flight_bytes=400_000) as adder,
    ):
        adder.add_first(dm_env.restart(noise[0]))
        added, _ = steps_until_blocked(adder, lambda n: (0, dm_env.transition(0, noise[n])))
        raise KeyboardInterrupt
    assert 10 <= added <= 8 + 2 * 10


def test_a_real_time_actor_can_drop_instead(replay):
    with started(replay, "queue", when_full="drop") as adder:
        for number in range(100):
            adder.add(*step_to(number))
        stats = adder.stats()
        assert stats.steps == stats.items_sent + stats.items_dropped == 100
        assert 4 <= stats.items_sent <= 8
        data = next(replay.batches("queue", stats.items_sent)).data
    assert (data.next_observation == data.observation + 1).all()


def test_a_dropping_adder_does_not_wait_again_for_a_server_that_takes_nothing(hasty):
    adder = started(hasty, "queue", when_full="drop")
    while adder.stats().items_acknowledged < 4 or adder.stats().items_sent < 8:
        adder.add(*step_to(0))
    adder.add(*step_to(0))
    before = adder.stats()
    for _ in range(20):
        adder.add(*step_to(0))
    after = adder.stats()
    assert after.items_dropped == before.items_dropped + 20
    assert after.seconds_waiting == before.seconds_waiting
    hasty.clear("queue")
    eventually(lambda: adder.stats().items_acknowledged == 8)


def test_a_busy_actor_drops_only_after_the_server_has_had_5_ms_to_answer(replay):
    with started(replay, "free", when_full="drop", max_in_flight_items=2) as adder:
        for number in range(300):
            before = adder.stats()
            adder.add(*step_to(number))
            after = adder.stats()
            if after.items_dropped > before.items_dropped:  # as it may on a loaded machine
                assert after.seconds_waiting - before.seconds_waiting >= 0.005
                adder.flush()
    stats = adder.stats()
    assert replay.tables()["free"].inserts == 300 - stats.items_dropped
    assert stats.items_dropped < 50  # with no wait, every third would be


def test_a_timeout_says_why_and_the_iterator_works_afterwards(hasty, replay):
    fill(replay, "warm_up", range(12))
    batches = hasty.batches("warm_up", 4)
    message = r"no batch from 'warm_up' at \S+ in 0.5 s: it holds 12 items and samples start at 50"
    with pytest.raises(ReplayTimeout, match=message):
        next(batches)
    fill(replay, "warm_up", range(12, 50))
    assert next(batches).info.table_size.tolist() == [50] * 4
    batches.close()


def test_a_limiter_is_waited_for_past_the_unreachable_limit(address, replay, monkeypatch, caplog):
    monkeypatch.setattr(retry, "UNREACHABLE_SECONDS", 1.0)
    monkeypatch.setattr(retry, "_FIRST_REPORT_SECONDS", 1.5)
    filler = threading.Thread(
        target=lambda: (eventually(lambda: caplog.records), fill(replay, "warm_up", range(50)))
    )
    filler.start()
    with (
        caplog.at_level(logging.WARNING),
        replaysvc.connect(address).batches("warm_up", 1) as batches,
    ):
        next(batches)
    filler.join()
    assert "still waiting: it holds 0 items and samples start at 50" in caplog.text


def test_an_unreachable_server_ends_in_a_timeout_by_default(monkeypatch):
    monkeypatch.setattr(retry, "UNREACHABLE_SECONDS", 0.3)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        replay = replaysvc.connect(f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(ReplayTimeout, match="the server is unreachable"):
            replay.adder("free")


def test_closing_one_queue_iterator_and_opening_another_loses_nothing(hasty, replay):
    fill(replay, "queue", range(3))
    with hasty.batches("queue", 2) as batches:
        assert next(batches).data.observation.tolist() == [0, 1]
        with pytest.raises(ReplayTimeout, match="it holds 1 items"):
            next(batches)
    fill(replay, "queue", range(3, 6))
    assert [sample.data.observation for sample in drain(replay, "queue")] == [2, 3, 4, 5]


def test_a_batch_larger_than_the_queue_is_gathered_with_a_warning(replay, caplog):
    filler = threading.Thread(target=fill, args=(replay, "queue", range(30)))
    filler.start()
    with replay.batches("queue", 15) as batches:
        seen = np.concatenate([next(batches).data.observation for _ in range(2)])
    filler.join()
    assert seen.tolist() == list(range(30))
    assert "fewer than a batch of 15" in caplog.text


def test_competing_learners_get_each_item_once(address, replay):
    seen, done = [], threading.Event()

    def learn():
        with replaysvc.connect(address, 0.2).batches("queue", 1) as batches:
            while not done.is_set():
                try:
                    seen.append(int(next(batches).data.observation[0]))
                except ReplayTimeout:
                    continue

    learners = [threading.Thread(target=learn) for _ in range(3)]
    for learner in learners:
        learner.start()
    fill(replay, "queue", range(200))
    eventually(lambda: len(seen) >= 200)
    done.set()
    for learner in learners:
        learner.join()
    assert sorted(seen) == list(range(200))


@pytest.mark.parametrize(("read_ahead", "samples"), [(0, 5), (3, 20)])
def test_read_ahead_is_as_stated(replay, read_ahead, samples):
    fill(replay, "free", range(3))
    with replay.batches("free", 5, read_ahead=read_ahead) as batches:
        next(batches)
        eventually(lambda: replay.tables()["free"].samples >= samples)
        time.sleep(0.1)
        assert replay.tables()["free"].samples == samples


def test_a_slow_learner_has_two_batches_read_ahead_and_a_fast_one_more(replay):
    def read_ahead():
        time.sleep(0.1)
        return replay.tables()["free"].samples // 5 - taken

    fill(replay, "free", range(3))
    taken = 0
    with replay.batches("free", 5) as batches:
        for _ in range(3):
            taken += bool(next(batches))
            assert eventually(read_ahead) <= 2
        taken += len(list(itertools.islice(batches, 200)))
        assert 2 < read_ahead() <= 24
        for _ in range(30):
            next(batches)
            time.sleep(0.03)
        taken += 30
        assert read_ahead() <= 2


def test_a_stream_that_takes_nothing_for_no_reason_is_replaced(replay, monkeypatch, caplog):
    monkeypatch.setattr(retry, "TABLE_LOCK_SECONDS", 1.0)
    send, streams = Stream.send_lazily, []

    def send_unless_first(stream, requests):
        streams.append(stream)
        if stream is not streams[0]:
            send(stream, requests)

    monkeypatch.setattr(Stream, "send_lazily", send_unless_first)
    with started(replay, "free") as adder:
        for number in range(3):
            adder.add(*step_to(number))
    assert replay.tables()["free"].inserts == 3
    assert "takes no items on this one" in caplog.text


def test_a_stream_that_a_limiter_holds_back_is_kept(replay, monkeypatch):
    monkeypatch.setattr(retry, "TABLE_LOCK_SECONDS", 0.3)
    with started(replay, "queue") as adder:
        for number in range(6):
            adder.add(*step_to(number))
        with pytest.raises(ReplayTimeout, match="the queue is full"):
            adder.flush(2)
        replay.sample("queue", 4)
    assert adder.stats().items_resent == 0


def test_an_adder_keeps_less_in_flight_for_a_server_that_makes_it_wait(server):
    server.start({"t": {**ONE_STEP, "environment": NUMBERED, "max_size": 10}}, keep=False)
    with started(replaysvc.connect(server.address, 30), "t") as adder:
        adder.add(*step_to(0))
        adder.flush()
        os.kill(server.engine_pid, signal.SIGSTOP)
        threading.Timer(1, os.kill, (server.engine_pid, signal.SIGCONT)).start()
        while not adder.stats().seconds_waiting > 0.3:
            adder.add(*step_to(0))
        assert adder._recording.flow.most_items < 2500


@pytest.mark.parametrize(
    "wait",
    [
        "next(replay.batches('warm_up', 1))",
        "next(replay.batches('queue', 1))",
        "[adder.add(0, dm_env.transition(0, 0)) for _ in range(99)]",
    ],
)
def test_ctrl_c_interrupts_a_wait(address, replay, wait):
    code = f"""
        import os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        adder = replay.adder("queue")
        adder.add_first(dm_env.restart(0))
        try:
            print("waiting", flush=True)
            {wait}
        except KeyboardInterrupt:
            os._exit(7)
    """
    with run_python(code, address) as process:
        process.stdout.readline()
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 7


def test_forks_beside_busy_clients_are_quiet_and_end_well(address, replay):
    code = """
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about threads
        os.dup2(1, 2)
        adder, batches = replay.adder("free"), replay.batches("free", 1)
        adder.add_first(dm_env.restart(0))
        for _ in range(10):
            adder.add(0, dm_env.transition(0, 1))
            next(batches)
            if os.fork() == 0:
                sys.exit()
            print(os.wait()[1], flush=True)
    """
    with run_python(code, address) as process:
        assert process.communicate(timeout=60)[0].splitlines() == ["0"] * 10


def test_after_a_fork_the_child_is_told_the_remedy_and_the_parent_goes_on(address, replay):
    code = """
        import os, sys
        adder, batches = replay.adder("free"), replay.batches("free", 1)
        adder.add_first(dm_env.restart(0))
        step = 0, dm_env.transition(0, 1)
        adder.add(*step)
        keys = next(batches).info.key
        uses = [lambda: adder.add(*step), adder.flush, lambda: next(batches), replay.tables,
                lambda: replay.update_priorities("free", keys, [1.0]),
                replaysvc.connect(replay.server_address).tables]
        if os.fork() == 0:
            for use in uses:
                try:
                    use()
                except replaysvc.ReplayError as error:
                    print("spawn" in str(error))
            adder.close(); batches.close(); replay.close()
            sys.exit()
        assert os.wait()[1] == 0
        for use in uses:
            use()
        print(adder.stats().items_acknowledged, adder.stats().items_resent)
    """
    with run_python(code, address) as process:
        assert process.communicate(timeout=60)[0].split() == ["True"] * 6 + ["2", "0"]
    assert process.returncode == 0


def test_the_package_imports_no_framework(address, replay):
    code = """
        import sys
        with replay.adder("free") as adder:
            adder.add_first(dm_env.restart(0))
            adder.add(0, dm_env.transition(0, 1))
        next(replay.batches("free", 1))
        print(*{"tensorflow", "reverb", "jax", "torch", "gymnasium"} & set(sys.modules))
    """
    with run_python(code, address) as process:
        assert process.communicate()[0] == "\n"
    assert process.returncode == 0
