"""Starts an engine on the newest checkpoint that loads."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from replaysvc.checkpoints import migration, reading
from replaysvc.checkpoints.reading import CHUNKS, DONE, Checkpoint
from replaysvc.checkpoints.records import DamagedCheckpoint
from replaysvc.checkpoints.store import DataDirectory
from replaysvc.config.memory import format_bytes
from replaysvc.config.model import Config
from replaysvc.errors import ReplayError, SpecError
from replaysvc.server import logs, resources
from replaysvc.server.engine_handle import Engine, EngineRefused
from replaysvc.server.install import runtime
from replaysvc.server.saving import report_migration
from replaysvc.server.settings import Settings

_PROGRESS_SECONDS = 3.0


@dataclasses.dataclass(frozen=True)
class Restored:
    """An engine whose port is still closed, and what it has loaded."""

    engine: Engine
    checkpoint: Checkpoint | None = None
    is_seed: bool = False
    discarded: frozenset[str] = frozenset()


class Restorer:
    def __init__(
        self,
        config: Config,
        settings: Settings,
        store: DataDirectory,
        port: int,
        check_for_stop: Callable[[], None],
    ) -> None:
        self._config = config
        self._settings = settings
        self._store = store
        self._port = port
        self._check_for_stop = check_for_stop
        self._last_progress = time.monotonic()

    def restore(self) -> Restored:
        self._store.clear_scratch()
        damaged: list[Path] = []
        for path in self._store.generations():
            try:
                restored = self._load(Checkpoint(path, self._log_read_progress))
            except DamagedCheckpoint as error:
                logs.error("damaged", f"{path.name} is damaged: {error}", path=str(path))
                damaged.append(path)
                continue
            # Set aside only once another has loaded, so that a retry cannot start empty.
            for each in damaged:
                aside = self._store.set_aside(each)
                logs.warning("set_aside", f"{each.name} is set aside as {aside.name}")
            return restored
        if damaged := damaged or self._store.damaged():
            raise ReplayError(
                f"no checkpoint in {self._store.path} can be loaded "
                f"({', '.join(path.name for path in damaged)}): restore a backup, or move them "
                "out of the directory to start empty"
            )
        if seed := self._find_seed():
            return dataclasses.replace(self._load(seed), is_seed=True)
        return Restored(self._start_engine(None))

    def _find_seed(self) -> Checkpoint | None:
        if self._settings.seed_from:
            return reading.find_checkpoint(
                Path(self._settings.seed_from).absolute(), self._log_read_progress
            )
        # A directory that stock Reverb has used, or a checkpoint itself, is not an empty one.
        with contextlib.suppress(SpecError):
            return reading.find_checkpoint(self._store.path, self._log_read_progress)
        return None

    def _load(self, checkpoint: Checkpoint) -> Restored:
        began = self._last_progress = time.monotonic()
        logs.info("restoring", f"restoring {checkpoint.path}", path=str(checkpoint.path))
        manifest = checkpoint.manifest
        checkpoint.verify()
        discarded = self._tables_to_discard(checkpoint)
        with contextlib.ExitStack() as stack:
            if manifest and manifest.config == self._config:
                # Holds only links. It is not in the data directory, whose disk may be full.
                Path(tempfile.gettempdir()).mkdir(0o700, parents=True, exist_ok=True)
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="replaysvc-")))
                sizes = [table.size for table in manifest.tables.values()]
                linked: tuple[str, ...] = reading.DATA_FILES
            else:
                folder = stack.enter_context(self._store.workspace("restore"))
                migrated = migration.migrate(checkpoint, folder, self._config, discarded)
                report_migration(migrated)
                resources.return_freed_memory()
                sizes = [table.counts.size for table in migrated.values()]
                linked = (CHUNKS,)
            for name in linked:
                (folder / name).symlink_to(checkpoint.path / name)
            (folder / DONE).touch()
            try:
                engine = self._start_engine(folder)
            except EngineRefused as error:
                raise DamagedCheckpoint(checkpoint.path, f"does not load: {error}") from None
        logs.info(
            "restored",
            f"restored {sum(sizes):,} items, saved at {logs.timestamp(checkpoint.taken_at)}, "
            f"in {time.monotonic() - began:.1f} s",
            items=sum(sizes),
        )
        return Restored(engine, checkpoint, discarded=discarded)

    def _tables_to_discard(self, checkpoint: Checkpoint) -> frozenset[str]:
        changes = checkpoint.changes_to(self._config)
        breaking = [change for change in changes if change.breaks_stored_data]
        refused = [each for each in breaking if each.table not in self._settings.allow_discard]
        if refused:
            tables = dict.fromkeys(change.table for change in refused)
            flags = " ".join(f"--allow-discard {shlex.quote(table)}" for table in tables)
            raise SpecError(
                f"the configuration does not fit the data in {checkpoint.path}:\n"
                + "".join(f"  {change}\n" for change in refused)
                + f"Undo the change, or give up those tables' items with: {flags}"
            )
        for change in changes:
            logs.info("changed", f"since the checkpoint, {change}", table=change.table)
        discarded = frozenset(change.table for change in breaking)
        for table in sorted(discarded):
            logs.warning("discarded", f"the stored items of {table!r} are discarded", table=table)
        return discarded

    def _start_engine(self, folder: Path | None) -> Engine:
        # Found again for each engine, as the user's cache may have been cleaned meanwhile.
        engine = Engine(runtime.find_or_install(logs.installing), self._store.scratch)

        def log_progress() -> None:
            if self._progress_is_due() and folder:
                memory = format_bytes(resources.resident_bytes(engine.pid))
                logs.info("progress", f"loading: {engine.chunks_read:,} chunks, {memory} in memory")

        try:
            loopback = self._settings.listen == "loopback"
            engine.load(self._config, self._port, loopback, folder, log_progress)
        except BaseException:
            engine.close()
            raise
        return engine

    def _log_read_progress(self, path: Path, done: float) -> None:
        if self._progress_is_due():
            logs.info("progress", f"checking {path.name}: {done:.0%}")

    def _progress_is_due(self) -> bool:
        self._check_for_stop()
        if time.monotonic() - self._last_progress < _PROGRESS_SECONDS:
            return False
        self._last_progress = time.monotonic()
        return True
