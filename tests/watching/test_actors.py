"""The list of actors: what it says, and that it never gets in an adder's way."""

import contextlib
import gc
import json
import os
import socket
import threading
import time

import dm_env
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import replaysvc
from replaysvc.server.watching import roster
from replaysvc.server.watching.roster import Roster
from replaysvc.watching import reports
from replaysvc.wire import actors
from replaysvc.wire.generated.watching_pb2 import ClientMessage, Copy, Report
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel
from tests.harness import PATIENCE, cli, eventually, numbers, running_server
from tests.interrupts import Interrupter
from tests.model import NUMBERED, ONE_STEP, leaf
from tests.relay import Relay, port_of
from tests.watching.run import CONFIG, HOSTILE, actor_process, adding, metrics, play


def state_of(replay, name):
    return getattr(replay.actors().get(name), "state", None)


def post(address, *notes):
    with contextlib.closing(Channel(address)) as channel:
        for note in notes:
            message = note if isinstance(note, bytes) else note.SerializeToString()
            messages.post(channel, messages.MESSAGE_TABLE, message, PATIENCE)


def test_an_actor_is_listed_with_its_counts_from_its_first_step_until_after_it_closes(replay):
    replay.weights("policy").publish({"w": np.zeros(3)})
    with replay.adder("free", name="counted") as adder:
        play(adder, [1, 2, 3])
        play(adder, [10])
        adder.add_first(dm_env.restart(0))
        adder.add(0, dm_env.transition(100, 1))
        actor = eventually(lambda: (x := replay.actors().get("counted")) and x.steps == 5 and x)
        assert (actor.state, actor.episodes, actor.tables) == ("adding", 2, ("free",))
        assert (actor.mean_return, actor.mean_length) == (8, 2)
        assert actor.policy_version == adder.policy_version > 0
        assert actor.steps_per_second > 0
        assert abs(actor.last_seen - time.time()) < 10
    eventually(lambda: state_of(replay, "counted") == "closed")
    assert replay.actors()["counted"].episodes == 2
    assert replay.peek("free", 1).extras["actor"] == actor.id


def test_adders_that_share_a_name_are_one_actor_however_many_come_and_go(replay):
    default = f"{socket.gethostname()}:{os.getpid()}"
    with replay.adder("steps") as lasting:
        lasting.add_first(dm_env.restart(0))
        for reward in range(20):
            with replay.adder("free") as adder:
                play(adder, [reward, 0])
        actor = eventually(lambda: (x := replay.actors().get(default)) and x.steps == 40 and x)
        assert (actor.state, actor.episodes, actor.mean_return) == (
            "adding",
            20,
            pytest.approx(9.5),
        )
    eventually(lambda: state_of(replay, default) == "closed")


def test_an_adder_that_is_dropped_or_left_open_at_exit_is_closed(replay, served):
    play(replay.adder("steps", name="dropped"), [1])
    gc.collect()
    assert actor_process(served.address, "exited").wait(PATIENCE) == 0
    eventually(lambda: state_of(replay, "dropped") == state_of(replay, "exited") == "closed")
    assert (replay.actors()["exited"].steps, replay.actors()["exited"].mean_return) == (3, 6)


def test_a_killed_actor_goes_silent_everywhere_and_its_successor_takes_over(replay, served):
    with actor_process(served.address, HOSTILE, "time.sleep(600)") as process:
        try:
            eventually(lambda: getattr(replay.actors().get(HOSTILE), "steps", 0) == 3)
        finally:
            process.kill()
    with adding(replay.adder("queue", name="blocked")):
        eventually(lambda: state_of(replay, "blocked") == "waiting")
        eventually(lambda: state_of(replay, HOSTILE) == "silent")
        assert time.time() - replay.actors()[HOSTILE].last_seen > actors.MISSING_SECONDS - 2
        values = metrics(served)
        assert values["actors", "silent"] == values["actor_silent", HOSTILE] == 1
        assert values["actors", "waiting"] == 1
        assert values["actor_mean_return", HOSTILE] == 6
        text = cli("status", served.address).stdout
        assert "actors: 1 silent, 1 waiting" in text
        assert f"{HOSTILE}  silent" in text
    with replay.adder("free", name=HOSTILE) as adder:
        play(adder, [1])
        actor = eventually(lambda: (x := replay.actors()[HOSTILE]).steps == 4 and x)
        assert (actor.state, actor.mean_return) == ("adding", 1)
    eventually(lambda: state_of(replay, HOSTILE) == "closed")


