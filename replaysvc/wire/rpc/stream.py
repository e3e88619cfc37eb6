"""One long two-way call, on a connection of its own."""

from __future__ import annotations

import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import grpc

from replaysvc.errors import ReplayError
from replaysvc.wire.generated.reverb_pb2 import ServerInfoResponse
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.channel import NO_ANSWER, Channel, Unreachable, is_expiry, parse_answer
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import WaitReason
from replaysvc.wire.rpc.server_info import ServerInfo, describe
from replaysvc.wire.rpc.traffic import TrafficWatch

# A probe's request and the framing of its answer take less than this.
_PROBE_OVERHEAD_BYTES = 1024
_STALLED = WaitReason("the server answers new connections, but this one is slow or cut")


class Stream:
    """Calls `deliver` from a thread with each response, and with None when the call ends."""

    def __init__(
        self,
        connection: Connection,
        method: str,
        deliver: Callable[[bytes | None], None],
        options: Sequence[tuple[str, int]] = (),
    ) -> None:
        self.connection = connection
        # Set once the call has ended; Unreachable unless the server refused something.
        self.error: ReplayError | None = None
        self.expired = self.is_closed = False
        # What the last probe found wrong with the link, if anything.
        self.link_reason: WaitReason | None = None
        self._deliver = deliver
        # The probe that awaits its answer, and the traffic since the server was last heard from.
        self._probe: Any = None
        self._bytes_before_probe = 0
        self._progress: TrafficWatch | None = None
        self._requests: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self.channel = Channel(connection.address, connection.tls, options)
        try:
            # Start the call before fetching the info, so that both reach the same engine.
            requests = itertools.chain.from_iterable(iter(self._requests.get, None))
            self._call = self.channel.stream(method, requests)
            self.server = connection.fetch_info_on(self.channel, fresh_status=True)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._read, name="replaysvc-stream", daemon=True).start()

    def send(self, request: bytes) -> None:
        self._requests.put((request,))

    def send_lazily(self, requests: Iterator[bytes]) -> None:
        """gRPC's own thread runs the iterator, where no Ctrl-C can reach it."""
        self._requests.put(requests)

    def probe(self, unacknowledged_bytes: int = 0) -> ServerInfo | None:
        """Fetches the server's info while the call is quiet, on the call's own connection.

        Returns None if the answer is yet to come, since it may be behind megabytes of data: call
        again later. Raises Unreachable if no bytes move and the server cannot be reached.
        """
        progress = self._progress = self._progress or TrafficWatch(self.channel.traffic)
        if (probe := self._probe) is None:
            progress.update()
            progress.expect_answer(unacknowledged_bytes)
            self._bytes_before_probe = unacknowledged_bytes
            probe = self._probe = self.channel.start("ServerInfo")
        if (answer := self._answer_to(probe, retry.POLL_SECONDS)) is None:
            progress.update()
            if progress.silent_seconds < retry.ATTEMPT_SECONDS:
                is_slow = progress.bytes_moved > _PROBE_OVERHEAD_BYTES
                self.link_reason = retry.SLOW_LINK if is_slow else self.link_reason
            else:
                self._close_if_cut(probe, progress)
            return None
        progress.update()
        is_slow = progress.bytes_moved > len(answer) + _PROBE_OVERHEAD_BYTES
        self.link_reason = retry.SLOW_LINK if is_slow else None
        progress = TrafficWatch(self.channel.traffic)
        progress.update()
        self._probe, self._progress = None, progress
        info, known = parse_answer(ServerInfoResponse, answer), self.server
        server = describe(known.address, info, known.status, known.status_asked_at, known.logs)
        if server.identity != known.identity:
            self.close()
            raise Unreachable("it restarted")
        return server

    def close(self) -> None:
        self.is_closed = True
        self.channel.close()
        self._requests.put(None)

    def _answer_to(self, probe: Any, seconds: float) -> bytes | None:
        try:
            answer: bytes = probe.result(seconds)
        except grpc.FutureTimeoutError:
            return None
        except (grpc.RpcError, grpc.FutureCancelledError) as error:
            self._probe = None
            raise self.channel.translate(error) from None
        return answer

    def _close_if_cut(self, probe: Any, progress: TrafficWatch) -> None:
        """Ends the call only if another connection gets through and this one stays silent.

        So a frozen server keeps the call, and nothing is sent twice when it thaws.
        """
        began = time.monotonic()
        self.connection.fetch_info()
        self.link_reason = _STALLED
        # The server may have just thawed, or a queue on the way may delay every connection.
        seconds = max(
            retry.FAIR_CHANCE_SECONDS, min(time.monotonic() - began, retry.ATTEMPT_SECONDS)
        )
        if self._answer_to(probe, seconds) is None and self._probe is probe:
            progress.update()
            unseen_bytes = self._bytes_before_probe if progress.is_measured else math.inf
            limit = self.connection.silence_limit + self.connection.drain_seconds(unseen_bytes)
            if progress.silent_seconds > limit:
                self.connection.abandoned_transfers += 1
                self.channel.went_silent = True
                self.close()
                raise Unreachable(NO_ANSWER)

    def _read(self) -> None:
        error: ReplayError = Unreachable("the server ended the call")
        try:
            for response in self._call:
                self._probe = self._progress = self.link_reason = None
                self.connection.abandoned_transfers = 0
                self._deliver(response)
        except (grpc.RpcError, ValueError) as failure:
            self.expired = is_expiry(failure)
            error = self.channel.translate(failure)
        except ReplayError as failure:
            error = failure
        finally:
            self.error = error
            self._deliver(None)
            del self._deliver  # gRPC's own cycles keep this stream, and must not keep its owner
