"""Where Reverb listens, which it has no option for, and cutting its clients off."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

from replaysvc.server.engine import native

_Bind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint)
_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::ffff:127.0.0.1"}


class Listener:
    """Stands in for Reverb's `bind`, so that the port is never open to more than was asked."""

    def __init__(
        self, reverb: Any, port: int, loopback: bool, before_opening: Callable[[], None]
    ) -> None:
        self.error: OSError | None = None
        self._port = port
        self._loopback = loopback
        self._before_opening = before_opening
        self._socket: socket.socket | None = None
        self._callback = _Bind(self._bind)  # must live as long as the process
        native.redirect(reverb, "bind", self._callback)

    def _bind(self, descriptor: int, address: int, length: int) -> int:
        (port,) = struct.unpack_from("!H", ctypes.string_at(address, length), 2)
        if port != self._port:
            return int(native.libc.bind(descriptor, ctypes.c_void_p(address), length))
        if self._socket is None:
            self._before_opening()
        self._socket = socket.socket(fileno=os.dup(descriptor))
        try:
            # gRPC turns this on, which lets a second server take half of the connections.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 0)
            self._socket.bind((_LOOPBACK[self._socket.family] if self._loopback else "", port))
        except OSError as error:
            self.error = error
            return -1
        return 0

    def cut_clients_off(self) -> None:
        """Ends every connection but this process's own, and refuses new ones.

        Reverb's own way to stop acknowledges inserts that it never made.
        """
        assert self._socket is not None
        self._socket.shutdown(socket.SHUT_RDWR)
        own = {local for _, local, peer in _connections() if peer[1] == self._port}
        for pause in (0.05, 0):  # the second round is for a connection that was being accepted
            for connection, local, peer in _connections():
                if local[1] == self._port and peer not in own:
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
            time.sleep(pause)


def _connections() -> Iterator[tuple[socket.socket, tuple[str, int], tuple[str, int]]]:
    """This process's open TCP connections, each with its own end and its peer's."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.dup(int(name))
            stack.callback(os.close, descriptor)
            connection = socket.socket(fileno=descriptor)
            stack.callback(connection.detach)
            if connection.family in _LOOPBACK:
                yield connection, _end(connection.getsockname()), _end(connection.getpeername())


def _end(address: Any) -> tuple[str, int]:
    return address[0].removeprefix("::ffff:"), address[1]
