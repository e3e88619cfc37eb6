"""Starting on checkpoints: whole, damaged, and made under another configuration."""

import fcntl
import os
import shutil
import signal
import sys
from pathlib import Path

import grpc
import pytest

from replaysvc.checkpoints.reading import newest_checkpoint
from replaysvc.config.sampling import Prioritized
from replaysvc.wire.generated.control_pb2 import Request, Status
from tests.harness import ServerProcess, eventually, numbers

RATIO = {"min_size": 10, "samples_per_insert": 2, "error_buffer": 10}
TABLES = {
    "ranked": numbers(sampler="max_heap"),
    "paced": numbers(rate_limit=RATIO),
    "queue": numbers(10, queue=True),
}
# Signals its whole group as it imports a module, or just after it has started the engine.
INTERRUPTED = """
import os, signal, subprocess, sys, time
moment, start = sys.argv.pop(1), subprocess.Popen.__init__
def interrupt_at(name):
    if name == moment:
        os.killpg(0, signal.SIGINT)
def started(self, command, **options):
    start(self, command, **options)
    if "engine.__main__" in str(command):
        time.sleep(0.03)
        interrupt_at("the engine")
subprocess.Popen.__init__ = started
sys.addaudithook(lambda event, details: event == "import" and interrupt_at(details[0]))
from replaysvc.cli import main
main()
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two generations. The first holds ten ranked items, and the second twenty."""
    server = ServerProcess(tmp_path_factory.mktemp("saved")).start(TABLES, "--no-journal")
    server.insert("ranked", range(1, 11), priority=lambda key: -key)
    server.checkpoint()
    server.insert("ranked", range(11, 21), priority=lambda key: -key)
    server.update("ranked", {7: 2.5})
    for start in range(1, 101, 10):
        server.insert("paced", range(start, start + 10))
        server.sample("paced", 20 if start > 1 else 10)
    server.insert("queue", range(1, 11))
    server.sample("queue", 3)
    server.request(Request(max_priority={"table": "ranked", "priority": 2.5}))
    eventually(lambda: server.view().status.max_priorities)
    server.stop()
    return server.data


@pytest.fixture
def server(server, saved):
    shutil.copytree(saved, server.data)
    return server


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_data_priorities_and_limiters_come_back(server):
    view = server.start(TABLES).view()
    assert view.status.start == Status.CLEAN
    assert view.status.max_priorities == {"ranked": 2.5}
    assert (view.tables["paced"].inserts, view.tables["paced"].samples) == (100, 190)
    (top,) = server.sample("ranked", 1)
    assert (top.item.key, top.item.priority, top.table_size) == (7, 2.5, 20)
    assert server.sample_keys("queue", 7) == list(range(4, 11))
    assert not server.events("data_lost")


def test_a_loss_is_reported_and_remembered(server):
    server.start(TABLES, "--no-journal").insert("ranked", [21])
    server.kill()
    status = server.start().view().status
    assert status.start == Status.UNCLEAN
    assert 0 < status.last_loss.after == status.restored_from < status.last_loss.until
    assert "is lost" in server.events("data_lost")[0]["message"]
    server.stop()
    later = server.start().view().status
    assert (later.start, later.last_loss) == (Status.CLEAN, status.last_loss)
    assert server.metric("last_loss_time_seconds") == status.last_loss.until


def test_a_kill_before_any_checkpoint_is_no_first_start(server):
    shutil.rmtree(server.data)
    assert server.start(TABLES, "--no-journal").view().status.start == Status.FIRST
    server.kill()
    status = server.start().view().status
    assert (status.start, status.restored_from) == (Status.UNCLEAN, 0)
    assert "no checkpoint" in server.events("data_lost")[0]["message"]


@pytest.mark.parametrize(
    ("name", "damage"), [("chunks.tfrecord", flip_a_byte), ("manifest.json", Path.unlink)]
)
def test_a_damaged_generation_is_set_aside_for_the_one_before(server, name, damage):
    damage(server.data / "generation-00000002" / name)
    view = server.start(TABLES).view()
    assert (view.tables["ranked"].size, view.status.start) == (10, Status.UNCLEAN)
    assert f"generation-00000002/{name}" in server.events("damaged")[0]["message"]
    server.stop()
    numbers_kept = [name.removeprefix("generation-0000000") for name in server.generations()]
    assert numbers_kept == ["1", "2.damaged", "3"]


