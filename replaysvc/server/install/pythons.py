"""Finds a Python on this machine that dm-reverb has a build for.

`uv python find` misses pyenv's inactive versions, and stops with an error at their shims.
"""

from __future__ import annotations

import dataclasses
import glob
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from replaysvc.server.install import permissions

VERSIONS = ("3.11", "3.10")
OWN_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

# The imports fail on a Python that was compiled without libffi, or is only half installed.
_PROBE = """
import ctypes, json, socket, sys
print(sys.implementation.cache_tag, sys.executable, end="")
"""


@dataclasses.dataclass(frozen=True)
class Python:
    path: Path
    version: str


def find(versions: Sequence[str] = VERSIONS, first: Path | None = None) -> Python | None:
    """A working CPython of one of these versions. `first` is tried before the usual places."""
    own = Path(sys.executable).resolve()
    for version in versions:
        for path in filter(None, (first, own, *_candidates(version))):
            # This process already runs its own Python, wherever that is.
            is_trusted = path == own or not permissions.writable_by_others(path, path.parent)
            if is_trusted and (python := _probe(path, version)):
                return python
    return None


def _candidates(version: str) -> Iterator[Path]:
    name = f"python{version}"
    yield from (Path(folder, name) for folder in os.get_exec_path() if os.path.isabs(folder))
    pyenv = os.environ.get("PYENV_ROOT") or "~/.pyenv"
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    uv = os.environ.get("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python"
    for folder in (f"{pyenv}/versions", uv):
        # Unlike `Path.glob`, this passes over a folder that cannot be read.
        pattern = f"{glob.escape(os.path.expanduser(folder))}/*/bin/{name}"
        yield from map(Path, sorted(glob.glob(pattern)))


def _probe(path: Path, version: str) -> Python | None:
    try:
        output = subprocess.check_output(
            [path, "-I", "-S", "-B", "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    tag, _, executable = os.fsdecode(output).partition(" ")
    if tag != f"cpython-{version.replace('.', '')}":
        return None
    return Python(Path(executable).resolve(), version)  # past any shim or virtual environment
