"""The server's step tables: takes entries from their queue, and publishes their counts."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import json
import threading
import time
from collections.abc import Callable, Collection

from replaysvc.checkpoints import journal, log_files, step_segments
from replaysvc.checkpoints.data_directory import DataDirectory
from replaysvc.checkpoints.migration import balanced_samples
from replaysvc.checkpoints.reading import Checkpoint
from replaysvc.checkpoints.spool import Spool
from replaysvc.config.model import Config
from replaysvc.server import events
from replaysvc.server.engine_handle import Engine
from replaysvc.server.settings import Settings
from replaysvc.server.storage.draining import IDLE_SECONDS, Inbox, draining
from replaysvc.server.storage.followers import Followers
from replaysvc.server.storage.step_log import StepLog
from replaysvc.server.watching.state import ServerState
from replaysvc.steps.disk import FileProgress
from replaysvc.steps.encoding import MalformedBlock
from replaysvc.steps.log_records import Record
from replaysvc.steps.records import write_file
from replaysvc.wire.actors import MISSING_SECONDS
from replaysvc.wire.generated.steps_pb2 import LogState
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Call

_COMMIT_BYTES = 8 << 20
_KEPT_REFUSALS = 64


class StepLogs:
    """The step tables' logs. They outlast engines, so they are restored only at the first start."""

    def __init__(
        self, config: Config, settings: Settings, store: DataDirectory, state: ServerState
    ) -> None:
        self._config, self._store, self._state = config, store, state
        self._folder = store.path / journal.FOLDER if settings.data_dir else None
        self.tables = {
            name: StepLog(name, config, self._folder, settings.has_journal)
            for name, table in config.tables.items()
            if table.steps
        }
        self.followers = Followers(self.tables, self._publish)
        self._losses: list[str] | None = None  # None until the logs are restored
        self._refusals: collections.deque[LogState.Refusal] = collections.deque(
            maxlen=_KEPT_REFUSALS
        )
        self._synced, self._error = 0, ""
        self._publishing = threading.Lock()
        self._call: Call | None = None

    def restore(
        self, source: Checkpoint | None, discarded: Collection[str], progress: FileProgress
    ) -> list[str]:
        """Loads each table's log, on the first call only. Until an engine has served, it returns
        why any steps are missing.
        """
        if self._losses is not None:
            return self._losses
        losses, saved = [], dict(source.logs) if source else {}
        manifest = source.manifest if source else None
        old = step_segments.segment_tables(manifest.config) if manifest else {}
        for name, log in self.tables.items():
            if name in discarded:
                log.clear(is_for_followers=False)
                log.write()
                continue
            if source and name in old and name not in saved:
                saved |= self._migrated(source, name)
            if name in saved:
                log.restore(saved[name], progress)
                losses += saved[name].losses
        for name in {*discarded} - {*self.tables}:
            for path in log_files.files_in(self._folder, name) if self._folder else ():
                path.unlink()
        self._losses = losses
        return losses

    def serving(self, engine: Engine) -> contextlib.AbstractContextManager[None]:
        self._losses = []
        if not self.tables:
            return contextlib.nullcontext()
        self._synced, self._call = 0, None
        return draining(engine, messages.STEPS_TABLE, self._keep_committing, self.followers.serve)

    def _migrated(self, source: Checkpoint, name: str) -> dict[str, log_files.SavedLog]:
        """Rewrites the segments of release 0.2 as one log file, to be restored like any other."""
        assert source.manifest
        events.info("migrating", f"rewriting the step table {name!r} as a log", table=name)
        config = source.manifest.config
        head = log_files.Head(
            table=name,
            declaration=config.without_retired_keys().to_document(),
            log=self.tables[name].written.extent.log,
        )
        folder = self._store.scratch / "migrated"
        folder.mkdir(exist_ok=True)
        with contextlib.closing(Spool(source, [name], folder)) as spool:
            records = (
                record.pack() for record in step_segments.as_log(spool, name, config.tables[name])
            )
            path = folder / log_files.file_name(name, 1)
            write_file(
                path, log_files.FORMAT, itertools.chain([head.model_dump_json().encode()], records)
            )
        migrated = log_files.open_logs([path])
        log = migrated[name]
        if log.table.limiter.has_ratio:  # the old counts were in segments
            steps = sum(record.header.steps for _, record, _ in log.records())
            log.samples = balanced_samples(log.table.limiter, steps, steps)
        return migrated

    def _keep_committing(self, inbox: Inbox) -> None:
        self._call = Call(inbox.channel, "InsertStream")
        self._publish()
        looked_at = time.monotonic()
        while not inbox.stop.is_set():
            entries = inbox.take(_COMMIT_BYTES)
            for entry in entries:
                self._persist(inbox, functools.partial(self._take, entry))
            if is_due := (seconds := time.monotonic() - looked_at) >= 1:
                looked_at += seconds
                for log in self.tables.values():
                    log.close_missing_writers(
                        min(seconds, 2), MISSING_SECONDS, self._state.adders.living()
                    )
            for log in self.tables.values():
                self._persist(inbox, log.write)
            self._synced += len(entries)
            if entries or is_due:
                self.followers.wake()
                self._publish()

    def _take(self, entry: bytes) -> None:
        line, writer = entry.find(b"\n"), 0
        try:
            record = Record.parse(memoryview(entry)[line + 1 :])
            writer = record.header.writer
            for name in _table_names(entry[: max(0, line)], self.tables):
                self.tables[name].take(record)
        except MalformedBlock as error:
            cause = f"a record is malformed: {error}"
            if all(refusal.writer != writer for refusal in self._refusals):
                events.error("record_refused", cause)
                self._refusals.append(LogState.Refusal(writer=writer, cause=cause))

    def _persist(self, inbox: Inbox, write: Callable[[], None]) -> None:
        """Repeats a write until the disk takes it. Meanwhile writers wait."""
        while True:
            try:
                write()
                return self._note_error("")
            except OSError as error:
                self._note_error(events.printable(error.strerror or str(error)))
                if inbox.stop.wait(IDLE_SECONDS):
                    raise

    def _note_error(self, problem: str) -> None:
        if problem == self._error:
            return
        if problem:
            events.error(
                "journal_failed", f"steps cannot be written, so writers must wait: {problem}"
            )
        else:
            events.info("journal_resumed", "steps are written again")
        with self._state.edit() as status:
            self._error = status.log_error = problem
        self._publish()

    def _publish(self) -> None:
        with self._publishing:
            # `synced` is read first, so that the counts cover at least as much.
            state = LogState(synced=self._synced, error=self._error, refusals=self._refusals.copy())
            for name in self.tables:
                state.tables[name].CopyFrom(self.followers.counts(name))
            if self._call:
                self._call.ask(
                    messages.message_request(messages.LOG_STATE_TABLE, state.SerializeToString())
                )


def _table_names(line: bytes, tables: Collection[str]) -> list[str]:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if {*(names := json.loads(line))} <= {*tables}:
            return list(names)
    raise MalformedBlock("it does not name step tables of this server")
