"""Tells when a signal is waiting for a main thread that is inside TensorFlow.

Python runs signal handlers only on the main thread, between two of its own instructions. Until
then a signal shows only as a byte on the descriptor of `signal.set_wakeup_fd`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import socket
import sys
import threading
import time
from typing import Any

import tensorflow as tf

# A program's own handler may only want to stop after this step, so its batch gets time to come.
_OWN_HANDLER_SECONDS = 5.0

# For each signal that the main thread has yet to handle, the time at which waits give way to it.
_deadlines: set[float] = set()


def watch() -> None:
    """Starts watching for signals, unless off the main thread or an event loop already does."""
    if threading.current_thread() is threading.main_thread():
        ours = _wakeup_socket().fileno()
        if (previous := signal.set_wakeup_fd(ours)) not in (-1, ours):
            signal.set_wakeup_fd(previous)


def raise_if_interrupted() -> None:
    """Fails the operation that the main thread waits for, so that its handler can run."""
    if time.monotonic() > min(_deadlines.copy(), default=float("inf")):
        if sys.version_info < (3, 12):
            from tensorflow.python.eager.core import _NotOkStatusException

            _defer_constructor(_NotOkStatusException)
            _defer_constructor(tf.errors.UnknownError)
        raise InterruptedError("a signal, such as Ctrl-C, ended the wait for a batch")


def _defer_constructor(error_class: Any) -> None:
    """Has an error's Python constructor run only once one of its attributes is read.

    Otherwise the waiting handler runs inside it, and pybind11, which is making the error, turns
    the KeyboardInterrupt into a RuntimeError. From Python 3.12 on, pybind11 does not.
    """
    if (construct := error_class.__init__) is Exception.__init__:
        return

    def construct_and_get(error: Any, name: str) -> Any:
        if not vars(error):
            construct(error, *error.args)
        return object.__getattribute__(error, name)

    error_class.__getattr__, error_class.__init__ = construct_and_get, Exception.__init__


@functools.cache
def _wakeup_socket() -> socket.socket:
    reading, writing = socket.socketpair()
    writing.setblocking(False)
    threading.Thread(target=_read, args=(reading,), name="replaysvc-signals", daemon=True).start()
    if hasattr(os, "register_at_fork"):  # a child's signals are not this process's
        os.register_at_fork(after_in_child=functools.partial(signal.set_wakeup_fd, -1))
    return writing


def _read(reading: socket.socket) -> None:
    while received := reading.recv(1):
        if received[0] in (signal.SIGINT, signal.SIGTERM):
            raises = signal.getsignal(received[0]) is signal.default_int_handler
            _deadlines.add(time.monotonic() + (0.05 if raises else _OWN_HANDLER_SECONDS))
            # The main thread runs this right after its handlers. It is C, so none can interrupt it.
            api = ctypes.pythonapi
            api.Py_AddPendingCall(api.PySet_Clear, ctypes.py_object(_deadlines))
