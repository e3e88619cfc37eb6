"""Tells supervisors what this process's adders are doing, and sends them copies of a few items.

It has its own threads and its own connection to each server. An adder only registers here, so no
report can make it wait or fail.
"""

from __future__ import annotations

import collections
import contextlib
import math
import queue
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from replaysvc import lifecycle
from replaysvc.adders.options import Plan, Servers
from replaysvc.adders.watching.activity import Activity, RecentBlocks
from replaysvc.adders.watching.origins import Origin
from replaysvc.adders.watching.peek_samples import Copier
from replaysvc.wire.actors import REPORT_SECONDS
from replaysvc.wire.generated.watching_pb2 import Note, Report
from replaysvc.wire.inflight import EncodedBlock
from replaysvc.wire.rpc import messages, watchdog
from replaysvc.wire.rpc.channel import Channel, Tls, Unreachable
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.rpc.tasks import Task, start_thread

# Adders that come and go cause a report no more often than this.
_PAUSE_SECONDS = 0.25
_RATE_SECONDS = 5.0
# How long a question, or the exit, waits for this process's own reports.
_PATIENCE_SECONDS = 0.5
# A closed adder's memory is held until its last report is through, or this many have failed.
_LAST_TRIES = 5


class Reported(Protocol):
    """An adder, as its reports see it."""

    def activity(self) -> Activity: ...

    def shut_down(self, timeout: float) -> None: ...


class _Watched:
    """One adder. Only its link reads it, under the link's lock."""

    def __init__(self, origin: Origin, tables: Sequence[str], adder: Reported, key: int) -> None:
        self.adder, self.tries_left = adder, _LAST_TRIES
        self.recent_blocks: RecentBlocks | None = None
        self.delivered = Report.Counts()
        self._origin, self._tables = origin, tables
        self._id, self._active_at = key, time.monotonic()
        # A time, with the steps and the seconds of waiting until then.
        self._marks = collections.deque([(self._active_at, 0, 0.0)])

    def report(self) -> Report:
        marks, now = self._marks, time.monotonic()
        steps, tally, waited, is_closed, self.recent_blocks = self.adder.activity()
        if (steps, waited) != marks[-1][1:]:
            self._active_at = now
        lately = next((x for x in reversed(marks) if now - x[0] >= REPORT_SECONDS / 2), marks[0])
        marks.append((now, steps, waited))
        while len(marks) > 2 and now - marks[1][0] >= _RATE_SECONDS:
            marks.popleft()
        recent = len(tally.recent)
        return Report(
            adder=self._id,
            name=self._origin.name,
            actor_id=self._origin.id,
            tables=self._tables,
            steps=steps,
            steps_per_second=(steps - marks[0][1]) / max(now - marks[0][0], 0.01),
            episodes=tally.episodes,
            total_return=tally.total_return,
            recent_episodes=recent,
            mean_return=sum(value for value, _ in tally.recent) / max(1, recent),
            mean_length=sum(length for _, length in tally.recent) / max(1, recent),
            policy_version=self._origin.reported_version,
            idle_seconds=now - self._active_at,
            is_waiting=waited - lately[2] > max(now - lately[0], REPORT_SECONDS / 2) / 2,
            is_closed=is_closed,
            delivered=self.delivered,
        )


