"""One gRPC connection to a Reverb server. Each call here is a single attempt."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
import queue
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from replaysvc.errors import ReplayError, SpecError
from replaysvc.lifecycle import is_forked, note_channel, refuse_after_fork
from replaysvc.wire.rpc.traffic import Traffic

_Message = TypeVar("_Message", bound=Message)
_SERVICE = "/deepmind.reverb.ReverbService/"
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # A new channel must be a new connection, free of an old one's back-off or dead socket.
    ("grpc.use_local_subchannel_pool", 1),
    # Retrying is ours to do: only we know which items were acknowledged.
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
)
# The server understood these calls and said no. Any other failure may pass.
_REFUSALS = ("INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "UNIMPLEMENTED")
# How gRPC words an answer in another protocol.
_NOT_GRPC = re.compile(r"Expected SETTINGS frame|http1\.x server")
NO_ANSWER = "no answer"


class Unreachable(ReplayError):
    """One attempt got no answer. Callers try again; users see ReplayTimeout instead."""


@dataclasses.dataclass(frozen=True)
class Tls:
    """Paths of PEM files: the authority to trust, and this client's certificate and key."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise SpecError("a client certificate needs both cert and key")

    def read(self) -> list[bytes | None]:
        return [_read_pem(name, getattr(self, name)) for name in ("ca", "key", "cert")]


def _read_pem(name: str, path: str | None) -> bytes | None:
    if path is None:
        return None
    try:
        content = pathlib.Path(path).read_bytes()
    except OSError as error:
        raise SpecError(f"{name}: cannot read {path!r}: {error.strerror}") from None
    if b"-----BEGIN " not in content:
        raise SpecError(f"{name}: {path!r} is not a PEM file")
    return content


class Channel:
    """A gRPC channel whose calls take and return serialized bytes."""

    def __init__(
        self, address: str, tls: Tls | None = None, options: Sequence[tuple[str, int]] = ()
    ) -> None:
        note_channel(self)
        self.address = address
        self.traffic = Traffic()
        self.has_answered = False
        self.went_silent = False  # True if it was closed because no bytes moved
        options = [*_OPTIONS, *self.traffic.options, *options]
        if tls is None:
            self._channel = grpc.insecure_channel(address, options)
        else:
            credentials = grpc.ssl_channel_credentials(*tls.read())
            self._channel = grpc.secure_channel(address, credentials, options)

    def call(self, method: str, request: bytes, timeout: float | None) -> bytes:
        refuse_after_fork()
        try:
            response: bytes = self._channel.unary_unary(_SERVICE + method)(request, timeout=timeout)
        except (grpc.RpcError, ValueError) as error:
            raise self.translate(error) from None
        self.has_answered = True
        return response

    def start(self, method: str) -> Any:
        """The future of a call with an empty request and no deadline. Dropping it cancels it."""
        try:
            return self._channel.unary_unary(_SERVICE + method).future(b"")
        except (grpc.RpcError, ValueError) as error:
            raise self.translate(error) from None

    def stream(self, method: str, requests: Iterator[bytes], timeout: float | None = None) -> Any:
        """A call that iterates over responses and has `cancel()`."""
        refuse_after_fork()
        try:
            return self._channel.stream_stream(_SERVICE + method)(requests, timeout=timeout)
        except (grpc.RpcError, ValueError) as error:
            raise self.translate(error) from None

    def exchange(self, method: str, request: bytes, timeout: float | None) -> bytes:
        """Sends one request on a stream and returns the first response."""
        with contextlib.closing(Call(self, method, timeout)) as call:
            return call.ask(request)

    def translate(self, error: Any) -> ReplayError:
        """A gRPC error as ours: `ReplayError` if the server refused, and else `Unreachable`."""
        error.__traceback__ = None  # gRPC's errors hold themselves, and so the callers' frames
        if self.went_silent:
            return Unreachable(NO_ANSWER)
        if not hasattr(error, "code"):  # a closed channel, or a stream that just ended
            return Unreachable("the connection was closed")
        details = repr(str(error.details())[:300])
        if error.code().name in _REFUSALS:
            return ReplayError(f"the server at {self.address} refused the call: {details}")
        if _NOT_GRPC.search(details):
            return Unreachable("what answers there does not speak gRPC: is it the admin port?")
        return Unreachable(NO_ANSWER if is_expiry(error) else details)

    def close(self) -> None:
        if not is_forked():
            self._channel.close()


class Call:
    """A stream for one thread, which reads the responses itself. Dropping it ends it."""

    def __init__(self, channel: Channel, method: str, timeout: float | None = None) -> None:
        self.channel = channel
        # Reverb drops pending answers when the requests end, so the stream is held open.
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._call = channel.stream(method, iter(self._requests.get, b""), timeout)
        weakref.finalize(self, self._requests.put, b"").atexit = False

    def send(self, request: bytes) -> None:
        self._requests.put(request)

    def ask(self, request: bytes) -> bytes:
        self.send(request)
        return self.receive()

    def receive(self) -> bytes:
        try:
            response: bytes = next(self._call)
        except (grpc.RpcError, StopIteration) as error:
            raise self.channel.translate(error) from None
        return response

    def close(self) -> None:
        self._requests.put(b"")
        self._call.cancel()


def parse_answer(kind: type[_Message], answer: bytes) -> _Message:
    try:
        return kind.FromString(answer)
    except DecodeError:
        raise Unreachable(f"its answer is not a {kind.__name__}") from None


def is_expiry(error: Any) -> bool:
    return hasattr(error, "code") and error.code().name == "DEADLINE_EXCEEDED"