def test_an_io_error_stops_the_start_and_sets_nothing_aside(server):
    path = server.data / "generation-00000002/items.tfrecord"
    intact = path.rename(server.data / "intact")
    path.symlink_to("/proc/self/mem")  # reading its first byte fails
    assert server.refusal(TABLES) == (1, f"{path} cannot be read: Input/output error")
    with intact.open() as file:  # the supervisor can read it, and then the engine cannot find it
        descriptor = fcntl.fcntl(file, fcntl.F_DUPFD, 500)
        path.unlink()
        path.symlink_to(f"/proc/self/fd/{descriptor}")
        code, error = server.refusal(TABLES, pass_fds=[descriptor])
        os.close(descriptor)
    assert code == 1
    assert error == f"{path.parent} is whole, but not loaded: the engine read 0 of 127 items"
    intact.replace(path)
    assert server.start(TABLES).view().tables["ranked"].size == 20


@pytest.mark.parametrize("moment", ["typer", "numpy", "grpc", "the engine"])
def test_ctrl_c_during_the_start_prints_no_traceback_and_harms_nothing(server, moment):
    server.command = [sys.executable, "-c", INTERRUPTED, moment]
    server.launch(TABLES, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert server.wait() == (0 if moment == "the engine" else -signal.SIGINT)
    assert not [entry for entry in server.log if entry.get("level") not in ("info", "warning")]
    assert newest_checkpoint(server.data).manifest.tables["ranked"].size == 20


def test_with_every_generation_damaged_no_start_is_empty(server):
    for name in server.generations():
        (server.data / name / "items.tfrecord").write_bytes(b"")
    for _ in range(2):
        code, error = server.refusal(TABLES)
        assert code == 1
        assert "generation-00000002, generation-00000001" in error


def test_the_configuration_wins(server):
    ratio = {"min_size": 10, "samples_per_insert": 50, "error_buffer": 100}
    tables = {
        "ranked": numbers(5, sampler={"prioritized": 1}),  # its priorities were negative
        "paced": numbers(rate_limit=ratio),
        "queue": numbers(4, queue=True),
        "new": numbers(),
    }
    view = server.start(tables).view()
    assert view.tables["ranked"].sampler == Prioritized(prioritized=1)
    assert set(server.sample_keys("ranked", 200)) == {16, 17, 18, 19, 20}
    assert (view.tables["paced"].inserts_allowed, view.tables["paced"].samples_allowed) == (2, 100)
    with pytest.raises(grpc.RpcError):
        server.insert("queue", [11], timeout=0.2)  # it is full
    assert server.sample_keys("queue", 4) == [7, 8, 9, 10]
    server.insert("new", [1])


def test_a_change_that_loses_data_needs_its_flag(server):
    tables = {
        "ranked": {"signature": {"shape": [2], "dtype": "int64"}, "max_size": 10},
        "paced": TABLES["paced"],
    }
    code, error = server.refusal(tables, "--allow-discard", "paced")
    assert code == 2
    assert "'ranked': signature was int64[], is now int64[2]" in error
    assert "'queue' was present, is now absent" in error
    assert error.endswith("--allow-discard ranked --allow-discard queue")
    flags = [word for name in TABLES for word in ("--allow-discard", name)]
    view = server.start(tables, *flags).view()
    assert {name: table.size for name, table in view.tables.items()} == {"paced": 100, "ranked": 0}
    assert not view.status.max_priorities
    server.wait_for_event("checkpoint")
    server.kill()
    assert server.start().view().tables["paced"].size == 100


def test_a_seed_is_used_once_and_left_alone(server, saved):
    shutil.rmtree(server.data)
    before = {path: path.read_bytes() for path in saved.glob("*/*") if path.is_file()}
    seed = ("--seed-from", saved / "generation-00000001")
    assert server.start(TABLES, *seed).view().status.start == Status.FIRST
    server.insert("ranked", [99])
    server.stop()
    assert server.start(TABLES, *seed).view().tables["ranked"].size == 11
    assert before == {path: path.read_bytes() for path in before}


def test_a_seed_that_is_not_there_is_refused(server, tmp_path):
    code, error = server.refusal(TABLES, "--seed-from", tmp_path / "nowhere", keep=False)
    assert (code, "nowhere" in error) == (2, True)


def test_a_checkpoint_of_format_1_restores(server):
    shutil.rmtree(server.data)
    shutil.copytree(Path(__file__).parents[2] / "checkpoints/format_1", server.data)
    shutil.copy(server.data / "replay.yaml", server.file)
    view = server.start().view()
    assert {name: table.size for name, table in view.tables.items()} == {"queue": 3, "steps": 4}
    assert view.status.max_priorities == {"steps": 4}
    assert server.sample_keys("queue", 3) == [3, 4, 5]
