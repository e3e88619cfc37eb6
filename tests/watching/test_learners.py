"""The list of learners: what it says of each way to read a table."""

import concurrent.futures
import contextlib
import gc
import json
import os
import socket
import time

import numpy as np
import pytest

import replaysvc
from replaysvc import SpecError, views
from replaysvc.watching import reports
from replaysvc.wire import actors
from tests.harness import PATIENCE, cli, eventually, running_server
from tests.interrupts import Interrupter
from tests.model import NUMBERED, leaf
from tests.relay import Relay, port_of
from tests.watching.run import CONFIG, HOSTILE, actor_process, metrics, play, repeating


@pytest.fixture(scope="module", autouse=True)
def filled(served):
    for table in ("free", "steps"):
        with replaysvc.connect(served.address, 30).adder(table) as adder:
            play(adder, [1] * 50)


def listed(replay, name, condition=lambda learner: True):
    return eventually(lambda: (x := replay.learners().get(name)) and condition(x) and x, name)


def closed(replay, name):
    return listed(replay, name, lambda learner: learner.state == "closed")


@pytest.mark.parametrize(
    ("tables", "behind"), [("free", None), ("steps", 0), ({"free": 1, "steps": 1}, 0)], ids=str
)
def test_an_iterator_is_listed_from_its_first_batch_with_what_it_was_given(replay, tables, behind):
    name = f"reads {tables}"
    with replay.batches(tables, 8, name=name, extras=[]) as batches:
        assert name not in replay.learners()
        for _ in range(3):
            next(batches)
        learner = listed(replay, name, lambda x: x.samples == 24 and x.state == "sampling")
        assert learner.tables == ((tables,) if isinstance(tables, str) else tuple(tables))
        assert (learner.batch_size, learner.steps_behind, learner.wait_reason) == (8, behind, None)
        assert abs(learner.last_seen - time.time()) < 10
    assert closed(replay, name).samples == 24
    assert name not in replay.actors()


def test_a_buffer_is_an_actor_once_it_adds_and_a_learner_once_it_samples(replay):
    with replay.buffer("steps", name="both") as buffer:
        buffer.add(0, 0, 1.0, 1, True, False)
        assert len(buffer) >= 50
        eventually(lambda: "both" in replay.actors())
        assert "both" not in replay.learners()
        buffer.sample(4)
        next(buffer.batches(2))
        replaysvc.mix({buffer: 1}).sample(1)
        listed(replay, "both", lambda x: (x.samples, x.state) == (7, "sampling"))
    closed(replay, "both")
    buffer.sample(3)
    listed(replay, "both", lambda x: (x.samples, x.state) == (10, "sampling"))
    del buffer
    gc.collect()
    closed(replay, "both")


def test_a_learner_that_ends_with_its_client_or_its_process_is_closed(replay, served):
    with replaysvc.connect(served.address, 30) as other:
        other.sample("free", 5)
    assert closed(replay, f"{socket.gethostname()}:{os.getpid()}").samples >= 5
    code = f"b = replaysvc.connect({served.address!r}).buffer('steps', name='exited'); b.sample(6)"
    assert actor_process(served.address, "x", code).wait(PATIENCE) == 0
    assert closed(replay, "exited").samples == 6


def test_a_bad_name_is_refused(replay):
    for call in (
        lambda: replay.batches("free", 1, name=""),
        lambda: replay.buffer("steps", name=3),
    ):
        with pytest.raises(SpecError, match="name"):
            call()
    with pytest.raises(SpecError, match="name is for a client's readers"):
        replaysvc.Buffer(9).batches(1, name="x")


def test_waiting_learners_say_why_everywhere(replay, served):
    starved = replay.batches("queue", 2, name=HOSTILE)
    too_long = replay.batches("steps", 2, view=views.Window(999, "skip"), name="too long")
    with concurrent.futures.ThreadPoolExecutor() as pool, starved, too_long:
        for batches in (starved, too_long):
            pool.submit(next, batches)
        for name, reason in ((HOSTILE, "it holds 0 items"), ("too long", "999")):
            learner = listed(replay, name, lambda x: x.wait_reason and x.waiting_share > 0.9)
            assert (learner.state, reason in learner.wait_reason) == ("waiting", True), learner
        values = metrics(served)
        assert values["learners", "waiting"] == 2
        assert values["learner_waiting_share", HOSTILE] > 0.9
        assert values["learner_steps_behind", "too long"] == 0
        assert ("learner_steps_behind", HOSTILE) not in values
        text = cli("status", served.address).stdout
        assert "learners: 2 waiting" in text
        assert f"{HOSTILE}  waiting" in text
        report = json.loads(cli("status", served.address, "--json").stdout)["learners"]
        assert (report.keys(), report[HOSTILE]["tables"]) == (replay.learners().keys(), ["queue"])


