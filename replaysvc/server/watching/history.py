"""The run so far, for the page's charts: the last minutes in full, and all of it thinned out."""

from __future__ import annotations

import collections
import itertools
import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from replaysvc.server.watching.roster import Roster, Totals
from replaysvc.server.watching.table_counters import TableCounters
from replaysvc.wire.rpc.retry import REFRESH_SECONDS
from replaysvc.wire.tables import TableInfo

CHARTED_TABLES = 12
_POINTS = 600
_RATE_POINTS = 5


class Counts(NamedTuple):
    size: int
    inserts: int
    samples: int


class Point(NamedTuple):
    """Counts are running totals, so that rates stay right when points are left out."""

    at: float  # by `time.monotonic`
    tables: dict[str, Counts]
    actors: Totals
    steps: float  # see `Roster.settled_steps`
    memory_bytes: int


class Flow(NamedTuple):
    """One table's recent rates, and how long each has been zero."""

    inserts_per_second: float
    samples_per_second: float
    seconds_without_insert: float
    seconds_without_sample: float


class History:
    """One thread records, and any may read."""

    def __init__(self) -> None:
        self.recent: collections.deque[Point] = collections.deque(maxlen=_POINTS)
        self.whole: list[Point] = []
        self.flows: dict[str, Flow] = {}
        self._latest: collections.deque[Point] = collections.deque(maxlen=_RATE_POINTS + 1)
        self._recorded, self._stride = 0, 1

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - (self._latest[-1].at if self._latest else -math.inf)

    @property
    def is_due(self) -> bool:
        return self.age_seconds >= 0.9 * REFRESH_SECONDS  # the publisher calls at least that often

    def record(
        self,
        tables: Mapping[str, TableInfo],
        counters: TableCounters,
        adders: Roster,
        memory_bytes: int,
    ) -> None:
        counts = {
            name: Counts(table.size, counters.inserts[name], counters.samples[name])
            for name, table in sorted(tables.items())
        }
        point = Point(time.monotonic(), counts, adders.totals, adders.settled_steps(), memory_bytes)
        self._latest.append(point)
        self.flows = {name: self._flow(name) for name in counts}
        point = point._replace(tables=dict(itertools.islice(counts.items(), CHARTED_TABLES)))
        self.recent.append(point)
        if self._recorded % self._stride == 0:
            self.whole.append(point)
        if len(self.whole) > _POINTS:
            self.whole, self._stride = self.whole[::2], 2 * self._stride
        self._recorded += 1

    def _flow(self, name: str) -> Flow:
        if len(self._latest) < 2:
            return Flow(0.0, 0.0, 0.0, 0.0)
        first, last, now = self._latest[0], self._latest[-2], self._latest[-1]
        was, before, counts, old = *(x.tables[name] for x in (first, last, now)), self.flows[name]
        span, step = now.at - first.at, now.at - last.at
        return Flow(
            (counts.inserts - was.inserts) / span,
            (counts.samples - was.samples) / span,
            old.seconds_without_insert + step if counts.inserts == before.inserts else 0.0,
            old.seconds_without_sample + step if counts.samples == before.samples else 0.0,
        )
