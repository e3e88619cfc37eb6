"""Starts the server's processes: the engine, and the supervisor of an embedded server."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from pathlib import Path

from replaysvc.server.install.folder import ENGINE_DIR_VARIABLE

_SERVER_PACKAGE = Path(__file__).resolve().parent
# Imports `engine` as a top-level package. Its folder comes last, so as to hide no standard module.
_RUN_ENGINE = "import sys; sys.path.append(sys.argv[1]); from engine.__main__ import main; main()"


def start_engine(python: Path, folder: Path) -> subprocess.Popen[str]:
    """The engine, isolated (-I -S) from installed packages and from `folder`, where it runs."""
    command = [str(python), "-I", "-S", "-B", "-c", _RUN_ENGINE, str(_SERVER_PACKAGE)]
    # gRPC would send even a connection to this machine through a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment["TZ"] = "UTC"  # Reverb orders its saves by their names, which are local times
    # A terminal or systemd signals both processes, and the engine must live to make the final
    # save. It inherits this mask, which thus holds from its first instruction.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        return _start(command, folder, environment, own_session=False)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_supervisor() -> subprocess.Popen[str]:
    """A new interpreter that finds modules where this one does.

    Unlike a child of `multiprocessing` it never runs the caller's main script.
    """
    paths = [os.path.abspath(path) for path in sys.path[1:] if path]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*paths, str(_SERVER_PACKAGE.parents[1])]),
        "OPENBLAS_NUM_THREADS": "1",
    }
    if engine_dir := os.environ.get(ENGINE_DIR_VARIABLE):
        environment[ENGINE_DIR_VARIABLE] = os.path.abspath(os.path.expanduser(engine_dir))
    command = [sys.executable, "-m", "replaysvc.server.embedded_main"]
    return _start(command, Path("/"), environment, own_session=True)


def _start(
    command: list[str], folder: Path, environment: dict[str, str], *, own_session: bool
) -> subprocess.Popen[str]:
    return subprocess.Popen(
        command,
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
