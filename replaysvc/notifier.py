"""Waiting for another thread, in a way that Ctrl-C cannot break."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable


class Notifier:
    """Wakes the threads that wait for a condition to hold.

    `threading.Condition` and `Event` are written in Python, so a KeyboardInterrupt inside them can
    leave their lock held for good. Here a waiter holds nothing that another thread needs.
    """

    def __init__(self) -> None:
        self._waiters: set[threading.Lock] = set()

    def notify(self) -> None:
        """Call it after a change that a waiter's condition may depend on."""
        for waiter in self._waiters.copy():
            with contextlib.suppress(RuntimeError):  # it is awake already
                waiter.release()

    def wait_for(self, condition: Callable[[], object], seconds: float) -> bool:
        """Whether the condition came to hold within the time."""
        deadline, waiter = time.monotonic() + seconds, threading.Lock()
        waiter.acquire()
        try:
            self._waiters.add(waiter)
            while not condition():
                if (remaining := deadline - time.monotonic()) <= 0:
                    return False
                waiter.acquire(timeout=min(remaining, threading.TIMEOUT_MAX))
            return True
        finally:
            self._waiters.discard(waiter)
