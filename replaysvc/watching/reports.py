"""Tells supervisors what this process's adders and readers do, and sends copies of a few items.

It has its own threads and its own connection to each server. An adder or a reader only registers
here, so no report can make it wait or fail.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import queue
import socket
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from replaysvc import lifecycle
from replaysvc.errors import log
from replaysvc.watching.meters import Rate
from replaysvc.watching.peek_samples import Copier, RecentBlocks
from replaysvc.wire.actors import REPORT_SECONDS
from replaysvc.wire.generated.watching_pb2 import ClientMessage, Report
from replaysvc.wire.inflight import EncodedBlock
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Tls, Unreachable
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import FAIR_CHANCE_SECONDS
from replaysvc.wire.rpc.tasks import Task, start_thread

# The shortest time between reports, however often adders and readers open and close.
_PAUSE_SECONDS = 0.25
# A closed adder's memory is held until its last report is delivered, or this many have failed.
_LAST_TRIES = 5


class Measurement(NamedTuple):
    report: Report  # without the fields that compare it with earlier ones, such as the rate
    seconds_waiting: float
    recent_blocks: RecentBlocks | None = None  # the source of copies for `peek`
    # When `report.count` was reached. Adders leave it out: reading the clock would slow `add`.
    counted_at: float | None = None


class Meter(Protocol):
    """An adder or a reader, as the reporting thread sees it."""

    def measure(self) -> Measurement: ...

    def shut_down(self, timeout: float) -> None: ...


class _Progress:
    """What a `_Reporter` remembers of one meter, from one report to the next."""

    def __init__(self, is_reader: bool) -> None:
        self.is_reader, self.tries_left, self.delivered = is_reader, _LAST_TRIES, Report.Counts()
        self._began = self._active_at = time.monotonic()
        self._rate = Rate()
        if not is_reader:  # a reader's rate starts with its first batch
            self._rate.update(0, self._began)
        # The times of the latest reports, each with the count and the seconds of waiting by then.
        self._earlier = collections.deque([(self._began, 0, 0.0)])

    def complete(self, measurement: Measurement) -> None:
        """Fills in the report's fields that depend on earlier reports, such as the rate."""
        report, waited, _, counted_at = measurement
        earlier, now, shortest = self._earlier, time.monotonic(), REPORT_SECONDS / 2
        if (report.count, waited) != earlier[-1][1:]:
            self._active_at = now
        earlier.append((now, report.count, waited))
        while now - earlier[1][0] >= shortest:
            earlier.popleft()
        if report.count:
            self._rate.update(report.count, counted_at or now)
        report.seconds, report.idle_seconds = now - self._began, now - self._active_at
        report.per_second = self._rate.per_second(now)
        report.waiting_share = (waited - earlier[0][2]) / max(now - earlier[0][0], shortest)
        report.delivered.CopyFrom(self.delivered)


class _Reporter:
    """Sends its meters' reports to the first of its servers that answers."""

    def __init__(self, servers: Sequence[Connection]) -> None:
        self.meters: dict[Meter, _Progress] = {}
        self.inserted = RecentBlocks()
        self.sending = threading.Lock()  # taken only on background threads, safe from Ctrl-C
        self._connections = [each.another() for each in servers]
        self._copier = Copier()
        self._used_at = -math.inf

    @property
    def has_news(self) -> bool:
        return bool(self.meters) or any(self.inserted.by_table.copy().values())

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
        """Sends the final report at exit, after closing the meters so that it shows them closed."""
        deadline = time.monotonic() + timeout
        for meter in self.meters.copy():
            meter.shut_down(max(0.25, deadline - time.monotonic()))
        if self.has_news:
            Task(self.send).wait(2 * FAIR_CHANCE_SECONDS)

    def _send(self) -> None:
        measured = {meter: meter.measure() for meter in self.meters.copy()}
        blocks = [each.recent_blocks for each in measured.values() if each.recent_blocks]
        message = ClientMessage(copies=self._copier.copies([*blocks, self.inserted]))
        for meter, measurement in measured.items():
            progress = self.meters[meter]
            progress.complete(measurement)
            (message.readers if progress.is_reader else message.adders).append(measurement.report)
        is_delivered = not (measured or message.copies) or self._deliver(message)
        for meter, (report, *_) in measured.items():
            progress = self.meters[meter]
            if is_delivered:
                fields = Report.Counts.DESCRIPTOR.fields_by_name
                progress.delivered = Report.Counts(**{x: getattr(report, x) for x in fields})
            progress.tries_left -= report.is_closed
            if report.is_closed and (is_delivered or not progress.tries_left):
                del self.meters[meter]

    def _deliver(self, message: ClientMessage) -> bool:
        """Posts the message to the first server that answers. False if none does."""
        for connection in self._connections:
            try:
                _post(connection, message.SerializeToString())
            except Unreachable:
                for report in message.adders:
                    report.is_failover = True
                continue
            self._used_at = time.monotonic()
            return True
        self._copier = Copier()  # the server may come back without its copies
        return False


