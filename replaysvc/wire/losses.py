"""What a server's crash has cost of the items that it had acknowledged."""

from __future__ import annotations

import bisect
import math
import time

from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.rpc.retry import REFRESH_SECONDS
from replaysvc.wire.rpc.server_info import ServerInfo

# Past this many, older marks are thinned out.
_MAX_MARKS = 4096


class AckHistory:
    """When one server acknowledged how many items, to tell what its crash may have cost."""

    def __init__(self, server: ServerInfo) -> None:
        self._server = server
        # Pairs of a time and the total acknowledged by then, at most one a second.
        self._marks: list[tuple[float, int]] = [(-math.inf, 0)]

    @property
    def is_empty(self) -> bool:
        return not self._marks[-1][1]

    def add(self, count: int) -> None:
        now, marks = time.monotonic(), self._marks
        then, total = marks[-1]
        if now // 1 == then // 1:
            marks.pop()
        elif len(marks) >= _MAX_MARKS:
            del marks[1 : _MAX_MARKS // 2 : 2]
        marks.append((now, total + count))

    def count_lost(self, server: ServerInfo) -> int:
        """An upper bound on the acknowledged items that restarts have lost since the last call."""
        before = self._server
        if server.identity == before.identity or server.status_asked_at < before.status_asked_at:
            return 0
        self._server, total = server, self._marks[-1][1]
        safe_until = _safe_until(before.status, server)
        del self._marks[bisect.bisect_right(self._marks, (safe_until, math.inf)) :]
        return total - self._marks[-1][1]


def has_all_taken(before: ServerInfo, server: ServerInfo) -> bool:
    """Whether the server still has what its tables took from `before` on, synced or not."""
    if server.identity == before.identity:
        return True
    if not server.status or not before.status or server.address != before.address:
        return False
    return server.status.start == Status.CLEAN and not _losses(before.status, server.status)


def _losses(before: Status, status: Status) -> list[Status.Loss]:
    losses = [loss for loss in status.losses if loss.until > before.started_at]
    if status.start == Status.UNCLEAN or status.last_loss.until != before.last_loss.until:
        losses.append(status.last_loss)
    return losses


def _safe_until(before: Status | None, server: ServerInfo) -> float:
    """The time, by `time.monotonic`, up to which the server still has what it acknowledged."""
    status = server.status
    if not status or not before or status.start == Status.FIRST:
        return -math.inf
    was_journaled = before.HasField("journal")
    losses = [each for each in _losses(before, status) if not (was_journaled and each.recovered)]
    if not losses:
        return math.inf
    # By age, not by the clock's reading: the two machines' clocks may disagree.
    age = status.published_at - min(loss.after for loss in losses)
    oldest_status = 1.5 * REFRESH_SECONDS
    return server.status_asked_at - oldest_status - age
