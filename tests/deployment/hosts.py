"""Two hosts on one machine: network namespaces, joined to each other and to nothing else."""

import contextlib
import ctypes
import os
import subprocess

import pytest

from tests.deployment.tools import run, tool

# From the range that is reserved for documentation.
SERVER_IP, CLIENT_IP = "192.0.2.1", "192.0.2.2"


@contextlib.contextmanager
def two_hosts():
    """Gives the server's namespace and the client's."""
    ip = tool("ip")
    server, client = names = [f"replaysvc-{side}-{os.getpid()}" for side in ("server", "client")]
    with contextlib.ExitStack() as stack:
        for name in names:
            made = subprocess.run([ip, "netns", "add", name], capture_output=True, text=True)
            if made.returncode:
                pytest.skip(f"making a network namespace needs root: {made.stderr.strip()}")
            stack.callback(run, ip, "netns", "delete", name)
        run(
            ip, "-n", server, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", client
        )
        for name, address in zip(names, (SERVER_IP, CLIENT_IP), strict=True):
            run(ip, "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                run(ip, "-n", name, "link", "set", device, "up")
        yield server, client


@contextlib.contextmanager
def on_host(name):
    """The sockets and processes that this thread makes in the block belong to that host."""
    with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{name}") as other:
        _enter(other)
        try:
            yield
        finally:
            _enter(own)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")
