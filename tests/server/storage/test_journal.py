"""The journal's contract, on real servers that are killed."""

import concurrent.futures
import contextlib
import itertools
import os
import resource
import shutil
import signal
import threading

import dm_env
import numpy as np
import pytest
import yaml

import replaysvc
from replaysvc.checkpoints import journal
from replaysvc.wire.generated.control_pb2 import Request, Status
from tests.disk import Disk
from tests.harness import PATIENCE, ServerProcess, cli, eventually, numbers
from tests.interrupts import Interrupter
from tests.relay import Relay
from tests.server.storage.test_restoring import flip_a_byte
from tests.server.test_delivery import TABLES as STEP_TABLES
from tests.server.test_delivery import Actor, drain

TABLES = {"numbers": numbers(100_000)}


def insert(server, values, table="numbers", priorities=None, timeout=PATIENCE):
    with replaysvc.connect(server.address, timeout) as replay:
        replay.insert(table, np.array(values, np.int64), priorities)


def saved(folder, table="numbers"):
    """Each item's key by its value, oldest first."""
    with replaysvc.open_checkpoint(folder) as checkpoint:
        pairs = [
            pair
            for batch in checkpoint.batches(table, 4096)
            for pair in zip(batch.data.tolist(), batch.info.key.tolist(), strict=True)
        ]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def held(server, table="numbers"):
    """The same, of the live table."""
    with replaysvc.connect(server.address, PATIENCE) as replay:
        return saved(replay.checkpoint(), table)


def test_what_has_returned_survives_a_kill(server):
    ratio = {"min_size": 10, "samples_per_insert": 2, "error_buffer": 50}
    tables = {
        "numbers": numbers(10),
        "best": numbers(3, remover="min_heap"),
        "cleared": numbers(),
        "paced": numbers(rate_limit=ratio),
        "queue": numbers(4, queue=True),
    }
    server.start(tables)
    insert(server, range(8))
    insert(server, range(5), "cleared")
    server.checkpoint()
    with replaysvc.connect(server.address, PATIENCE) as replay:
        insert(server, range(8, 15))
        keys = saved(server.data)
        replay.delete("numbers", [keys[6], keys[12]])
        insert(server, [15])
        insert(server, range(5), "best", [5, 1, 4, 2, 3])
        replay.clear("cleared")
        insert(server, [9], "cleared")
        for start in range(0, 200, 4):
            insert(server, range(start, start + 4), "paced")
            if start > 8:
                next(replay.batches("paced", 8, read_ahead=0))
        for start in (0, 4, 8):
            insert(server, range(start, start + 4), "queue")
            with replay.batches("queue", 4 if start < 8 else 1, read_ahead=0) as batches:
                next(batches)
    insert(server, [0], "best", [0])  # once this is synced, so is what the reader has reported
    server.kill()

    expected = {
        "numbers": [5, 7, 8, 9, 10, 11, 13, 14, 15],
        "best": [0, 2, 4],
        "cleared": [9],
        "paced": list(range(200)),
        "queue": [9, 10, 11],
    }
    offline = {name: saved(server.data, name) for name in tables}
    assert {name: list(items) for name, items in offline.items()} == expected
    view = server.start(None, "--no-journal").view()
    assert (view.status.start, view.status.last_loss.recovered) == (Status.UNCLEAN, True)
    assert server.events("recovered")
    assert not server.events("data_lost")
    assert view.tables["paced"].inserts_allowed
    assert view.tables["paced"].samples_allowed
    assert (view.tables["queue"].inserts_allowed, view.tables["queue"].samples_allowed) == (1, 3)
    for name in tables:
        assert list(held(server, name).items()) == list(offline[name].items())
    assert offline["numbers"].items() - keys.items() == {(15, offline["numbers"][15])}
    assert not journal.segments(server.data)


