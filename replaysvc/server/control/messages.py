"""Takes adders' reports and copies out of their reserved table, and answers questions."""

from __future__ import annotations

import contextlib
import threading
import time

from replaysvc.errors import ReplayError
from replaysvc.server.storage.followers import newest_records
from replaysvc.server.storage.step_tables import StepLogs
from replaysvc.server.watching.peek_cache import MAX_BYTES
from replaysvc.server.watching.state import ServerState
from replaysvc.wire.codec import schema
from replaysvc.wire.generated.watching_pb2 import Answer, Note, Question
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel

_CALL_SECONDS = 10.0
# An asker removes its answer. One that died would leave it to be saved in every checkpoint.
_ANSWER_SECONDS = 10.0


class NoteReader:
    """For one engine. Closing it closes the channel."""

    def __init__(self, state: ServerState, logs: StepLogs, channel: Channel) -> None:
        self._state, self._logs = state, logs
        self._answered_at: dict[int, float] = {}  # by the question's id
        self._closed = False
        self._channel = channel
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._channel.close()
        self._thread.join()

    def remove_old_answers(self) -> None:
        now = time.monotonic()
        if old := [k for k, at in self._answered_at.copy().items() if now - at > _ANSWER_SECONDS]:
            messages.remove(self._channel, messages.ANSWER_TABLE, old, _CALL_SECONDS)
        for key in old:
            del self._answered_at[key]

    def _run(self) -> None:
        while not self._closed:
            with contextlib.suppress(ReplayError):  # the publisher deals with a failing engine
                for batch in messages.follow(self._channel, messages.NOTE_TABLE):
                    for at, message in batch:
                        self._handle(schema.parse(Note, message) or Note(), at)
            time.sleep(0.02)

    def _handle(self, note: Note, at: float) -> None:
        self._state.adders.add(note.adders)
        self._state.readers.add(note.readers)
        if note.HasField("receipt"):
            self._logs.followers.take_receipt(note.receipt)
        for copy in note.copies:
            self._state.copies.add(copy, at)
        if key := note.question.id:
            answer = self._answer(note.question).SerializeToString()
            self._answered_at[key] = time.monotonic()
            messages.post(self._channel, messages.ANSWER_TABLE, answer, _CALL_SECONDS, key)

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
