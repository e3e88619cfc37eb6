"""Whether other adders keep a server so busy that its learners hardly get a turn."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

from replaysvc.errors import ReplayError
from replaysvc.wire.inflight import InFlight
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.tasks import Task

# About a tenth of the most that Reverb takes.
_CROWDED_ITEMS_A_SECOND = 10_000
_ASK_SECONDS = 0.5


class _Counts(NamedTuple):
    time: float
    others_inserts: int
    samples: int


class Crowding:
    """An adder's wait does not tell: its own large block or a slow link makes it wait too."""

    def __init__(self, connection: Connection, tables: Sequence[str], own: InFlight) -> None:
        self._connection, self._tables, self._own = connection, tables, own
        self._counts: _Counts | None = None
        self._asking: Task[None] | None = None
        self._is_crowded = False

    def is_crowded(self) -> bool:
        """By the last two answers. It asks again in the background, and never waits."""
        is_due = not self._counts or time.monotonic() > self._counts.time + _ASK_SECONDS
        if is_due and (not self._asking or self._asking.wait(0)):
            self._asking = Task(self._ask)
        return self._is_crowded

    def _ask(self) -> None:
        is_crowded = False
        with contextlib.suppress(ReplayError):
            tables = list(map(self._connection.fetch_info().table, self._tables))
            inserts, samples = sum(x.inserts for x in tables), sum(x.samples for x in tables)
            old, new = self._counts, _Counts(time.monotonic(), inserts - self._own.taken, samples)
            if old and new.samples > old.samples:
                rate = (new.others_inserts - old.others_inserts) / (new.time - old.time)
                is_crowded = rate > _CROWDED_ITEMS_A_SECOND
            self._counts = new
        self._is_crowded = is_crowded
