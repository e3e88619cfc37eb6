"""Tells a server's journal which items a reader's samples have taken out of their table."""

from __future__ import annotations

import collections
import contextlib
import threading

from replaysvc.errors import ReplayError
from replaysvc.notifier import Notifier
from replaysvc.wire.control import journal
from replaysvc.wire.generated.journal_pb2 import JournalEntry
from replaysvc.wire.generated.reverb_pb2 import MutateRequest
from replaysvc.wire.rpc.channel import Channel
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import FAIR_CHANCE_SECONDS


class UsedUpReporter:
    """Reports in the background, with no sync or retry: a lost report only brings items back."""

    def __init__(self, connection: Connection, table: str) -> None:
        self._connection, self._table = connection.another(), table
        self._waiting: collections.deque[tuple[list[int], int]] = collections.deque()
        self._is_closed, self._has_closed = False, Notifier()
        self._thread = threading.Thread(target=self._run, name="replaysvc-journal", daemon=True)
        self._thread.start()

    def add(self, keys: list[int], sent_after: int) -> None:
        """Queues keys. `sent_after` is the journal's entry count before they were sampled."""
        self._waiting.append((keys, sent_after))

    def close(self) -> None:
        self._is_closed = True
        self._has_closed.notify()
        self._thread.join(FAIR_CHANCE_SECONDS)

    def _run(self) -> None:
        with contextlib.closing(self._connection):
            while not self._is_closed or self._waiting:
                self._has_closed.wait_for(lambda: self._is_closed, journal.GATHER_SECONDS)
                if self._waiting:
                    with contextlib.suppress(ReplayError):
                        self._connection.watched(self._report)

    def _report(self, channel: Channel) -> None:
        reports = [self._waiting.popleft() for _ in range(len(self._waiting))]
        keys = [key for own, _ in reports for key in own]
        used_up = MutateRequest(table=self._table, delete_keys=keys)
        journal.post(channel, [JournalEntry(used_up=used_up, sent_after=reports[0][1])])
