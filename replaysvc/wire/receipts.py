"""When a server acknowledged how many items, to tell what its crash may have cost."""

from __future__ import annotations

import bisect
import math
import time

from replaysvc.wire.connection import ServerView
from replaysvc.wire.generated.control_pb2 import Status

_MAX_MARKS = 4096
# A status is up to this old when it is read.
_STATUS_AGE_SECONDS = 1.5


class Receipts:
    def __init__(self, view: ServerView) -> None:
        self._view = view
        # A time, and the total acknowledged by then: one for each second with any.
        self._marks: list[tuple[float, int]] = [(-math.inf, 0)]

    def add(self, count: int) -> None:
        now, marks = time.monotonic(), self._marks
        then, total = marks[-1]
        if now // 1 == then // 1:
            marks.pop()
        elif len(marks) >= _MAX_MARKS:
            del marks[1 : _MAX_MARKS // 2 : 2]
        marks.append((now, total + count))

    def settle(self, view: ServerView) -> int:
        """Takes a fresh view. Returns an upper bound on the acknowledged items now gone."""
        before, self._view, status = self._view, view, view.status
        if view.identity == before.identity:
            return 0
        saved_at = -math.inf
        if status and status.start != Status.FIRST:
            has_no_new_loss = before.status and status.last_loss == before.status.last_loss
            if status.start == Status.CLEAN and has_no_new_loss:
                return 0
            if status.last_loss.after:
                # By age, not by the clock's reading: the two machines' clocks may disagree.
                age = status.published_at - status.last_loss.after + _STATUS_AGE_SECONDS
                saved_at = time.monotonic() - age
        total = self._marks[-1][1]
        del self._marks[bisect.bisect_right(self._marks, (saved_at, math.inf)) :]
        return total - self._marks[-1][1]
