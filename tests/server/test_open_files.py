"""More connections than the limit on open files allows."""

import contextlib
import os
import resource
import signal
import socket

import psutil
import pytest

from tests.harness import eventually, numbers

TABLES = {"numbers": numbers()}
# What a gRPC client sends first: HTTP/2's preface and empty settings. The server sends its own.
HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


def limited(soft, hard):
    return {"prefix": ["prlimit", f"--nofile={soft}:{hard}"]}


@contextlib.contextmanager
def connections(port, count, hello=HELLO):
    """Gives those that were not reset at once."""
    with contextlib.ExitStack() as stack:
        made = []
        for _ in range(count):
            with contextlib.suppress(ConnectionError):
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
                connection.sendall(hello)
                made.append(connection)
        yield made


def is_answered(connection):
    with contextlib.suppress(ConnectionError):
        return bool(connection.recv(1))
    return False


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 6000:
        pytest.skip(f"the hard limit on open files is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_5000_connections_are_held_under_the_usual_soft_limit(server, many_files):
    server.start(TABLES, **limited(1024, 6000))
    with connections(server.port, 5000) as made:
        assert sum(map(is_answered, made)) == 5000
        server.insert("numbers", range(1, 11))
        eventually(lambda: server.metric("open_files") > 5000)
        assert server.get("/readyz") == (200, "ready\n")
        server.stop()
    assert server.events("checkpoint")[0]["items"] == 10


@pytest.mark.parametrize("limit", [64, 256])
def test_clients_get_every_file_but_those_kept_for_saving(server, limit):
    # Idle, because a save or a connection that is closing holds a file for a moment.
    server.start(TABLES, **limited(limit, limit))
    engine = psutil.Process(server.engine_pid)
    own = 18  # gRPC's, the pipes, and the connections of the supervisor and its journal
    eventually(lambda: server.get("/readyz")[0] == 200 and engine.num_fds() == own)
    with connections(server.port, 300) as made:
        assert sum(map(is_answered, made)) == limit - 32 - own
        eventually(lambda: engine.num_fds() == limit - 32)


@pytest.mark.parametrize("limit", [64, 256])
def test_at_the_limit_it_says_so_saves_and_recovers(server, limit):
    server.start(TABLES, "--checkpoint-every", 0.5, **limited(limit, limit))
    server.insert("numbers", range(1, 11))
    with connections(server.port, 300) as made:
        assert 0 < sum(map(is_answered, made)) <= limit - 32
        problem = server.wait_for_event("refusing_clients")["message"]
        assert f"limit of {limit} open files" in problem
        eventually(lambda: server.get("/readyz") == (503, f"{problem}\n"))
        eventually(lambda: server.metric("connections_refused_total") > 300 - limit)
        assert (server.metric("ready"), server.metric("open_files_limit")) == (0, limit)
        saves = len(server.events("checkpoint"))
        assert server.wait_for_event("checkpoint", saves + 2)["items"] == 10
    eventually(lambda: server.get("/readyz")[0] == 200)
    server.insert("numbers", [11])
    with connections(server.port, 300):
        server.stop()
    assert server.events("accepting_clients")
    assert not server.events("crashed") + server.events("checkpoint_failed")
    assert server.start().view().tables["numbers"].size == 11


def test_the_supervisor_reaches_an_engine_that_refuses_clients(server):
    server.start(TABLES, **limited(128, 128))
    with connections(server.port, 150):
        os.kill(server.engine_pid, signal.SIGSTOP)  # the supervisor drops its connection
        server.wait_for_event("engine_silent")
        with connections(server.port, 50):  # these are ahead of its new one
            os.kill(server.engine_pid, signal.SIGCONT)
            eventually(lambda: "open files" in server.get("/readyz")[1])
    assert not server.events("crashed")


def test_idle_admin_connections_block_neither_a_save_nor_a_health_check(server):
    server.start(TABLES, **limited(128, 128)).insert("numbers", [1])
    with connections(server.admin_port, 300, hello=b"GET /rea"):
        assert server.get("/readyz")[0] == 200
        assert psutil.Process(server.process.pid).num_fds() < 64
        assert not server.checkpoint().error
