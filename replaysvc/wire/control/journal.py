"""How clients and the supervisor share the journal, through two reserved tables.

A client inserts an entry into a queue that only the supervisor reads. For each entry that it has
synced, the supervisor inserts an item into a second table. So the tables' counts of inserts, which
any client can ask for, say how many entries the journal has taken and how many of those are safe.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable

from replaysvc.config.model import Table
from replaysvc.wire.codec.keys import Keys
from replaysvc.wire.generated import reverb_pb2
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.generated.journal_pb2 import JournalEntry
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Call, Channel, parse_answer
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.messages import JOURNAL_TABLE, SYNCED_TABLE
from replaysvc.wire.rpc.retry import (
    POLL_SECONDS,
    REFRESH_SECONDS,
    TABLE_LOCK_SECONDS,
    WaitReason,
    polling,
)
from replaysvc.wire.rpc.server_info import fetch_insert_counts

# The journal's queue has no real size limit, since writers limit what they leave in it.
TABLES = {
    JOURNAL_TABLE: Table(
        signature=messages.MESSAGE_SIGNATURE, max_size=1 << 30, sampler="fifo", max_times_sampled=1
    ),
    SYNCED_TABLE: Table(signature=messages.MESSAGE_SIGNATURE, max_size=1),
}
# An entry costs about as much as a block, so unless a caller waits, changes gather for this long.
GATHER_SECONDS = 0.2
# Enough to fill a link with a long round trip.
_ENTRIES_IN_FLIGHT = 16
_MAX_ENTRY_BYTES = (1 << 31) - 1  # protobuf's own limit


def post(channel: Channel, entries: Iterable[JournalEntry]) -> None:
    """Returns once the entries are in the queue, in order."""
    with contextlib.closing(Call(channel, "InsertStream")) as call:

        def taken() -> int:
            return len(parse_answer(reverb_pb2.InsertResponse, call.receive()).keys)

        waiting = 0
        for entry in entries:
            call.send(messages.message_request(JOURNAL_TABLE, entry.SerializeToString()))
            waiting += 1
            if waiting >= _ENTRIES_IN_FLIGHT:
                waiting -= taken()
        while waiting:
            waiting -= taken()


def append(
    channel: Channel,
    entries: Iterable[JournalEntry],
    fetch_counts: Callable[[], dict[str, int]],
    explain: Callable[[WaitReason], None],
    sleep: Callable[[float], None] = time.sleep,
) -> None:
    """Returns once the entries are synced. While that takes long, `explain` is told why.

    `fetch_counts` is a `fetch_insert_counts` for the channel's engine.
    """
    post(channel, entries)
    position, explained_at = 0, 0.0
    for waited in polling(0.001, 2 * POLL_SECONDS, sleep):
        counts = fetch_counts()
        position = position or counts[JOURNAL_TABLE]
        if counts[SYNCED_TABLE] >= position:
            return
        if waited - explained_at > REFRESH_SECONDS / 4:
            explained_at, problem = waited, _problem_in(messages.fetch_status(channel))
            explain(WaitReason(f"the server's journal {problem}", healthy=True))


def submit(connection: Connection, entry: JournalEntry) -> bool:
    """Has the supervisor apply a deletion or a clear, and sync it. False if there is no journal."""

    def attempt(channel: Channel) -> bool:
        server = connection.fetch_info_on(channel, fresh_status=False)
        if server.journal_entries is None:
            return False
        fetch_counts = functools.partial(fetch_insert_counts, channel, server)
        append(channel, [entry], fetch_counts, connection.explain_wait)
        return True

    return connection.watched(attempt, entry.ByteSize(), TABLE_LOCK_SECONDS)


def confirm(channel: Channel, count: int) -> None:
    """For the supervisor: tells clients that this many more entries are synced."""
    keys = Keys()
    request = reverb_pb2.InsertRequest()
    chunk = request.chunks.add(chunk_key=keys.one(), data_tensors_len=1)
    chunk.data.tensors.add()
    for _ in range(count):
        item = request.items.add(key=keys.one(), table=SYNCED_TABLE)
        item.flat_trajectory.columns.add().chunk_slices.add(chunk_key=chunk.chunk_key, length=1)
    channel.exchange("InsertStream", request.SerializeToString(), None)


def unpack(packed: bytes) -> JournalEntry | None:
    """None if the bytes hold something else."""
    entry = messages.unpack(JournalEntry, packed, _MAX_ENTRY_BYTES)
    return entry if entry and entry.WhichOneof("change") else None


def _problem_in(status: Status) -> str:
    if status.journal.error:
        return f"cannot be written ({status.journal.error!r})"
    if not status.journal.is_full:
        return "waits for its disk"
    error = status.checkpoints.last_error
    remedy = f"the last one failed: {error!r}" if error else "raise --journal-limit"
    return f"is full, and waits for a checkpoint ({remedy})"
