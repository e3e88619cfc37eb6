"""The thread that fetches one shard's log of a step table into a learner's copy."""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import secrets
import threading
import time

from replaysvc.buffer.log_applier import LogApplier
from replaysvc.errors import ReplayError, log
from replaysvc.notifier import Notifier
from replaysvc.steps.log_records import records_in
from replaysvc.wire.control.questions import ask_one
from replaysvc.wire.generated.reverb_pb2 import SampleRequest
from replaysvc.wire.generated.steps_pb2 import Cursor, Delivery, Follow, FollowerState, LogCounts
from replaysvc.wire.generated.watching_pb2 import ClientMessage, Question
from replaysvc.wire.rpc import messages, retry
from replaysvc.wire.rpc.channel import Unreachable, parse_answer
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import Backoff, WaitReason
from replaysvc.wire.rpc.shards import require_same_items
from replaysvc.wire.rpc.stream import Stream
from replaysvc.wire.tables import TableInfo

# The supervisor delivers every second. After this long a silence, the follower asks for a new
# mailbox. A lease is the loan of one mailbox to one follower.
_MAILBOX_SECONDS = 5
# A learner that has not sampled for this long leaves its share of a ratio to the others.
_IDLE_SECONDS = 2.0
_REPORT_SECONDS, _RATIO_REPORT_SECONDS = 0.25, 0.02


@dataclasses.dataclass
class Declared:
    """A table as any shard last declared it, since a restart may change its rate limit."""

    table: TableInfo