def test_an_actor_whose_process_lives_but_takes_no_step_goes_silent(replay, monkeypatch):
    monkeypatch.setattr(actors, "STUCK_SECONDS", 0.5)
    with replay.adder("free", name="stuck") as adder:
        play(adder, [1])
        eventually(lambda: state_of(replay, "stuck") == "silent")
        assert replay.actors()["stuck"].idle_seconds > 0.5
        monkeypatch.undo()


def test_status_and_metrics_show_weights(replay, served):
    version = replay.weights("policy").publish({"w": np.zeros(1000, np.float32)})
    eventually(lambda: metrics(served)["weights_version", "policy"] == version)
    report = json.loads(cli("status", served.address, "--json").stdout)
    weights = report["server"]["weights"]["policy"]
    assert (weights["version"], weights["bytes"] >= 4000) == (version, True)
    assert report["actors"].keys() == replay.actors().keys()


@pytest.fixture(scope="module")
def vectors():
    environment = {**NUMBERED, "reward": {"a": leaf(), "b": leaf(2)}}
    tables = {"steps": {"steps": {}, "max_size": 9999}, "items": {**ONE_STEP, "max_size": 99}}
    with running_server({"environment": environment, "tables": tables}) as server:
        yield replaysvc.connect(server.address, 30)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32),
    table=st.sampled_from(["steps", "items"]),
    mode=st.sampled_from(["next_step", "same_step", "disabled"]),
    ending=st.sampled_from([0.02, 0.3, 1.0]),
)
def test_returns_are_those_of_the_episodes_that_ended(vectors, seed, table, mode, ending):
    rng, envs, name = np.random.default_rng(seed), 3, f"{seed} {table} {mode} {ending}"
    zeros, never = np.zeros(envs, int), np.zeros(envs, bool)
    running, length, restarting, ended = np.zeros(envs), zeros.copy(), never, []
    # A small ring, so that it wraps often.
    options = {"autoreset_mode": mode, "name": name, "max_in_flight_bytes": 2000}
    with vectors.vector_adder(table, envs, **options) as adder:
        adder.add_first(zeros)
        for _ in range(30):
            rewards = rng.integers(-9, 9, (envs, 3))
            ends = (rng.random(envs) < ending) & ~restarting
            parts = {"a": rewards[:, 0], "b": rewards[:, 1:]}
            adder.add(zeros, zeros, parts, ends, never, {"final_obs": zeros})
            running, length = running + rewards.sum(1) * ~restarting, length + ~restarting
            ended += zip(running[ends], length[ends], strict=True)
            cut = ends & (mode == "disabled")
            if mode == "next_step":
                restarting = ends
            if rng.random() < 0.1:
                cut = cut | (rng.random(envs) < 0.5)
                adder.reset(cut)
            adder.add_first(zeros, cut)
            running[ends | cut], length[ends | cut], restarting = 0, 0, restarting & ~cut
    actor = eventually(lambda: (x := vectors.actors().get(name)) and x.state == "closed" and x)
    assert actor.episodes == len(ended)
    expected = pytest.approx(tuple(np.mean(ended, axis=0))) if ended else (None, None)
    assert (actor.mean_return, actor.mean_length) == expected


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), table=st.sampled_from(["steps", "free"]))
def test_one_environments_returns_leave_out_episodes_that_were_given_up(served, seed, table):
    rng, name, ended = np.random.default_rng(seed), f"{seed} {table}", []
    replay = replaysvc.connect(served.address, 30)
    with replay.adder(table, name=name, max_in_flight_bytes=1000) as adder:
        for _ in range(20):
            if rng.random() < 0.4:
                adder.add_first(dm_env.restart(0))
                for _ in range(rng.choice([0, 1, 20])):
                    adder.add(0, dm_env.transition(1000, 0))
                adder.reset()
            rewards = rng.integers(-9, 9, rng.choice([1, 2, 25]))
            play(adder, rewards)
            ended.append((rewards.sum(), len(rewards)))
    actor = eventually(lambda: (x := replay.actors().get(name)) and x.state == "closed" and x)
    assert actor.episodes == 20
    assert (actor.mean_return, actor.mean_length) == pytest.approx(tuple(np.mean(ended, axis=0)))


