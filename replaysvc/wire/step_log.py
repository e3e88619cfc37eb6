"""How clients write to the logs of step tables, through reserved tables.

A client inserts an entry into a queue that only the supervisor reads, and the queue's count of
inserts then says how many entries came up to its own. The supervisor publishes how many it has
made safe.
"""

from __future__ import annotations

import contextlib
import functools
import json
import secrets
import threading
import time
from collections.abc import Callable, Sequence

from replaysvc.errors import ReplayError, SpecError
from replaysvc.notifier import Notifier
from replaysvc.wire.generated.reverb_pb2 import ServerInfoResponse
from replaysvc.wire.generated.steps_pb2 import LogState
from replaysvc.wire.inflight import EncodedBlock, InFlight
from replaysvc.wire.rpc import messages, watchdog
from replaysvc.wire.rpc.channel import Channel, Unreachable, parse_answer
from replaysvc.wire.rpc.connection import Connection, ServerInfo, call_with_retries, identity_of
from replaysvc.wire.rpc.retry import Wait, WaitReason
from replaysvc.wire.rpc.stream import Stream

# Unless a caller waits, a writer asks this often. Until it hears, it only keeps its blocks.
_UNHURRIED_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 0.1
# It asks sooner once it keeps this much.
_KEPT_BYTES = 8 << 20


def insert_request(tables: Sequence[str], *record: bytes) -> tuple[bytes, int]:
    """An entry is a line of JSON with the tables' names, and a record. Also gives its key."""
    key, entry = secrets.randbits(64), b"".join([json.dumps(tables).encode(), b"\n", *record])
    return messages.raw_request(messages.STEPS_TABLE, entry, key), key


def submit(connection: Connection, table: str, writer: int, record: bytes, wait: Wait) -> None:
    """Returns once a record is in the log. It may be sent twice, and is taken once."""
    request, _ = insert_request([table], record)

    def attempt(channel: Channel) -> LogState:
        server = own.fetch_info_on(channel, fresh_status=False)
        with watchdog.watching(channel, own.silence_limit + own.drain_seconds(len(request))):
            channel.exchange("InsertStream", request, None)
            return wait_for_sync(channel, server, functools.partial(setattr, own, "journal_reason"))

    # Closed on the way out, so that a call which was given up cannot take effect later.
    with contextlib.closing(connection.another()) as own:
        state = call_with_retries(functools.partial(own.attempt, attempt), wait, [own])
    if error := refusal_in(state, writer):
        raise error


def wait_for_sync(
    channel: Channel, server: ServerInfo, explain: Callable[[WaitReason | None], None]
) -> LogState:
    """Returns once the entries that the queue has taken so far are safe."""
    info = parse_answer(ServerInfoResponse, channel.call("ServerInfo", b"", None))
    if identity_of(info) != server.identity:
        raise Unreachable("it restarted")  # and each engine counts from zero
    queue = next(table for table in info.table_info if table.name == messages.STEPS_TABLE)
    began = time.monotonic()
    while (
        state := messages.fetch_log_state(channel)
    ).synced < queue.rate_limiter_info.insert_stats.completed:
        problem = f"cannot be written ({state.error!r})" if state.error else "waits for its disk"
        explain(WaitReason(f"the server's log of steps {problem}", healthy=True))
        time.sleep(min(max(0.0005, (time.monotonic() - began) / 4), _LONGEST_PAUSE_SECONDS))
    explain(None)
    return state


def refusal_in(state: LogState, writer: int) -> SpecError | None:
    causes = [refusal.cause for refusal in state.refusals if refusal.writer == writer]
    return SpecError(f"the server refused a write: {causes[0]!r}") if causes else None


class Confirmer:
    """A thread that lasts as long as one stream, and learns which of its blocks are safe.

    `on_state` is given each state, with the newest block that it covers, if that is a new one.
    """

    def __init__(
        self,
        stream: Stream,
        in_flight: InFlight,
        on_state: Callable[[LogState, EncodedBlock | None], None],
    ) -> None:
        self.wait_reason: WaitReason | None = None
        self.is_asking = False  # meanwhile the writer looks whether the link is cut
        self._stream, self._in_flight, self._on_state = stream, in_flight, on_state
        self._is_awaited, self._is_due = False, Notifier()
        threading.Thread(target=self._run, name="replaysvc-confirm", daemon=True).start()

    def wake(self) -> None:
        if self._is_behind():
            self._is_due.notify()

    def request_sync(self) -> None:
        """Asks now, even with no new block, since the tables' counts may have changed."""
        self._is_awaited = True
        self._is_due.notify()

    def _is_behind(self) -> bool:
        in_flight = self._in_flight
        is_large = in_flight.total_bytes - in_flight.done_bytes > _KEPT_BYTES
        return self._is_awaited or (is_large and bool(in_flight.unsynced))

    def _run(self) -> None:
        stream, in_flight, pause = self._stream, self._in_flight, 0.0
        # Once the stream is closed, the writer connects again, and starts another thread.
        with contextlib.closing(stream), contextlib.suppress(ReplayError):
            while not stream.is_closed:
                if (
                    not self._is_due.wait_for(self._is_behind, _UNHURRIED_SECONDS)
                    and not in_flight.unsynced
                ):
                    continue
                self._is_awaited, newest = False, next(reversed(in_flight.unsynced.copy()), None)
                self.is_asking = True
                state = wait_for_sync(stream.channel, stream.server, self._explain)
                self.is_asking = False
                if not stream.is_closed:
                    self._on_state(state, newest)
                # A writer that a ratio holds back asks ever less often, and less so in a crowd.
                crowd = max(counts.writers for counts in state.tables.values())
                pause = 0.0 if newest else min(2 * pause + 0.001, max(0.02, crowd / 500))
                self._is_due.wait_for(lambda: in_flight.unsynced, pause)

    def _explain(self, reason: WaitReason | None) -> None:
        self.wait_reason = reason