class Follower:
    """A thread that applies one shard's deliveries to the copy.

    Attributes that the copy sets:

        samples: How many drawn samples count against this shard's rate limit.
        wanted: The size of the latest batch, and when it was asked for.
        sync: Incremented to ask for everything that the shard has so far.

    Attributes that the thread sets, before it notifies `changed`:

        cursor: The position in the shard's log. It changes with the steps, under the store's lock.
        allowed: Under a ratio, how far `samples` may go.
        outage: Why the shard is not being followed, if it is not.
        failure: An error that waiting will not mend, if there is one.
    """

    def __init__(
        self,
        connection: Connection,
        declared: Declared,
        request: Follow,
        applier: LogApplier,
        changed: Notifier,
    ) -> None:
        self.connection, self.cursor, self.counts = connection, request.cursor, LogCounts()
        self.samples, self.wanted, self.sync = 0, (0, 0.0), 1
        self.allowed = self.missed = self.counted_samples = 0
        self.outage: WaitReason | None = None
        self.failure: ReplayError | None = None
        self.has_ended = self._is_closed = False
        self._declared, self._table, self._request = declared, declared.table, request
        self._applier, self._changed = applier, changed
        # The newest `sync` request that is fulfilled, and the copy's count of clears at that time.
        self._synced, self._clears = 0, applier.clears
        self._backoff = Backoff()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def credit(self) -> int:
        return max(0, self.allowed - self.samples)

    @property
    def uncounted_samples(self) -> int:
        return self.samples - self.counted_samples

    def start(self) -> None:
        threading.Thread(target=self._run, name="replaysvc-follower", daemon=True).start()

    def has_synced(self, request: int) -> bool:
        return self._synced >= request and self._clears == self._applier.clears

    def wake(self) -> None:
        self._wakeups.put(None)

    def retry(self) -> None:
        """Ends the pause after an outage, so that callers wait for one more attempt."""
        self._backoff.reset()
        self.outage = None

    def close(self) -> None:
        self._is_closed = True
        self.wake()

    def _run(self) -> None:
        backoff = self._backoff
        while not self._is_closed:
            try:
                self._follow()
                continue
            except Unreachable as error:
                if self._synced and not (self.outage or self._is_closed):
                    log.warning(
                        "lost the connection for %r at %s (%s); reconnecting",
                        self._table.name,
                        self.connection.address,
                        error,
                    )
                self.outage = retry.unreachable(error)
            except Exception as error:  # this thread must live, or the learner would wait for it
                unexpected = ReplayError(f"table {self._table.name!r} cannot be copied: {error!r}")
                self.failure = error if isinstance(error, ReplayError) else unexpected
            self._changed.notify()
            backoff.note_failure()
            with contextlib.suppress(queue.Empty):
                while not self._is_closed and backoff.remaining:
                    self._wakeups.get(timeout=backoff.remaining)
        self.connection.close()
        self.has_ended = True
        self._changed.notify()

    def _follow(self) -> None:
        """Applies deliveries from one mailbox, until the copy is closed or another shard clears."""
        responses: list[bytes] = []
        acknowledged: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

        def receive(response: bytes | None) -> None:
            responses.extend([response] if response else ())
            self.wake()

        def acknowledge(response: bytes | None) -> None:
            if self._is_closed:
                acknowledged.put(response)

        with (
            contextlib.closing(Stream(self.connection, "SampleStream", receive)) as mailbox,
            contextlib.closing(Stream(self.connection, "InsertStream", acknowledge)) as outbox,
        ):
            require_same_items(self._table, mailbox.server)
            self._declared.table = mailbox.server.table(self._table.name)
            lease, request = self._lease()
            mailbox.send(request)
            sent, deliveries, heard_at = FollowerState(), 0, time.monotonic()
            while self._clears == self._applier.clears:
                size, asked_at = self.wanted
                wanted = size * (time.monotonic() - asked_at < _IDLE_SECONDS)
                state = FollowerState(
                    lease=lease,
                    deliveries=deliveries,
                    samples=self.samples,
                    wanted=wanted,
                    sync=self.sync,
                    is_closed=self._is_closed,
                )
                if state != sent:
                    message, sent = ClientMessage(follower=state).SerializeToString(), state
                    outbox.send(messages.message_request(messages.MESSAGE_TABLE, message))
                if state.is_closed:
                    with contextlib.suppress(queue.Empty):
                        acknowledged.get(timeout=retry.FAIR_CHANCE_SECONDS)
                    return
                with contextlib.suppress(queue.Empty):
                    is_urgent = wanted and self._declared.table.limiter.has_ratio
                    self._wakeups.get(
                        timeout=_RATIO_REPORT_SECONDS if is_urgent else _REPORT_SECONDS
                    )
                if responses:
                    for content in filter(None, messages.raw_contents(responses.pop())):
                        self._apply(parse_answer(Delivery, content), lease)
                        deliveries += 1
                        self._backoff.reset()
                    mailbox.send(request)
                    heard_at = time.monotonic()
                elif error := mailbox.error or outbox.error:
                    raise Unreachable("its supervisor is silent") if mailbox.expired else error
                elif time.monotonic() - heard_at > 1.5 * retry.REFRESH_SECONDS:
                    mailbox.probe()

    def _lease(self) -> tuple[int, bytes]:
        """Borrows a mailbox. Returns the lease's id, and the request that fetches one delivery."""
        with self._applier.lock:
            if self._clears != self._applier.clears:
                self.cursor, self._synced, self._clears = Cursor(), 0, self._applier.clears
        question = Question(id=secrets.randbits(63) + 1, follow=self._request)
        question.follow.cursor.CopyFrom(self.cursor)
        question.follow.samples = self.counted_samples
        answer = ask_one(self.connection.another(), question)
        if answer.error:
            raise ReplayError(
                f"the server at {self.connection.address} refused a learner: {answer.error!r}"
            )
        request = SampleRequest(table=answer.mailbox, num_samples=1)
        request.rate_limiter_timeout.milliseconds = 1000 * _MAILBOX_SECONDS
        return question.id, request.SerializeToString()

    def _apply(self, delivery: Delivery, lease: int) -> None:
        if delivery.lease != lease:
            raise Unreachable("it has lent the mailbox to another learner")
        applier, records = self._applier, records_in(delivery.records)
        with applier.lock:
            if self._clears != applier.clears:
                return
            if delivery.was_cleared and self.cursor.log not in (0, delivery.cursor.log):
                applier.clear()
                self._clears = applier.clears
            applier.apply(records, delivery.oldest)
            # Copy the cursor, since a reference would keep the whole delivery in memory.
            self.cursor = Cursor.FromString(delivery.cursor.SerializeToString())
        if delivery.missed and not self.missed:
            log.warning(
                "this learner fell behind table %r by more than it holds: see steps_missed",
                self._table.name,
            )
        self.counts = LogCounts.FromString(delivery.counts.SerializeToString())
        self.allowed, self.counted_samples = delivery.allowed, delivery.samples
        self.missed += delivery.missed
        self._synced, self.outage, self.failure = max(self._synced, delivery.sync), None, None
        self._changed.notify()
