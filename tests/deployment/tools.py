"""The shipped deployment files, and the real programs that read them."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.harness import eventually

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(ROOT / ".venv-tools/bin")])


def tool(name):
    """The program's path. Without the program the test is skipped."""
    path = shutil.which(name, path=_PATH)
    return path or pytest.skip(f"{name} is not installed: run .ci/install-tools")


def run(*command, **options):
    """What a command that must succeed printed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


@contextlib.contextmanager
def listening(command, log, **options):
    """Runs a daemon for the length of the block, which begins once it listens."""
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)

    def listens():
        assert process.poll() is None, log.read_text()
        return any(own.status == psutil.CONN_LISTEN for own in process.net_connections())

    try:
        eventually(listens)
        yield process
    finally:
        process.terminate()
        process.wait()


def make_certificates(folder, *hosts):
    """Makes an authority, a server's and a client's certificate. Gives arguments for `connect`."""
    tool("openssl")
    run(DOCKER / "tls/make-certificates", folder, "server", *hosts)
    run(DOCKER / "tls/make-certificates", folder, "client", "actor")
    return {"ca": folder / "ca.pem", "cert": folder / "actor.crt", "key": folder / "actor.key"}


def running_proxy(certificates, **settings):
    """HAProxy with the shipped configuration. It logs to proxy.log, beside the certificates."""
    command = [tool("haproxy"), "-db", "-f", DOCKER / "tls/haproxy.cfg"]
    environment = {"REPLAYSVC_TLS_DIR": str(certificates), **settings}
    return listening(command, certificates / "proxy.log", env=environment)
