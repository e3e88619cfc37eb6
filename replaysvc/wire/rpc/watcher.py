"""Follows one server's counts and status, for all of a client's adders and readers."""

from __future__ import annotations

import math
import time

from replaysvc.errors import ReplayError
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.server_info import ServerInfo
from replaysvc.wire.rpc.tasks import Task


class Watcher:
    """Threads may share it. It fetches only while somebody asks, and one fetch serves them all.

    Attributes:
        error: Why the latest fetch failed, or None if it did not.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.error: Exception | None = None
        # The latest fetch in the background, and when it began.
        self._fetching: tuple[Task[None] | None, float] = (None, 0.0)
        # The latest answer, and when it came.
        self._answer: tuple[ServerInfo | None, float] = (None, -math.inf)

    @property
    def is_idle(self) -> bool:
        """Whether nobody has asked for a while, so that all it knows is old."""
        task, _ = self._fetching
        return (not task or task.is_done) and self._age >= 2 * retry.REFRESH_SECONDS

    def recent(self, patience: float = 0.0) -> ServerInfo | None:
        """The server as of a moment ago, or None if it has not answered lately.

        It waits up to `patience` seconds for a fetch that is due.
        """
        task, began = self._fetching
        if not task or (task.is_done and time.monotonic() - began > retry.REFRESH_SECONDS / 2):
            task = Task(self.fetch)
            self._fetching = task, time.monotonic()
        task.wait(patience)
        return self._answer[0] if self._age < 2 * retry.REFRESH_SECONDS else None

    def fetch(self, fresh_status: bool = True) -> None:
        """One attempt, on the calling thread."""
        try:
            server, self.error = self.connection.fetch_info(fresh_status=fresh_status), None
        except (ReplayError, RuntimeError) as error:  # gRPC may start no thread at exit
            server, self.error = None, error.with_traceback(None)
        self._answer = server, time.monotonic()

    @property
    def _age(self) -> float:
        return time.monotonic() - self._answer[1]
