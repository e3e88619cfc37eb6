"""A mistake with certificates is named at once, though no timeout was set."""

import re
import resource
import shutil
import socket
import types

import pytest

import replaysvc
from tests.deployment.tools import (
    DOCKER,
    ROOT,
    free_port,
    listening,
    make_certificates,
    run,
    running_proxy,
    tool,
)
from tests.harness import cli, eventually


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    tls, port = make_certificates(folder / "ours", "localhost"), free_port()
    authority = ["-CA", tls["ca"], "-CAkey", folder / "ours/ca-key.pem"]
    request = run("openssl", "req", "-new", "-key", tls["key"], "-subj", "/CN=actor")
    expired = run("openssl", "x509", "-req", *authority, "-days", -1, input=request)
    (folder / "old.crt").write_text(expired)
    with replaysvc.serve(ROOT / "examples/replay.yaml") as server:
        settings = {
            "REPLAYSVC_TLS_BIND": f"127.0.0.1:{port}",
            "REPLAYSVC_PORT": server.address.rpartition(":")[2],
        }
        with running_proxy(folder / "ours", **settings):
            yield types.SimpleNamespace(
                engine=server.address,
                proxy=f"localhost:{port}",
                tls=tls,
                expired=folder / "old.crt",
                foreign=make_certificates(folder / "foreign", "localhost"),
            )


MISTAKES = {
    "requires TLS: pass ca, cert and key": lambda s: (s.proxy, {}),
    "requires a client certificate: pass cert": lambda s: (s.proxy, {"ca": s.tls["ca"]}),
    "actor.crt' (unknown ca)": lambda s: (s.proxy, s.foreign | {"ca": s.tls["ca"]}),
    "old.crt' (certificate expired)": lambda s: (s.proxy, s.tls | {"cert": s.expired}),
    "fails the check against ca": lambda s: (s.proxy, s.tls | {"ca": s.foreign["ca"]}),
    "no ca was passed": lambda s: (s.proxy, s.tls | {"ca": None}),
    "not valid for '127.0.0.1'": lambda s: (s.proxy.replace("localhost", "127.0.0.1"), s.tls),
    "does not belong to cert": lambda s: (s.proxy, s.tls | {"key": s.foreign["key"]}),
    "holds no certificate": lambda s: (s.proxy, s.tls | {"ca": s.tls["key"]}),
    "does not speak TLS": lambda s: (s.engine, s.tls),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_mistake_is_named(site, message):
    address, tls = MISTAKES[message](site)
    with pytest.raises(replaysvc.ReplayError, match=re.escape(message)) as failure:
        replaysvc.connect(address, **tls).tables()
    assert not isinstance(failure.value, replaysvc.ReplayTimeout)


def test_the_command_line_names_it_too(site):
    result = cli("status", site.proxy, "--ca", site.tls["ca"])
    assert result.returncode == 1
    assert "requires a client certificate" in " ".join(result.stderr.split())


def test_a_client_in_a_run_waits_for_its_certificate_to_be_renewed(site, tmp_path):
    cert = shutil.copy(site.tls["cert"], tmp_path)
    with replaysvc.connect(site.proxy, 2, **site.tls | {"cert": cert}) as replay:
        tables = replay.tables()
        shutil.copy(site.expired, cert)
        replay.close()
        with pytest.raises(replaysvc.ReplayTimeout, match="certificate expired"):
            replay.tables()
        shutil.copy(site.tls["cert"], cert)
        assert replay.tables().keys() == tables.keys()


def test_the_proxy_sizes_itself_for_5000_clients_however_high_the_file_limit(tmp_path):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] <= 16384:
        pytest.skip("the file limit here is below the proxy's own")
    make_certificates(tmp_path, "localhost")
    (tmp_path / "stats.cfg").write_text("global\n    stats socket unix@stats\n")
    command = [tool("haproxy"), "-db", "-f", DOCKER / "tls/haproxy.cfg", "-f", "stats.cfg"]
    settings = {"REPLAYSVC_TLS_DIR": ".", "REPLAYSVC_TLS_BIND": f"127.0.0.1:{free_port()}"}
    with (
        listening(command, tmp_path / "log", env=settings, cwd=tmp_path),
        socket.socket(socket.AF_UNIX) as stats,
    ):
        eventually(lambda: stats.connect_ex(str(tmp_path / "stats")) == 0, seconds=10)
        stats.sendall(b"show info\n")
        assert 5000 < int(re.search(rb"Maxconn: (\d+)", stats.recv(4096))[1]) <= 8192
