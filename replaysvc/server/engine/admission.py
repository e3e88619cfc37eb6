"""Refuses new clients when the engine's open files run short, by replacing Reverb's `accept4`.

Each connection is an open file. If `accept4` fails for lack of one, Reverb's gRPC never accepts
again, and the next checkpoint aborts the process. The replacement resets a new connection that
would use one of the last few files, so there is always room to save. Clients retry, and get in
when others leave.

The supervisor must get in even then, and its TCP connections would look like any other. So it
connects to a private Unix socket, and the replacement hands those connections to gRPC as well.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import resource
import select
import socket
import struct
import threading
import time
from typing import Any

from . import native

_Accept = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, use_errno=True
)
_accept = _Accept(("accept4", native.libc))
# Open files kept free for a checkpoint and for the supervisor's connections.
_RESERVED_FILES = 32
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Gate:
    def __init__(self, reverb: Any, port: int, private_socket: str) -> None:
        self._port = port
        self._refused = 0
        self._limit = _raise_file_limit()
        # A new file gets the lowest free number, so a number this high means the rest are taken.
        self._first_reserved = max(0, self._limit - _RESERVED_FILES)
        self._private = socket.socket(socket.AF_UNIX)
        self._private.bind(f"\0{private_socket}")
        self._private.listen()
        self._private.setblocking(False)
        self._callback = _Accept(self._accept)  # must live as long as the process
        native.redirect(reverb, "accept4", self._callback)
        threading.Thread(target=self._wake_grpc_for_private_clients, daemon=True).start()

    def usage(self) -> dict[str, int]:
        """The fields of the supervisor's `OpenFiles`."""
        count = len(os.listdir("/proc/self/fd")) - 1  # less the listing's own
        return {
            "count": count,
            "limit": self._limit,
            "free_for_clients": max(0, self._first_reserved - count),
            "refused": self._refused,
        }

    def _accept(self, listener: int, address: int, length: int, flags: int) -> int:
        descriptor: int = _accept(self._private.fileno(), address, length, flags)
        if descriptor >= 0:
            return descriptor
        while (descriptor := _accept(listener, address, length, flags)) >= self._first_reserved:
            self._refused += 1
            with socket.socket(fileno=descriptor) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        # gRPC reads this only after a failure. With any other error it would stop listening.
        ctypes.set_errno(errno.EAGAIN)
        return descriptor

    def _wake_grpc_for_private_clients(self) -> None:
        """gRPC calls `accept4` only when its own port has a connection, so this makes one."""
        while select.select([self._private], [], []):
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", self._port), timeout=1).close()
            time.sleep(0.005)


def _raise_file_limit() -> int:
    """Raises the soft limit to the hard one. Only `select` needs 1,024, and gRPC avoids it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard
