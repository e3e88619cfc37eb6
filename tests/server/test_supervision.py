"""Engines that crash, hang, or are broken by a client."""

import math
import os
import shutil
import signal

import grpc
import pytest

from replaysvc.errors import ReplayError
from replaysvc.wire.generated.control_pb2 import Status
from tests.harness import eventually, is_running, numbers

TABLES = {"weighted": numbers(sampler={"prioritized": 0.6}), "other": numbers()}


def uneven(key):
    return 1 + key / 7


def start_with_items(server, **options):
    server.start(TABLES, **options).insert("weighted", range(1, 51), priority=uneven)
    server.insert("other", range(1, 11))


def assert_repaired(server):
    server.wait_for_event("serving", 2)
    view = server.view()
    assert (view.status.repairs, view.status.start) == (1, view.status.CLEAN)
    assert view.tables["other"].size == 10
    assert len(set(server.sample_keys("weighted", 500))) > 40
    server.insert("weighted", [1000])


def test_a_crashed_engine_is_restarted_from_the_last_checkpoint(server):
    start_with_items(server)
    server.checkpoint()
    server.insert("other", [11])
    os.kill(server.engine_pid, signal.SIGABRT)
    eventually(lambda: server.get("/readyz")[0] == 503)
    assert server.get("/healthz")[0] == 200
    eventually(lambda: server.get("/readyz")[0] == 200)
    view = server.view()
    assert (view.tables["other"].size, view.status.start) == (10, Status.UNCLEAN)
    assert server.metric("engine_restarts_total", cause="crash") == 1


def test_a_crash_loop_backs_off_and_ends_the_server(server):
    server.start(TABLES, keep=False)
    for _ in range(4):
        server.crash_engine()
    os.kill(server.engine_pid, signal.SIGKILL)
    assert server.wait() == 1
    assert [event["delay"] for event in server.events("crashed")] == [0.25, 0.5, 1, 2]
    assert "crash loop" in server.events("failed")[0]["message"]


def test_the_engine_dies_with_its_supervisor(server):
    server.start(TABLES)
    os.kill(server.engine_pid, signal.SIGSTOP)  # it cannot notice anything itself
    server.process.kill()
    eventually(lambda: not is_running(server.engine_pid))


def test_a_hung_engine_is_replaced(server):
    server.start(TABLES, "--hang-timeout", 3)
    os.kill(server.engine_pid, signal.SIGSTOP)
    assert "no answer for 3 s" in server.wait_for_event("crashed")["message"]
    server.wait_for_event("serving", 2)
    server.insert("other", [1])


def test_a_frozen_engine_still_makes_the_final_save(server):
    start_with_items(server)
    os.kill(server.engine_pid, signal.SIGSTOP)
    server.stop()
    assert server.events("checkpoint")[0]["items"] == 60


@pytest.mark.parametrize(("priority", "keep"), [(math.nan, True), (-1, False)])
def test_a_table_killed_by_an_insert_is_repaired_with_nothing_lost(server, priority, keep):
    start_with_items(server, keep=keep)
    with pytest.raises(grpc.RpcError):
        server.insert("weighted", [51], priority)
    assert_repaired(server)
    table = server.view().tables["weighted"]
    assert table.size == table.inserts == 52


def test_an_infinite_priority_is_repaired(server):
    start_with_items(server, keep=False)
    server.update("weighted", {20: math.inf} | dict.fromkeys(range(21, 51), 2.0))
    assert_repaired(server)


def test_an_infinite_priority_that_leaves_no_trace_is_found_by_the_next_checkpoint(server):
    start_with_items(server)
    server.update("weighted", {50: math.inf})
    server.call("Checkpoint")
    assert_repaired(server)


def test_priorities_that_are_all_zero_are_repaired(server):
    start_with_items(server, keep=False)
    server.update("weighted", dict.fromkeys(range(1, 51), 0.0))
    assert len(set(server.sample_keys("weighted", 20))) < 10  # collapsed onto a few
    assert_repaired(server)


def test_draws_that_miss_by_a_rounding_error_cause_no_repair(server):
    server.start({"weighted": numbers(sampler={"prioritized": 1})}, keep=False)
    server.insert("weighted", [1], 1e-4)
    for priority in (4e9, 1e-4):  # the table's sum is left 0.1% too high
        server.update("weighted", {1: priority})
    infos = server.sample("weighted", 30_000)
    assert 0.99 < infos[0].probability < 0.9995
    server.checkpoint()  # the supervisor has then read the engine's log
    assert not server.events("repairing")


@pytest.mark.parametrize("cleaned", [".", "replaysvc-*", "replaysvc-*/.replaysvc/scratch"])
def test_a_cleaned_temporary_folder_stops_no_repair_restart_or_stop(server, tmp_path, cleaned):
    def clean():
        (folder,) = [temporary] if cleaned == "." else temporary.glob(cleaned)
        shutil.rmtree(folder)

    (temporary := tmp_path / "tmp").mkdir()
    start_with_items(server, keep=False, env=os.environ | {"TMPDIR": str(temporary)})
    clean()
    server.update("weighted", {20: math.inf} | dict.fromkeys(range(21, 51), 2.0))
    assert_repaired(server)
    clean()
    server.crash_engine()
    assert server.view().status.start == Status.UNCLEAN
    clean()
    server.stop()
    assert not list(temporary.iterdir())


def test_a_cleaned_temporary_folder_stops_no_restore(server, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    start_with_items(server, env=os.environ | {"TMPDIR": str(temporary)})
    server.checkpoint()
    server.crash_engine()
    temporary.rmdir()
    server.crash_engine()
    assert server.view().tables["other"].size == 10


def test_a_refused_update_does_not_spoil_the_checkpoint(server):
    start_with_items(server)
    for key, priority in ((1, math.nan), (2, -3)):
        with pytest.raises(ReplayError, match="refused"):
            server.update("weighted", {key: priority})
    server.stop()
    assert "held 2 priorities" in server.events("priorities_mended")[0]["message"]
    priorities = {i.item.key: i.item.priority for i in server.start().sample("weighted", 2000)}
    assert [priorities[key] for key in (1, 2, 3)] == [uneven(50), uneven(50), uneven(3)]
