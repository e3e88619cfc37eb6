"""Rates and waiting times, measured in the same way for adders and for readers."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Iterator

_RATE_SECONDS = 5.0


class Rate:
    """The rate of a count that grows in bursts, such as a batch each minute.

    It is measured from one burst to a later one, since the number of bursts in a fixed window
    would jump about. The rate falls once the next burst is overdue, and then becomes 0.
    """

    def __init__(self) -> None:
        self._bursts: collections.deque[tuple[float, int]] = collections.deque()

    def update(self, count: int, at: float) -> None:
        """Takes the total so far, and the time at which it was reached."""
        bursts = self._bursts
        if not bursts or count != bursts[-1][1]:
            bursts.append((at, count))
        while len(bursts) > 2 and bursts[-1][0] - bursts[1][0] >= _RATE_SECONDS:
            bursts.popleft()

    def per_second(self, now: float) -> float:
        if len(self._bursts) < 2:
            return 0.0
        (first_at, first), (last_at, last) = self._bursts[0], self._bursts[-1]
        pause = max(b[0] - a[0] for a, b in itertools.pairwise(self._bursts))
        if now - last_at > max(_RATE_SECONDS, 2 * pause):
            return 0.0
        return (last - first) / max(last_at - first_at, now - pause - first_at, 0.01)


class Waits:
    """The time that callers have waited for a server. Any thread may wait, or read."""

    def __init__(self) -> None:
        self.seconds = 0.0  # the total of the waits that have ended
        self._began: dict[int, float] = {}  # by thread

    def in_progress(self) -> float:
        """The seconds so far of the longest wait that has not ended."""
        now = time.monotonic()
        return now - min(self._began.copy().values(), default=now)

    def so_far(self) -> float:
        return self.seconds + self.in_progress()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        thread, began = threading.get_ident(), time.monotonic()
        try:
            self._began[thread] = began
            yield
        finally:
            self._began.pop(thread, None)
            waited = time.monotonic() - began
            self.seconds += waited