def test_the_means_are_of_recent_episodes_while_another_thread_asks(replay):
    stop, seen = threading.Event(), set()

    def ask():
        while not stop.is_set():
            seen.add(getattr(replay.actors().get("long"), "mean_length", None))

    thread = threading.Thread(target=ask)
    thread.start()
    with replay.adder("steps", name="long", max_in_flight_bytes=20_000) as adder:
        for episode in range(1000):
            play(adder, [episode] * 7)
    stop.set()
    thread.join()
    actor = eventually(lambda: (x := replay.actors()["long"]).state == "closed" and x)
    assert (actor.episodes, actor.mean_return) == (1000, 7 * np.arange(900, 1000).mean())
    assert seen <= {None, 7}


def test_ctrl_c_breaks_neither_the_counts_nor_later_questions(replay):
    with replay.adder("free", name="interrupted") as adder:
        play(adder, [5])
        with Interrupter(0, 0.02) as interrupter:
            for _ in range(30):
                interrupter.survives(replay.actors)
                interrupter.survives(replay.peek, "free")
                interrupter.survives(play, adder, [5] * 20)
                adder.reset()
        assert interrupter.count
    actor = eventually(lambda: (x := replay.actors()["interrupted"]).state == "closed" and x)
    assert actor.steps == adder.stats().steps
    assert actor.mean_return == pytest.approx(5 * actor.mean_length)


def test_an_adder_goes_on_while_its_reports_cannot(replay):
    with replay.adder("free", name="unheard") as adder:
        play(adder, [1])
        with contextlib.ExitStack() as held:
            for link in list(reports._reporters.values()):
                held.enter_context(link.sending)
            play(adder, [1] * 3000)
            adder.close()
        assert adder.stats().items_acknowledged == 3001
    eventually(lambda: state_of(replay, "unheard") == "closed")


def test_the_totals_count_each_step_once_and_outlast_a_nan():
    def report(steps, total, mean, delivered=0):
        before = {"count": delivered, "episodes": delivered, "total_return": delivered}
        counts = {"count": steps, "episodes": steps, "total_return": total}
        roster.add([Report(id=1, mean_return=mean, delivered=before, **counts)])
        return roster.totals

    roster, nan = Roster([]), float("nan")
    assert report(1002, 1002, 1, delivered=1000) == (2, 2, 2, 0)  # after a restart
    assert report(1002, 1002, 1, delivered=1000) == (2, 2, 2, 0)  # sent twice
    assert report(1011, 1005, 1, delivered=1010) == (3, 3, 2, 5)  # back from another shard
    assert report(1012, nan, nan) == (4, 3, 2, 5)
    assert report(1014, nan, 3) == (6, 5, 8, 5)


def test_two_thousand_actors_are_listed_in_few_series_and_a_small_status():
    with running_server(CONFIG) as server:
        replay = replaysvc.connect(server.address, 30)
        crowd = [Report(id=i, name=f"{i:0>200}", count=i, tables=["free"]) for i in range(2000)]
        post(server.address, ClientMessage(adders=crowd))
        assert [actor.steps for actor in replay.actors().values()] == list(range(2000))
        values = metrics(server)
        assert values["actors", "adding"] + values["actors", "silent"] == 2000
        assert values["steps_total",] == sum(range(2000))
        assert len(values) < 500
        with contextlib.closing(Channel(server.address)) as channel:
            assert messages.fetch_status(channel).ByteSize() < 4000

        nan = float("nan")
        odd = Report(id=2**63, name="\x1b" * 9999, mean_return=nan, recent_episodes=1)
        odd.per_second = odd.idle_seconds = odd.total_return = odd.seconds = odd.waiting_share = nan
        copies = [Copy(table="unknown"), Copy(table="free", request=b"\xff", items=1)]
        post(server.address, b"\xff\xff", ClientMessage(adders=[odd], readers=[odd], copies=copies))
        actor = replay.actors()["\x1b" * 200]
        assert (actor.mean_return, actor.steps_per_second) == (None, 0)
        learner = replay.learners()["\x1b" * 200]
        assert (learner.samples_per_second, learner.waiting_share) == (0, 0)
        with pytest.raises(replaysvc.ReplayError, match="copy of items of 'free' is damaged"):
            replay.peek("free")
        text = cli("status", server.address).stdout
        assert ("\x1b" in text, "and 1,981 more" in text) == (False, True)


