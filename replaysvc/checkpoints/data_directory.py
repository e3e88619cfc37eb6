"""A server's data directory. Each checkpoint in it is a numbered generation.

    generation-00000007/           a published checkpoint
    generation-00000006.damaged/   one that was set aside; it is the user's to delete
    journal/                       what came after the checkpoints, and the logs of step tables
    .replaysvc/                    the lock, how the last run ended, and work in progress

Nothing else in the directory is touched. A generation holds Reverb's own tables.tfrecord,
items.tfrecord, chunks.tfrecord and DONE, the step tables' steps-*.log, and manifest.json.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from replaysvc.checkpoints import journal, log_files, reading
from replaysvc.errors import ReplayError
from replaysvc.steps.disk import exists, sync

_DAMAGED = ".damaged"


class DataDirectory:
    """Publishes, prunes and sets aside generations, and records how the last run ended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.own_folder = path / ".replaysvc"
        self.scratch = self.own_folder / "scratch"
        # Starting only creates and removes empty markers, so it works on a full disk.
        self._has_served = self.own_folder / "has-served"
        self._was_journaled = self.own_folder / "was-journaled"
        self._saved_all_in = self.own_folder / "saved-all-in"

    @classmethod
    @contextlib.contextmanager
    def locked(cls, path: Path) -> Iterator[DataDirectory]:
        """Holds the directory for one server. Raises ReplayError if another has it."""
        import fcntl  # Windows lacks it, and must still be able to import this module.

        store = cls(path)
        with contextlib.ExitStack() as stack:
            try:
                store.own_folder.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((store.own_folder / "lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                store.clear_scratch()
                # Any of these folders may be new, and a power cut would lose an unsynced one.
                for folder in (real := path.resolve(), *real.parents):
                    sync(folder)
                    if os.path.ismount(folder):
                        break
            except BlockingIOError:
                raise ReplayError(
                    f"the data directory {path} is locked by another server"
                ) from None
            except OSError as error:
                raise ReplayError(f"cannot keep data in {path}: {error.strerror}") from None
            stack.callback(store.clear_scratch)
            yield store

    def clear_scratch(self) -> None:
        self.scratch.mkdir(exist_ok=True)
        for folder in self.scratch.iterdir():
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def workspace(self, name: str) -> Iterator[Path]:
        """An empty folder on the same disk as the generations, removed afterwards."""
        path = self.scratch / name
        try:
            path.mkdir(exist_ok=True)
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def generations(self) -> list[Path]:
        return reading.generations(self.path)

    def damaged(self) -> list[Path]:
        return sorted(self.path.glob(f"generation-*{_DAMAGED}"))

    def publish(self, folder: Path) -> Path:
        """Makes a finished folder the newest generation, durably and all at once."""
        for path in (*folder.iterdir(), folder):
            sync(path)
        matches = map(reading.GENERATION.match, os.listdir(self.path))
        number = 1 + max((int(match[1]) for match in matches if match), default=0)
        published = folder.rename(self.path / f"generation-{number:08}")
        sync(self.path)
        return published

    def prune(self, keep: int) -> None:
        """Deletes all but the newest `keep` generations. Links and the user's own files stay.

        The journal keeps what came after the second newest, in case the newest gets damaged.
        """
        for generation in self.generations()[keep:]:
            if generation.is_symlink():
                continue
            own_files = [generation / name for name in reading.FILES]
            for path in own_files + log_files.files_in(generation):
                path.unlink(missing_ok=True)
            if not any(generation.iterdir()):
                generation.rmdir()
        if journal.segments(self.path):
            with contextlib.suppress(ReplayError):  # the next checkpoint prunes again
                journal.prune(self.path, reading.Checkpoint(self.generations()[:2][-1]).taken_at)

    def set_aside(self, generation: Path) -> Path:
        """Renames a damaged generation, so that it is neither restored nor pruned."""
        target = generation.with_name(generation.name + _DAMAGED)
        while target.exists():
            target = target.with_name(target.name + _DAMAGED)
        return generation.rename(target)

    @property
    def has_served(self) -> bool:
        """Whether a server has ever taken requests with this directory."""
        return exists(self._has_served)

    @property
    def was_journaled(self) -> bool:
        """Whether the last server kept a journal."""
        return exists(self._was_journaled)

    def holds_everything(self, generation: Path) -> bool:
        """Whether the last run ended by saving all that it held into this generation."""
        marker = self._saved_all_in
        return exists(marker) and marker.read_bytes() == os.fsencode(generation.name)

    def note_serving(self, is_journaled: bool) -> None:
        """Records that from now on the server may hold items that no generation has."""
        self._saved_all_in.unlink(missing_ok=True)
        self._has_served.touch()
        if is_journaled:
            self._was_journaled.touch()
        else:
            self._was_journaled.unlink(missing_ok=True)
        sync(self.own_folder)

    def note_saved_all(self, generation: Path) -> None:
        """Records a clean stop, for `holds_everything` on the next start."""
        self._saved_all_in.write_bytes(os.fsencode(generation.name))
        sync(self._saved_all_in)
        sync(self.own_folder)
