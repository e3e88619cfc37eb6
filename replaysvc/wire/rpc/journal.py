"""How clients and the supervisor share the journal, through two reserved tables.

A client inserts an entry into a queue that only the supervisor reads. For each entry that it has
synced, the supervisor inserts an item into a second table. So the tables' counts of inserts, which
any client can ask for, say how many entries the journal has taken and how many of those are safe.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import cramjam

from replaysvc.config.model import RESERVED_PREFIX, Table
from replaysvc.wire.codec import schema
from replaysvc.wire.codec.keys import Keys
from replaysvc.wire.generated import reverb_pb2
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.generated.journal_pb2 import JournalEntry
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Call, Channel, parse_answer
from replaysvc.wire.rpc.retry import WaitReason

ENTRY_TABLE = f"{RESERVED_PREFIX}_journal"
SYNCED_TABLE = f"{RESERVED_PREFIX}_synced"
# Writers bound what they leave in the queue, so it need not.
TABLES = {
    ENTRY_TABLE: Table(
        signature=messages.MESSAGE_SIGNATURE, max_size=1 << 30, sampler="fifo", max_times_sampled=1
    ),
    SYNCED_TABLE: Table(signature=messages.MESSAGE_SIGNATURE, max_size=1),
}
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.1
_EXPLAIN_SECONDS = 0.25
# Enough to fill a link with a long round trip.
_ENTRIES_IN_FLIGHT = 16
_MAX_ENTRY_BYTES = (1 << 31) - 1  # protobuf's own limit


class Counts(NamedTuple):
    """Of one engine's entries."""

    taken: int
    synced: int


def counts_in(info: reverb_pb2.ServerInfoResponse) -> Counts | None:
    """None if the server has no journal."""
    inserts = {each.name: each.rate_limiter_info.insert_stats.completed for each in info.table_info}
    return Counts(inserts[ENTRY_TABLE], inserts[SYNCED_TABLE]) if SYNCED_TABLE in inserts else None


def post(channel: Channel, entries: Iterable[JournalEntry]) -> None:
    """Returns once the entries are in the queue, in order."""
    with contextlib.closing(Call(channel, "InsertStream")) as call:

        def taken() -> int:
            return len(parse_answer(reverb_pb2.InsertResponse, call.receive()).keys)

        waiting = 0
        for entry in entries:
            call.send(messages.message_request(ENTRY_TABLE, entry.SerializeToString()))
            waiting += 1
            if waiting >= _ENTRIES_IN_FLIGHT:
                waiting -= taken()
        while waiting:
            waiting -= taken()


def append(
    channel: Channel,
    entries: Iterable[JournalEntry],
    fetch_counts: Callable[[], Counts],
    explain: Callable[[WaitReason], None],
    pause: Callable[[float], None] = time.sleep,
) -> None:
    """Returns once the entries are synced. While that takes long, `explain` is told why.

    `fetch_counts` must raise Unreachable if another engine answers.
    """
    post(channel, entries)
    position, synced = fetch_counts()
    began = explained_at = time.monotonic()
    while synced < position:
        now = time.monotonic()
        if now - explained_at > _EXPLAIN_SECONDS:
            explained_at, problem = now, _problem_in(messages.fetch_status(channel))
            explain(WaitReason(f"the server's journal {problem}", healthy=True))
        pause(min(max(_FIRST_PAUSE_SECONDS, (now - began) / 3), _LONGEST_PAUSE_SECONDS))
        synced = fetch_counts().synced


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
    with contextlib.suppress(cramjam.DecompressionError):
        if cramjam.snappy.decompress_raw_len(packed) <= _MAX_ENTRY_BYTES:
            entry = schema.parse(JournalEntry, bytes(cramjam.snappy.decompress_raw(packed)))
            return entry if entry and entry.WhichOneof("change") else None
    return None


def _problem_in(status: Status) -> str:
    if status.journal.error:
        return f"cannot be written ({status.journal.error!r})"
    if not status.journal.is_full:
        return "waits for its disk"
    error = status.checkpoints.last_error
    remedy = f"the last one failed: {error!r}" if error else "raise --journal-limit"
    return f"is full, and waits for a checkpoint ({remedy})"
