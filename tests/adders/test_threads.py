"""Adders beside other threads, other servers and users' own locks."""

import contextlib
import subprocess
import sys
import threading
import time

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc import ReplayError, ReplayTimeout, Transition
from replaysvc.adders import BlockPriority
from tests.harness import eventually, running_server
from tests.model import NUMBERED, ONE_STEP, queue, step_to

CONFIG = {
    "environment": NUMBERED,
    "tables": {
        "free": {**ONE_STEP, "max_size": 10**6},
        "queue": queue(**ONE_STEP),
        "short": queue(4, **ONE_STEP),
        "sequences": queue(sequence={"length": 4, "period": 4}),
    },
}


@pytest.fixture
def replay(address):
    with replaysvc.connect(address, 30) as client:
        for table in CONFIG["tables"]:
            client.clear(table)
        yield client


@contextlib.contextmanager
def in_background(work):
    """Calls `work` again and again until the block ends."""
    is_done = threading.Event()

    def repeat():
        while not is_done.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


ACTOR_THREAD = """
import multiprocessing, sys, threading, time
import dm_env, replaysvc

def act(adder):
    time.sleep(0.3)
    adder = sys.adder = adder or make_adder()
    for n in range(1, 100):
        adder.add(0, dm_env.transition(0, n))

def make_adder():
    adder = replaysvc.connect(sys.argv[1]).adder("free", max_delay=3600)
    adder.add_first(dm_env.restart(0))
    adder.add(0, dm_env.transition(0, 0))
    return adder

def target():
    threading.Thread(target=act, args=[sys.argv[3] == "early" and make_adder()]).start()

if __name__ == "__main__":
    process = multiprocessing.get_context(sys.argv[2]).Process(target=target)
    process.start()
    process.join()
    sys.exit(process.exitcode)
"""


@pytest.mark.parametrize("made", ["early", "late"])
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_an_actor_thread_may_outlive_its_processes_target(replay, address, tmp_path, method, made):
    (tmp_path / "actor.py").write_text(ACTOR_THREAD)
    command = [sys.executable, tmp_path / "actor.py", address, method, made]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
    assert replay.tables()["free"].size == 100


def test_add_raises_once_an_exit_has_closed_the_adder(replay, address):
    code = f"""
import atexit, dm_env, replaysvc
atexit.register(lambda: adder.add(0, dm_env.transition(0, 1)))
adder = replaysvc.connect({address!r}).adder("free")
adder.add_first(dm_env.restart(0))
"""
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "this adder is closed" in errors


@pytest.mark.parametrize("table", ["free", pytest.param("queue", marks=pytest.mark.slow)])
@pytest.mark.parametrize("make_lock", [threading.Lock, threading.RLock])
def test_a_block_priority_may_take_the_lock_that_is_held_around_add(replay, table, make_lock):
    lock = make_lock()

    def priorities(block):
        with lock:
            return block.observation + 1

    with replay.adder(table, priority=BlockPriority(priorities), max_delay=0.001) as adder:
        adder.add_first(dm_env.restart(0))
        for n in range(2500):
            with lock:
                time.sleep(0.01 if n < 5 else 0)  # so that the timer expires under the lock
                adder.add(*step_to(n))
    assert replay.tables()[table].size == 2500
    with replay.batches(table, 2500) as batches:
        info, data = next(batches)
    assert (info.priority == data.observation + 1).all()


@pytest.mark.parametrize("pause", [0, 0.2])
def test_a_flush_under_the_functions_own_reentrant_lock_ends(replay, pause):
    lock = threading.RLock()

    def priorities(block):
        with lock:
            return block.observation + 7

    with lock, replay.adder("free", priority=BlockPriority(priorities), max_delay=0.05) as adder:
        adder.add_first(dm_env.restart(0))
        adder.add(*step_to(0))
        time.sleep(pause)
    assert next(replay.batches("free", 1)).info.priority.tolist() == [7]
    assert replay.tables()["free"].inserts == 1


def test_a_timeout_names_a_block_priority_that_does_not_return(replay):
    has_begun, may_return = threading.Event(), threading.Event()

    def priorities(block):
        has_begun.set()
        return [may_return.wait()]

    with replay.adder("free", priority=BlockPriority(priorities), max_delay=0) as adder:
        adder.add_first(dm_env.restart(0))
        adder.add(*step_to(0))
        has_begun.wait()
        with pytest.raises(ReplayTimeout, match="its BlockPriority function has not returned"):
            adder.flush(0.1)
        may_return.set()
    assert replay.tables()["free"].size == 1


def test_flush_waits_only_for_what_came_before_it(replay):
    with replay.adder("free") as adder:
        adder.add_first(dm_env.restart(0))
        with in_background(lambda: adder.add(*step_to(0))):
            for _ in range(5):
                before = eventually(lambda: adder.stats().steps)
                adder.flush(20)
                assert replay.tables()["free"].inserts >= before


def test_no_step_is_lost_in_silence_when_another_thread_closes_the_adder(replay):
    adder, added = replay.adder("free"), []
    adder.add_first(dm_env.restart(0))

    def act():
        with contextlib.suppress(ReplayError):
            added.append(adder.add(*step_to(0)))

    with in_background(act):
        eventually(lambda: len(added) > 100)
        adder.close()
    assert replay.tables()["free"].inserts in (len(added), len(added) + 1)


def test_can_insert_counts_only_items_bound_for_that_server(replay, address):
    with running_server(CONFIG) as other:
        held_up = replaysvc.connect(other.address, 30).adder("short")
        held_up.add_first(dm_env.restart(0))
        for n in range(8):
            held_up.add(*step_to(n))
        assert replay.can_insert("short", 4)
        assert not replay.can_sample("short")
        # The same server under another name.
        assert not replaysvc.connect(other.address.replace("localhost", "127.0.0.1")).can_insert(
            "short"
        )
        with replaysvc.connect(other.address, 30).batches("short", 4) as batches:
            next(batches)
        held_up.close()


def test_a_second_thread_in_add_is_refused_and_sequences_stay_whole(replay):
    outcomes = []
    with replay.adder("sequences") as adder:
        adder.add_first(dm_env.restart(1))

        def act():
            try:
                outcomes.append(adder.add(1, dm_env.transition(1, 1)))
            except ReplayError as error:
                outcomes.append(str(error))

        with in_background(act), in_background(act):
            eventually(lambda: outcomes.count(None) > 400 and any(outcomes))
    (refusal,) = set(outcomes) - {None}
    assert "give each thread an adder of its own" in refusal
    assert adder.stats().steps == outcomes.count(None)
    assert replay.tables()["sequences"].size == adder.stats().items_sent == adder.stats().steps // 4


def test_threads_that_share_an_iterator_get_each_item_once(replay):
    numbers, seen = np.arange(400), []
    replay.insert("queue", Transition(numbers, numbers, numbers, numbers, numbers))
    with replay.batches("queue", 2) as batches:

        def learn():
            for _ in range(50):
                seen.extend(next(batches).data.observation.tolist())

        threads = [threading.Thread(target=learn) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert sorted(seen) == numbers.tolist()
