"""`serve` in a user's program."""

import concurrent.futures
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys

import psutil
import pytest

from replaysvc import connect
from replaysvc.errors import ReplayError, ReplayTimeout, SpecError
from replaysvc.server.embedded import serve
from replaysvc.wire.rpc.connection import Connection
from tests.harness import PATIENCE, eventually, is_running, numbers

CONFIG = {"tables": {"numbers": numbers()}}

# It has no __main__ guard, on purpose.
SCRIPT = """
import gc
import json, os, signal, sys, time
from replaysvc.server.embedded import serve
from replaysvc.wire.rpc.connection import Connection

signal.signal(signal.SIGINT, signal.default_int_handler)
with serve(json.loads(sys.argv[1]), data_dir="data") as server:
    if (child := os.fork()) == 0:
        Connection(server.address).fetch_info(60)
        sys.exit()  # leaves the block, which must not stop the server
    assert os.waitpid(child, 0)[1] == 0
    print(*Connection(server.address).fetch_info(60).tables, flush=True)
    time.sleep(600)
"""


def table_names(server):
    with contextlib.closing(Connection(server.address)) as connection:
        return list(connection.fetch_info(PATIENCE).tables)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_server_saves_and_ends_with_its_parent(tmp_path, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "script.py", json.dumps(CONFIG)],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as script:
        try:
            assert script.stdout.readline() == b"numbers\n"
            family = psutil.Process(script.pid).children(recursive=True)
        finally:
            os.killpg(script.pid, ending)
    assert len(family) == 2
    eventually(lambda: not any(is_running(member.pid) for member in family))
    assert (tmp_path / "data/generation-00000001/manifest.json").exists()


def test_the_server_outlives_the_thread_that_started_it(capfd):
    with contextlib.ExitStack() as stack:
        with concurrent.futures.ThreadPoolExecutor() as thread:
            server = thread.submit(stack.enter_context, serve(CONFIG)).result()
        assert table_names(server) == ["numbers"]
    assert capfd.readouterr() == ("", "")


def test_without_a_block_it_serves_until_closed(tmp_path):
    server = serve(CONFIG, data_dir=tmp_path)
    assert table_names(server) == ["numbers"]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        for closing in [threads.submit(server.close) for _ in range(2)]:
            closing.result()
    server.close()
    assert [path.name for path in tmp_path.glob("generation-*")] == ["generation-00000001"]


def test_an_unclosed_server_has_saved_its_open_adders_items_when_the_process_ends(tmp_path):
    script = """
import gc, dm_env, replaysvc
number = {"shape": [], "dtype": "int64"}
table = {"n_step": {"steps": 1, "discount": 1}, "max_size": 9}
config = {"environment": {"observation": number, "action": number}, "tables": {"t": table}}
with replaysvc.serve(config) as earlier, replaysvc.connect(earlier.address) as replay:
    replay.adder("t").close()  # registers the flush at exit before the next server's stop
address = replaysvc.serve(config, data_dir="data").address
gc.collect()
adder = replaysvc.connect(address).adder("t")
adder.add_first(dm_env.restart(1))
adder.add(2, dm_env.transition(0.0, 3))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    manifest = json.loads((tmp_path / "data/generation-00000001/manifest.json").read_text())
    assert manifest["tables"]["t"]["size"] == 1


def test_a_block_gives_a_server_that_can_be_pickled_and_closed():
    with serve(CONFIG) as server:
        assert table_names(pickle.loads(pickle.dumps(server))) == ["numbers"]
        server.close()
        with pytest.raises(ReplayTimeout):
            connect(server.address, 0.2).tables()


def test_a_client_that_dials_the_admin_port_is_told_so():
    with serve(CONFIG) as server, pytest.raises(ReplayError, match="is it the admin port"):
        connect(server.admin_address, timeout=2).tables()


def test_failures_to_start_keep_their_kind(tmp_path):
    with serve(CONFIG, data_dir=tmp_path) as first:
        with (
            pytest.raises(ReplayError, match="locked by another"),
            serve(CONFIG, data_dir=tmp_path),
        ):
            pass
        assert table_names(first) == ["numbers"]
    other = {"tables": {"other": numbers()}}
    with pytest.raises(SpecError, match="--allow-discard numbers"), serve(other, data_dir=tmp_path):
        pass


@pytest.mark.reverb
def test_an_engine_that_cannot_start_shows_why(tmp_path, monkeypatch, caplog):
    (tmp_path / "reverb").mkdir()
    (tmp_path / "reverb/__init__.py").touch()
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path), *sys.path[1:]])
    with pytest.raises(ReplayError, match="exited with status 1 as it started"), serve(CONFIG):
        pass
    assert "libpybind.so" in caplog.text


def test_an_unsupported_system_is_pointed_to_the_container(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    with pytest.raises(ReplayError, match="container"), serve(CONFIG):
        pass
