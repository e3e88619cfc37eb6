"""Learns when the blocks that a server has taken from a writer are on its disk."""

from __future__ import annotations

import abc
import collections
import contextlib
import secrets
import threading
import time
from collections.abc import Callable

from replaysvc.errors import ReplayError
from replaysvc.notifier import Notifier
from replaysvc.wire.control import journal, step_log
from replaysvc.wire.generated.journal_pb2 import JournalEntry
from replaysvc.wire.generated.steps_pb2 import LogState
from replaysvc.wire.inflight import EncodedBlock, InFlight
from replaysvc.wire.rpc.messages import JOURNAL_TABLE, PART_BYTES, cut_into_parts
from replaysvc.wire.rpc.retry import POLL_SECONDS, REFRESH_SECONDS, WaitReason
from replaysvc.wire.rpc.server_info import fetch_insert_counts
from replaysvc.wire.rpc.stream import Stream

# Takes the newest block that is now safe, if there is a new one, and the state of the step logs.
OnSynced = Callable[[EncodedBlock | None, LogState | None], None]

_ENTRY_BYTES, _ENTRY_ITEMS = 16 << 20, 8192
# A step writer keeps blocks until they are synced, so above this many bytes it asks at once.
_KEPT_BYTES = 8 << 20


class Syncer(abc.ABC):
    """Waits for syncs on a thread that lasts as long as one stream, batching unless urgent."""

    gather_seconds: float

    def __init__(
        self, stream: Stream, writer_id: int, in_flight: InFlight, on_synced: OnSynced
    ) -> None:
        self.is_syncing = False
        self.wait_reason: WaitReason | None = None  # why the sync is taking long, if it is
        self._stream, self._writer_id = stream, writer_id
        self._in_flight, self._on_synced = in_flight, on_synced
        self._has_work, self._became_urgent = Notifier(), Notifier()

    def start(self) -> None:
        threading.Thread(target=self._run, name="replaysvc-sync", daemon=True).start()

    def wake(self) -> None:
        """Wakes the thread. Call it when the server has taken a block."""
        self._has_work.notify()
        if self._is_urgent():
            self._became_urgent.notify()

    @abc.abstractmethod
    def request_sync(self) -> None:
        """Makes the next sync urgent, because a caller is waiting for it."""

    @abc.abstractmethod
    def _is_urgent(self) -> bool: ...

    @abc.abstractmethod
    def _sync(self) -> None: ...

    def _is_wanted(self) -> bool:
        return bool(self._in_flight.unsynced)

    def _explain(self, reason: WaitReason | None) -> None:
        self.wait_reason = reason

    def _report(self, newest: EncodedBlock | None, state: LogState | None) -> None:
        self.wait_reason = None
        if not self._stream.is_closed:  # once it is closed, the writer may be resending them
            self._on_synced(newest, state)

    def _run(self) -> None:
        # Once the stream is closed, the writer connects again, and starts another thread.
        with contextlib.closing(self._stream) as stream, contextlib.suppress(ReplayError):
            while not stream.is_closed:
                if self._has_work.wait_for(self._is_wanted, REFRESH_SECONDS):
                    next_at, self.is_syncing = time.monotonic() + self.gather_seconds, True
                    self._sync()
                    self.is_syncing = False
                    self._became_urgent.wait_for(self._is_urgent, next_at - time.monotonic())


class JournalSyncer(Syncer):
    """For item tables: sends the blocks again, to the journal, one entry at a time.

    A block is journaled only after the tables have taken it. So a checkpoint has every entry that
    came before it, and a limiter that holds items back never holds the journal back.
    """

    gather_seconds = journal.GATHER_SECONDS
    _awaited_items = 0

    def start(self) -> None:
        # Pairs of (a count of items, the journal's entry count before any later item was sent),
        # from which `JournalEntry.sent_after` is taken.
        entries = self._stream.server.journal_entries or 0
        self._marks = collections.deque([(0, -1), (self._in_flight.sent_items, entries)])
        super().start()

    def request_sync(self) -> None:
        self._awaited_items = self._in_flight.total_items
        self._became_urgent.notify()

    def _is_urgent(self) -> bool:
        in_flight = self._in_flight
        return (
            in_flight.done_items < self._awaited_items
            or in_flight.held_bytes > _ENTRY_BYTES
            or in_flight.taken - in_flight.done_items > _ENTRY_ITEMS
        )

    def _sync(self) -> None:
        blocks = self._in_flight.oldest_unsynced(_ENTRY_BYTES)
        if not blocks or self._stream.is_closed:
            return
        while len(self._marks) > 1 and self._marks[1][0] <= self._in_flight.done_items:
            self._marks.popleft()
        chunks = {key: chunk for block in blocks for key, chunk in block.chunks.items()}
        pieces = [*chunks.values(), *(block.request for block in blocks)]
        channel, count = self._stream.channel, -(-sum(map(len, pieces)) // PART_BYTES)
        writer, sent_after, parts_id = self._writer_id, self._marks[0][1], secrets.randbits(64)
        entries = (
            JournalEntry(
                items=part, writer=writer, sent_after=sent_after, parts=count, parts_id=parts_id
            )
            for part in cut_into_parts(pieces)
        )
        journal.append(channel, entries, self._fetch_counts, self._explain, self._sleep)
        self._report(blocks[-1], None)

    def _sleep(self, seconds: float) -> None:
        """Polling takes the GIL from the actor, so it is frequent only while a sync is urgent."""
        time.sleep(seconds)
        self._became_urgent.wait_for(self._is_urgent, POLL_SECONDS - seconds)

    def _fetch_counts(self) -> dict[str, int]:
        counts = fetch_insert_counts(self._stream.channel, self._stream.server)
        total = self._in_flight.total_items
        if self._marks[-1][0] == total:
            self._marks.pop()
        self._marks.append((total, counts[JOURNAL_TABLE]))
        return counts


class LogSyncer(Syncer):
    """For step tables: the supervisor has the blocks already, so this only polls for the sync."""

    gather_seconds = REFRESH_SECONDS
    _is_requested, _pause = False, 0.0

    def request_sync(self) -> None:
        """Asks even with no new block, since the tables' counts may have changed."""
        self._is_requested = True
        self.wake()

    def _is_wanted(self) -> bool:
        return self._is_requested or super()._is_wanted()

    def _is_urgent(self) -> bool:
        return self._is_requested or self._in_flight.held_bytes > _KEPT_BYTES

    def _sync(self) -> None:
        stream, unsynced = self._stream, self._in_flight.unsynced
        self._is_requested, newest = False, next(reversed(unsynced.copy()), None)
        state = step_log.wait_for_sync(stream.channel, stream.server, self._explain)
        self._report(newest, state)
        # Poll ever less often while a ratio holds the writer back: 500 a second over all writers.
        writers = max(counts.writers for counts in state.tables.values())
        self._pause = 0.0 if newest else min(2 * self._pause + 0.001, max(0.02, writers / 500))
        self._has_work.wait_for(lambda: unsynced, self._pause)
