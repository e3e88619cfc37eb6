"""A running server, as its users and their tools see it."""

import contextlib
import json
import os
import signal
import socket
import subprocess

import psutil
import pytest

from replaysvc.config import machine
from replaysvc.config.sampling import Limiter, Prioritized
from replaysvc.errors import SpecError
from replaysvc.server.settings import Settings
from replaysvc.wire.generated.control_pb2 import Request, Status
from replaysvc.wire.rpc.channel import Channel
from tests.harness import COMMAND, PATIENCE, ServerProcess, cli, eventually, numbers

ODD_NAME = 'a "b" [red]\\ \N{SNOWMAN}'
ENVIRONMENT = {
    "observation": {"shape": [3], "dtype": "float32"},
    "action": {"shape": [], "dtype": "int32"},
}
TABLES = {
    "transitions": {
        "n_step": {"steps": 2, "discount": 0.5},
        "environment": ENVIRONMENT,
        "max_size": 50,
        "sampler": {"prioritized": 0.5},
        "remover": "min_heap",
        "rate_limit": {"min_size": 10, "samples_per_insert": 2, "error_buffer": 5},
    },
    "anything": {"signature": "unchecked", "max_size": 5, "sampler": "max_heap", "remover": "lifo"},
    "queue": numbers(2, queue=True),
    ODD_NAME: numbers(),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    server = ServerProcess(tmp_path_factory.mktemp("serving")).start(TABLES, keep=False)
    server.insert("queue", [1, 2])
    server.insert(ODD_NAME, range(1, 8))
    server.sample(ODD_NAME, 3)
    yield server
    server.stop()


def listening_hosts(pid):
    connections = psutil.Process(pid).net_connections()
    hosts = {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}
    return {host.removeprefix("::ffff:") for host in hosts}


def test_tables_have_their_settings_signatures_and_declarations(shared):
    view = shared.view()
    assert set(view.tables) == set(TABLES)
    table, anything = view.tables["transitions"], view.tables["anything"]
    assert (table.sampler, table.remover) == (Prioritized(prioritized=0.5), "min_heap")
    assert table.limiter == Limiter(10, 2, 15, 25)
    assert table.signature.next_observation.shape == (3,)
    assert table.declaration.n_step.steps == 2
    assert (anything.signature, anything.sampler, anything.remover) == (None, "max_heap", "lifo")
    assert view.status.start == Status.FIRST
    assert not view.status.HasField("last_loss")


def test_the_status_is_republished(shared):
    first = shared.view().status.published_at
    eventually(lambda: shared.view().status.published_at > first)


def test_the_log_holds_no_noise_and_says_that_nothing_is_kept(shared):
    events = [entry["event"] for entry in shared.log[:4]]
    assert events == ["nothing_kept", "memory_estimate", "first_start", "serving"]


def test_a_checkpoint_without_a_data_directory_is_refused(shared):
    assert "--data-dir" in shared.checkpoint().error
    result = cli("checkpoint", shared.address)
    assert (result.returncode, "--data-dir" in result.stderr) == (1, True)


def test_only_sound_maximum_priorities_are_published(shared):
    for table, priority in [("queue", 7), ("queue", float("inf")), ("queue", 3), ("nope", 9)]:
        shared.request(Request(max_priority={"table": table, "priority": priority}))
    shared.request(Request(max_priority={"table": "anything", "priority": 2}))
    eventually(lambda: "anything" in shared.view().status.max_priorities)
    assert shared.view().status.max_priorities == {"queue": 7, "anything": 2}


def test_health_and_metrics(shared):
    assert [shared.get(path)[0] for path in ("/healthz", "/readyz", "/x")] == [200, 200, 404]
    eventually(lambda: shared.metric("table_samples_total", table=ODD_NAME) == 3)
    assert shared.metric("table_size", table=ODD_NAME) == 7
    assert 0 < shared.metric("memory_bytes") < shared.metric("memory_limit_bytes")
    eventually(lambda: shared.metric("table_blocked_seconds", table="queue", operation="insert"))
    assert shared.metric("table_blocked_seconds", table="queue", operation="sample") == 0
    assert shared.metric("table_blocked_seconds", table="transitions", operation="sample") > 0
    assert shared.metric("checkpoint_age_seconds") is None


def test_on_loopback_the_admin_port_answers_no_name_that_a_web_page_could_own(shared):
    for host in "localhost", "LocalHost:9000", "127.0.0.1:1", "[::1]:8001", "192.0.2.1":
        assert shared.get("/recent.json", Host=host)[0] == 200
    for host in "page.example", "localhost.example:80", "127.0.0.1.example", "[", "":
        for path in "/", "/recent.json", "/metrics", "/readyz":
            code, text = shared.get(path, Host=host)
            assert (code, "must be localhost" in text) == (403, True)


def test_both_ports_are_on_loopback(shared):
    assert listening_hosts(shared.engine_pid) == {"127.0.0.1"}
    assert listening_hosts(shared.process.pid) == {"127.0.0.1"}


def test_listening_on_all_warns_as_do_tables_larger_than_the_memory(server):
    huge = {"signature": {"shape": [1_000_000], "dtype": "uint8"}, "max_size": 10**9}
    server.start({"small": numbers(), "huge": huge}, "--listen", "all")
    for pid in (server.engine_pid, server.process.pid):
        assert listening_hosts(pid) in ({"::"}, {"0.0.0.0"})
    assert server.get("/metrics", Host="server:8001")[0] == 200
    assert "no authentication" in server.events("listening_on_all")[0]["message"]
    (estimate,) = server.events("memory_estimate")
    assert estimate["level"] == "warning"
    assert "'huge'" in estimate["message"]


def test_a_port_in_use_is_refused(shared, server):
    assert server.refusal(TABLES, "--port", shared.port) == (
        1,
        f"port {shared.port} is in use: stop what listens there, or choose another",
    )
    assert "admin port" in server.refusal(TABLES, "--admin-port", shared.admin_port)[1]


def test_a_size_that_reverb_cannot_count_is_refused(server):
    code, error = server.refusal({"t": numbers(2**31)})
    assert (code, "max_size" in error) == (2, True)


def test_a_later_reverb_server_cannot_share_the_port(shared):
    with socket.socket() as rival, pytest.raises(OSError, match="in use"):
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # as gRPC does
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", shared.port))


def test_a_sampler_with_the_engines_process_id_is_given_no_pointer(shared):
    # Reverb's request: field 1 is the process id, and field 2 the table.
    pid = Request(id=shared.engine_pid).SerializeToString()
    with contextlib.closing(Channel(shared.address)) as channel:
        response = channel.exchange("InitializeConnection", pid + b"\x12\x05queue", PATIENCE)
    assert response == b""  # no address


def test_status_as_a_table(shared):
    result = cli("status", shared.address)
    assert result.returncode == 0
    rows = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert f"{ODD_NAME} uniform 7 1,000 7 3 open" in rows
    assert any(row.startswith("queue fifo 2 2 2 0 blocks inserts") for row in rows)
    assert any("blocks samples until size 10" in row for row in rows)
    assert "checkpoints: none, nothing is kept" in rows
    assert "__replaysvc" not in result.stdout


def test_status_refuses_a_list_of_shards(shared):
    result = cli("status", f"{shared.address},{shared.address}")
    assert (result.returncode, "one server" in result.stderr) == (2, True)


def test_status_watches_in_json_until_interrupted(shared):
    command = [*COMMAND, "status", shared.address, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=default_sigint) as watch:
        first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
        watch.send_signal(signal.SIGINT)
        assert watch.wait(PATIENCE) == 0
    assert first["tables"]["queue"]["size"] == 2
    assert first["server"]["start"] == "first"
    assert second["tables"]["queue"]["inserts_per_second"] == 0


def default_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("command", ["status", "checkpoint"])
def test_no_server_is_a_failure_without_a_traceback(command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = cli(command, f"127.0.0.1:{closed.getsockname()[1]}", "--timeout", 0.2)
    assert result.returncode == 1
    assert "unreachable" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_bad_file_is_bad_usage(tmp_path):
    result = cli("serve", tmp_path / "absent.yaml")
    assert result.returncode == 2
    assert "absent.yaml" in result.stderr
    assert "Traceback" not in result.stderr


def test_every_flag_can_come_from_the_environment(server):
    from typer.main import get_command

    from replaysvc.cli.app import build_app

    assert all(each.envvar for each in get_command(build_app()).commands["serve"].params)
    variables = {"REPLAYSVC_DATA_DIR": str(server.data), "REPLAYSVC_CHECKPOINT_EVERY": "77"}
    server.start(TABLES, keep=False, env=os.environ | variables)
    assert server.metric("checkpoint_interval_seconds") == 77


@pytest.mark.parametrize(
    "bad",
    [
        {"port": 65536},
        {"port": "80"},
        {"port": 9000, "admin_port": 9000},
        {"checkpoint_every": float("nan")},
        {"checkpoint_every": -1},
        {"keep_checkpoints": 0},
        {"listen": "everywhere"},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(SpecError, match=next(iter(bad))):
        Settings(**bad)


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/a/b", {"a/memory.max": "5000", "a/b/memory.max": "max"}),
        ("0::/", {"memory.max": "5000"}),
        ("4:memory:/docker/x", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_a_containers_memory_limit_is_found(tmp_path, group, files):
    paths = {"proc/self/cgroup": group} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, content in paths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert machine.memory_limit(tmp_path) == 5000
