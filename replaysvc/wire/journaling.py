"""Has a server's journal sync the blocks that its tables have taken from a writer."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from replaysvc.errors import ReplayError
from replaysvc.notifier import Notifier
from replaysvc.wire.generated.journal_pb2 import JournalEntry
from replaysvc.wire.inflight import Block, InFlight
from replaysvc.wire.rpc import journal
from replaysvc.wire.rpc.connection import fetch_journal_counts
from replaysvc.wire.rpc.retry import WaitReason
from replaysvc.wire.rpc.stream import Stream

# An entry costs about as much as a block, so unless a caller waits, blocks gather for this long.
_GATHER_SECONDS = 0.2
_UNHURRIED_SECONDS = 0.05
_ENTRY_BYTES, _ENTRY_ITEMS = 16 << 20, 8192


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
        on_synced: Callable[[Block], None],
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

    def hurry(self) -> None:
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

    def _sync(self, blocks: Sequence[Block]) -> None:
        if not blocks or self._stream.is_closed:
            return
        while len(self._marks) > 1 and self._marks[1][0] <= self._in_flight.done_items:
            self._marks.popleft()
        chunks = {key: chunk for block in blocks for key, chunk in block.chunks.items()}
        items = b"".join([*chunks.values(), *(block.request for block in blocks)])
        entry = JournalEntry(items=items, writer=self._writer, sent_after=self._marks[0][1])
        del items  # it can be a gigabyte
        journal.append(self._stream.channel, entry, self._fetch_counts, self._explain, self._pause)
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
