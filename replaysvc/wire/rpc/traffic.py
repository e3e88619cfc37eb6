"""Whether bytes are moving on a connection, which tells a slow link from a cut one.

gRPC reports only whole messages, and one may take minutes. Linux counts each socket's bytes.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
import socket
import struct
import sys
import time

# gRPC does not show its socket, but it copies its keepalive timeout to the socket's
# TCP_USER_TIMEOUT. So each channel gets a timeout of its own, weeks long, to be found by.
_WEEKS_IN_MS = 2_000_000_000
_channels_made = itertools.count()
# tcpi_bytes_acked and tcpi_bytes_received in Linux's struct tcp_info.
_TCP_INFO = struct.Struct("120xQQ")
_USER_TIMEOUT = struct.Struct("I")
# A proxy acknowledges small requests even if its far side is cut, so they prove nothing.
_SMALL_REQUEST_BYTES = 4096


class Traffic:
    """The byte counts of the channel that was made with `options`."""

    def __init__(self) -> None:
        self._tag = _WEEKS_IN_MS + next(_channels_made) % 100_000_000
        self._descriptor = -1
        self.options = (
            ("grpc.keepalive_time_ms", _WEEKS_IN_MS),
            ("grpc.keepalive_timeout_ms", self._tag),
        )

    def counts(self) -> tuple[int, int] | None:
        """Bytes sent and received. None on other systems, and while there is no TCP socket."""
        if sys.platform != "linux":
            return None
        if _tag_of(self._descriptor) != self._tag:
            self._descriptor = _descriptors_by_tag(time.monotonic() // 0.25).get(self._tag, -1)
        counts = _tcp_option(self._descriptor, socket.TCP_INFO, _TCP_INFO)
        return (counts[0], counts[1]) if counts else None


class TrafficWatch:
    """The traffic during one wait, as of the last `update`."""

    def __init__(self, traffic: Traffic) -> None:
        self.bytes_moved = 0
        self._traffic = traffic
        self._bytes_ahead = math.inf
        self._counts: tuple[int, int] | None = None
        self._moved_at = time.monotonic()

    @property
    def is_measured(self) -> bool:
        return self._counts is not None

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._moved_at

    def expect_answer(self, bytes_ahead: int) -> None:
        """Restarts the clock. Only the bytes queued before the request count as sent."""
        self._moved_at, self._bytes_ahead = time.monotonic(), bytes_ahead

    def update(self) -> None:
        if counts := self._traffic.counts():
            before = self._counts or counts
            sent, received = counts[0] - before[0], counts[1] - before[1]
            if received or min(sent, self._bytes_ahead) >= _SMALL_REQUEST_BYTES or not self._counts:
                self._bytes_ahead -= sent
                self.bytes_moved += sent + received
                self._counts, self._moved_at = counts, time.monotonic()


@functools.lru_cache(maxsize=1)
def _descriptors_by_tag(period: float) -> dict[int | None, int]:
    """Maps tags to sockets. `period` is only the cache's key, so channels share one search."""
    try:
        return {_tag_of(int(name)): int(name) for name in os.listdir("/proc/self/fd")}
    except OSError:  # the process is out of files
        return {}


def _tag_of(descriptor: int) -> int | None:
    value = _tcp_option(descriptor, socket.TCP_USER_TIMEOUT, _USER_TIMEOUT)
    return value[0] if value else None


def _tcp_option(descriptor: int, option: int, layout: struct.Struct) -> tuple[int, ...] | None:
    # Not through `socket.socket`, which would take the descriptor over and might change its mode.
    value, size = ctypes.create_string_buffer(layout.size), ctypes.c_uint(layout.size)
    failed = ctypes.pythonapi.getsockopt(
        descriptor, socket.IPPROTO_TCP, option, value, ctypes.byref(size)
    )
    return None if failed or size.value < layout.size else layout.unpack(value.raw)
