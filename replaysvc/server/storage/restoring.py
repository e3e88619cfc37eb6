"""Starts an engine on the newest checkpoint that loads, and the journal after it."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import time
from collections.abc import Callable
from pathlib import Path

from replaysvc.checkpoints import reading, recovery
from replaysvc.checkpoints.data_directory import DataDirectory
from replaysvc.checkpoints.manifest import Manifest
from replaysvc.checkpoints.migration import migrate
from replaysvc.checkpoints.reading import DONE, Checkpoint
from replaysvc.checkpoints.recovery import Recovery
from replaysvc.config.memory import format_bytes
from replaysvc.config.model import Config
from replaysvc.errors import ReplayError, SpecError
from replaysvc.progress import PROGRESS_SECONDS
from replaysvc.server import events, resources
from replaysvc.server.engine_handle import Engine, EngineRefused
from replaysvc.server.install import runtime
from replaysvc.server.settings import Settings
from replaysvc.server.storage.saving import report_migration
from replaysvc.server.storage.step_tables import StepLogs
from replaysvc.steps.disk import DamagedFile, exists
from replaysvc.wire.reserved import item_tables, stored_tables


@dataclasses.dataclass(frozen=True)
class Restored:
    """An engine whose port is still closed, and what it has loaded."""

    engine: Engine
    checkpoint: Checkpoint | None = None
    is_seed: bool = False
    discarded: frozenset[str] = frozenset()
    # The checkpoint's manifest, brought up to date by the journal.
    manifest: Manifest | None = None
    # Whether the journal was there, what it has lost, and whether it added to the checkpoint.
    found_journal: bool = False
    journal_losses: tuple[str, ...] = ()
    used_journal: bool = False
    unjournaled_items: int = 0

    @property
    def own_taken_at(self) -> float:
        """When the checkpoint was taken, if it is of this data directory; otherwise 0."""
        return self.checkpoint.taken_at if self.checkpoint and not self.is_seed else 0.0


class Restorer:
    def __init__(
        self,
        config: Config,
        settings: Settings,
        store: DataDirectory,
        step_logs: StepLogs,
        port: int,
        check_for_stop: Callable[[], None],
    ) -> None:
        self._config = config
        self._settings = settings
        self._store = store
        self._step_logs = step_logs
        self._port = port
        self._check_for_stop = check_for_stop
        self._last_progress = time.monotonic()

    def restore(self) -> Restored:
        self._store.clear_scratch()
        damaged: list[Path] = []
        for path in self._store.generations():
            try:
                restored = self._recover(Checkpoint(path, self._log_read_progress))
            except DamagedFile as error:
                events.error("damaged", f"{path.name} is damaged: {error}", path=str(path))
                damaged.append(path)
                continue
            # Set aside only once another has loaded, so that a retry cannot start empty.
            for each in damaged:
                aside = self._store.set_aside(each)
                events.warning("set_aside", f"{each.name} is set aside as {aside.name}")
            return restored
        if damaged := damaged or self._store.damaged():
            raise ReplayError(
                f"no checkpoint in {self._store.path} can be loaded "
                f"({', '.join(path.name for path in damaged)}): restore a backup, or move them "
                "and journal/ out of the directory to start empty"
            )
        with contextlib.ExitStack() as stack:
            seed = self._find_seed(stack)
            return self._recover(seed, is_seed=seed is not None)

    def _find_seed(self, stack: contextlib.ExitStack) -> Checkpoint | None:
        if self._settings.seed_from:
            path = Path(self._settings.seed_from).absolute()
            seed, losses = recovery.open_newest(path, stack, self._log_read_progress)
            _report(losses)
            return seed
        # A directory that stock Reverb has used, or a checkpoint itself, is not an empty one.
        if found := reading.newest_checkpoint(self._store.path, self._log_read_progress):
            found.verify()
        return found

    def _recover(self, base: Checkpoint | None, is_seed: bool = False) -> Restored:
        """Starts an engine on `base` and the journal after it."""
        began = self._last_progress = time.monotonic()
        if base:
            events.info("restoring", f"restoring {base.path}", path=str(base.path))
        if base and not is_seed:
            base.verify()
        since = base.taken_at if base and not is_seed else 0.0
        with contextlib.ExitStack() as stack:
            journal = Recovery(self._store.path, base, since, stack, self._log_read_progress)
            source = journal.checkpoint()
            discarded, size = frozenset[str](), 0
            if source:
                discarded = self._tables_to_discard(source, is_seed and source is base)
            log_losses = self._step_logs.restore(source, discarded, self._log_read_progress)
            losses = journal.losses + log_losses
            if source:
                engine, size = self._load(source, discarded)
            else:
                engine = self._start_engine(None)
        _report(losses)
        size += sum(log.counts().size for log in self._step_logs.tables.values())
        if source:
            events.info(
                "restored",
                f"restored {size:,} items, saved at {events.timestamp(source.taken_at)}"
                + ("" if source is base else f" with {journal.entry_count:,} journal entries")
                + f", in {time.monotonic() - began:.1f} s",
                items=size,
                seconds=time.monotonic() - began,
            )
        manifest = source.manifest if source else None
        return Restored(
            engine,
            base,
            is_seed,
            discarded,
            manifest=manifest,
            found_journal=bool(journal.readers),
            journal_losses=tuple(losses),
            used_journal=source is not base,
            unjournaled_items=journal.unjournaled_items(manifest),
        )

    def _load(self, checkpoint: Checkpoint, discarded: frozenset[str]) -> tuple[Engine, int]:
        """Starts an engine on the checkpoint. Returns the engine and its number of items."""
        manifest = checkpoint.manifest
        is_loadable = checkpoint.has_files and exists(checkpoint.path / DONE)
        with contextlib.ExitStack() as stack:
            if not stored_tables(self._config):
                return self._start_engine(None), 0
            if is_loadable and manifest and manifest.config == self._config:
                folder = checkpoint.path
                counts = [manifest.tables[x] for x in item_tables(self._config)]
            else:
                try:
                    folder = stack.enter_context(self._store.workspace("restore"))
                    migrated = migrate(checkpoint, folder, self._config, discarded, to_keep=False)
                except OSError as error:
                    raise ReplayError(
                        f"cannot prepare {checkpoint.path} for loading, in {self._store.scratch}: "
                        f"{error.strerror}. Nothing is lost: make room, and start again"
                    ) from None
                report_migration(migrated)
                counts = [table.counts for table in migrated.values()]
            resources.return_freed_memory()
            size = sum(table.size for table in counts)
            try:
                return self._start_engine(folder, size), size
            except EngineRefused as error:
                # Its content has been verified, so an older checkpoint would be no remedy.
                raise ReplayError(f"{checkpoint.path} is whole, but not loaded: {error}") from None

    def _tables_to_discard(self, checkpoint: Checkpoint, is_seed: bool) -> frozenset[str]:
        changes = checkpoint.changes_to(self._config)
        # A seed stays as it is, so leaving out a table that is not declared here loses nothing.
        left_out = {each.table for each in changes if is_seed} - set(self._config.tables)
        if left_out and {*checkpoint.tables(), *checkpoint.logs}.isdisjoint(self._config.tables):
            left_out = set()  # a seed of which nothing is used is more likely a mistake
        changes = [change for change in changes if change.table not in left_out]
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
        for table in sorted(left_out):
            message = f"the seed's table {table!r} is left out, as it is not declared here"
            events.info("left_out", message, table=table)
        for change in changes:
            events.info("changed", f"since the checkpoint, {change}", table=change.table)
        discarded = frozenset(change.table for change in breaking)
        for table in sorted(discarded):
            events.warning("discarded", f"the stored items of {table!r} are discarded", table=table)
        return discarded | left_out

    def _start_engine(self, folder: Path | None, size: int = 0) -> Engine:
        # Found again for each engine, as the user's cache may have been cleaned meanwhile.
        engine = Engine(runtime.find_or_install(events.installing), self._store.scratch)

        def log_progress() -> None:
            if self._progress_is_due() and folder:
                memory = format_bytes(resources.resident_bytes(engine.pid))
                events.info(
                    "progress", f"loading: {engine.chunks_read:,} chunks, {memory} in memory"
                )

        try:
            engine.load(self._config, self._port, self._settings, folder, log_progress)
            # Reverb takes some I/O errors for a missing file, and then starts with empty tables.
            if engine.items_loaded < size:
                raise EngineRefused(f"the engine read {engine.items_loaded:,} of {size:,} items")
        except BaseException:
            engine.close()
            raise
        return engine

    def _log_read_progress(self, path: Path, done: float) -> None:
        if self._progress_is_due():
            events.info("progress", f"checking {path.name}: {done:.0%}")

    def _progress_is_due(self) -> bool:
        self._check_for_stop()
        if time.monotonic() - self._last_progress < PROGRESS_SECONDS:
            return False
        self._last_progress = time.monotonic()
        return True


def _report(losses: list[str]) -> None:
    for loss in losses:
        events.error("journal_loss", loss)
