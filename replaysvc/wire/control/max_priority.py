"""The value behind `priority="max"`: the largest that learners have set since a `clear`.

Learners report it to the supervisor, which publishes it in the status.
"""

from __future__ import annotations

import contextlib
import math
import time

from replaysvc.errors import ReplayError
from replaysvc.wire.generated.control_pb2 import Request, Status
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import LONGEST_ATTEMPT_SECONDS
from replaysvc.wire.rpc.server_info import ServerInfo
from replaysvc.wire.rpc.watcher import Watcher

# By address and table: the largest priority that this process has set, which its adders use at
# once, and the status's `cleared_at` at that time. A later `clear`, by any process, voids it.
_set_here: dict[tuple[str, str], tuple[float, float]] = {}
# When this process last cleared each table, by `time.monotonic`.
_cleared_here: dict[tuple[str, str], float] = {}


def known(connection: Connection, table: str) -> float:
    """The table's largest priority as far as this process knows; at least 1."""
    status = _status(connection)
    return max(1.0, status.max_priorities.get(table, 0.0), _own(connection, table, status))


def forget(connection: Connection, table: str) -> None:
    _cleared_here[connection.address, table] = time.monotonic()
    _set_here.pop((connection.address, table), None)


class Reporter:
    """Tells one server's supervisor of new maximums. For one thread."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._reported: dict[str, float] = {}  # since the status was last read
        self._server: ServerInfo | None = None

    def note(self, table: str, priority: float, set_at: float) -> None:
        connection = self._watcher.connection
        if set_at < _cleared_here.get((connection.address, table), -math.inf):
            return
        if (server := self._watcher.recent(LONGEST_ATTEMPT_SECONDS)) is not self._server:
            self._server, self._reported = server, {}
        status = _status(connection)
        largest = max(priority, _own(connection, table, status))
        _set_here[connection.address, table] = largest, status.cleared_at.get(table, 0.0)
        published = max(status.max_priorities.get(table, 0.0), self._reported.get(table, 1.0))
        if status.version and largest > published:
            # The next update tries again. RuntimeError: gRPC could start no thread at exit.
            with contextlib.suppress(ReplayError, RuntimeError):
                report = Request.MaxPriority(table=table, priority=largest)
                connection.post(Request(max_priority=report))
                self._reported[table] = largest


def _status(connection: Connection) -> Status:
    server = connection.latest
    return (server and server.status) or Status()


def _own(connection: Connection, table: str, status: Status) -> float:
    largest, cleared_at = _set_here.get((connection.address, table), (0.0, 0.0))
    return largest if cleared_at == status.cleared_at.get(table, 0.0) else 0.0
