"""How clients write to the logs of step tables, through reserved tables.

A client inserts an entry into a queue that only the supervisor reads, and the queue's count of
inserts then says how many entries came up to its own. The supervisor publishes how many it has
made safe.
"""

from __future__ import annotations

import contextlib
import json
import secrets
from collections.abc import Callable, Sequence

from replaysvc.errors import SpecError
from replaysvc.wire.generated.steps_pb2 import LogState
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel
from replaysvc.wire.rpc.connection import Connection, call_with_retries
from replaysvc.wire.rpc.retry import POLL_SECONDS, Wait, WaitReason, polling
from replaysvc.wire.rpc.server_info import ServerInfo, fetch_insert_counts


def insert_request(tables: Sequence[str], *record: bytes) -> tuple[bytes, int]:
    """The request that queues a record, after a JSON line of table names; and the item's key."""
    key, entry = secrets.randbits(64), b"".join([json.dumps(tables).encode(), b"\n", *record])
    return messages.raw_request(messages.STEPS_TABLE, entry, key), key


def submit(connection: Connection, table: str, writer: int, record: bytes, wait: Wait) -> None:
    """Returns once a record is in the log. It may be sent twice, and is taken once."""
    request, _ = insert_request([table], record)

    def attempt(channel: Channel) -> LogState:
        server = own.fetch_info_on(channel, fresh_status=False)
        channel.exchange("InsertStream", request, None)
        return wait_for_sync(channel, server, own.explain_wait)

    # Closed on the way out, so that a call which was given up cannot take effect later.
    with contextlib.closing(connection.another()) as own:
        state = call_with_retries(lambda: own.watched(attempt, len(request)), wait, [own])
    if error := refusal_in(state, writer):
        raise error


def wait_for_sync(
    channel: Channel, server: ServerInfo, explain: Callable[[WaitReason | None], None]
) -> LogState:
    """Returns once the entries that the queue has taken so far are safe."""
    position = fetch_insert_counts(channel, server)[messages.STEPS_TABLE]
    for _ in polling(longest=2 * POLL_SECONDS):
        if (state := messages.fetch_log_state(channel)).synced >= position:
            break
        problem = f"cannot be written ({state.error!r})" if state.error else "waits for its disk"
        explain(WaitReason(f"the server's log of steps {problem}", healthy=True))
    return state


def refusal_in(state: LogState, writer: int) -> SpecError | None:
    causes = [refusal.cause for refusal in state.refusals if refusal.writer == writer]
    return SpecError(f"the server refused a write: {causes[0]!r}") if causes else None
