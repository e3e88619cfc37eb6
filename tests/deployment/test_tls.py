"""The closed set-up as shipped, seen from another host."""

import concurrent.futures
import contextlib
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import time
import types
import urllib.request

import dm_env
import numpy as np
import psutil
import pytest

import replaysvc
from tests.deployment.hosts import CLIENT_IP, SERVER_IP, on_host, two_hosts
from tests.deployment.tools import DOCKER, make_certificates, run, running_proxy, tool
from tests.harness import ServerProcess, cli, eventually

PROXY = f"{SERVER_IP}:8443"
SCALAR = {"shape": [], "dtype": "int64"}
QUEUE = {
    "environment": {"observation": SCALAR, "action": SCALAR},
    "n_step": {"steps": 1, "discount": 1.0},
    "max_size": 100,
    "queue": True,
}
TABLES = dict.fromkeys(("admitted", "guarded", "idle", "restarted"), QUEUE) | {
    "large": {"signature": {"shape": [6_000_000], "dtype": "uint8"}, "max_size": 1}
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The server and its proxy on one host. `call` runs a function on the other."""
    tool("haproxy")
    folder = tmp_path_factory.mktemp("site")
    with two_hosts() as (server_host, client_host), contextlib.ExitStack() as stack:
        tls = make_certificates(folder / "ours", SERVER_IP)
        server = ServerProcess(folder)
        server.port = 8000
        with on_host(server_host):
            stack.enter_context(running_proxy(folder / "ours"))
            stack.callback(server.kill)
            server.start(TABLES)
        with on_host(client_host):
            pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(1))
        yield types.SimpleNamespace(
            server=server,
            server_host=server_host,
            client_host=client_host,
            tls=tls,
            foreign=make_certificates(folder / "foreign", SERVER_IP),
            proxy_log=(folder / "ours/proxy.log").read_text,
            call=lambda function, *arguments: pool.apply(function, arguments),
        )


def add(adder, value):
    adder.add_first(dm_env.restart(np.int64(value)))
    adder.add(np.int64(0), dm_env.termination(0.0, np.int64(value)))
    adder.flush()


def take(batches):
    return next(batches).data.observation.item()


def add_and_take(tls, table, value):
    with replaysvc.connect(PROXY, 30, **tls) as replay, replay.adder(table) as adder:
        add(adder, value)
        with contextlib.closing(replay.batches(table, 1)) as batches:
            return take(batches)


def flags(tls):
    return [f"--{name}={path}" for name, path in tls.items()]


def test_the_right_certificate_gets_in(site):
    assert site.call(add_and_take, site.tls, "admitted", 7) == 7
    eventually(lambda: re.search(rf'{CLIENT_IP}:\d+ client="actor"', site.proxy_log()))


def test_the_command_line_gets_in(site):
    with on_host(site.client_host):
        status = cli("status", PROXY, "--json", *flags(site.tls))
        checkpoint = cli("checkpoint", PROXY, *flags(site.tls))
        check = cli("check", site.server.file, "--server", PROXY, *flags(site.tls))
    assert json.loads(status.stdout)["tables"].keys() == TABLES.keys()
    assert site.server.generations()[-1] in checkpoint.stdout
    assert check.returncode == 0, check.stdout + check.stderr


def large_item_returns_whole(tls):
    item = np.random.default_rng(0).integers(256, size=(1, 6_000_000), dtype=np.uint8)
    with replaysvc.connect(PROXY, 30, **tls) as replay:
        replay.insert("large", item)
        with contextlib.closing(replay.batches("large", 1, read_ahead=0)) as batches:
            return np.array_equal(next(batches).data, item)


def test_an_item_above_the_usual_grpc_limit_passes(site):
    assert site.call(large_item_returns_whole, site.tls)


def clear(address, tls):
    replaysvc.connect(address, 2, **tls).clear("guarded")


def guarded_size(tls):
    with replaysvc.connect(PROXY, 30, **tls) as replay:
        return replay.tables()["guarded"].size


def fill_guarded(tls):
    with replaysvc.connect(PROXY, 30, **tls) as replay, replay.adder("guarded") as adder:
        add(adder, 1)
    return guarded_size(tls)


def credentials(site, case):
    return {
        "no TLS": {},
        "no certificate": {"ca": site.tls["ca"]},
        "a foreign certificate": site.foreign | {"ca": site.tls["ca"]},
        "a foreign authority": site.tls | {"ca": site.foreign["ca"]},
    }[case]


@pytest.mark.parametrize(
    ("case", "logged"),
    [
        ("no TLS", "SSL handshake failure"),
        ("no certificate", "SSL handshake failure"),
        ("a foreign certificate", "SSL client (certificate not trusted|CA chain cannot be)"),
        ("a foreign authority", "during SSL handshake|SSL handshake failure"),
    ],
)
def test_nobody_else_can_clear_a_table(site, case, logged):
    size, earlier = site.call(fill_guarded, site.tls), len(site.proxy_log())
    with pytest.raises(replaysvc.ReplayError):
        site.call(clear, PROXY, credentials(site, case))
    eventually(lambda: re.search(logged, site.proxy_log()[earlier:]))
    assert site.call(guarded_size, site.tls) == size


def test_the_servers_own_ports_are_closed_to_another_host(site):
    for port in (site.server.port, site.server.admin_port):
        with on_host(site.server_host):
            socket.create_connection(("127.0.0.1", port), 10).close()
        with on_host(site.client_host), pytest.raises(ConnectionRefusedError):
            socket.create_connection((SERVER_IP, port), 10)


def test_listen_all_opens_both_ports_and_warns(site, tmp_path):
    server = ServerProcess(tmp_path)
    with contextlib.ExitStack() as stack:
        with on_host(site.server_host):
            stack.callback(server.kill)
            server.start(TABLES, "--listen", "all")
        with on_host(site.client_host):
            socket.create_connection((SERVER_IP, server.port), 10).close()
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://{SERVER_IP}:{server.admin_port}/readyz") as response:
                assert response.read() == b"ready\n"
    assert "no authentication" in server.events("listening_on_all")[0]["message"]


def own_connections():
    return {c.laddr.port for c in psutil.Process().net_connections() if c.status == "ESTABLISHED"}


def idle(tls, seconds):
    """Gives what arrived, and the connections that broke: clients would mend those in silence."""
    with (
        concurrent.futures.ThreadPoolExecutor(1) as thread,
        replaysvc.connect(PROXY, **tls) as replay,
        replay.adder("idle") as adder,
        contextlib.closing(replay.batches("idle", 1)) as batches,
    ):
        add(adder, 1)
        first = take(batches)
        before = own_connections()
        waiting = thread.submit(take, batches)
        time.sleep(seconds)
        add(adder, 2)
        return [first, waiting.result(30)], before, own_connections()


def proxy_timeouts():
    """In seconds, by name."""
    found = re.findall(r"timeout (\S+) (\d+)(\w+)", (DOCKER / "tls/haproxy.cfg").read_text())
    return {name: int(count) * {"s": 1, "d": 86400}[unit] for name, count, unit in found}


# The longer pause spans the keepalives, and the five minutes after which many proxies give up.
@pytest.mark.parametrize(
    "seconds", [6, pytest.param(330, marks=[pytest.mark.slow, pytest.mark.timeout(600)])]
)
def test_an_idle_adder_and_a_waiting_iterator_keep_their_connections(site, seconds):
    timeouts = proxy_timeouts()
    assert timeouts.pop("tunnel") > 7 * 86400
    assert max(timeouts.values()) < seconds
    arrived, before, after = site.call(idle, site.tls, seconds)
    assert arrived == [1, 2]
    assert len(before) >= 2
    assert before <= after


def across_a_crash(tls, engine_pid):
    with (
        replaysvc.connect(PROXY, 90, **tls) as replay,
        replay.adder("restarted") as adder,
        contextlib.closing(replay.batches("restarted", 1)) as batches,
    ):
        add(adder, 1)
        arrived = [take(batches)]
        add(adder, 2)
        replay.checkpoint()
        os.kill(engine_pid, signal.SIGKILL)
        add(adder, 3)
        return [*arrived, take(batches), take(batches)]


def test_clients_ride_out_an_engine_restart(site):
    assert site.call(across_a_crash, site.tls, site.server.engine_pid) == [1, 2, 3]
    site.server.wait_for_event("serving", 2)


def test_certificates_name_their_hosts_and_serve_one_purpose(tmp_path):
    tls = make_certificates(tmp_path, "replay.example", "192.0.2.1", "::1")
    server = run("openssl", "x509", "-in", tmp_path / "server.pem", "-noout", "-text")
    assert "DNS:replay.example, IP Address:192.0.2.1, IP Address:0:0:0:0:0:0:0:1" in server
    purposes = run("openssl", "x509", "-in", tls["cert"], "-noout", "-purpose")
    assert "SSL client : Yes" in purposes
    assert "SSL server : No" in purposes
    for secret in (tmp_path, tls["key"], tmp_path / "ca-key.pem"):
        assert secret.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("arguments", [["server"], ["client", "../up"], ["server", "a,DNS:b"]])
def test_bad_arguments_make_no_certificates(tmp_path, arguments):
    command = [DOCKER / "tls/make-certificates", tmp_path / "new", *arguments]
    assert subprocess.run(command, capture_output=True).returncode == 2
    assert not list(tmp_path.iterdir())
