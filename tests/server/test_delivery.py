"""The delivery contract, with our own clients."""

import concurrent.futures
import contextlib
import os
import shutil
import signal
import threading
import time

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel
from tests.harness import PATIENCE, ServerProcess, eventually
from tests.relay import Relay


def steps(dtype="int64", **settings):
    """The observations count up, so the item that starts at n holds n and, two steps on, n + 2."""
    environment = {
        "observation": {"shape": [], "dtype": dtype},
        "action": {"shape": [], "dtype": "int32"},
    }
    n_step = {"steps": 2, "discount": 1, "short_starts": False}
    return {"n_step": n_step, "environment": environment, "max_size": 1_000_000, **settings}


TABLES = {"queue": steps(queue=True), "replay": steps(sampler={"prioritized": 1})}


class Actor:
    """One long episode."""

    def __init__(self, address, table="queue", first=0, **options):
        replay = replaysvc.connect(address, PATIENCE)
        self.adder = replay.adder(table, max_in_flight_items=500, **options)
        self.first = self.last = first
        self.adder.add_first(dm_env.restart(first))

    def step(self, count):
        for _ in range(count):
            self.adder.add(0, dm_env.transition(1.0, self.last + 1))
            self.last += 1

    def finish(self):
        """The numbers of all its items."""
        self.adder.add(0, dm_env.termination(1.0, self.last + 1))
        self.adder.close(PATIENCE)
        return list(range(self.first, self.last + 1))


def drain(server):
    with replaysvc.connect(server.address, PATIENCE) as replay:
        size = replay.tables()["queue"].size
        with contextlib.closing(replay.batches("queue", size)) as batches:
            data = next(batches).data
    assert np.array_equal(data.next_observation - data.observation, data.reward)
    return data.observation.tolist()


@contextlib.contextmanager
def under_load(actors):
    done = threading.Event()

    def act(actor):
        while not done.wait(0.01):
            actor.step(50)

    def wait_for_progress():
        before = [actor.adder.stats().items_acknowledged for actor in actors]
        for actor, count in zip(actors, before, strict=True):
            eventually(lambda a=actor, c=count: a.adder.stats().items_acknowledged > c + 1000)

    with concurrent.futures.ThreadPoolExecutor(len(actors)) as threads:
        futures = [threads.submit(act, actor) for actor in actors]
        try:
            wait_for_progress()
            yield wait_for_progress
        finally:
            done.set()
            for future in futures:
                future.result()


