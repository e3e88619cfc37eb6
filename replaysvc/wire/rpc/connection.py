"""A client's short calls to one server."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from replaysvc.errors import ReplayError, SpecError
from replaysvc.wire.generated import reverb_pb2
from replaysvc.wire.generated.control_pb2 import Request
from replaysvc.wire.rpc import messages, retry, tls, watchdog
from replaysvc.wire.rpc.channel import NO_ANSWER, Channel, Tls, Unreachable, parse_answer
from replaysvc.wire.rpc.retry import Backoff, Wait, WaitReason
from replaysvc.wire.rpc.server_info import ServerInfo, describe, identity_of
from replaysvc.wire.rpc.tasks import Task

_Result = TypeVar("_Result")
# Assumed for a name lookup and a handshake, until one has been timed.
_FIRST_CONNECT_SECONDS = 5.0
_LONGEST_DRAIN_SECONDS = 30.0


class Connection:
    """Connects on first use, and afresh after any failure. Safe to share between threads.

    Each call is one attempt, which ends when the link goes silent, however long it has taken. A
    user's thread makes them through `call_with_retries`.
    """

    def __init__(self, address: str, tls: Tls | None = None) -> None:
        match = re.fullmatch(r"[^\s/]+:(\d{1,5})|(?:dns|unix):\S+", address)
        if not match or not 0 < int(match[1] or 1) < 65536:
            raise SpecError(f"the address {address!r} is not of the form 'host:port'")
        self.address = address
        self.tls = tls
        self.latest: ServerInfo | None = None
        # The shortest time that the server has taken to answer a call.
        self.round_trip = math.inf
        # How many transfers in a row were given up as cut. Each may just have been slow.
        self.abandoned_transfers = 0
        # Why the attempt in progress is taking long, where it knows.
        self.wait_reason: WaitReason | None = None
        self._connect_seconds = _FIRST_CONNECT_SECONDS
        self._silent_since = math.inf
        self._lock = threading.Lock()
        self._channel: Channel | None = None

    def __reduce__(self) -> tuple[type[Connection], tuple[str, Tls | None]]:
        return Connection, (self.address, self.tls)

    def another(self) -> Connection:
        """A new connection to the same server, so that short calls do not wait behind long ones."""
        other = Connection(self.address, self.tls)
        other.latest, other._connect_seconds = self.latest, self._connect_seconds
        return other

    @property
    def is_transferring(self) -> bool:
        channel = self._channel
        return channel is not None and watchdog.is_transferring(channel)

    @property
    def silence_limit(self) -> float:
        """Seconds of silence that end an attempt. More in an outage, which may be a slow link."""
        outage = time.monotonic() - self._silent_since
        seconds = max(retry.ATTEMPT_SECONDS, 2 * self._connect_seconds, outage / 2)
        return min(seconds, retry.LONGEST_ATTEMPT_SECONDS)

    def drain_seconds(self, size: float) -> float:
        """How long these bytes may sit in a proxy's buffers. Each abandoned transfer doubles it."""
        seconds = min(size / retry.SLOWEST_BYTES_A_SECOND, _LONGEST_DRAIN_SECONDS)
        return math.ldexp(seconds, min(self.abandoned_transfers, 10))

    def attempt(self, action: Callable[[Channel], _Result]) -> _Result:
        """Runs `action` once on the channel. If that raises Unreachable, the channel is dropped."""
        with self._lock:
            channel = self._channel = self._channel or Channel(self.address, self.tls)
        try:
            return action(channel)
        except Unreachable as error:
            with self._lock:
                if self._channel is channel:
                    self._channel = None
            channel.close()
            if fault := self._tls_fault(error):
                # Fatal on a first connection. Later, a certificate may just be being renewed.
                raise (Unreachable if self.latest else ReplayError)(fault) from None
            raise

    def _tls_fault(self, error: Unreachable) -> str | None:
        if self.tls:
            suspect = str(error) != NO_ANSWER
        else:  # a proxy hangs up on a client without TLS
            suspect = not self.latest and bool(re.search("Socket closed|reset by peer", str(error)))
        return tls.tls_fault(self.address, self.tls) if suspect else None

    def watched(
        self, action: Callable[[Channel], _Result], size: int = 0, patience: float = 0.0
    ) -> _Result:
        """An attempt that sends `size` bytes, and ends if the link goes silent.

        It puts up with silence for `patience` seconds, if that is longer than `silence_limit`.
        """

        def watch(channel: Channel) -> _Result:
            limit = max(patience, self.silence_limit) + self.drain_seconds(size)
            try:
                with watchdog.watching(channel, limit):
                    result = action(channel)
            except Unreachable:
                self.abandoned_transfers += size > 0 and channel.went_silent
                raise
            finally:
                self.wait_reason = None
            if size:
                self.abandoned_transfers = 0
            return result

        return self.attempt(watch)

    def explain_wait(self, reason: WaitReason | None) -> None:
        self.wait_reason = reason

    def change_table(self, method: str, request: bytes) -> None:
        """Makes a call that changes a table and is safe to repeat. It may wait behind a save."""
        self.watched(
            lambda channel: channel.call(method, request, None),
            len(request),
            retry.TABLE_LOCK_SECONDS,
        )

    def post(self, request: Request) -> None:
        """Leaves a request for the supervisor."""
        message = request.SerializeToString()
        self.watched(lambda channel: messages.post(channel, messages.REQUEST_TABLE, message, None))

    def fetch_info(self, timeout: float | None = None, *, fresh_status: bool = False) -> ServerInfo:
        """Fetches the server's tables. The status is read once an engine, unless `fresh_status`.

        `timeout` replaces `silence_limit`.
        """
        return self.attempt(lambda channel: self.fetch_info_on(channel, fresh_status, timeout))

    def fetch_info_on(
        self, channel: Channel, fresh_status: bool, timeout: float | None = None
    ) -> ServerInfo:
        began, is_connecting = time.monotonic(), not channel.has_answered
        try:
            with watchdog.watching(channel, self.silence_limit if timeout is None else timeout):
                answer = channel.call("ServerInfo", b"", None)
                self.round_trip = min(self.round_trip, time.monotonic() - began)
                if is_connecting:
                    self._connect_seconds = time.monotonic() - began
                info, known = parse_answer(reverb_pb2.ServerInfoResponse, answer), self.latest
                names = {table.name for table in info.table_info}
                has_status = messages.STATUS_TABLE in names
                has_logs = messages.LOG_STATE_TABLE in names
                if known and known.identity == identity_of(info) and not fresh_status:
                    status, asked_at = known.status, known.status_asked_at
                else:
                    asked_at = time.monotonic()
                    status = messages.fetch_status(channel) if has_status else None
                logs = messages.fetch_log_state(channel) if has_logs else None
        except Unreachable:
            self._silent_since = min(self._silent_since, began) if channel.went_silent else math.inf
            raise
        self._silent_since = math.inf
        server = self.latest = describe(self.address, info, status, asked_at, logs)
        return server

    def close(self) -> None:
        """Frees the socket. A later call opens another."""
        channel, self._channel = self._channel, None
        if channel:
            Task(channel.close).wait(retry.ATTEMPT_SECONDS)


def call_with_retries(
    attempt: Callable[[], _Result], wait: Wait, connections: Iterable[Connection] = ()
) -> _Result:
    """Repeats an attempt, on another thread, until the server answers or the wait runs out.

    While data moves on one of the `connections`, a wait without a timeout goes on.
    """
    backoff, reason = Backoff(), retry.NO_ANSWER_YET
    while True:
        task, seconds = Task(attempt), retry.FAIR_CHANCE_SECONDS
        while not task.wait(seconds):
            is_slow = any(connection.is_transferring for connection in connections)
            held_back = next(filter(None, (each.wait_reason for each in connections)), None)
            wait.check_deadline(held_back or (retry.SLOW_LINK if is_slow else reason))
            seconds = retry.POLL_SECONDS
        try:
            return task.result()
        except Unreachable as error:
            reason = retry.unreachable(error)
        wait.check_deadline(reason)
        backoff.note_failure()
        time.sleep(min(backoff.remaining, max(0.0, wait.remaining)))