def test_living_actors_lose_no_step_and_double_none(server):
    server.start(STEP_TABLES, "--checkpoint-every", 0.3)
    actors = [Actor(server.address, first=index * 10**7) for index in range(2)]
    done = threading.Event()

    def act(actor):
        while not done.wait(0.005):
            actor.step(10)
        return actor.finish()

    def wait_for_steps():
        marks = [actor.last + 600 for actor in actors]
        eventually(lambda: all(a.last > mark for a, mark in zip(actors, marks, strict=True)))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = pool.map(act, actors)
        try:
            for end in (server.crash_engine, server.kill, server.stop, server.crash_engine):
                wait_for_steps()
                end()
                if end != server.crash_engine:
                    server.start(None, "--checkpoint-every", 0.3)
        finally:
            done.set()
        expected = list(results)
    server.crash_engine()
    stored = np.array(drain(server))
    assert [stored[stored // 10**7 == index].tolist() for index in range(2)] == expected
    assert [actor.adder.stats().items_maybe_lost for actor in actors] == [0, 0]


def test_frames_steps_and_weights_come_back(server):
    frames = {"shape": [32, 32, 4], "dtype": "uint8", "frame_stack_axis": -1}
    environment = {"observation": frames, "action": {"shape": [], "dtype": "int32"}}
    kinds = {
        "steps": {},
        "sequence": {"length": 5, "period": 2},
        "n_step": {"steps": 3, "discount": 1},
    }
    server.file.write_text(
        replaysvc.dump_config(
            replaysvc.Config.model_validate(
                {
                    "tables": {
                        name: {name: kind, "environment": environment, "max_size": 100}
                        for name, kind in kinds.items()
                    },
                    "weights": ["policy"],
                }
            )
        )
    )
    server.start()
    film = np.random.default_rng(0).integers(0, 256, (32, 32, 304), np.uint8)
    weights = np.random.default_rng(0).random(1 << 20)
    with replaysvc.connect(server.address, PATIENCE) as replay, replay.adder(list(kinds)) as adder:
        adder.add_first(dm_env.restart(film[..., :4]))
        for t in range(1, 301):
            adder.add(t, dm_env.transition(1.0, film[..., t : t + 4]))
            if t % 40 == 0:
                adder.flush()
            if t == 240:
                replay.checkpoint()
        replay.weights("policy").publish({"w": weights})
    shutil.copytree(server.data, backup := server.data.with_name("backup"))
    server.stop()
    with replaysvc.open_checkpoint(backup) as ours, replaysvc.open_checkpoint(server.data) as whole:
        assert ours.journal_entries
        for name in kinds:
            (found,), (expected,) = (each.batches(name, 1000) for each in (ours, whole))
            np.testing.assert_equal(found.data, expected.data)
            np.testing.assert_equal(found.info.key, expected.info.key)
    server.data = backup
    with replaysvc.connect(server.start().address, PATIENCE) as replay:
        np.testing.assert_equal(replay.weights("policy").latest()[1], {"w": weights})


@pytest.mark.parametrize("syncs", [True, False])
def test_a_power_cut_loses_nothing_but_only_thanks_to_the_sync(server, syncs):
    disk = Disk(server)
    server.start(TABLES)
    insert(server, range(10))
    server.checkpoint()
    if not syncs:
        disk.set("lying")
    insert(server, range(10, 20))
    disk.cut_power()
    assert list(held(server.start())) == list(range(20 if syncs else 10))
    assert server.events("recovered")


def test_a_stuck_or_full_disk_acknowledges_nothing_and_says_why(server):
    disk = Disk(server)
    server.start({**STEP_TABLES, **TABLES})
    actor = Actor(server.address)
    disk.set("stuck")
    actor.step(2000)  # four times what it may have in flight
    with pytest.raises(replaysvc.ReplayTimeout, match="journal waits for its disk"):
        actor.adder.flush(2)
    eventually(lambda: server.view().status.journal.lag_seconds > 1)
    disk.set("full")
    disk.set("stuck", False)
    eventually(lambda: "No space" in server.view().status.journal.error)
    with replaysvc.connect(server.address, 1.5) as replay:
        with pytest.raises(replaysvc.ReplayTimeout, match="No space left"):
            replay.clear("numbers")
        with pytest.raises(replaysvc.ReplayTimeout, match="No space left"):
            replay.delete("numbers", [1])
        held_back = replay.adder("replay", max_in_flight_bytes=100_000)
        held_back.add_first(dm_env.restart(0))
        with pytest.raises(replaysvc.ReplayTimeout, match="No space left"):
            for step in range(10_000):
                held_back.add(0, dm_env.transition(0.0, step))
        assert actor.adder.stats().items_acknowledged == 0
        disk.cut_power()
        disk.set("full", False)
        server.start()
        held_back.close(PATIENCE)
        replay.flush(PATIENCE)
    assert actor.finish() == drain(server)


def test_writing_goes_on_once_there_is_room(server):
    server.start(TABLES)
    insert(server, [0])
    (segment,) = journal.segments(server.data)
    pid, unlimited = server.process.pid, resource.RLIM_INFINITY
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (segment.path.stat().st_size + 50, unlimited))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        inserting = pool.submit(insert, server, range(1, 100))
        assert "File too large" in server.wait_for_event("journal_failed")["message"]
        assert not inserting.done()
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        inserting.result()
    server.crash_engine()
    assert not server.events("journal_loss")
    assert list(held(server)) == list(range(100))


def test_damage_is_named_and_counted_and_the_rest_comes_back(server):
    server.start(STEP_TABLES)
    actor = Actor(server.address)
    for _ in range(5):
        actor.step(100)
        actor.adder.flush()
    server.kill()
    (segment,) = journal.segments(server.data)
    flip_a_byte(segment.path)
    server.start()
    assert f"{segment.path} is damaged from byte" in server.events("journal_loss")[0]["message"]
    assert server.events("data_lost")
    lost = set(actor.finish()) - set(drain(server))
    assert 0 < len(lost) <= 100 <= actor.adder.stats().items_maybe_lost


def test_a_damaged_checkpoint_loses_nothing_while_the_journal_reaches_back(server):
    server.start(TABLES)
    for value in range(3):
        insert(server, [value])
        server.checkpoint()
    insert(server, [3])
    server.kill()
    flip_a_byte(server.data / "generation-00000003/items.tfrecord")
    shutil.copytree(server.data, worse := server.data.with_name("worse"))
    assert list(held(server.start())) == [0, 1, 2, 3]
    assert server.events("recovered")
    server.kill()

    server.data = worse
    flip_a_byte(server.data / "generation-00000002/items.tfrecord")
    assert list(held(server.start())) == [0, 2, 3]
    assert "does not reach back" in server.events("journal_loss")[0]["message"]
    assert server.events("data_lost")


def test_a_kill_during_recovery_is_harmless_and_leaves_no_folder(server, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    server.start(TABLES)
    insert(server, range(30_000))
    server.kill()
    server.launch(env=os.environ | {"TMPDIR": str(temporary)})
    eventually(lambda: any(server.data.glob(".replaysvc/scratch/restore/DONE")))
    server.kill()
    assert not server.events("serving")
    assert server.start().view().tables["numbers"].size == 30_000
    assert not list(temporary.iterdir())


def test_a_long_journal_brings_a_checkpoint_on_and_is_pruned(server):
    table = {"signature": {"shape": [1 << 15], "dtype": "int64"}, "max_size": 2}
    server.start({"numbers": table}, "--journal-limit", 1, "--checkpoint-every", 0)
    values = np.random.default_rng(0).integers(0, 1 << 62, (5, 1 << 15))
    for count in range(1, 5):
        insert(server, values)
        assert "shorten the journal" in server.wait_for_event("checkpoint", count)["message"]
    eventually(lambda: 0 < server.view().status.journal.bytes < 2 << 20)


def test_a_full_journal_holds_writers_back_and_says_why_until_a_save_ends(server):
    disk, table = Disk(server), {"signature": {"shape": [1 << 15], "dtype": "int64"}, "max_size": 2}
    server.start({"numbers": table}, "--journal-limit", 1)
    disk.set("slow to save")
    values = np.random.default_rng(0).integers(0, 1 << 62, (1, 1 << 15))  # a quarter of a MiB
    for _ in range(8):
        insert(server, values)
    with pytest.raises(replaysvc.ReplayTimeout, match="is full, and waits for a checkpoint"):
        insert(server, values, timeout=2)
    assert journal.bytes_since(server.data) < 2.1 * 2**20
    disk.set("slow to save", False)
    for _ in range(30):
        insert(server, values)
        assert journal.bytes_since(server.data) < 4.6 * 2**20


def test_large_weights_travel_in_parts_and_count_in_the_estimate_of_memory(server):
    server.file.write_text(yaml.safe_dump({"tables": TABLES, "weights": ["policy"]}))
    values = np.random.default_rng(0).random(2_500_000)
    with replaysvc.connect(server.start().address, PATIENCE) as replay:
        replay.weights("policy").publish(values)
    later = server.wait_for_event("memory_estimate", 2)
    assert "weights take 120 MB" in later["message"]
    growth = later["bytes"] - server.events("memory_estimate")[0]["bytes"]
    assert growth == pytest.approx(6 * values.nbytes, rel=0.01)
    server.kill()
    with contextlib.ExitStack() as stack:
        (segment,) = journal.open_segments(server.data, 0, stack, None)
        assert max(len(x) for each in segment.commits() for x in each.entries) < values.nbytes / 18
    with replaysvc.connect(server.start().address, PATIENCE) as replay:
        np.testing.assert_equal(replay.weights("policy").latest()[1], values)


def test_a_short_journal_is_merged_into_a_large_checkpoint(server):
    server.start({"numbers": numbers(20_000)})
    insert(server, range(20_000))
    keys = held(server)
    with replaysvc.connect(server.address, PATIENCE) as replay:
        insert(server, [20_000, 20_001])
        replay.delete("numbers", [keys[15_000]])
    server.crash_engine()
    assert list(held(server)) == [value for value in range(2, 20_002) if value != 15_000]


def test_what_was_read_stays_gone_whatever_the_order_and_the_writers(server):
    tables = {
        "queue": numbers(300, queue=True),
        "drained": numbers(200, queue=True),
        "shuffled": numbers(300, max_times_sampled=1),
        "stack": numbers(300, sampler="lifo", remover="lifo", max_times_sampled=1),
        "twice": numbers(300, sampler="fifo", max_times_sampled=2),
    }
    server.start({**tables, **TABLES})
    unread = {name: set() for name in tables}
    with replaysvc.connect(server.address, PATIENCE) as replay:
        for turn, name in itertools.product(range(2), tables):
            values = np.arange(200 * turn, 200 * turn + 200)
            with concurrent.futures.ThreadPoolExecutor() as pool:
                list(pool.map(replay.insert, [name] * 4, values.reshape(4, -1)))
            if turn == 0:
                replay.checkpoint()
            count = {"drained": 200, "twice": 300}.get(name, 150)
            with replay.batches(name, count, read_ahead=0) as batches:
                unread[name] = (unread[name] | set(values)) - set(next(batches).data)
    insert(server, [0])  # once this is synced, so is what the readers have reported
    server.kill()
    server.start()
    assert not server.events("data_lost")
    assert {name: server.view().tables[name].size for name in tables} == {
        name: len(values) for name, values in unread.items()
    }
    for name in tables.keys() - {"drained"}:
        assert set(held(server, name)) == unread[name]


def test_what_a_stock_client_has_read_of_a_queue_stays_gone(server):
    server.start({"queue": numbers(10, queue=True)}).insert("queue", range(1, 11))
    server.checkpoint()
    server.sample("queue", 7)
    eventually(lambda: list(saved(server.data, "queue")) == [8, 9, 10], seconds=10)
    server.crash_engine()
    assert server.view().tables["queue"].size == 3
    assert server.sample_keys("queue", 3) == [8, 9, 10]


def test_a_disk_that_cannot_sync_folders_keeps_the_data_all_the_same(server):
    Disk(server).set("no folder syncs")
    insert(server.start(TABLES), [1])
    assert list(held(server)) == [1]
    server.stop()


def test_writes_that_bypass_the_journal_are_counted(server):
    server.start(TABLES)
    server.insert("numbers", [1, 2, 3])  # as a stock client does
    insert(server, [4])
    server.crash_engine()
    assert server.events("recovered")[0]["unjournaled_items"] == 3
    assert list(held(server)) == [4]
    server.stop()
    loss = server.start().view().status.last_loss
    assert (loss.recovered, loss.unjournaled_items) == (True, 3)


def test_a_changed_file_applies_to_the_journal_too(server):
    server.start({**TABLES, "other": numbers()})
    insert(server, range(10))
    insert(server, [1], "other")
    server.kill()
    smaller = {"numbers": numbers(4)}
    code, error = server.refusal(smaller)
    assert (code, error.endswith("--allow-discard other")) == (2, True)
    server.start(smaller, "--allow-discard", "other")
    insert(server, [10])
    server.kill()
    assert list(held(server.start())) == [7, 8, 9, 10]


def test_a_seed_brings_its_journal_and_needs_no_flag_for_other_tables(server, tmp_path):
    server.start({**TABLES, "other": numbers()})
    insert(server, [1, 2])
    server.kill()
    seed, server.data = server.data, tmp_path / "new"
    server.start(TABLES, "--seed-from", seed)
    assert [event["table"] for event in server.events("left_out")] == ["other"]
    insert(server, [3])
    server.crash_engine()
    assert list(held(server)) == [1, 2, 3]
    assert "3 of 100,000 items" in cli("inspect", server.data).stdout


@pytest.mark.slow
def test_a_crash_does_not_wait_for_a_save_to_be_verified(server):
    server.start(TABLES)
    insert(server, range(60_000))
    server.request(Request(id=1, checkpoint={}))
    eventually(lambda: any(server.data.glob(".replaysvc/scratch/written/DONE")))
    server.crash_engine()
    events = [entry["event"] for entry in server.log]
    assert "checkpoint" not in events[: events.index("crashed")]
    assert server.view().tables["numbers"].size == 60_000


def test_a_slow_or_cut_link_and_ctrl_c_double_nothing(server):
    server.start(STEP_TABLES)
    with Relay(server.port, rate=200_000) as relay:
        actor = Actor(relay.address)
        with Interrupter(seed=0, within=0.05) as interrupter:
            for _ in range(30):
                actor.step(10)
                interrupter.survives(actor.adder.flush)
        assert interrupter.count
        os.kill(server.process.pid, signal.SIGSTOP)  # so the tables take what is never synced
        actor.step(100)
        with pytest.raises(replaysvc.ReplayTimeout):
            actor.adder.flush(0.5)
        relay.close()
        relay.reopen()
        os.kill(server.process.pid, signal.SIGCONT)
        expected = actor.finish()
    server.crash_engine()
    assert drain(server) == expected


def test_an_actor_takes_what_is_not_synced_to_another_shard(server, tmp_path):
    (tmp_path / "second").mkdir()
    second, disk = ServerProcess(tmp_path / "second"), Disk(server)
    with contextlib.ExitStack() as stack:
        stack.callback(second.start(STEP_TABLES).kill)
        actor = Actor([server.start(STEP_TABLES).address, second.address], shard=0)
        actor.step(100)
        actor.adder.flush()
        disk.set("stuck")
        actor.step(100)
        eventually(lambda: server.view().tables["queue"].size == 199)
        disk.cut_power()
        disk.set("stuck", False)
        expected = actor.finish()
        assert drain(server.start()) + drain(second) == expected


@pytest.mark.parametrize(
    ("flags", "variable", "is_on"),
    [(["--journal"], "false", True), ([], "false", False), (["--no-journal"], "true", False)],
)
def test_the_flag_and_then_the_variable_decide(server, flags, variable, is_on):
    server.start(TABLES, *flags, env=os.environ | {"REPLAYSVC_JOURNAL": variable})
    assert server.view().status.HasField("journal") == is_on


@pytest.mark.parametrize(("options", "is_on"), [({}, True), ({"journal": False}, False)])
def test_serve_keeps_a_journal_in_a_data_directory(tmp_path, options, is_on):
    with replaysvc.serve({"tables": TABLES}, data_dir=tmp_path, **options) as server:
        insert(server, [7])
        assert bool(journal.segments(tmp_path)) == is_on


def test_the_journal_needs_a_data_directory():
    with pytest.raises(replaysvc.SpecError, match="needs a data directory"):
        replaysvc.serve({"tables": TABLES}, journal=True)
