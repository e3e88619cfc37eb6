"""Spreads Snappy's work, which needs no GIL, over a few cores."""

from __future__ import annotations

import functools
import os
import queue
import threading
from collections.abc import Callable

# Below this a thread costs more than it saves.
_BYTES_A_THREAD = 512 << 10
# More only fight for the GIL between pieces, even on 16 cores.
_MOST_THREADS = 4


def in_parts(work: Callable[[range], None], count: int, nbytes: int) -> None:
    """Calls `work` with ranges that together make `range(count)`, and waits for them all."""
    parts = min(nbytes // _BYTES_A_THREAD, _MOST_THREADS, count)
    if parts < 2 or (parts := min(parts, _cores())) < 2:
        work(range(count))
        return
    outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run_part(part: int) -> None:
        try:
            work(range(count * part // parts, count * (part + 1) // parts))
        except Exception as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    for part in range(1, parts):
        try:
            _helper(part, os.getpid()).put(functools.partial(run_part, part))
        except RuntimeError:  # no thread can start, as in a last flush on Python 3.12
            run_part(part)
    run_part(0)
    for error in [outcomes.get() for _ in range(parts)]:
        if error:
            raise error


@functools.cache
def _helper(number: int, process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """The inbox of a thread. Unlike an executor's, it still takes work as the process exits."""
    inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            inbox.get()()

    threading.Thread(target=serve, name=f"replaysvc-snappy-{number}", daemon=True).start()
    return inbox


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