def _post(connection: Connection, message: bytes) -> None:
    connection.watched(
        lambda x: messages.post(x, messages.MESSAGE_TABLE, message, None), len(message)
    )


_reporters: dict[tuple[tuple[str, Tls | None], ...], _Reporter] = {}
_wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
# The timer's thread, under the key 0. `setdefault` lets only one thread claim it, with no lock.
_timer: dict[int, int] = {}


def default_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def watch_adder(servers: Sequence[Connection], shard: int, adder: Meter) -> None:
    """Reports on an adder until it closes: to its shard, or to the next while that is down."""
    if _have_supervisors(servers):
        _reporter(servers, shard).meters[adder] = _Progress(is_reader=False)
        send_soon()


def watch_reader(servers: Sequence[Connection], reader: Meter) -> None:
    """Reports on a reader until it closes: to every shard, since it reads from them all."""
    for server in servers if _have_supervisors(servers) else ():
        _reporter([server]).meters.setdefault(reader, _Progress(is_reader=True))
        send_soon()


def offer_copies(servers: Sequence[Connection], shard: int, block: EncodedBlock) -> None:
    """Lets `peek` see some items of a block that no adder made."""
    if _have_supervisors(servers):
        _reporter(servers, shard).inserted.add(block)
        send_soon()


def send_soon() -> None:
    if _timer and _wakeups.empty():
        _wakeups.put(None)


def send_now(servers: Sequence[Connection]) -> None:
    """Waits briefly until these servers know all that this process has to tell them."""
    lifecycle.refuse_after_fork()
    own = {(each.address, each.tls) for each in servers}
    chosen = [each for key, each in _reporters.copy().items() if own.intersection(key)]
    deadline = time.monotonic() + FAIR_CHANCE_SECONDS
    for task in [Task(each.send) for each in chosen if each.has_news or each.sending.locked()]:
        task.wait(deadline - time.monotonic())


def _have_supervisors(servers: Sequence[Connection]) -> bool:
    """Whether any of the servers is replaysvc's. A stock Reverb server has no supervisor."""
    return any(each.latest and each.latest.status for each in servers)


def _reporter(servers: Sequence[Connection], first: int = 0) -> _Reporter:
    servers = [*servers[first:], *servers[:first]]
    key = tuple((each.address, each.tls) for each in servers)
    reporter = _reporters.get(key) or _reporters.setdefault(key, _Reporter(servers))
    lifecycle.shut_down_at_exit(reporter)
    if not _timer:
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit
            start_thread(_run_timer)
    return reporter


def _run_timer() -> None:
    if _timer.setdefault(0, threading.get_ident()) != threading.get_ident():
        return
    while not lifecycle.is_exiting():
        time.sleep(0.02)  # an adder that has just started then has steps to report
        for reporter in _reporters.copy().values():
            if reporter.sending.locked():
                continue
            if reporter.has_news:
                Task(reporter.send)  # on a thread of its own, so a silent server delays no other
            else:
                reporter.close_if_idle()
        time.sleep(_PAUSE_SECONDS)
        with contextlib.suppress(queue.Empty):
            _wakeups.get(timeout=REPORT_SECONDS - _PAUSE_SECONDS)
