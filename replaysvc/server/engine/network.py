"""Controls Reverb's listening socket, by replacing its `bind`.

Reverb listens on every interface, and lets a second server share its port, with no option for
either. The replacement binds the same socket to the address that was asked for, so the port is
never open more widely, even for a moment. Reverb calls `bind` just after loading its checkpoint,
so the replacement is also where the engine waits for the supervisor's "open".
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import native

_Bind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint)
_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::ffff:127.0.0.1"}


class Listener:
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

    @property
    def is_bound(self) -> bool:
        """False for a running server means that Reverb did not call the replacement."""
        return self._socket is not None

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
        """Ends every connection to the port, and refuses new ones.

        Reverb's own way to stop acknowledges inserts that it never made.
        """
        assert self._socket is not None
        self._socket.shutdown(socket.SHUT_RDWR)
        for pause in (0.05, 0):  # the second round is for a connection that was being accepted
            for connection in _tcp_sockets():
                with contextlib.suppress(OSError):
                    if connection.getsockname()[1] == self._port:
                        connection.shutdown(socket.SHUT_RDWR)
            time.sleep(pause)


def _tcp_sockets() -> Iterator[socket.socket]:
    """A duplicate of each of this process's TCP sockets, open until the next is asked for."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.dup(int(name))
            stack.callback(os.close, descriptor)
            duplicate = socket.socket(fileno=descriptor)
            stack.callback(duplicate.detach)
            if duplicate.family in _LOOPBACK:
                yield duplicate
