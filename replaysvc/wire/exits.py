"""Runs last flushes when the interpreter exits."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from typing import Protocol

from replaysvc.wire.channel import is_forked

# How long an exit, or a dropped adder, waits for a server that takes nothing.
PARTING_SECONDS = 10.0


class Parting(Protocol):
    def part(self, timeout: float) -> None:
        """Finishes within the time, logs whatever is lost, and never raises."""


_open: weakref.WeakSet[Parting] = weakref.WeakSet()
_hooked_in: int | None = None
_has_begun = threading.Event()


def part_at_exit(member: Parting) -> None:
    global _hooked_in
    _open.add(member)
    if _hooked_in != os.getpid():
        _hooked_in = os.getpid()
        atexit.register(part_all)
        # A process that multiprocessing forked skips atexit.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, part_all, exitpriority=100)


def has_begun() -> bool:
    return _has_begun.is_set()


def part_all() -> None:
    if not is_forked():
        _has_begun.set()
        deadline = time.monotonic() + PARTING_SECONDS
        for member in list(_open):
            member.part(max(0.25, deadline - time.monotonic()))
