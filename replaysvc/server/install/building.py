"""Builds the engine folder: has uv unpack two pinned wheels, and keeps their shared libraries."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from replaysvc.config.memory import format_bytes
from replaysvc.errors import ReplayError
from replaysvc.server.install import pythons
from replaysvc.server.install.folder import (
    ENGINE_DIR_VARIABLE,
    PINS,
    TENSORFLOW_LIBRARY,
    EngineFolder,
)
from replaysvc.server.install.settings import Index, IndexSettings

_KEPT_FILES = ("reverb/*.so", TENSORFLOW_LIBRARY, "*/LICENSE", "tensorflow/THIRD_PARTY_NOTICES.txt")
_PROGRESS_SECONDS = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_OFFLINE_ADVICE = (
    "Without a network, run `replaysvc install-engine` where there is one, "
    f"and set {ENGINE_DIR_VARIABLE} to a copy of that folder."
)


def build(folder: EngineFolder, lock: int, report: Callable[[str], None]) -> None:
    """Installs the engine. `lock` is the descriptor of the folder's lock, held by the caller."""
    with folder.workspace() as workspace:
        uv, built, unpacked = _Uv(workspace, lock, report), workspace / "built", workspace / "all"
        python = pythons.find() or uv.download_python(built / "python")
        uv.unpack_wheels(python, unpacked)
        for pattern in _KEPT_FILES:
            for source in unpacked.glob(pattern):
                target = built / source.relative_to(unpacked)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
        folder.publish(built, python)
    size = format_bytes(_bytes_under(folder.path))
    report(f"the engine is installed: {size}, for Python {python.version}")


def explain(error: OSError) -> str:
    """The cause of a failed install, for the user."""
    if error.errno in _NO_ROOM:
        return f"{error.strerror} (it needs 1.1 GB while it unpacks)"
    return f"{error.strerror} ({error.filename})" if error.filename else str(error)


class _Uv:
    def __init__(self, workspace: Path, lock: int, report: Callable[[str], None]) -> None:
        self._workspace = workspace
        self._lock = lock
        self._report = report
        self._settings = IndexSettings()

    def download_python(self, target: Path) -> pythons.Python:
        version, downloads = pythons.VERSIONS[0], self._workspace / "pythons"
        activity = f"downloading Python {version}"
        command = ["python", "install", version, "--no-bin", f"--install-dir={downloads}"]
        if problem := self._run(command, {}, activity):
            advice = f"Install Python {' or '.join(pythons.VERSIONS)}, and none is downloaded."
            raise _failure(activity, advice, [f"uv says: {problem}"])
        # uv adds a link beside it, by an absolute path that would not survive the move.
        (home,) = {path.resolve() for path in downloads.glob("cpython-*")}
        target.parent.mkdir()
        return pythons.Python(home.rename(target) / f"bin/python{version}", version)

    def unpack_wheels(self, python: pythons.Python, target: Path) -> None:
        """Asks one index at a time, as uv gives up at one that is down, where pip goes on.

        The wheels are pinned by hash, so any index is safe.
        """
        requirements, indexes = self._workspace / "requirements.txt", self._settings.indexes()
        command = [
            *("pip", "install", "--no-deps", "--require-hashes", "--only-binary=:all:"),
            "--link-mode=symlink",  # saves a second copy on any file system
            f"--python={python.path}",
            f"--target={target}",
            f"--requirements={requirements}",
        ]
        for pin in PINS.read_text().replace("\\\n", "").splitlines():
            requirements.write_text(pin)
            activity, problems = f"downloading {pin.split()[0]}", []
            for index in indexes:
                if not (problem := self._run(command, index, activity)):
                    indexes = [index, *(other for other in indexes if other is not index)]
                    break
                place = re.sub(r"(?<=//)[^/]*@|\?.*", "", index.get("url", "PyPI"))  # no secrets
                problems.append(f"from {place}, uv says: {problem}")
            else:
                advice = "The indexes are those in uv's and pip's settings."
                raise _failure(activity, advice, problems or ["they have no-index, and no wheels"])

    def _run(self, arguments: list[str], index: Index, activity: str) -> str | None:
        """Runs uv, and returns its error if it fails."""
        config = self._workspace / "uv.toml"
        config.write_text(self._settings.uv_toml(index), "utf-8")
        # Not the user's cache, where 900 MB of TensorFlow would stay behind.
        options = ["--quiet", "--color=never", f"--cache-dir={self._workspace / 'cache'}"]
        command = [_uv_program(), *arguments, *options, f"--config-file={config}"]
        for environment in self._settings.environments():
            problem = self._run_once(command, environment, activity)
            if not problem or "certificate" not in problem:
                break
        return problem

    def _run_once(
        self, command: list[str], environment: dict[str, str], activity: str
    ) -> str | None:
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            errors="replace",
            pass_fds=[self._lock],  # if this process is killed, the next install waits for uv
        ) as uv:
            try:
                output = self._wait(uv, activity)
            finally:
                uv.kill()
        if not uv.returncode:
            return None
        for code in _NO_ROOM:
            if f"(os error {code})" in output:
                raise OSError(code, os.strerror(code))
        return output.strip().removeprefix("error: ") or "nothing"

    def _wait(self, uv: subprocess.Popen[str], activity: str) -> str:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return uv.communicate(timeout=_PROGRESS_SECONDS)[0]
            self._report(f"{activity}: {format_bytes(_bytes_under(self._workspace))} so far")


def _failure(activity: str, advice: str, problems: list[str]) -> ReplayError:
    summary = f"cannot install the engine: {activity} failed. {advice} {_OFFLINE_ADVICE}"
    return ReplayError("\n".join([summary, *problems]))


def _uv_program() -> str:
    try:
        import uv

        return uv.find_uv_bin()
    except (ImportError, FileNotFoundError):
        raise ReplayError("installing the engine needs uv: pip install uv") from None


def _bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # uv is moving files meanwhile
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
