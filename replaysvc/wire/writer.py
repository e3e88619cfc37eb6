"""Sends blocks of items, and keeps sending them through restarts and broken links."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence

from replaysvc.errors import ReplayError
from replaysvc.wire.generated.reverb_pb2 import InsertResponse
from replaysvc.wire.inflight import Block, InFlight, Receipts
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.channel import Unreachable
from replaysvc.wire.rpc.connection import ServerInfo
from replaysvc.wire.rpc.retry import Wait, WaitReason, log
from replaysvc.wire.rpc.shards import Shards, require_same_items
from replaysvc.wire.rpc.stream import Stream
from replaysvc.wire.tables import TableInfo

# A small receive window makes the server gather its acknowledgements while we are busy, instead
# of sending a few at a time. Each message costs far more than each key in it.
OPTIONS = (("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1))
_FIRST_PROBE_SECONDS = 0.1
_PROBE_SECONDS = 1.0
_FAILOVER_SECONDS = 2.0
# Adders that step together fall due together, and would trade the GIL at every NumPy call. So they
# take turns, but none waits long for another's slow priority function.
_alarm_turn = threading.Lock()
_TURN_SECONDS = 0.025


class Writer:
    """`send` never waits. A thread connects, watches the server and rings the owner's alarm."""

    def __init__(
        self,
        shards: Shards,
        tables: Sequence[TableInfo],
        home: int = 0,
        on_alarm: Callable[[], None] = lambda: None,
        follow_status: bool = False,
    ) -> None:
        self.in_flight = InFlight()
        # The server that takes the items, as last seen.
        self.view: ServerInfo | None = None
        # Why nothing can be sent until something changes on the server.
        self.failure: ReplayError | None = None
        self.maybe_lost = 0
        self._shards, self._tables = shards, tables
        self._home = self._shard = home
        self._on_alarm, self._follow_status = on_alarm, follow_status
        self._name = f"{', '.join(repr(table.name) for table in tables)} at {shards.name}"
        self._progress = threading.Condition()
        self._wake = threading.Event()
        self._stream: Stream | None = None
        self._receipts: dict[str, Receipts] = {}
        self._wait_reason = retry.NO_ANSWER_YET
        self._alarm_at = self._probe_at = self._wakes_at = self._down_since = math.inf
        self._chores_at = time.monotonic() + _PROBE_SECONDS
        self._closed = False
        threading.Thread(target=self._run, name="replaysvc-writer", daemon=True).start()

    def send(self, block: Block) -> None:
        with self._progress:
            if not self.in_flight.unacknowledged:
                self._expect_progress()
            self.in_flight.add(block)
            self._alarm_at = math.inf
            self._transmit()

    def set_alarm(self, seconds: float) -> None:
        """Has `on_alarm` called from the thread, unless a block is sent first."""
        self._alarm_at = time.monotonic() + seconds
        self._wake_by(self._alarm_at)

    def wait_briefly(self, is_done: Callable[[], bool], seconds: float) -> bool:
        with self._progress:
            return self._progress.wait_for(is_done, seconds)

    def wait_until(self, is_done: Callable[[], bool], timeout: float | None, advice: str) -> None:
        wait = Wait(f"no acknowledgement from {self._name}", timeout)
        self._wake_by(self._probe_at)
        with self._progress:
            while not is_done():
                before = self.in_flight.acknowledged
                if self._progress.wait_for(is_done, min(0.1, max(0.0, wait.remaining))):
                    return
                self.raise_failure()
                if self._closed:
                    raise ReplayError(f"the adder for {self._name} was closed")
                moving = self.in_flight.acknowledged > before
                wait.check_deadline(
                    WaitReason("items go in slowly", True) if moving else self._wait_reason, advice
                )

    def raise_failure(self) -> None:
        if failure := self.failure:
            raise type(failure)(*failure.args)

    def waiting_for(self, table: str) -> int:
        with self._progress:
            return self.in_flight.waiting_for(table)

    def close(self) -> None:
        """Stops at once. Unacknowledged items may or may not arrive."""
        with self._progress:
            self._closed = True
            stream, self._stream = self._stream, None
        self._wake.set()
        if stream:
            stream.close()

    def _wake_by(self, moment: float) -> None:
        if moment < self._wakes_at:
            self._wake.set()

    def _transmit(self) -> None:
        if self._stream:
            for request in self.in_flight.unsent_requests():
                self._stream.send(request)

    def _expect_progress(self) -> None:
        self._probe_at = time.monotonic() + _FIRST_PROBE_SECONDS

    def _receive(self, response: bytes | None) -> None:
        if response is None:
            self._wake.set()
            return
        keys = InsertResponse.FromString(response).keys
        with self._progress:
            self.in_flight.acknowledge(keys)
            if self.view:
                self._receipts[self.view.address].add(len(keys))
            self._expect_progress()
            self._progress.notify_all()

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            try:
                if time.monotonic() >= self._alarm_at:
                    self._ring_alarm()
                self._tend()
            except Unreachable as error:
                self._note_outage(error)
            except Exception as error:  # this thread must live, or callers would wait for it
                if not self.failure:
                    log.error("cannot write to %s: %s", self._name, error)
                self.failure = error if isinstance(error, ReplayError) else ReplayError(repr(error))
            self._wakes_at = self._next_duty()
            self._wake.wait(max(0.0, self._wakes_at - time.monotonic()))
            self._wakes_at = math.inf

    def _ring_alarm(self) -> None:
        is_alone = _alarm_turn.acquire(timeout=_TURN_SECONDS)
        try:
            self._alarm_at = math.inf
            self._on_alarm()
        finally:
            if is_alone:
                _alarm_turn.release()

    def _next_duty(self) -> float:
        if not self._stream:
            pause = _PROBE_SECONDS / 2 if self.failure else retry.RETRY_SECONDS
            return time.monotonic() + pause
        due = min(self._alarm_at, self._chores_at)
        if self.in_flight.unacknowledged:
            due = min(due, self._probe_at)
        return due

    def _tend(self) -> None:
        stream = self._stream
        if stream and stream.error:
            self._drop(stream)
            raise stream.error
        if not stream:
            self._connect(self._shard)
            return
        if self.in_flight.unacknowledged and time.monotonic() >= self._probe_at:
            self._probe_at = time.monotonic() + _PROBE_SECONDS / 2
            view = stream.probe()
            self._down_since = math.inf
            wait_reasons = (retry.why_no_inserts(view.table(table.name)) for table in self._tables)
            self._wait_reason = next(filter(None, wait_reasons), retry.NO_ANSWER_YET)
        if time.monotonic() >= self._chores_at:
            self._chores_at = time.monotonic() + _PROBE_SECONDS
            with contextlib.suppress(Unreachable):
                self._do_chores(stream)

    def _do_chores(self, stream: Stream) -> None:
        if self._follow_status:
            stream.connection.fetch_info(retry.ATTEMPT_SECONDS, fresh_status=True)
        if self._shard != self._home:
            self._shards.connections[self._home].fetch_info(_PROBE_SECONDS / 4)
            # Moving with items in flight would store them twice, so new blocks are held back.
            with self._progress:
                self._stream = None
                drained = self._progress.wait_for(self.in_flight.is_wire_idle, _PROBE_SECONDS / 4)
                if not drained and not self._closed:
                    self._stream = stream
                    self._transmit()
                    return
            stream.close()
            self._shard = self._home

    def _connect(self, shard: int) -> None:
        connection = self._shards.connections[shard]
        stream = Stream(connection, "InsertStream", self._receive, options=OPTIONS)
        try:
            for table in self._tables:
                require_same_items(table, stream.view)
        except ReplayError:
            stream.close()
            raise
        self._shards.note_missing(connection.address, None)
        with self._progress:
            self._account_for_restart(stream.view)
            self.view, self.failure = stream.view, None
            self._wait_reason, self._down_since = retry.NO_ANSWER_YET, math.inf
            self.in_flight.rewind()
            self._expect_progress()
            if self._closed:
                stream.close()
            else:
                self._stream = stream
                self._transmit()

    def _drop(self, stream: Stream) -> None:
        with self._progress:
            self._stream = None
        stream.close()

    def _note_outage(self, error: Unreachable) -> None:
        self._wait_reason = retry.unreachable(error)
        now = time.monotonic()
        if self._down_since == math.inf and self.in_flight.unacknowledged:
            log.warning("lost the connection for %s (%s); reconnecting", self._name, error)
        self._down_since = min(self._down_since, now)
        connections = self._shards.connections
        if len(connections) > 1 and now - self._down_since >= _FAILOVER_SECONDS:
            self._shards.note_missing(connections[self._shard].address, error)
            if self._stream:
                self._drop(self._stream)
            self._shard = (self._shard + 1) % len(connections)

    def _account_for_restart(self, view: ServerInfo) -> None:
        receipts = self._receipts.setdefault(view.address, Receipts(view))
        if lost := receipts.settle(view):
            self.maybe_lost += lost
            log.warning(
                "the server at %s restarted without saving everything: up to %d items that it "
                "had acknowledged for %s are lost",
                *(view.address, lost, self._name),
            )
