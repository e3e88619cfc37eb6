"""Reads what clients leave for the supervisor: requests, questions, reports and copies."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable

from replaysvc.errors import ReplayError
from replaysvc.server.storage.followers import newest_records
from replaysvc.server.storage.step_tables import StepLogs
from replaysvc.server.watching.peek_cache import MAX_BYTES
from replaysvc.server.watching.state import ServerState
from replaysvc.wire.actors import MISSING_SECONDS
from replaysvc.wire.generated.control_pb2 import Request
from replaysvc.wire.generated.watching_pb2 import Answer, ClientMessage, Question
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel
from replaysvc.wire.rpc.retry import TABLE_LOCK_SECONDS

_KEPT_REPLIES = 256


class MessageReader:
    """Reads one engine's queues. Puts the ids of requests for a checkpoint in `checkpoints`."""

    def __init__(
        self, state: ServerState, logs: StepLogs, address: str, checkpoints: queue.SimpleQueue[int]
    ) -> None:
        self._state, self._logs, self._checkpoints = state, logs, checkpoints
        self._answered_at: dict[int, float] = {}  # by the question's id
        self._channel, self._closed = Channel(address), threading.Event()
        jobs = [
            (self._read_requests, 0.02),
            (self._read_messages, 0.02),
            (self._remove_old_answers, 2),
        ]
        self._threads = [threading.Thread(target=self._repeat, args=x, daemon=True) for x in jobs]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        self._channel.close()
        for thread in self._threads:
            thread.join()

    def _repeat(self, job: Callable[[], None], pause: float) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(ReplayError):  # the publisher deals with a failing engine
                job()
            self._closed.wait(pause)

    def _read_requests(self) -> None:
        for batch in messages.drain(self._channel, messages.REQUEST_TABLE):
            for _, content in batch:
                if request := messages.unpack(Request, content):
                    self._carry_out(request)

    def _read_messages(self) -> None:
        for batch in messages.drain(self._channel, messages.MESSAGE_TABLE):
            for at, content in batch:
                self._handle(messages.unpack(ClientMessage, content) or ClientMessage(), at)

    def _remove_old_answers(self) -> None:
        """Removes the answers that dead clients left, or each checkpoint would save them."""
        now = time.monotonic()
        if old := [k for k, at in self._answered_at.copy().items() if now - at > MISSING_SECONDS]:
            messages.remove(self._channel, messages.ANSWER_TABLE, old, TABLE_LOCK_SECONDS)
        for key in old:
            del self._answered_at[key]

    def _carry_out(self, request: Request) -> None:
        match request.WhichOneof("kind"):
            case "checkpoint":
                self._checkpoints.put(request.id)
            case "max_priority":
                table, priority = request.max_priority.table, request.max_priority.priority
                if table in self._state.declarations and 0 <= priority < math.inf:
                    with self._state.edit() as status:
                        status.max_priorities[table] = max(status.max_priorities[table], priority)
            case "cleared_table":
                if request.cleared_table in self._state.declarations:
                    with self._state.edit(announce=False) as status:
                        status.max_priorities.pop(request.cleared_table, None)
                        status.cleared_at[request.cleared_table] = time.time()
                reply(self._state, [request.id])
            case _:
                reply(self._state, [request.id], error="this server is too old for that request")

    def _handle(self, message: ClientMessage, at: float) -> None:
        self._state.adders.add(message.adders)
        self._state.readers.add(message.readers)
        if message.HasField("follower"):
            self._logs.followers.take_state(message.follower)
        for copy in message.copies:
            self._state.copies.add(copy, at)
        if key := message.question.id:
            answer = self._answer(message.question).SerializeToString()
            self._answered_at[key] = time.monotonic()
            messages.post(self._channel, messages.ANSWER_TABLE, answer, TABLE_LOCK_SECONDS, key)

    def _answer(self, question: Question) -> Answer:
        state, table = self._state, question.table
        if question.HasField("follow"):
            return self._logs.followers.lend(question.id, question.follow)
        if log := self._logs.tables.get(table):
            answer = newest_records(log, question.items, MAX_BYTES)
            answer.id = question.id
            return answer
        if not table:
            adders, readers = state.adders.reports(), state.readers.reports()
            return Answer(id=question.id, adders=adders, readers=readers)
        cleared_at = state.read().cleared_at.get(table, 0.0)
        return Answer(id=question.id, copies=state.copies.newest(table, question.items, cleared_at))


def reply(state: ServerState, ids: Iterable[int], *, result: str = "", error: str = "") -> None:
    with state.edit() as status:
        for request_id in ids:
            status.replies.add(id=request_id, result=result, error=error)
        del status.replies[:-_KEPT_REPLIES]