def test_graceful_restarts_under_load_keep_every_item_once_and_in_order(server):
    server.start(TABLES)
    actors = [Actor(server.address, first=index * 10**9) for index in range(3)]
    with under_load(actors) as wait_for_progress:
        for _ in range(2):
            server.stop()
            server.start()
            wait_for_progress()
    expected = [number for actor in actors for number in actor.finish()]
    # The sort is stable, so each actor's items stay in the table's order.
    assert sorted(drain(server), key=lambda number: number // 10**9) == expected
    assert [actor.adder.stats().items_maybe_lost for actor in actors] == [0, 0, 0]


def test_a_kill_loses_only_what_came_after_the_checkpoint_and_both_sides_say_so(server, caplog):
    actor = Actor(server.start(TABLES, "--no-journal").address)
    with under_load([actor]) as wait_for_progress:
        safe = actor.adder.stats().items_acknowledged
        with replaysvc.connect(server.address, PATIENCE) as replay:
            replay.checkpoint()
        wait_for_progress()
        server.kill()
        server.start()
        wait_for_progress()
    expected, stored = actor.finish(), drain(server)
    lost = sorted(set(expected) - set(stored))
    assert stored == sorted(set(stored))
    assert safe <= lost[0]
    assert lost == list(range(lost[0], lost[-1] + 1))
    assert len(lost) <= actor.adder.stats().items_maybe_lost
    assert "restarted without saving everything" in caplog.text
    assert server.events("data_lost")


def test_a_spare_shard_that_crashes_after_the_adder_went_home_is_counted(server, tmp_path):
    (tmp_path / "spare").mkdir()
    spare = ServerProcess(tmp_path / "spare").start(TABLES, "--no-journal")
    try:
        with Relay(server.start(TABLES).port) as home:
            actor = Actor([home.address, spare.address], shard=0)
            home.close()
            actor.step(501)
            actor.adder.flush()
            assert spare.view().tables["queue"].size == 500
            home.reopen()

            def is_home():
                actor.step(1)
                actor.adder.flush()
                return server.view().tables["queue"].size

            eventually(is_home)
            lost = spare.view().tables["queue"].size
            spare.crash_engine()
            eventually(lambda: actor.adder.stats().items_maybe_lost == lost, seconds=15)
            actor.finish()
    finally:
        spare.kill()


@pytest.mark.parametrize("first_loss", ["crash", "wiped disk"])
def test_an_adder_that_slept_through_several_restarts_counts_what_the_first_lost(
    server, first_loss
):
    with Relay(server.start(TABLES, "--no-journal").port) as relay:
        actor = Actor(relay.address)
        actor.step(501)
        actor.adder.flush()
        relay.close()
        server.kill()
        if first_loss == "wiped disk":
            shutil.rmtree(server.data)
        server.start(None, "--no-journal")
        time.sleep(2)  # longer than the margin that the count allows for an old status
        server.checkpoint()
        server.kill()
        server.start()
        relay.reopen()
        assert actor.finish()[500:] == drain(server)
    assert actor.adder.stats().items_maybe_lost == 500


@pytest.mark.parametrize("garbage", [b"\xff\xff\xff", b"\x1a\x01x"])
def test_garbage_in_the_status_table_is_named_and_waited_out(server, garbage):
    server.start(TABLES)
    os.kill(server.process.pid, signal.SIGSTOP)  # the supervisor would replace it at once
    time.sleep(0.1)
    with contextlib.closing(Channel(server.address)) as channel:
        messages.post(channel, messages.STATUS_TABLE, garbage, PATIENCE)
    with pytest.raises(replaysvc.ReplayTimeout, match="something other than a replaysvc message"):
        replaysvc.connect(server.address, 0.5).tables()
    os.kill(server.process.pid, signal.SIGCONT)
    assert set(replaysvc.connect(server.address, PATIENCE).tables()) == set(TABLES)


def test_a_restart_acknowledges_nothing_that_a_full_queue_has_not_taken(server):
    server.start({"queue": steps(queue=True, max_size=5)}, "--no-journal")
    actor = Actor(server.address)
    actor.step(21)
    eventually(lambda: actor.adder.stats().items_acknowledged == 5)
    server.stop()
    assert actor.adder.stats().items_acknowledged == 5
    server.start(TABLES)
    assert actor.finish() == drain(server)


@pytest.mark.parametrize("reader", ["batches", "dataset"])
def test_readers_and_priority_updates_ride_out_a_restart(server, reader):
    actor = Actor(server.start(TABLES).address, "replay")
    actor.step(3)
    actor.finish()
    with replaysvc.connect(server.address, PATIENCE) as replay:
        samples = iter(getattr(replay, reader)("replay", 64))
        keys = np.asarray(next(samples).info.key)
        replay.update_priorities("replay", keys, np.full(64, 2.0))

        def next_updated_batch():
            return next(each for each in samples if np.max(each.info.priority) == 7)

        server.stop()
        replay.update_priorities("replay", keys, np.full(64, 7.0))
        with concurrent.futures.ThreadPoolExecutor() as thread:
            waiting = thread.submit(next_updated_batch)
            server.start()
            assert set(np.asarray(waiting.result().data.observation)) <= {0, 1, 2, 3}


def test_a_learner_that_waits_at_an_empty_queue_rides_out_a_restart(server):
    replay = replaysvc.connect(server.start(TABLES).address, PATIENCE)
    with replay.batches("queue", 1) as batches, concurrent.futures.ThreadPoolExecutor() as pool:
        for first in (0, 10):
            waiting = pool.submit(next, batches)
            if first:
                server.stop()
                server.start()
            Actor(server.address, first=first).finish()
            assert waiting.result().data.observation.tolist() == [first]
        assert batches.items_maybe_lost == 0


@pytest.mark.parametrize("outage", ["frozen server", "cut link"])
def test_an_outage_ends_in_a_timeout_and_the_same_clients_go_on(server, outage):
    server.start(TABLES)
    with contextlib.closing(Relay(server.port)) as relay:
        begin, end = relay.cut, relay.mend
        if outage == "frozen server":
            begin, end = (
                lambda number=number: os.killpg(server.process.pid, number)
                for number in (signal.SIGSTOP, signal.SIGCONT)
            )
        filler = Actor(server.address, "replay")
        filler.finish()
        actor = Actor(relay.address)
        batches = replaysvc.connect(relay.address, 3).batches("replay", 1, read_ahead=0)
        actor.step(10)
        actor.adder.flush()
        next(batches)
        begin()
        actor.step(10)
        with pytest.raises(replaysvc.ReplayTimeout):
            actor.adder.flush(timeout=0.5)
        with pytest.raises(replaysvc.ReplayTimeout):
            next(batches)
        end()
        actor.step(10)
        assert actor.finish() == drain(server)
        assert next(batches).data.observation.tolist() == [0]
        batches.close()


def test_a_server_that_returns_with_another_spec_raises(server):
    actor = Actor(server.start(TABLES, keep=False).address, "replay")
    actor.step(5)
    actor.adder.flush()
    batches = replaysvc.connect(server.address, PATIENCE).batches("replay", 1, read_ahead=0)
    next(batches)
    server.stop()
    server.start({"replay": steps("float32")}, keep=False)
    with pytest.raises(replaysvc.SpecError, match="observation"):
        next(batches)
    with pytest.raises(replaysvc.SpecError, match="observation"):
        actor.step(5)
        actor.adder.flush()
    batches.close()
