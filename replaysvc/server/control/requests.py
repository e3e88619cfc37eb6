"""Takes clients' requests out of their reserved table."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Collection, Iterable

from replaysvc.errors import ReplayError
from replaysvc.server.control.messages import NoteReader
from replaysvc.server.storage.step_tables import StepLogs
from replaysvc.server.watching.state import ServerState
from replaysvc.wire.codec import schema
from replaysvc.wire.generated.control_pb2 import Request
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel

_FETCH_SECONDS = 4.0
_KEPT_REPLIES = 256


class RequestReader:
    """Keeps the tables' maximum priorities, and queues the ids of requests for a checkpoint."""

    def __init__(
        self,
        state: ServerState,
        logs: StepLogs,
        address: str,
        tables: Collection[str],
        wanted: queue.SimpleQueue[int],
    ) -> None:
        self._state = state
        self._tables = tables
        self._wanted = wanted
        self._closed = False
        self._channel = Channel(address)
        self._notes = NoteReader(state, logs, self._channel)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._notes.close()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            try:
                self._notes.remove_old_answers()
                message = messages.fetch(self._channel, messages.REQUEST_TABLE, _FETCH_SECONDS)
            except ReplayError:  # nearly always: nobody asked for anything
                time.sleep(0.01)
                continue
            if request := schema.parse(Request, message):
                self._handle(request)

    def _handle(self, request: Request) -> None:
        match request.WhichOneof("kind"):
            case "checkpoint":
                self._wanted.put(request.id)
            case "max_priority":
                table, priority = request.max_priority.table, request.max_priority.priority
                if table in self._tables and 0 <= priority < math.inf:
                    with self._state.edit() as status:
                        status.max_priorities[table] = max(status.max_priorities[table], priority)
            case "cleared_table":
                if request.cleared_table in self._tables:
                    with self._state.edit(announce=False) as status:
                        status.max_priorities.pop(request.cleared_table, None)
                        status.cleared_at[request.cleared_table] = time.time()
                reply(self._state, [request.id])
            case _:
                reply(self._state, [request.id], error="this server is too old for that request")


def reply(state: ServerState, ids: Iterable[int], *, result: str = "", error: str = "") -> None:
    with state.edit() as status:
        for request_id in ids:
            status.replies.add(id=request_id, result=result, error=error)
        del status.replies[:-_KEPT_REPLIES]
