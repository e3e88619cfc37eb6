"""The engine's set-up as a process: its end, scheduling and memory."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time

from .native import libc

_PR_SET_PDEATHSIG = 1


def set_up(supervisor_pid: int) -> None:
    """Runs before Reverb is loaded, so that all its threads inherit what is set here."""
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != supervisor_pid:
        os._exit(1)
    # Reverb wakes a thread for every item. Under this policy a woken thread waits its turn, and
    # then finds many items, instead of preempting the one that brings them.
    with contextlib.suppress(OSError):  # some sandboxes forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    threading.Thread(target=_keep_returning_memory, daemon=True).start()


def _keep_returning_memory() -> None:
    while True:
        began = time.monotonic()
        libc.malloc_trim(0)  # glibc keeps freed memory until it is asked
        # Allocation waits meanwhile, so a large heap is trimmed less often.
        time.sleep(min(max(2, 200 * (time.monotonic() - began)), 60))
