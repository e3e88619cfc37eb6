"""Real servers for tests."""

import contextlib
import os
import subprocess
import tempfile
import time
import types
from pathlib import Path

import replaysvc

# Where dm-reverb cannot be installed, servers start from this other Python.
SERVER_PYTHON = os.environ.get("REPLAYSVC_TEST_SERVER_PYTHON")

_SERVE = """
import sys, replaysvc
with replaysvc.serve(sys.argv[1]) as server:
    print(server.address, flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def running_server(config):
    """Takes a Config, a document or a path, and gives an object with the server's `address`."""
    if not SERVER_PYTHON:
        with replaysvc.serve(config) as server:
            yield server
        return
    with tempfile.TemporaryDirectory() as folder:
        path = config
        if not isinstance(config, str | os.PathLike):
            path = Path(folder, "replay.yaml")
            path.write_text(replaysvc.dump_config(replaysvc.Config.model_validate(config)))
        command = [SERVER_PYTHON, "-c", _SERVE, str(path)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            address = process.stdout.readline().decode().strip()
            assert address, "the server did not start"
            yield types.SimpleNamespace(address=address)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result
