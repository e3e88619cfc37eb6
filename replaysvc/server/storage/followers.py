"""Sends each learner the records of a step table that it lacks, and its share of a ratio.

A follower is lent a mailbox, which is a reserved table. It has one delivery outstanding at most, so
a slow one costs no memory and delays nobody.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Mapping

from replaysvc.notifier import Notifier
from replaysvc.server.storage.draining import Inbox
from replaysvc.server.storage.log_storage import Position
from replaysvc.server.storage.step_log import StepLog, Written
from replaysvc.steps import log_records as records
from replaysvc.wire.actors import MISSING_SECONDS
from replaysvc.wire.generated.steps_pb2 import Cursor, Delivery, Follow, FollowerState, LogCounts
from replaysvc.wire.generated.watching_pb2 import Answer
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Call
from replaysvc.wire.rpc.retry import REFRESH_SECONDS
from replaysvc.wire.tables import with_counts

_DELIVERY_BYTES = 2 << 20
# New records wait this long for more, unless the follower waits for them. Each delivery takes
# about a millisecond of the learner's time.
_PACE_SECONDS = 0.02
_REMEMBERED_FOLLOWERS = 4096


@dataclasses.dataclass
class _Follower:
    lease: int
    request: Follow
    mailbox: str
    cursor: Cursor
    # How many of the follower's samples the table has counted.
    samples: int
    position: Position | None = None
    state: FollowerState = dataclasses.field(default_factory=FollowerState)
    deliveries: int = 0
    sent_at: float = -math.inf
    is_behind: bool = True
    # The latest request to catch up: its number, and the record index that fulfils it.
    sync: tuple[int, int] = (0, 0)
    synced: int = 0
    # Under a ratio, the total of samples allowed by the last delivery, and by the one before.
    allowed: int = 0
    was_allowed: int = 0
    granted_at: float = -math.inf

    @property
    def is_ready(self) -> bool:
        return self.state.lease == self.lease and self.state.deliveries == self.deliveries

    @property
    def is_silent(self) -> bool:
        """Whether its answer is overdue. It then loses its ratio share, and maybe its mailbox."""
        return not self.is_ready and time.monotonic() - self.sent_at > MISSING_SECONDS

    @property
    def credit(self) -> int:
        allowed = self.allowed if self.is_ready else max(self.allowed, self.was_allowed)
        return max(0, allowed - self.samples)


class Followers:
    def __init__(self, logs: Mapping[str, StepLog], publish: Callable[[], None]) -> None:
        self._logs, self._publish = logs, publish
        self._lock = threading.RLock()
        self._followers: dict[int, _Follower] = {}  # by lease
        self._free = collections.deque(messages.MAILBOXES)  # the longest unused first
        self._unflushed: list[str] = []
        self._samples: dict[int, int] = {}  # by `Follow.follower`
        self._changed, self._has_changed, self._has_new_counts = Notifier(), False, False

    def wake(self) -> None:
        self._has_changed = True
        self._changed.notify()

    def counts(self, table: str) -> LogCounts:
        counts = self._logs[table].counts()
        counts.learners.extend(sorted({x.request.process for x in self._sampling(table)})[:2])
        return counts

    def lend(self, lease: int, request: Follow) -> Answer:
        if request.table not in self._logs:
            return Answer(id=lease, error=f"it has no step table {request.table!r}")
        with self._lock:
            for each in list(self._followers.values()):
                if each.request.follower == request.follower or (each.is_silent and not self._free):
                    self._release(each)
            if not self._free:
                error = f"it serves at most {len(messages.MAILBOXES)} copies of step tables at once"
                return Answer(id=lease, error=error)
            request.world = max(1, request.world)
            counted = max(request.samples, self._samples.get(request.follower, 0))
            follower = _Follower(lease, request, self._free.popleft(), request.cursor, counted)
            follower.sent_at, self._followers[lease] = time.monotonic(), follower
            self._unflushed.append(follower.mailbox)
            return Answer(id=lease, mailbox=follower.mailbox)

    def take_state(self, state: FollowerState) -> None:
        with self._lock:
            if not (follower := self._followers.get(state.lease)):
                return
            log = self._logs[follower.request.table]
            new = max(0, state.samples - follower.samples)
            self._has_new_counts |= bool(new) or bool(state.wanted) != bool(follower.state.wanted)
            log.samples, follower.samples = min(log.samples + new, 1 << 63), follower.samples + new
            self._samples.pop(follower.request.follower, None)
            self._samples[follower.request.follower] = follower.samples
            if len(self._samples) > _REMEMBERED_FOLLOWERS:
                del self._samples[next(iter(self._samples))]
            if state.sync > follower.sync[0]:
                follower.sync = state.sync, log.written.extent.records
            follower.state = state
            if state.is_closed:
                self._release(follower)
        self.wake()

    def serve(self, inbox: Inbox) -> None:
        """Sends deliveries to the followers for as long as one engine serves."""
        call, pause = Call(inbox.channel, "InsertStream"), 0.0
        try:
            while not inbox.stop.is_set():
                self._changed.wait_for(lambda: self._has_changed, pause)
                self._has_changed, pause = False, _PACE_SECONDS * (1 if self._followers else 5)
                if self._has_new_counts:
                    self._has_new_counts = False
                    self._publish()
                for follower in sorted(self._followers.copy().values(), key=lambda x: x.granted_at):
                    while self._unflushed:  # an earlier follower's request may still wait there
                        call.ask(messages.raw_request(self._unflushed.pop(), b""))
                    if follower.is_ready and (delivery := self._next_delivery(follower)):
                        call.ask(
                            messages.raw_request(follower.mailbox, delivery.SerializeToString())
                        )
        finally:
            with self._lock:
                for follower in list(self._followers.values()):
                    self._release(follower)

    def _release(self, follower: _Follower) -> None:
        self._free.append(self._followers.pop(follower.lease).mailbox)
        self._has_new_counts = True

    def _sampling(self, table: str) -> list[_Follower]:
        own = (x for x in self._followers.copy().values() if x.request.table == table)
        return [x for x in own if x.state.wanted and not x.is_silent]

    def _next_delivery(self, follower: _Follower) -> Delivery | None:
        """The follower's next delivery, or None if none is due yet."""
        log = self._logs[follower.request.table]
        written, waited = log.written, time.monotonic() - follower.sent_at
        with self._lock:
            counts, samples = self.counts(log.name), follower.samples
            allowed = samples + self._grant(follower, counts)
            wanted, credit = follower.state.wanted, follower.credit
            is_awaited = (
                follower.is_behind
                or follower.synced < follower.sync[0]
                or credit < wanted <= allowed - samples
            )
            end = written.extent.log, written.extent.records
            has_news = (
                allowed != max(samples, follower.allowed)
                or (follower.cursor.log, follower.cursor.index) != end
            )
            if not is_awaited and waited < (_PACE_SECONDS if has_news else REFRESH_SECONDS):
                return None
            if allowed - samples > credit:
                follower.granted_at = time.monotonic()
            follower.was_allowed, follower.allowed = follower.allowed, allowed
            follower.deliveries, follower.sent_at = follower.deliveries + 1, time.monotonic()
            sync, target = follower.sync
        delivery = Delivery(lease=follower.lease, counts=counts, samples=samples, allowed=allowed)
        _read_into(delivery, follower, written)
        follower.is_behind = follower.cursor.index < written.extent.records
        if not follower.is_behind or follower.cursor.index >= target:
            follower.synced = sync
        delivery.sync = follower.synced
        return delivery

    def _grant(self, follower: _Follower, counts: LogCounts) -> int:
        """How many more samples the follower may draw. All followers together keep the ratio."""
        table = with_counts(self._logs[follower.request.table].table, counts)
        wanted = follower.state.wanted
        if not (table.limiter.has_ratio and wanted) or table.size < table.limiter.min_size:
            return 0
        peers = [
            x for x in self._followers.values() if x.request.table == table.name and not x.is_silent
        ]
        total = int(min(table.samples_allowed, 1 << 60))
        reserved = sum(x.credit for x in peers if x is not follower)
        # Followers that have waited longer go first, but take no batch promised to this one.
        promised = min(total - reserved, wanted * (follower.credit >= wanted))
        reserved += sum(
            x.state.wanted
            for x in peers
            if x.granted_at < follower.granted_at and x.credit < x.state.wanted
        )
        share = max(wanted, total // max(1, len(self._sampling(table.name))))
        if (grant := max(promised, min(total - reserved, share))) >= wanted:
            return grant
        # The ratio allows less than a batch. If inserts are blocked too, grant one, or both wait.
        return wanted if not (reserved or table.inserts_allowed) else 0


def _read_into(delivery: Delivery, follower: _Follower, written: Written) -> None:
    """Fills the delivery with the follower's next records, and moves its cursor past them."""
    extent, request, cursor = written.extent, follower.request, follower.cursor
    start = extent.oldest
    is_continued = cursor.log == extent.log and (follower.position or _has_passed(written, cursor))
    if not is_continued:
        start = max(start, extent.inserts - (request.most_steps or extent.inserts))
        cursor = Cursor(log=extent.log, inserts=start)
        follower.position = written.position_before(start)
    position = follower.position or Position(cursor.index)
    if cursor.inserts < start:
        delivery.missed, cursor.inserts = start - cursor.inserts, start
        position = max(position, written.position_before(start), key=lambda x: x.record)
    chosen, size = [], 0
    for record, after in written.read(position):
        header, position = record.header, after
        end = header.inserts + header.steps
        if end >= start and records.has_part(header, (request.rank, request.world)):
            chosen.append(record)
        cursor.epoch, cursor.inserts = header.epoch, max(cursor.inserts, end)
        if (size := size + len(record.payload) + 128) >= _DELIVERY_BYTES:
            break
    else:
        position = position if position.record == extent.records else Position(extent.records)
    cursor.index, follower.cursor, follower.position = position.record, cursor, position
    delivery.records = records.join_records(chosen)
    delivery.oldest = extent.oldest
    delivery.was_cleared = extent.was_cleared
    delivery.cursor.CopyFrom(cursor)


def _has_passed(written: Written, cursor: Cursor) -> bool:
    """Whether the record before the cursor is this log's. An older backup would have another."""
    if not 0 < cursor.index <= written.extent.records:
        return cursor.index == 0
    for (header, _), _ in written.read(Position(cursor.index - 1)):
        return header.ordinal >= cursor.index or header.epoch == cursor.epoch
    return True


def newest_records(log: StepLog, steps: int, most_bytes: int) -> Answer:
    """The records that hold the newest `steps` steps, up to about `most_bytes`, for `peek`."""
    written, chosen, size = log.written, collections.deque[records.Record](), 0
    # The newest steps may all be deleted ones.
    start = written.extent.oldest + max(0, written.extent.size - steps)
    for record, _ in written.read(written.position_before(start)):
        chosen.append(record)
        size += len(record.payload)
        while len(chosen) > 1 and (size > most_bytes or chosen[1].header.inserts < start):
            size -= len(chosen.popleft().payload)
    return Answer(records=records.join_records(chosen), oldest=written.extent.oldest)