class _Link:
    """The adders that share a home shard. While that is down, they report to the next."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self.adders: set[_Watched] = set()
        self.inserted = RecentBlocks()
        self.sending = threading.Lock()  # taken only in tasks, out of Ctrl-C's reach
        self._connections = [each.another() for each in connections]
        self._copier = Copier()
        self._used_at = -math.inf

    @property
    def has_news(self) -> bool:
        return bool(self.adders) or any(self.inserted.by_table.copy().values())

    def send(self) -> None:
        with self.sending:
            try:
                self._send()
            except Exception:
                log.debug("a report failed", exc_info=True)

    def close_if_idle(self) -> None:
        if time.monotonic() - self._used_at > REPORT_SECONDS:
            for connection in self._connections:
                connection.close()

    def shut_down(self, timeout: float) -> None:
        """At exit. The adders end first, so that their last report says so."""
        deadline = time.monotonic() + timeout
        for adder in self.adders.copy():
            adder.adder.shut_down(max(0.25, deadline - time.monotonic()))
        if self.has_news:
            Task(self.send).wait(2 * _PATIENCE_SECONDS)

    def _send(self) -> None:
        reports = {adder: adder.report() for adder in self.adders.copy()}
        writers = [each.recent_blocks for each in reports if each.recent_blocks]
        note = Note(reports=reports.values(), copies=self._copier.copies([*writers, self.inserted]))
        is_through = not (note.reports or note.copies) or self._deliver(note)
        for adder, report in reports.items():
            if is_through:
                adder.delivered = Report.Counts(
                    steps=report.steps, episodes=report.episodes, total_return=report.total_return
                )
            adder.tries_left -= report.is_closed
            if report.is_closed and (is_through or not adder.tries_left):
                self.adders.discard(adder)

    def _deliver(self, note: Note) -> bool:
        """False if it is worth another attempt."""
        for connection in self._connections:
            try:
                _post(connection, note.SerializeToString())
            except Unreachable:
                for report in note.reports:
                    report.is_visiting = True
                continue
            self._used_at = time.monotonic()
            return True
        self._copier = Copier()  # the server may come back without its copies
        return False


def _post(connection: Connection, note: bytes) -> None:
    def post(channel: Channel) -> None:
        limit = connection.silence_limit + connection.drain_seconds(len(note))
        with watchdog.watching(channel, limit):
            messages.post(channel, messages.NOTE_TABLE, note, None)

    connection.attempt(post)


_links: dict[tuple[tuple[str, Tls | None], ...], _Link] = {}
_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
# Holds the one thread that has claimed the timer, under the key 0.
_timer: dict[int, int] = {}


def watch(plan: Plan, origin: Origin, adder: Reported, key: int) -> None:
    """Reports on an adder, under this random key, until it has stopped."""
    if link := _link(plan.shards, plan.shard):
        link.adders.add(_Watched(origin, list(plan.priorities), adder, key))
        send_soon()


def note_inserted(servers: Servers, home: int, block: EncodedBlock) -> None:
    """Offers a block that no adder made to be copied."""
    if link := _link(servers, home):
        link.inserted.note(block)
        send_soon()


def send_soon() -> None:
    if _timer and _wakeups.empty():
        _wakeups.put(None)


def send_now(servers: Servers) -> None:
    """Waits briefly until these servers know all that this process has to tell them."""
    lifecycle.refuse_after_fork()
    own = {(each.address, each.tls) for each in servers.connections}
    links = [link for key, link in _links.copy().items() if own.intersection(key)]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for task in [Task(link.send) for link in links if link.has_news or link.sending.locked()]:
        task.wait(deadline - time.monotonic())


def _link(servers: Servers, home: int) -> _Link | None:
    """None for stock Reverb servers, which have no supervisor."""
    connections = servers.connections[home:] + servers.connections[:home]
    if not any(each.latest and each.latest.status for each in connections):
        return None
    key = tuple((each.address, each.tls) for each in connections)
    link = _links.get(key) or _links.setdefault(key, _Link(connections))
    lifecycle.shut_down_at_exit(link)
    if not _timer:
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit
            start_thread(_run_timer)
    return link


def _run_timer() -> None:
    if _timer.setdefault(0, threading.get_ident()) != threading.get_ident():
        return
    while not lifecycle.is_exiting():
        time.sleep(0.02)  # an adder that has just started then has steps to report
        for link in _links.copy().values():
            if link.sending.locked():
                continue
            if link.has_news:
                Task(link.send)  # so that a silent server delays no other
            else:
                link.close_if_idle()
        time.sleep(_PAUSE_SECONDS)
        with contextlib.suppress(queue.Empty):
            _wakeups.get(timeout=REPORT_SECONDS - _PAUSE_SECONDS)