def test_a_learner_has_its_true_rate_and_is_idle_once_it_stops(replay, monkeypatch):
    with replay.buffer("steps", name="steady") as buffer:
        with repeating(lambda: buffer.sample(32), 0.5):
            learner = listed(
                replay, "steady", lambda x: x.samples > 64 and 62 < x.samples_per_second < 66
            )
        assert learner.state == "sampling"
    monkeypatch.setattr(actors, "IDLE_SECONDS", 0.3)
    with replay.buffer("steps", name="stopped") as buffer:
        buffer.sample(1)
        assert listed(replay, "stopped", lambda x: x.state == "idle").samples_per_second == 0


def test_two_threads_and_ctrl_c_leave_the_counts_right(replay):
    with replay.buffer("steps", name="threads") as buffer:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(buffer.sample, [2] * 2000))
        listed(replay, "threads", lambda x: x.samples == 4000)
    with replay.batches("free", 2, read_ahead=0, name="interrupted") as batches:
        with Interrupter(0, 0.002) as interrupter:
            for _ in range(200):
                interrupter.survives(next, batches)
        assert interrupter.count
        listed(replay, "interrupted", lambda x: x.state == "sampling" and x.waiting_share < 0.1)


def test_a_learner_goes_on_while_its_reports_cannot(replay):
    with replay.buffer("steps", name="unheard") as buffer, contextlib.ExitStack() as held:
        for reporter in list(reports._reporters.values()):
            held.enter_context(reporter.sending)
        buffer.sample(3)
    assert closed(replay, "unheard").samples == 3


def test_every_shard_lists_a_learner_and_together_they_count_it_once(replay, served):
    with running_server(CONFIG) as other:
        both = replaysvc.connect([served.address, other.address], 30)
        with both.batches("steps", 5, name="sharded") as batches:
            next(batches)
            for client in (replay, replaysvc.connect(other.address, 30), both):
                listed(client, "sharded", lambda x: x.samples == 5)


@pytest.mark.slow
def test_a_learner_on_a_slow_link_is_behind_the_log_until_it_has_fetched_it():
    environment = {**NUMBERED, "observation": leaf(25_000)}
    tables = {"steps": {"steps": {}, "max_size": 999}}
    with running_server({"environment": environment, "tables": tables}) as server:
        replay, rng = replaysvc.connect(server.address, 30), np.random.default_rng(0)
        with replay.buffer("steps") as buffer:
            for _ in range(60):
                buffer.add(rng.random(25_000), 0, 0.0, rng.random(25_000), True, False)
        with (
            Relay(port_of(server.address), 1_500_000) as relay,
            concurrent.futures.ThreadPoolExecutor() as pool,
        ):
            far = replaysvc.connect(relay.address, 60).buffer("steps", name="far")
            batch = pool.submit(far.sample, 1)
            learner = listed(
                replay, "far", lambda x: x.steps_behind and "fetched" in (x.wait_reason or "")
            )
            assert (learner.state, 0 < learner.steps_behind < 60) == ("waiting", True)
            batch.result()
            listed(replay, "far", lambda x: x.steps_behind == 0)


@pytest.mark.slow
def test_a_learner_is_listed_again_after_a_restart(server):
    server.start({"t": {"steps": {}, "environment": NUMBERED, "max_size": 99}})
    replay = replaysvc.connect(server.address, 30)
    with replay.buffer("t", name="lasting") as buffer:
        buffer.add(0, 0, 1.0, 1, True, False)
        buffer.sample(3)
        listed(replay, "lasting")
        server.stop()
        buffer.sample(4)
        server.start()
        listed(replay, "lasting", lambda x: x.samples == 7)
