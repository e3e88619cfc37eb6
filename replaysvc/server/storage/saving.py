"""Has the engine write a checkpoint, verifies it and publishes it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import shutil
import time
from pathlib import Path

from replaysvc.checkpoints import migration
from replaysvc.checkpoints.data_directory import DataDirectory
from replaysvc.checkpoints.manifest import FileDigest, Manifest, TableCounts
from replaysvc.checkpoints.reading import DATA_FILES, DONE, MANIFEST, Checkpoint
from replaysvc.config.memory import format_bytes
from replaysvc.config.model import Config
from replaysvc.errors import ReplayError
from replaysvc.server import events, resources
from replaysvc.server.engine_handle import Engine, EngineDied, EngineRefused
from replaysvc.server.settings import Settings
from replaysvc.server.storage.journal import Journal
from replaysvc.server.storage.step_tables import StepLogs
from replaysvc.server.watching.state import ServerState
from replaysvc.steps.disk import DamagedFile

# A stock client's save can delete ours while both are being written.
_ATTEMPTS = 3


class SaveFailed(ReplayError):
    """No checkpoint was published. The earlier ones are as they were."""


class SaveAbandoned(Exception):
    """The checkpoint was not wanted any more."""


class Saver:
    def __init__(
        self,
        config: Config,
        settings: Settings,
        store: DataDirectory,
        step_logs: StepLogs,
        state: ServerState,
    ) -> None:
        self._step_logs = step_logs
        self._config = config
        self._settings = settings
        self._store = store
        self._state = state
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._is_abandoned = False

    def start(
        self, engine: Engine, journal: Journal | None, reason: str
    ) -> concurrent.futures.Future[Path]:
        """`save`, on another thread."""
        return self._thread.submit(self.save, engine, journal, reason)

    def abandon(self, save: concurrent.futures.Future[Path]) -> None:
        """Cuts a save's verification short, and returns once it has ended."""
        self._is_abandoned = True
        concurrent.futures.wait([save])
        self._is_abandoned = False

    def save(self, engine: Engine, journal: Journal | None, reason: str) -> Path:
        """Saves a checkpoint, prunes old ones, and returns the new generation's path."""
        began, taken_at = time.monotonic(), time.time()
        self._update_status(saving_since=taken_at)
        try:
            if journal:
                journal.start_segment(taken_at)
            path, manifest = self._save_with_retries(engine, taken_at)
        except (ReplayError, OSError) as error:
            problem = events.printable(str(error))
            failures = self._state.read().checkpoints.failures + 1
            self._update_status(failures=failures, last_error=problem)
            events.error("checkpoint_failed", f"the checkpoint failed: {problem}", reason=reason)
            if isinstance(error, EngineDied):
                raise
            raise SaveFailed(f"the checkpoint failed: {problem}") from None
        finally:
            self._update_status(saving_since=0)
            resources.return_freed_memory()
        seconds = time.monotonic() - began
        self._update_status(saved=self._state.read().checkpoints.saved + 1, last_error="")
        self._update_status(last_seconds=seconds)
        self.note_newest(path, manifest)
        items = sum(table.size for table in manifest.tables.values())
        events.info(
            "checkpoint",
            f"saved {items:,} items ({format_bytes(manifest.total_bytes)}) to {path} "
            f"in {seconds:.1f} s, {reason}",
            path=str(path),
            items=items,
            seconds=seconds,
        )
        try:
            self._store.prune(self._settings.keep_checkpoints)
        except (ReplayError, OSError) as error:
            events.warning("prune_failed", f"cannot remove an old checkpoint: {error}")
        if journal:
            journal.note_saved()
        return path

    def note_newest(self, path: Path, manifest: Manifest) -> None:
        self._update_status(
            last_taken_at=manifest.taken_at,
            last_bytes=manifest.total_bytes,
            last_path=events.printable(str(path)),
        )

    def _update_status(self, **fields: object) -> None:
        if self._settings.data_dir:
            with self._state.edit() as status:
                for name, value in fields.items():
                    setattr(status.checkpoints, name, value)

    def _save_with_retries(self, engine: Engine, taken_at: float) -> tuple[Path, Manifest]:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(EngineRefused, DamagedFile):
                return self._save_once(engine, taken_at)
        return self._save_once(engine, taken_at)

    def _save_once(self, engine: Engine, taken_at: float) -> tuple[Path, Manifest]:
        with self._store.workspace("written") as written, self._store.workspace("next") as folder:
            self._snapshot(engine, written)
            migrated = migration.migrate(Checkpoint(written, self._go_on), folder, self._config)
            counts = {name: table.counts for name, table in migrated.items()}
            log_files: dict[str, int] = {}
            for name, log in self._step_logs.tables.items():
                own, files = log.save(folder)
                counts[name] = TableCounts(size=own.size, inserts=own.inserts, samples=own.samples)
                log_files |= files
            status = self._state.read()
            loss = status.last_loss
            manifest = Manifest(
                taken_at=taken_at,
                tables={name: counts[name] for name in self._config.tables},
                logs=log_files,
                files={name: FileDigest.of(folder / name, self._go_on) for name in DATA_FILES},
                declaration=self._config.to_document(),
                max_priorities=dict(status.max_priorities),
                last_loss=(loss.after, loss.until) if loss.until else None,
                losses=[(each.after, each.until) for each in status.losses],
                recoveries=[(x.until, x.unjournaled_items) for x in status.losses if x.recovered],
            )
            manifest.write(folder / MANIFEST)
            path = self._store.publish(folder)
        report_migration(migrated)
        if any(table.infinite_priorities for table in migrated.values()):
            engine.fault = engine.fault or "a table holds an infinite priority"
        return path, manifest

    def _go_on(self, *_: object) -> None:
        if self._is_abandoned:
            raise SaveAbandoned

    def _snapshot(self, engine: Engine, target: Path) -> None:
        """Moves a checkpoint that was begun after this call to `target`."""
        earlier = set(engine.saves.glob("*"))
        watchdog = self.watchdog(engine)
        self._state.engine_is_saving = True
        try:
            engine.command("save", watchdog)
            # Reverb keeps only the save that began last. If that is a stock client's, it will do.
            while later := set(engine.saves.glob("*")) - earlier:
                for path in filter(is_finished, later):
                    with contextlib.suppress(FileNotFoundError):
                        path.rename(target)
                        return
                if watchdog.stalled_seconds() > 5:
                    break
                time.sleep(0.002)
            raise EngineRefused("a stock client's checkpoint() kept deleting it")
        finally:
            self._state.engine_is_saving = False
            shutil.rmtree(engine.saves, ignore_errors=True)

    def watchdog(self, engine: Engine) -> StallWatchdog:
        return StallWatchdog(engine, self._settings.hang_timeout)


