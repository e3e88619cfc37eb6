"""Drains the journal's queue to the disk, and tells clients how far it has synced."""

from __future__ import annotations

import contextlib
import math
import threading
import time

from replaysvc.checkpoints import journal as files
from replaysvc.checkpoints.data_directory import DataDirectory
from replaysvc.config.model import Config
from replaysvc.notifier import Notifier
from replaysvc.server import events
from replaysvc.server.engine_handle import Engine
from replaysvc.server.settings import Settings
from replaysvc.server.storage.draining import IDLE_SECONDS, Inbox, draining
from replaysvc.server.watching.state import ServerState
from replaysvc.steps.records import RecordWriter
from replaysvc.wire.control import journal
from replaysvc.wire.generated.journal_pb2 import JournalCommit
from replaysvc.wire.generated.reverb_pb2 import ServerInfoResponse
from replaysvc.wire.reserved import item_tables
from replaysvc.wire.rpc.channel import Channel
from replaysvc.wire.rpc.messages import JOURNAL_TABLE

_COMMIT_BYTES = 4 << 20
# Writers wait once the journal since the newest checkpoint is this many times its limit.
_FULL = 2
_REPORT_SECONDS = 0.25


class Journal:
    """Owns the newest segment, from one engine to the next."""

    def __init__(
        self, config: Config, settings: Settings, store: DataDirectory, state: ServerState
    ) -> None:
        self._config, self._folder, self._state = config, store.path, state
        self._limit = int(settings.journal_limit * (1 << 20))
        # Guards the segment, and is held while that is written.
        self._lock = threading.Lock()
        self._segment: RecordWriter | None = None
        self._follows = 0
        # Bytes written: in all, when the last save began, and when the last good one did.
        self._written = self._written_at_start = self._written_at_save = 0
        self._has_saved = Notifier()
        self._syncs, self._sync_seconds, self._error = 0, 0.0, ""
        self._waiting_since = self._reported_at = math.inf
        self._publish()

    @property
    def wants_save(self) -> bool:
        return self._written - self._written_at_save >= self._limit

    def begin_run(self, taken_at: float) -> None:
        """Starts a segment for a new engine, which has loaded the checkpoint of `taken_at`."""
        self._close_segment()
        earlier = files.segments(self._folder, taken_at)
        self._follows = earlier[-1].follows if earlier else files.stamp(taken_at)
        self._written_at_save = self._written - files.bytes_since(self._folder, taken_at)
        self._waiting_since = math.inf
        self._try_writing(None)

    def start_segment(self, taken_at: float) -> None:
        """Called just before a checkpoint is taken, so that it covers all earlier segments."""
        with self._lock:
            size = self._segment.size if self._segment else 0
            # If no new segment can be made, it is tried again for the next commit.
            self._close_segment()
            self._follows, self._written_at_start = files.stamp(taken_at), self._written
            self._segment = files.start_segment(self._folder, self._follows, self._config, size)

    def note_saved(self) -> None:
        self._written_at_save = self._written_at_start
        self._has_saved.notify()

    def report(self) -> None:
        """Keeps the status up to date, even while a write hangs. Call it often."""
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._publish()

    def draining(self, engine: Engine) -> contextlib.AbstractContextManager[None]:
        return draining(engine, JOURNAL_TABLE, self._keep_committing)

    def _keep_committing(self, inbox: Inbox) -> None:
        channel, stop = inbox.channel, inbox.stop
        position, noted, counter = 0, None, _Counter(self._config, channel)
        while not stop.is_set():
            has_room = self._has_saved.wait_for(lambda: self._room > 0, IDLE_SECONDS)
            entries = inbox.take(min(self._room, _COMMIT_BYTES)) if has_room else []
            self._waiting_since = time.monotonic()
            commit = JournalCommit(position=position, time=time.time())
            commit.entries.extend(self._applied(channel, entry) for entry in entries)
            del entries
            counter.count_into(commit)
            counts = {name: (each.inserts, each.reads) for name, each in commit.tables.items()}
            if commit.entries or counts != noted:
                while not self._try_writing(commit):
                    if stop.wait(IDLE_SECONDS):
                        return
            if count := len(commit.entries):
                journal.confirm(channel, count)
            position, noted, self._waiting_since = position + count, counts, math.inf

    @property
    def _room(self) -> int:
        return _FULL * self._limit - (self._written - self._written_at_save)

    def _applied(self, channel: Channel, packed: bytes) -> bytes:
        """Carries out a deletion or a clear, so that the tables and the journal agree on when."""
        entry = journal.unpack(packed)
        if entry is None:
            return b""
        if entry.HasField("clear") and entry.clear.table in item_tables(self._config):
            channel.call("Reset", entry.clear.SerializeToString(), None)
        elif entry.HasField("delete") and entry.delete.table in item_tables(self._config):
            channel.call("MutatePriorities", entry.delete.SerializeToString(), None)
        return packed

    def _try_writing(self, commit: JournalCommit | None) -> bool:
        began = time.monotonic()
        try:
            with self._lock:
                segment = self._segment = self._segment or files.start_segment(
                    self._folder, self._follows, self._config, 0
                )
                if commit:
                    before = segment.size
                    segment.append(commit.SerializeToString())
                    self._written += segment.size - before
                    self._syncs, self._sync_seconds = self._syncs + 1, time.monotonic() - began
        except OSError as error:
            problem = events.printable(error.strerror or str(error))
            if problem != self._error:
                message = f"the journal cannot be written, so writers must wait: {problem}"
                events.error("journal_failed", message)
            self._error = problem
            return False
        if self._error:
            events.info("journal_resumed", "the journal is written again")
        self._error = ""
        return True

    def _close_segment(self) -> None:
        if self._segment:
            self._segment.close()
        self._segment = None

    def _publish(self) -> None:
        self._reported_at, size = time.monotonic(), 0
        with contextlib.suppress(OSError):
            size = files.bytes_since(self._folder)
        with self._state.edit(announce=False) as status:
            own, was = status.journal, (status.journal.error, status.journal.is_full)
            own.is_full = self._room <= 0
            own.bytes, own.max_bytes, own.error = size, self._limit, self._error
            own.lag_seconds = max(0.0, self._reported_at - self._waiting_since)
            own.syncs, own.last_sync_seconds = self._syncs, self._sync_seconds
        if was != (own.error, own.is_full):
            self._state.changed.set()


class _Counter:
    """Counts one engine's inserts, and what has been read of its queues."""

    def __init__(self, config: Config, channel: Channel) -> None:
        self._tables, self._channel = config.tables, channel
        # Reads are journaled late, since an item just read may not have reached the journal yet.
        self._reads: dict[str, int] = {}
        self._next_reads: dict[str, int] = {}
        self._next_at = -math.inf

    def count_into(self, commit: JournalCommit) -> None:
        info = ServerInfoResponse.FromString(self._channel.call("ServerInfo", b"", None))
        reads = {}
        for table in info.table_info:
            if table.name in self._tables:
                counts, limiter = commit.tables[table.name], table.rate_limiter_info
                counts.size, counts.inserts = table.current_size, limiter.insert_stats.completed
                if self._tables[table.name].queue:
                    reads[table.name] = limiter.sample_stats.completed
        if time.monotonic() >= self._next_at:
            self._reads, self._next_reads = self._next_reads or reads, reads
            self._next_at = time.monotonic() + IDLE_SECONDS
        for name, count in reads.items():
            commit.tables[name].reads = min(count, self._reads[name])  # a clear resets the count
