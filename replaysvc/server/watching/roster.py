"""The latest report of each adder, or each reader. It outlasts engines, but not the supervisor."""

from __future__ import annotations

import collections
import math
import threading
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from replaysvc.config.limits import MAX_NAME_LENGTH
from replaysvc.wire.actors import MISSING_SECONDS, RECENT_EPISODES, REPORT_SECONDS
from replaysvc.wire.generated.watching_pb2 import Report

MAX_LISTED = 8192
_FORGET_SECONDS = 3600.0
_LONGEST_TICK_SECONDS = 2.0
_MAX_REASON_LENGTH = 400
# Any step older than this has been reported.
_SETTLED_SECONDS = REPORT_SECONDS + 1


class Totals(NamedTuple):
    """Sums over all reports since the supervisor started. None ever goes down."""

    steps: int = 0
    episodes: int = 0
    # By how much the sum of the episodes' returns has moved each way.
    rises: float = 0.0
    falls: float = 0.0

    @property
    def returns(self) -> float:
        return self.rises - self.falls


class _Entry(NamedTuple):
    report: Report
    seen_at: float  # by `time.monotonic`
    seen_at_uptime: float


class Roster:
    def __init__(self, tables: Collection[str]) -> None:
        self.totals = Totals()
        # When a report was last turned away because the list was full, by `time.monotonic`.
        self._full_at = -math.inf
        self._tables = tables
        self._lock = threading.Lock()
        # These two are in the order of their latest reports, oldest first.
        self._open: dict[int, _Entry] = {}  # by id
        self._closed: dict[str, _Entry] = {}  # by name, merged into one report
        self._closed_ids: dict[int, None] = {}
        # For each recent report: when it came, the seconds that it covers, and its rate in those.
        self._recent: collections.deque[tuple[float, float, float]] = collections.deque()
        self._spread_steps = 0.0
        # Counts only the time in which the engine answered. In the rest, nobody could report.
        self._uptime, self._ticked_at = 0.0, time.monotonic()

    @property
    def is_full(self) -> bool:
        return time.monotonic() - self._full_at < MISSING_SECONDS

    def add(self, reports: Iterable[Report]) -> None:
        with self._lock:
            for report in reports:
                if report.id not in self._closed_ids:
                    self._add(self._checked(report))

    def tick(self) -> None:
        """Counts uptime and forgets old reports. Call it each second that the engine answers."""
        with self._lock:
            then, self._ticked_at = self._ticked_at, time.monotonic()
            self._uptime += min(self._ticked_at - then, _LONGEST_TICK_SECONDS)
            while self._recent and self._recent[0][0] < self._ticked_at - _SETTLED_SECONDS:
                self._recent.popleft()
            self._open = {key: x for key, x in self._open.items() if self._is_kept(x)}
            self._closed = {key: x for key, x in self._closed.items() if self._is_kept(x)}

    def reports(self) -> list[Report]:
        with self._lock:
            entries = [*self._open.values(), *self._closed.values()]
        now, reports = time.monotonic(), []
        for entry in entries:
            report = Report(age_seconds=now - entry.seen_at, is_missing=self._is_missing(entry))
            report.MergeFrom(entry.report)
            reports.append(report)
        return reports

    def living(self) -> set[int]:
        """The ids of the adders or readers that are open, and still report."""
        with self._lock:
            return {key for key, entry in self._open.items() if not self._is_missing(entry)}

    def settled_steps(self) -> float:
        """A total of steps that rises as evenly as actors take them, but a few seconds late.

        `totals` jumps at each report. This spreads a report's steps over the time that it covers,
        and leaves out those from further back, such as an outage's.
        """
        with self._lock:
            until = time.monotonic() - _SETTLED_SECONDS
            later = (rate * min(span, max(0, at - until)) for at, span, rate in self._recent)
            return self._spread_steps - sum(later)

    def _add(self, report: Report) -> None:
        old = self._open.pop(report.id, None)
        if not (old or self._make_room()):
            self._full_at = time.monotonic()
            return
        self._count(report, old.report if old else None)
        entry = _Entry(report, time.monotonic(), self._uptime)
        if not report.is_closed:
            self._open[report.id] = entry
            return
        if earlier := self._closed.pop(report.name, None):
            _merge(report, earlier.report)
        self._closed[report.name] = entry
        self._closed_ids[report.id] = None  # its last report may come twice
        if len(self._closed_ids) > MAX_LISTED:
            del self._closed_ids[next(iter(self._closed_ids))]

    def _make_room(self) -> bool:
        """Whether a new entry fits, after dropping a closed or else a missing one if need be."""
        if len(self._open) + len(self._closed) < MAX_LISTED:
            return True
        if self._closed:
            del self._closed[next(iter(self._closed))]
        elif self._is_missing(self._open[oldest := next(iter(self._open))]):
            del self._open[oldest]
        else:
            return False
        return True

    def _count(self, new: Report, old: Report | None) -> None:
        """Adds what is new to the totals, but not what another supervisor has been told."""
        before = old if old and old.count >= new.delivered.count else new.delivered
        steps, episodes = max(0, new.count - before.count), new.episodes - before.episodes
        returns, was = new.total_return - before.total_return, self.totals
        if not math.isfinite(returns):  # one NaN stays in an adder's total for good
            returns = new.mean_return * episodes
        if episodes < 0 or not math.isfinite(was.rises + was.falls + abs(returns)):
            episodes, returns = 0, 0.0
        rises, falls = was.rises + max(0.0, returns), was.falls - min(0.0, returns)
        self.totals = Totals(was.steps + steps, was.episodes + episodes, rises, falls)
        seconds = max(0.01, new.seconds - before.seconds)
        span, rate = min(seconds, _SETTLED_SECONDS), steps / seconds
        self._recent.append((time.monotonic(), span, rate))
        self._spread_steps += span * rate

    def _checked(self, given: Report) -> Report:
        """A copy of bounded size. The report itself would keep its whole message in memory."""
        given.DiscardUnknownFields()
        given.name = given.name[:MAX_NAME_LENGTH]
        given.wait_reason = given.wait_reason[:_MAX_REASON_LENGTH]
        given.tables[:] = {table for table in given.tables if table in self._tables}
        given.age_seconds, given.is_missing = 0, False
        return Report.FromString(given.SerializeToString())

    def _is_missing(self, entry: _Entry) -> bool:
        return self._uptime - entry.seen_at_uptime > MISSING_SECONDS

    def _is_kept(self, entry: _Entry) -> bool:
        if entry.report.is_failover and not entry.report.is_closed:
            return not self._is_missing(entry)  # once missing, it is back at its own shard
        return self._uptime - entry.seen_at_uptime < _FORGET_SECONDS


def _merge(report: Report, earlier: Report) -> None:
    """Adds the counts of an earlier closed report of the same name."""
    report.count = min(report.count + earlier.count, 2**63)
    report.episodes = min(report.episodes + earlier.episodes, 2**63)
    if (older := min(earlier.recent_episodes, RECENT_EPISODES - report.recent_episodes)) > 0:
        report.recent_episodes += older
        share = older / report.recent_episodes
        report.mean_return += (earlier.mean_return - report.mean_return) * share
        report.mean_length += (earlier.mean_length - report.mean_length) * share
