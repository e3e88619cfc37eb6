"""The client's own calls under Ctrl-C, and from several threads."""

import concurrent.futures
import contextlib
import threading

import numpy as np
import pytest

import replaysvc
from tests.harness import PATIENCE, numbers, running_server
from tests.interrupts import Interrupter
from tests.relay import Relay, port_of

SIZE = 8


@pytest.fixture(scope="module")
def address():
    tables = {"numbers": numbers(), "spare": numbers()}
    with running_server({"tables": tables}) as server:
        yield server.address


@pytest.fixture
def replay(address):
    with replaysvc.connect(address, PATIENCE) as client:
        client.clear("numbers")
        client.insert("numbers", np.arange(SIZE))
        yield client


def stored(replay):
    """The priority of each key."""
    with replay.batches("numbers", 500, read_ahead=0) as batches:
        info = next(batches).info
    return dict(zip(info.key.tolist(), info.priority.tolist(), strict=True))


def test_an_interrupted_update_is_applied_whole_or_not_at_all(replay):
    keys, expected = list(stored(replay)), {1}
    with Interrupter(seed=0, within=0.002) as ctrl_c:
        for priority in range(2, 1500):
            if ctrl_c.survives(replay.update_priorities, "numbers", keys, [priority] * SIZE):
                expected.clear()
            expected.add(priority)
            if priority % 3 == 0 and ctrl_c.survives(replay.flush) and priority % 5 == 0:
                (found,) = set(stored(replay).values())
                assert found in expected
    assert ctrl_c.count > 100
    replay.flush()
    assert set(stored(replay).values()) <= expected


CALLS = {
    "tables": lambda replay: replay.tables(),
    "can_sample": lambda replay: replay.can_sample("numbers"),
    "delete": lambda replay: replay.delete("numbers", [1, 2]),
    "mutate_priorities": lambda replay: replay.mutate_priorities("numbers", {1: 2.0}, [2]),
    "clear": lambda replay: replay.clear("spare"),
    "checkpoint": lambda replay: checkpoint_is_refused(replay),
    "close": lambda replay: (replay.tables(), replay.close()),
}


def checkpoint_is_refused(replay):
    with pytest.raises(replaysvc.ReplayError, match="saved no checkpoint"):
        replay.checkpoint()  # this server has no data directory


@pytest.mark.parametrize("name", CALLS)
def test_a_client_works_after_ctrl_c_while_another_thread_uses_it(replay, name):
    keys = list(stored(replay))
    with in_a_loop(lambda: CALLS[name](replay)), Interrupter(seed=1, within=0.005) as ctrl_c:
        while ctrl_c.count < 100:
            ctrl_c.survives(CALLS[name], replay)
    CALLS[name](replay)
    replay.delete("numbers", keys[:1])
    assert replay.tables()["numbers"].size == SIZE - 1
    assert replay.can_sample("numbers")


@contextlib.contextmanager
def in_a_loop(call):
    done = threading.Event()

    def loop():
        while not done.wait(0.001):
            call()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(loop)
        try:
            yield
        finally:
            done.set()
            running.result()


def test_calls_wait_only_for_the_updates_that_came_before_them(replay, address):
    keys, others = list(stored(replay)), np.arange(100)
    with Relay(port_of(address), rate=500_000) as relay:
        slow = replaysvc.connect(relay.address, 20)
        slow.update_priorities("numbers", np.arange(2000), np.ones(2000))
        # This thread updates faster than the link can carry, so the backlog is never empty.
        with in_a_loop(lambda: slow.update_priorities("numbers", others, np.ones(100))):
            slow.update_priorities("numbers", keys, [5] * SIZE)
            slow.flush()
            assert set(stored(replay).values()) == {5}
            slow.delete("numbers", keys[:1])
            slow.mutate_priorities("numbers", {keys[1]: 7})
            assert sorted(stored(replay).values()) == [5] * (SIZE - 2) + [7]
            relay.rate = None
            checkpoint_is_refused(slow)
            slow.close()
        slow.close()


def test_each_threads_flush_covers_its_own_updates(replay):
    def update(key):
        for priority in range(2, 12):
            replay.update_priorities("numbers", [key], [priority])
            replay.flush()
            assert stored(replay)[key] == priority

    with concurrent.futures.ThreadPoolExecutor(SIZE) as threads:
        list(threads.map(update, stored(replay)))
