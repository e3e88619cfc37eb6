"""Starting one of our modules as a child process."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from pathlib import Path

_PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])


def start(module: str, folder: Path, *, own_session: bool = False) -> subprocess.Popen[str]:
    """A new interpreter, with three pipes, that finds modules where this one does.

    Unlike a child of `multiprocessing` it never runs the caller's main script.
    """
    paths = [*(os.path.abspath(path) for path in sys.path[1:] if path), _PACKAGE_PARENT]
    # gRPC would send even a connection to this machine through a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {
        "PYTHONPATH": os.pathsep.join(paths),
        "TZ": "UTC",  # Reverb orders its saves by their names, which are local times
        "OPENBLAS_NUM_THREADS": "1",
    }
    return subprocess.Popen(
        [sys.executable, "-m", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=folder,
        env=environment,
        encoding="utf-8",
        errors="backslashreplace",
        start_new_session=own_session,
    )


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = " (which is what the system does when memory runs out)" * (-code == signal.SIGKILL)
    return f"was killed by signal {-code}{hint}"