class StallWatchdog:
    """Called while waiting for the engine. Kills one whose files have stopped growing."""

    def __init__(self, engine: Engine, timeout: float) -> None:
        self._engine = engine
        self._timeout = timeout
        self._written = 0
        self._stalled = 0.0
        self._checked_at = time.monotonic()

    def __call__(self) -> None:
        if self.stalled_seconds() > self._timeout:
            self._engine.kill(f"made no progress for {self._timeout:g} s and was killed")

    def stalled_seconds(self) -> float:
        now, written = time.monotonic(), -1
        with contextlib.suppress(OSError):
            written = sum(path.stat().st_size for path in self._engine.saves.glob("*/*"))
        # Capped, so that waking a suspended machine does not count against the engine.
        elapsed = min(now - self._checked_at, 1)
        self._stalled = self._stalled + elapsed if written == self._written else 0
        self._written, self._checked_at = written, now
        return self._stalled


def is_finished(save: Path) -> bool:
    return (save / DONE).exists()


def report_migration(migrated: dict[str, migration.Migrated]) -> None:
    for name, table in migrated.items():
        if table.mended_priorities:
            events.warning(
                "priorities_mended",
                f"table {name!r} held {table.mended_priorities:,} priorities that were NaN, "
                "negative or infinite: each now has the table's largest valid one",
                table=name,
            )
        if table.removed:
            events.warning(
                "items_removed",
                f"table {name!r}: {table.removed:,} items were beyond its max_size or "
                "max_times_sampled, and are removed",
                table=name,
            )
