"""The engine folder: where it is, what it holds, and whether it is fit to run.

    install.lock                  held during an install
    unfinished/                   an install in progress, renamed when it is complete
    dm-reverb-0.14.0_tensorflow-cpu-2.15.1/
        reverb/  tensorflow/      the shared libraries and their licences
        python/                   only if uv had to download one
        contents.json             the Python that they are for, and each file's SHA-256

A complete folder is never written to, so it may be read-only, and it may be moved.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import pydantic

from replaysvc.checkpoints.manifest import FileDigest
from replaysvc.errors import ReplayError
from replaysvc.server.install import permissions, pythons

ENGINE_DIR_VARIABLE = "REPLAYSVC_ENGINE_DIR"
PINS = Path(__file__).with_name("pins.txt")
REVERB_LIBRARY = "reverb/libpybind.so"
TENSORFLOW_LIBRARY = "tensorflow/libtensorflow_framework.so.2"
_CONTENTS = "contents.json"


class NotUsable(ReplayError):
    """The folder needs installing again. The message completes "the engine ..."."""


class _Contents(pydantic.BaseModel):
    python_version: str
    # The interpreter's path, relative to the engine folder if it is inside that.
    python: Path
    files: dict[str, FileDigest]


class EngineFolder:
    def __init__(self) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "replaysvc/engine")
        chosen = os.environ.get(ENGINE_DIR_VARIABLE) or cache
        self.root = Path(os.path.realpath(os.path.expanduser(chosen)))
        # Named for its pins, so that releases with other pins can share the root.
        pins = re.findall(r"^(\S+)==(\S+)", PINS.read_text(), re.MULTILINE)
        self.path = self.root / "_".join(f"{name}-{version}" for name, version in pins)

    def verify(self) -> Path:
        """Checks every file, and returns a Python that can load the libraries."""
        self._require_private(self.path)
        self._require_executable()
        if not os.path.isdir(self.path):
            raise NotUsable("is not installed")
        try:
            self._require_private(*self.path.rglob("*"))
            contents = _Contents.model_validate_json((self.path / _CONTENTS).read_bytes())
            for name, digest in contents.files.items():
                path = self.path / name
                if not path.is_file() or FileDigest.of(path) != digest:
                    raise NotUsable(f"is damaged ({name} is missing or changed)")
        except (OSError, pydantic.ValidationError):
            raise NotUsable(f"is damaged ({_CONTENTS} cannot be read)") from None
        python = pythons.find([contents.python_version], first=self.path / contents.python)
        if python is None:
            raise NotUsable(f"was built for Python {contents.python_version}, which is not here")
        return python.path

    @contextlib.contextmanager
    def locked(self, report: Callable[[str], None]) -> Iterator[int]:
        """Waits for any other install, and gives the lock's file descriptor."""
        import fcntl  # absent on Windows, where the command line imports this file too

        for folder in (*reversed(self.root.parents), self.root):
            if not folder.is_dir():
                folder.mkdir(0o755, exist_ok=True)  # `parents=True` would ignore the mode
        self._require_private(self.root)
        with (self.root / "install.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                report(f"waiting for another process to install the engine in {self.root}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Path]:
        """An empty folder that only this user can read. The caller holds the lock."""
        path = self.root / "unfinished"
        shutil.rmtree(path, ignore_errors=True)  # left by an install that was killed
        try:
            path.mkdir(0o700)
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def publish(self, built: Path, python: pythons.Python) -> None:
        """Moves `built`, a folder inside the workspace, into place."""
        # Python may rewrite its compiled modules, so they are not checked.
        files = (p for p in built.rglob("*") if p.is_file() and p.suffix != ".pyc")
        is_inside = python.path.is_relative_to(built)
        contents = _Contents(
            python_version=python.version,
            python=python.path.relative_to(built) if is_inside else python.path,
            files={str(path.relative_to(built)): FileDigest.of(path) for path in files},
        )
        (built / _CONTENTS).write_text(contents.model_dump_json(indent=1), encoding="utf-8")
        for path in (built, *built.rglob("*")):
            if not path.is_symlink():  # whatever the umask: all may read, and one may write
                path.chmod(0o755 if os.access(path, os.X_OK) else 0o644)
        if os.path.lexists(self.path):
            self.path.rename(built.with_name("damaged"))
        built.rename(self.path)

    def _require_executable(self) -> None:
        existing = next(filter(os.path.exists, (self.path, *self.path.parents)))
        if os.statvfs(existing).f_flag & os.ST_NOEXEC:
            raise ReplayError(
                f"the engine cannot run from {self.root}, as its file system is mounted noexec: "
                f"set {ENGINE_DIR_VARIABLE} to a folder on another"
            )

    def _require_private(self, *paths: Path) -> None:
        if problem := permissions.writable_by_others(*paths):
            raise ReplayError(
                f"the engine is not run from {self.root}, as another user could replace it: "
                f"{problem}. Set {ENGINE_DIR_VARIABLE} to a folder that only you or root can change"
            )
