"""Checkpoints being made."""

import os
import resource
import signal
import threading
import zlib
from pathlib import Path

import pytest

from replaysvc.checkpoints.reading import newest_checkpoint
from replaysvc.errors import ReplayError
from replaysvc.wire.generated.control_pb2 import Request, Status
from tests.disk import Disk
from tests.harness import cli, eventually, numbers

TABLES = {"numbers": numbers()}


def saved_keys(folder):
    checkpoint = newest_checkpoint(Path(folder))
    checkpoint.verify()
    return [item.key for item in checkpoint.items()]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_whole_group_ends_in_a_checkpoint(server, number):
    server.start(TABLES, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    server.insert("numbers", [1, 2, 3])
    os.killpg(server.process.pid, number)
    server.wait_for_event("stopping")
    os.killpg(server.process.pid, number)  # an impatient second one
    server.wait_for_event("stopped")
    assert saved_keys(server.data) == [1, 2, 3]


def test_the_timer_keeps_some_generations_and_touches_nothing_else(server):
    server.data = server.data.with_name("da*")  # Reverb would read this as a glob
    neighbour = server.data.with_name("data") / ".replaysvc/scratch/unpublished/0"
    others = [server.data / "notes.txt", server.data / "generation-00000003/mine", neighbour]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("keep")
    server.start(TABLES, "--checkpoint-every", 0.05, "--keep-checkpoints", 2)
    server.wait_for_event("checkpoint", 5)
    assert server.metric("checkpoints_total") >= 5
    server.stop()
    last = 3 + len(server.events("checkpoint"))
    assert server.generations() == [f"generation-{n:08}" for n in (3, last - 1, last)]
    assert all(path.read_text() == "keep" for path in others)


def test_a_request_is_answered_with_a_checkpoint_that_holds_what_came_before(server):
    server.start(TABLES)
    server.insert("numbers", [1, 2])
    assert saved_keys(server.checkpoint().result) == [1, 2]
    server.insert("numbers", [3])
    result = cli("checkpoint", server.address)
    assert saved_keys(result.stdout.strip()) == [1, 2, 3]
    assert "checkpoints: 2 saved, 0 failed, newest" in cli("status", server.address).stdout


def test_a_stock_clients_checkpoint_is_published_and_harms_none(server):
    server.start(TABLES, "--keep-checkpoints", 1000)
    server.insert("numbers", range(1, 101), padding=10_000)
    server.call("Checkpoint")
    assert "for a stock client" in server.wait_for_event("checkpoint")["message"]

    done = threading.Event()

    def keep_calling():
        while not done.is_set():
            try:
                server.call("Checkpoint")
            except ReplayError:
                continue

    rival = threading.Thread(target=keep_calling)
    rival.start()
    try:
        assert any(server.checkpoint().result for _ in range(5))
        server.stop()
    finally:
        done.set()
        rival.join()
    for name in server.generations():
        assert saved_keys(server.data / name) == list(range(1, 101))


def test_reverb_leaves_compressing_to_the_supervisor(server):
    Disk(server).set("slow to save")
    server.start(TABLES).insert("numbers", range(1, 1001))
    server.request(Request(id=1, checkpoint={}))
    scratch = server.data / ".replaysvc/scratch"
    eventually((scratch / "next/manifest.json").exists)
    engines, ours = ((scratch / x / "items.tfrecord").read_bytes() for x in ("written", "next"))
    assert (
        len(engines) > len(zlib.decompress(engines)) > len(zlib.decompress(ours)) > 1.5 * len(ours)
    )


def test_a_full_disk_leaves_the_server_serving_and_the_checkpoints_whole(server):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    server.start(TABLES, "--keep-checkpoints", 1, preexec_fn=limit_files)
    server.insert("numbers", [1])
    first = server.checkpoint().result
    server.insert("numbers", [2], padding=1_000_000)
    assert "File too large" in server.checkpoint().error
    assert server.metric("checkpoint_failures_total") == 1
    assert server.wait_for_event("checkpoint_failed")["level"] == "error"
    assert set(server.sample_keys("numbers", 50)) == {1, 2}
    assert not [path for path in server.data.glob(".replaysvc/scratch/**/*") if path.is_file()]
    server.process.terminate()
    assert server.wait() == 1
    assert saved_keys(first) == [1]
    assert server.start().view().status.start == Status.UNCLEAN


def test_a_kill_during_a_save_leaves_the_generation_before(server):
    disk = Disk(server)
    server.start(TABLES).insert("numbers", [1])
    server.checkpoint()
    disk.set("slow to save")
    server.insert("numbers", range(2, 40), padding=1_000_000)
    server.request(Request(id=1, checkpoint={}))
    eventually(lambda: any(server.data.glob(".replaysvc/scratch/next/chunks.tfrecord")))
    server.kill()
    assert server.start().view().tables["numbers"].size == 1
    assert server.generations() == ["generation-00000001"]


def test_the_status_is_published_during_a_save(server):
    Disk(server).set("slow to save")
    server.start(TABLES).request(Request(id=1, checkpoint={}))
    eventually(lambda: any(server.data.glob(".replaysvc/scratch/next/manifest.json")))
    earlier = server.view().status.published_at
    server.request(Request(max_priority={"table": "numbers", "priority": 2}))
    eventually(lambda: server.view().status.max_priorities)
    status = server.view().status
    assert status.published_at > earlier
    assert status.checkpoints.saving_since
