"""Tells a server's journal what its tables have taken from a writer, and lost to a reader."""

from __future__ import annotations

import collections
import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from replaysvc.errors import ReplayError
from replaysvc.notifier import Notifier
from replaysvc.wire.generated.journal_pb2 import JournalEntry
from replaysvc.wire.generated.reverb_pb2 import MutateRequest
from replaysvc.wire.inflight import EncodedBlock, InFlight
from replaysvc.wire.rpc import journal, watchdog
from replaysvc.wire.rpc.channel import Channel
from replaysvc.wire.rpc.connection import Connection, fetch_journal_counts
from replaysvc.wire.rpc.retry import FAIR_CHANCE_SECONDS, WaitReason
from replaysvc.wire.rpc.stream import Stream

# An entry costs about as much as a block, so unless a caller waits, blocks gather for this long.
_GATHER_SECONDS = 0.2
_UNHURRIED_SECONDS = 0.05
_ENTRY_BYTES, _ENTRY_ITEMS = 16 << 20, 8192
# An entry is copied several times on its way to the disk, so a long one travels in parts.
_PART_BYTES = 1 << 20


class Journaler:
    """A thread that lasts as long as one stream. It has one entry on its way at a time.

    A block is journaled only after the tables have taken it. So a checkpoint has every entry that
    came before it, and a limiter that holds items back never holds the journal back.
    """

    def __init__(
        self,
        stream: Stream,
        writer: int,
        in_flight: InFlight,
        on_synced: Callable[[EncodedBlock], None],
    ) -> None:
        # Why the entry on its way is taking long, if it is.
        self.wait_reason: WaitReason | None = None
        self._stream, self._writer = stream, writer
        self._in_flight, self._on_synced = in_flight, on_synced
        self._has_blocks, self._is_due = Notifier(), Notifier()
        self._awaited = 0  # a count of items
        # Pairs of a count of items, and how many entries the journal had before later items left.
        counts = stream.server.journal
        assert counts
        self._marks = collections.deque([(0, -1), (in_flight.sent_items, counts.taken)])
        threading.Thread(target=self._run, name="replaysvc-journal", daemon=True).start()

    def wake(self) -> None:
        self._has_blocks.notify()
        if self._is_behind():
            self._is_due.notify()

    def request_sync(self) -> None:
        """Lets no blocks gather until those so far are synced."""
        self._awaited = self._in_flight.total_items
        self._is_due.notify()

    def _run(self) -> None:
        stream, in_flight = self._stream, self._in_flight
        # Once the stream is closed, the writer connects again, and starts another thread.
        with contextlib.closing(stream), contextlib.suppress(ReplayError):
            while not stream.is_closed:
                if self._has_blocks.wait_for(lambda: in_flight.unsynced, 1.0):
                    next_at = time.monotonic() + _GATHER_SECONDS
                    self._sync(in_flight.oldest_unsynced(_ENTRY_BYTES))
                    self._is_due.wait_for(self._is_behind, next_at - time.monotonic())

    def _is_behind(self) -> bool:
        in_flight = self._in_flight
        held_bytes = in_flight.total_bytes - in_flight.done_bytes
        is_large = (
            held_bytes > _ENTRY_BYTES or in_flight.taken - in_flight.done_items > _ENTRY_ITEMS
        )
        return is_large or in_flight.done_items < self._awaited

    def _sync(self, blocks: Sequence[EncodedBlock]) -> None:
        if not blocks or self._stream.is_closed:
            return
        while len(self._marks) > 1 and self._marks[1][0] <= self._in_flight.done_items:
            self._marks.popleft()
        chunks = {key: chunk for block in blocks for key, chunk in block.chunks.items()}
        pieces = [*chunks.values(), *(block.request for block in blocks)]
        channel, count = self._stream.channel, -(-sum(map(len, pieces)) // _PART_BYTES)
        writer, sent_after, parts_id = self._writer, self._marks[0][1], secrets.randbits(64)
        entries = (
            JournalEntry(
                items=part, writer=writer, sent_after=sent_after, parts=count, parts_id=parts_id
            )
            for part in _in_parts(pieces)
        )
        journal.append(channel, entries, self._fetch_counts, self._explain, self._pause)
        self.wait_reason = None
        self._on_synced(blocks[-1])

    def _pause(self, seconds: float) -> None:
        """Asking takes the GIL from the actor, so it is done often only for a caller who waits."""
        time.sleep(seconds)
        self._is_due.wait_for(self._is_behind, _UNHURRIED_SECONDS - seconds)

    def _fetch_counts(self) -> journal.Counts:
        counts = fetch_journal_counts(self._stream.channel, self._stream.server)
        total = self._in_flight.total_items
        if self._marks[-1][0] == total:
            self._marks.pop()
        self._marks.append((total, counts.taken))
        return counts

    def _explain(self, reason: WaitReason) -> None:
        self.wait_reason = reason


def _in_parts(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes. All parts but the last have `_PART_BYTES`."""
    part = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while len(part) + len(rest) > _PART_BYTES:
            room = _PART_BYTES - len(part)
            yield b"".join([part, rest[:room]])
            part, rest = bytearray(), rest[room:]
        part += rest
    yield bytes(part)


class UsedUpReporter:
    """A thread that journals the keys of items which a reader's samples took out of their table.

    Nobody waits for the sync, or repeats a report. One that is lost can only bring items back.
    """

    def __init__(self, connection: Connection, table: str) -> None:
        self._connection, self._table = connection.another(), table
        self._waiting: collections.deque[tuple[list[int], int]] = collections.deque()
        self._is_closed, self._has_closed = False, Notifier()
        self._thread = threading.Thread(target=self._run, name="replaysvc-journal", daemon=True)
        self._thread.start()

    def add(self, keys: list[int], sent_after: int) -> None:
        self._waiting.append((keys, sent_after))

    def close(self) -> None:
        self._is_closed = True
        self._has_closed.notify()
        self._thread.join(FAIR_CHANCE_SECONDS)

    def _run(self) -> None:
        with contextlib.closing(self._connection):
            while not self._is_closed or self._waiting:
                self._has_closed.wait_for(lambda: self._is_closed, _GATHER_SECONDS)
                if self._waiting:
                    with contextlib.suppress(ReplayError):
                        self._connection.attempt(self._report)

    def _report(self, channel: Channel) -> None:
        reports = [self._waiting.popleft() for _ in range(len(self._waiting))]
        keys = [key for own, _ in reports for key in own]
        used_up = MutateRequest(table=self._table, delete_keys=keys)
        with watchdog.watching(channel, self._connection.silence_limit):
            journal.post(channel, [JournalEntry(used_up=used_up, sent_after=reports[0][1])])
