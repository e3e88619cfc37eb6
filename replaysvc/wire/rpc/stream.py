"""One long two-way call, on a connection of its own."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import grpc

from replaysvc.errors import ReplayError
from replaysvc.wire.rpc.channel import Channel, Unreachable, is_expiry
from replaysvc.wire.rpc.connection import Connection, ServerInfo
from replaysvc.wire.rpc.retry import ATTEMPT_SECONDS


class Stream:
    """Calls `deliver` from a thread with each response, and with None when the call ends."""

    def __init__(
        self,
        connection: Connection,
        method: str,
        deliver: Callable[[bytes | None], None],
        timeout: float = ATTEMPT_SECONDS,
        options: Sequence[tuple[str, int]] = (),
    ) -> None:
        self.connection = connection
        # Set once the call has ended; Unreachable unless the server refused something.
        self.error: ReplayError | None = None
        self.expired = self.is_closed = False
        self._deliver = deliver
        self._requests: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._channel = Channel(connection.address, connection.tls, options)
        try:
            # Looking after the call has begun shows the very engine that the call reached.
            requests = itertools.chain.from_iterable(iter(self._requests.get, None))
            self._call = self._channel.stream(method, requests)
            self.view = connection.fetch_info_on(self._channel, timeout, fresh_status=True)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._read, name="replaysvc-stream", daemon=True).start()

    def send(self, request: bytes) -> None:
        self._requests.put((request,))

    def send_lazily(self, requests: Iterator[bytes]) -> None:
        """gRPC's own thread runs the iterator, where no Ctrl-C can reach it."""
        self._requests.put(requests)

    def probe(self, timeout: float = ATTEMPT_SECONDS) -> ServerInfo:
        """Looks at the server while the call is quiet. Raises Unreachable if it is silent.

        A frozen server keeps the call, so nothing is sent twice when it thaws. The call is ended
        only when a new connection gets through and this one does not: its link was cut.
        """
        try:
            view = self.connection.fetch_info_on(self._channel, timeout, fresh_status=False)
        except Unreachable:
            view = self.connection.fetch_info(timeout)
            try:
                self._channel.call("ServerInfo", b"", ATTEMPT_SECONDS / 4)
            except Unreachable:
                self.close()
        if view.identity != self.view.identity:
            self.close()
        return view

    def close(self) -> None:
        self.is_closed = True
        self._channel.close()
        self._requests.put(None)

    def _read(self) -> None:
        error: ReplayError = Unreachable("the server ended the call")
        try:
            for response in self._call:
                self._deliver(response)
        except (grpc.RpcError, ValueError) as failure:
            self.expired = is_expiry(failure)
            error = self._channel.translate(failure)
        finally:
            self.error = error
            self._deliver(None)