@pytest.mark.slow
def test_a_question_is_answered_after_two_thousand_actors_have_each_reported_alone(server):
    server.start({"t": {**ONE_STEP, "environment": NUMBERED, "max_size": 99}})
    reports = (Report(id=i % 2000, name=str(i % 2000), count=i) for i in range(6000))
    post(server.address, *(ClientMessage(adders=[report]) for report in reports))
    with replaysvc.connect(server.address, 5) as replay:
        assert sorted(x.steps for x in replay.actors().values()) == list(range(4000, 6000))


def test_a_full_list_forgets_the_closed_and_never_the_live(monkeypatch):
    monkeypatch.setattr(roster, "MAX_LISTED", 3)
    listed = roster.Roster([])
    closed = Report(id=1, name="closed", count=5, is_closed=True)
    listed.add([closed, closed, Report(id=2, name="a"), Report(id=3, name="b")])
    assert (actors.actors_of(listed.reports())["closed"].steps, listed.is_full) == (5, False)
    listed.add([Report(id=4, name="c"), Report(id=5, name="turned away")])
    assert (list(actors.actors_of(listed.reports())), listed.is_full) == (["a", "b", "c"], True)


def test_the_list_outlasts_a_crash_and_fills_again_after_a_restart(server):
    server.start({"t": {**ONE_STEP, "environment": NUMBERED, "max_size": 99}})
    replay = replaysvc.connect(server.address, 30)
    with replay.adder("t", name="finished") as adder:
        play(adder, [1])
    with replay.adder("t", name="lasting") as adder:
        play(adder, [1, 2])
        eventually(lambda: state_of(replay, "finished") == "closed")
        server.crash_engine()
        assert list(replay.actors()) == ["finished", "lasting"]
        assert len(replay.peek("t").reward)
        server.stop()
        server.start()
        assert eventually(replay.actors).keys() == {"lasting"}
        assert replay.actors()["lasting"].steps == 2


def test_status_and_metrics_show_the_journal_and_count_no_recovery_as_a_loss(server):
    server.start({"t": {**ONE_STEP, "environment": NUMBERED, "max_size": 99}}, "--journal")
    with replaysvc.connect(server.address, 30).adder("t") as adder:
        play(adder, [1, 2])
    eventually(lambda: server.metric("journal_syncs_total") and server.metric("journal_bytes"))
    server.crash_engine()
    text = cli("status", server.address).stdout
    assert ("journal: " in text, "last crash: recovered from the journal" in text) == (True, True)
    assert server.metric("last_loss_time_seconds") == 0
    assert server.metric("last_recovery_time_seconds") == server.view().status.last_loss.until > 0


def test_shards_see_their_own_actors_and_those_of_a_shard_that_is_down(served):
    with running_server(CONFIG) as other, Relay(port_of(other.address)) as relay:
        both = replaysvc.connect([served.address, relay.address], 30)
        first, second = (replaysvc.connect(each.address, 30) for each in (served, other))
        adders = [both.adder("free", name=f"shard {index}", shard=index) for index in (0, 1)]
        for adder, reward in zip(adders, (111, 222), strict=True):
            play(adder, [reward])
            adder.flush()
        eventually(lambda: {111, 222} <= set(both.peek("free", 2).reward))
        assert (list(second.actors()), "shard 1" in first.actors()) == (["shard 1"], False)
        relay.close()
        eventually(lambda: state_of(both, "shard 1") == "adding")
        relay.reopen()
        play(adders[1], [1])
        eventually(lambda: second.actors()["shard 1"].steps == 2)
        assert both.actors()["shard 1"].steps == 2
        for adder in adders:
            adder.close()


@pytest.mark.reverb
def test_against_stock_reverb_adders_send_nothing_more_and_questions_say_why():
    import reverb

    table = reverb.Table.queue("t", 9)
    server, links = reverb.Server([table]), len(reports._reporters)
    replay = replaysvc.connect(f"localhost:{server.port}", 30)
    with replaysvc.adders.NStepTransitionAdder(replay, 1, 1.0, priority_fns={"t": None}) as adder:
        play(adder, [1.0, 2.0])
    assert (replay.tables()["t"].size, len(reports._reporters)) == (2, links)
    for question in (replay.actors, replay.learners):
        with pytest.raises(replaysvc.ReplayError, match="is stock Reverb, which keeps no list"):
            question()
    server.stop()


def test_a_server_with_no_actors_has_an_empty_list(server):
    server.start({"t": numbers()}, keep=False).insert("t", [1])
    assert replaysvc.connect(server.address, 30).actors() == {}
    assert server.metric("actors", state="silent") == server.metric("journal_failing") == 0
