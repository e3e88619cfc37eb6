"""Sends blocks of items, and keeps sending them through restarts and broken links."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from replaysvc.errors import ReplayError, log
from replaysvc.notifier import Notifier
from replaysvc.wire.control.step_log import refusal_in
from replaysvc.wire.generated.reverb_pb2 import InsertResponse
from replaysvc.wire.generated.steps_pb2 import LogState
from replaysvc.wire.inflight import EncodedBlock, InFlight
from replaysvc.wire.losses import AckHistory, has_all_taken
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.channel import Unreachable, parse_answer
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import (
    ATTEMPT_SECONDS,
    POLL_SECONDS,
    REFRESH_SECONDS,
    Backoff,
    Wait,
    WaitReason,
)
from replaysvc.wire.rpc.server_info import ServerInfo
from replaysvc.wire.rpc.shards import Shards, require_same_items
from replaysvc.wire.rpc.stream import Stream
from replaysvc.wire.syncing import JournalSyncer, LogSyncer, Syncer
from replaysvc.wire.tables import TableInfo
from replaysvc.wire.weight_versions import reserve_stamped

# A small receive window makes the server gather its acknowledgements while we are busy, instead
# of sending a few at a time. Each message costs far more than each key in it.
OPTIONS = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1))
# The timers of adders that step together expire together, and their threads would trade the GIL at
# every NumPy call. So they take turns, for up to this long.
_timer_turn = threading.Lock()
_TURN_SECONDS = 0.025


class Writer:
    """Sends blocks until acknowledged. A thread reconnects, checks the server and runs `on_timer`.

    The public methods may be interrupted anywhere: each changes state in one assignment or append.
    """

    def __init__(
        self,
        shards: Shards,
        tables: Sequence[TableInfo],
        shard: int = 0,
        on_timer: Callable[[], None] = lambda: None,
        follow_status: bool = False,
        label: str = "",
        writer_id: int = 0,
    ) -> None:
        self.in_flight = InFlight()
        self.progress = Notifier()  # notified of acknowledgements
        # Why nothing can be sent until something changes on the server.
        self.failure: ReplayError | None = None
        self.maybe_lost = 0
        self.timer_at = math.inf
        # Whether a table's limiter was last seen to hold items back.
        self.is_limited = False
        # For step tables: their latest counts, and how many of this writer's steps those include.
        self.log_state: tuple[int, LogState | None] = (0, None)
        self._has_steps = any(table.has_steps for table in tables)
        self._shards, self._tables = shards, tables
        self._preferred = self._shard = shard
        self._on_timer, self._follow_status = on_timer, follow_status
        self._name = f"{label or ', '.join(repr(table.name) for table in tables)} at {shards.name}"
        # Guards `in_flight` and `_stream`. Reentrant, since a signal handler may flush.
        self._lock = threading.RLock()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stream: Stream | None = None
        # The latest stream's server, and the thread that learns when its blocks are on the disk.
        self._server: ServerInfo | None = None
        self._syncer: Syncer | None = None
        self._id = writer_id or secrets.randbits(64)
        self._histories: dict[Connection, AckHistory] = {}
        self._backoffs = [Backoff() for _ in shards.connections]
        self._wait_reason = retry.NO_ANSWER_YET
        self._probe_at = self._wakes_at = self._down_since = self._stuck_since = math.inf
        self._status_at = time.monotonic() + REFRESH_SECONDS
        self._closed = False
        threading.Thread(target=self._run, name="replaysvc-writer", daemon=True).start()

    def send(self, block: EncodedBlock) -> None:
        """Never waits. A block that was sent before is not sent twice."""
        with self._lock:
            if not self._is_busy:
                self._expect_progress()
            self.in_flight.add(block)
            if self._stream and self.in_flight.has_unsent:
                self._stream.send_lazily(self._requests_for(self._stream))

    def set_timer(self, seconds: float) -> None:
        self.timer_at = time.monotonic() + seconds
        self._wake_by(self.timer_at)

    def cancel_timer(self) -> None:
        self.timer_at = math.inf

    def wait_until(
        self,
        is_done: Callable[[], bool],
        timeout: float | None,
        advice: str,
        own_reason: Callable[[], WaitReason | None] = lambda: None,
    ) -> None:
        """Waits for `is_done`. A timeout cites `own_reason` or the server's, and then `advice`."""
        wait = Wait(f"no acknowledgement from {self._name}", timeout)
        # The server may be back, and this caller may not wait as long as the back-off.
        self._backoffs[self._shard].retry_at = -math.inf
        self._probe_at = min(self._probe_at, time.monotonic() + 2 * POLL_SECONDS)
        self._wake_by(self._probe_at)

        def is_done_or_sync() -> bool:
            if is_done():
                return True
            # Only the disk is left to wait for, so the sync should not wait for more blocks.
            if self.in_flight.taken == self.in_flight.total_items:
                self.request_sync()
            return False

        while True:
            before = self.in_flight.acknowledged
            seconds = min(2 * POLL_SECONDS, max(0.0, wait.remaining))
            if self.progress.wait_for(is_done_or_sync, seconds):
                return
            self.raise_failure()
            if self._closed:
                raise ReplayError(f"the adder for {self._name} was closed")
            held_back = self._stream and self._syncer and self._syncer.wait_reason
            reason = own_reason() or held_back or self._wait_reason
            if self.in_flight.acknowledged > before:
                reason = WaitReason("items go in slowly", healthy=True)
            wait.check_deadline(reason, advice)

    def request_sync(self) -> None:
        """Asks the server at once whether the blocks so far are safe."""
        if self._syncer:
            self._syncer.request_sync()

    def raise_failure(self) -> None:
        if failure := self.failure:
            raise type(failure)(*failure.args)

    def waiting_for(self, table: str) -> int:
        with self._lock:
            return self.in_flight.waiting_for(table)

    def close(self) -> None:
        """Has the thread hang up. Unacknowledged items may or may not arrive."""
        self._closed = True
        self._on_timer = lambda: None  # breaks the reference cycle with the adder
        self._wakeups.put(None)

    @property
    def _is_busy(self) -> bool:
        """Whether it awaits an answer, so that silence may mean a cut link."""
        in_flight, syncer = self.in_flight, self._syncer
        if self._stream and syncer:
            return syncer.is_syncing or in_flight.taken < in_flight.total_items
        return in_flight.acknowledged < in_flight.total_items

    def _wake_by(self, moment: float) -> None:
        if moment < self._wakes_at:
            self._wakeups.put(None)

    def _requests_for(self, stream: Stream) -> Iterator[bytes]:
        while True:
            with self._lock:
                is_current = self._stream is stream and not self._closed
                request = next(self.in_flight.unsent_requests(), None) if is_current else None
            if request is None:
                return
            yield request

    def _expect_progress(self) -> None:
        # No limiter holds steps back, and probes from every adder would load a busy server further.
        patience = ATTEMPT_SECONDS if self._has_steps else 2 * POLL_SECONDS
        self._probe_at = time.monotonic() + patience

    def _receive(self, connection: Connection, response: bytes | None) -> None:
        if response is None:
            self._wakeups.put(None)
            return
        keys = parse_answer(InsertResponse, response).keys
        with self._progressing(connection):
            self.in_flight.acknowledge(keys)
        if self._syncer:
            self._syncer.wake()

    def _note_synced(
        self, connection: Connection, newest: EncodedBlock | None, state: LogState | None
    ) -> None:
        if state:
            self.failure = self.failure or refusal_in(state, self._id)
        with self._progressing(connection):
            if newest:
                self.in_flight.note_synced(newest)
            self.log_state = self.in_flight.done_steps, state

    @contextlib.contextmanager
    def _progressing(self, connection: Connection) -> Iterator[None]:
        with self._lock:
            before = self.in_flight.delivered
            yield
            self._histories[connection].add(self.in_flight.delivered - before)
            self.is_limited = False
            self._wait_reason = retry.NO_ANSWER_YET
            self._down_since = self._stuck_since = math.inf
            self._expect_progress()
        self.progress.notify()

    def _run(self) -> None:
        while not self._closed:
            try:
                if time.monotonic() >= self.timer_at:
                    self._fire_timer()
                self._check_stream()
            except Unreachable as error:
                self._note_outage(error)
            except Exception as error:  # this thread must live, or callers would wait for it
                if not self.failure:
                    log.error("cannot write to %s: %s", self._name, error)
                self.failure = error if isinstance(error, ReplayError) else ReplayError(repr(error))
            self._wakes_at = self._next_wakeup()
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=max(0.0, self._wakes_at - time.monotonic()))
            self._wakes_at = math.inf
        if self._stream:
            self._drop(self._stream)
        self._syncer = None  # breaks the reference cycle with this writer

    def _fire_timer(self) -> None:
        is_alone = _timer_turn.acquire(timeout=_TURN_SECONDS)
        try:
            self.timer_at = math.inf
            self._on_timer()
        finally:
            if is_alone:
                _timer_turn.release()

    def _next_wakeup(self) -> float:
        if not self._stream:
            pause = REFRESH_SECONDS / 2 if self.failure else self._backoffs[self._shard].remaining
            return time.monotonic() + pause
        due = min(self.timer_at, self._status_at)
        if self._is_busy:
            due = min(due, self._probe_at)
        return due

    def _check_stream(self) -> None:
        stream = self._stream
        if stream and stream.error:
            self._drop(stream)
            raise stream.error
        if not stream:
            if not self._backoffs[self._shard].remaining:
                self._connect(self._shard)
            return
        if self._is_busy and time.monotonic() >= self._probe_at:
            self._probe_at = time.monotonic() + REFRESH_SECONDS / 2
            self._probe(stream)
        if time.monotonic() >= self._status_at:
            self._status_at = time.monotonic() + REFRESH_SECONDS
            self._check_servers(stream)

    def _probe(self, stream: Stream) -> None:
        with self._lock:
            waiting_bytes = self.in_flight.held_bytes
        reason, server = None, stream.probe(waiting_bytes)
        has_untaken = self.in_flight.taken < self.in_flight.total_items
        if server:
            # Reverb does not hold a step table's blocks back. Its sender keeps to the ratio.
            tables = (server.table(table.name) for table in self._tables if not table.has_steps)
            reason = next(filter(None, map(retry.why_no_inserts, tables)), None)
            self.is_limited = bool(reason and reason.healthy) and has_untaken
        if server or stream.link_reason:
            self._wait_reason = reason or stream.link_reason or retry.NO_ANSWER_YET
            self._down_since = math.inf
        # If the server answers, and nothing explains why it takes no items, the stream is stuck.
        is_stuck = server and has_untaken and not (reason or stream.link_reason)
        self._stuck_since = min(self._stuck_since, time.monotonic()) if is_stuck else math.inf
        if time.monotonic() - self._stuck_since > retry.TABLE_LOCK_SECONDS:
            self._drop(stream)
            raise Unreachable("it answers other calls, but takes no items on this one")

    def _check_servers(self, stream: Stream) -> None:
        """Follows the status, notices restarts of other shards, and returns to its own shard."""
        preferred, is_back = self._shards.connections[self._preferred], False
        watchers = self._shards.watchers
        if self._follow_status:
            watchers[stream.connection].recent()
        others = {each for each, history in self._histories.items() if not history.is_empty}
        for connection in (others | {preferred}) - {stream.connection}:
            # Only a short wait, so that a silent shard delays neither timers nor sending.
            if server := watchers[connection].recent(0.02):
                self._account_for_restart(connection, server)
                is_back |= connection is preferred
        if is_back:
            # Items in flight would be stored on both shards, so new blocks are held back.
            self._use(None)
            self.request_sync()
            if not self.progress.wait_for(self.in_flight.is_stream_idle, REFRESH_SECONDS):
                self._use(stream)
                return
            stream.close()
            self._shard = self._preferred

    def _connect(self, shard: int) -> None:
        connection = self._shards.connections[shard]
        receive = functools.partial(self._receive, connection)
        stream = Stream(connection, "InsertStream", receive, options=OPTIONS)
        self._account_for_restart(connection, stream.server)
        try:
            for table in self._tables:
                require_same_items(table, stream.server)
            reserve_stamped(self._shards, connection, stream.server, self._tables)
        except ReplayError:
            stream.close()
            raise
        self._shards.note_missing(connection.address, None)
        self._backoffs[shard].reset()
        self.failure = self._syncer = None
        server, syncer = stream.server, self._syncer_for(stream)
        # A step log takes each block once, however often it comes, so all are sent again.
        is_kept = not self._has_steps and has_all_taken(self._server or server, server)
        with self._progressing(connection):
            self.in_flight.rewind(syncer is not None, is_kept)
            self.log_state = self.in_flight.done_steps, server.logs
        self._server, self._syncer = server, syncer
        if syncer:
            syncer.start()
        self._use(stream)

    def _syncer_for(self, stream: Stream) -> Syncer | None:
        on_synced = functools.partial(self._note_synced, stream.connection)
        if self._has_steps:
            return LogSyncer(stream, self._id, self.in_flight, on_synced)
        if stream.server.journal_entries is not None:
            return JournalSyncer(stream, self._id, self.in_flight, on_synced)
        return None

    def _use(self, stream: Stream | None) -> None:
        with self._lock:
            self._stream = stream
        if stream:
            stream.send_lazily(self._requests_for(stream))

    def _drop(self, stream: Stream) -> None:
        self._use(None)
        stream.close()

    def _note_outage(self, error: Unreachable) -> None:
        self._wait_reason = retry.unreachable(error)
        self._backoffs[self._shard].note_failure()
        now = time.monotonic()
        if self._down_since == math.inf and self._is_busy:
            log.warning("lost the connection for %s (%s); reconnecting", self._name, error)
        self._down_since = min(self._down_since, now)
        connections = self._shards.connections
        if len(connections) > 1 and now - self._down_since >= retry.ATTEMPT_SECONDS:
            self._shards.note_missing(connections[self._shard].address, error)
            if self._stream:
                self._drop(self._stream)
            self._shard = (self._shard + 1) % len(connections)

    def _account_for_restart(self, connection: Connection, server: ServerInfo) -> None:
        with self._lock:
            lost = self._histories.setdefault(connection, AckHistory(server)).count_lost(server)
        if lost:
            self.maybe_lost += lost
            log.warning(
                "the server at %s restarted without saving everything: up to %d items that it "
                "had acknowledged for %s are lost",
                *(server.address, lost, self._name),
            )
