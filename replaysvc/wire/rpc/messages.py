"""The reserved tables that carry messages between clients and the supervisor.

A table of one item holds the newest state, and reading it consumes nothing. A queue is read only by
the supervisor. docs/architecture.md says what each carries.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterable, Iterator
from typing import TypeVar

import cramjam
import numpy as np
from google.protobuf.message import Message

from replaysvc.config.model import RESERVED_PREFIX
from replaysvc.specs.nests import Leaf
from replaysvc.wire.codec import schema
from replaysvc.wire.generated import reverb_pb2
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.generated.steps_pb2 import LogState
from replaysvc.wire.rpc.channel import Call, Channel, Unreachable, parse_answer

STATUS_VERSION = 1
STATUS_TABLE = f"{RESERVED_PREFIX}_status"
REQUEST_TABLE = f"{RESERVED_PREFIX}_requests"
MESSAGE_TABLE = f"{RESERVED_PREFIX}_notes"  # under the name that clients of 0.2 post to
ANSWER_TABLE = f"{RESERVED_PREFIX}_answers"
JOURNAL_TABLE = f"{RESERVED_PREFIX}_journal"
SYNCED_TABLE = f"{RESERVED_PREFIX}_synced"
STEPS_TABLE = f"{RESERVED_PREFIX}_steps"
LOG_STATE_TABLE = f"{RESERVED_PREFIX}_logs"
# Each learner that follows a step table is lent one, through which it gets that table's log.
MAILBOXES = [f"{RESERVED_PREFIX}_{number}" for number in range(64)]
MESSAGE_SIGNATURE = Leaf((None,), np.dtype("uint8"))
# Long content travels in parts, which stay in the processor's cache while gRPC copies them.
PART_BYTES = 1 << 20
_Message = TypeVar("_Message", bound=Message)


def post(channel: Channel, table: str, message: bytes, timeout: float | None, key: int = 0) -> None:
    """Inserts a message, and returns once the table holds it."""
    channel.exchange("InsertStream", message_request(table, message, key), timeout)


def message_request(table: str, message: bytes, key: int = 0) -> bytes:
    return raw_request(table, bytes(cramjam.snappy.compress_raw(message)), key, len(message))


def raw_request(table: str, content: bytes, key: int = 0, length: int = 1) -> bytes:
    """An insert request for raw `content`. Reverb never reads that, so it need not be Snappy."""
    request = reverb_pb2.InsertRequest()
    chunk_key = add_chunk(request, content, length)
    item = request.items.add(key=key or secrets.randbits(64), table=table, priority=1)
    column = item.flat_trajectory.columns.add()
    column.chunk_slices.add(chunk_key=chunk_key, length=length)
    return request.SerializeToString()


def add_chunk(request: reverb_pb2.InsertRequest, content: bytes, length: int) -> int:
    """Adds a chunk that decodes to `length` bytes, and returns its key."""
    chunk = request.chunks.add(chunk_key=secrets.randbits(64), data_tensors_len=1)
    chunk.sequence_range.end = length - 1
    chunk.data.tensors.add(
        dtype=schema.dtype_code(MESSAGE_SIGNATURE.dtype),
        tensor_shape=schema.encode_shape([length]).SerializeToString(),
        tensor_content=content,
    )
    return chunk.chunk_key


def cut_into_parts(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """The same bytes, in parts of `PART_BYTES`. The last may be shorter."""
    part: list[memoryview] = []
    room = PART_BYTES
    for whole in pieces:
        rest = memoryview(whole)
        while rest:
            piece, rest = rest[:room], rest[room:]
            part.append(piece)
            if not (room := room - len(piece)):
                yield b"".join(part)
                part, room = [], PART_BYTES
    if part:
        yield b"".join(part)


def raw_contents(response: bytes) -> list[bytes]:
    """The raw content of each item in a sample response; empty for an item with no tensor."""
    return [content for _, content in _entries_in(response)]


def drain(channel: Channel, table: str) -> Iterator[list[tuple[float, bytes]]]:
    """A queue's items as they come, each as its time of insertion and its raw content.

    It ends only by raising Unreachable.
    """
    request = reverb_pb2.SampleRequest(table=table, num_samples=(1 << 31) - 1)
    with contextlib.closing(Call(channel, "SampleStream")) as call:
        call.send(request.SerializeToString())
        while True:
            yield _entries_in(call.receive())


def unpack(kind: type[_Message], content: bytes, most_bytes: int = 1 << 26) -> _Message | None:
    """The message in an item's raw content, or None if that holds something else."""
    with contextlib.suppress(cramjam.DecompressionError):
        if cramjam.snappy.decompress_raw_len(content) <= most_bytes:
            return schema.parse(kind, bytes(cramjam.snappy.decompress_raw(content)))
    return None


def fetch(channel: Channel, table: str, kind: type[_Message]) -> _Message | None:
    """Samples one message, as `unpack` gives it. Raises Unreachable if the table stays empty."""
    request = reverb_pb2.SampleRequest(table=table, num_samples=1)
    request.rate_limiter_timeout.milliseconds = 1000
    contents = raw_contents(channel.exchange("SampleStream", request.SerializeToString(), None))
    return unpack(kind, contents[0]) if contents else None


def remove(channel: Channel, table: str, keys: list[int], timeout: float | None) -> None:
    request = reverb_pb2.MutateRequest(table=table, delete_keys=keys)
    channel.call("MutatePriorities", request.SerializeToString(), timeout)


def fetch_status(channel: Channel) -> Status:
    status = fetch(channel, STATUS_TABLE, Status)
    if status is None or not status.version:
        raise _holds_garbage(STATUS_TABLE)
    return status


def fetch_log_state(channel: Channel) -> LogState:
    state = fetch(channel, LOG_STATE_TABLE, LogState)
    if state is None or not state.tables:
        raise _holds_garbage(LOG_STATE_TABLE)
    return state


def insert_counts(info: reverb_pb2.ServerInfoResponse) -> dict[str, int]:
    return {each.name: each.rate_limiter_info.insert_stats.completed for each in info.table_info}


def _entries_in(response: bytes) -> list[tuple[float, bytes]]:
    found = []
    for entry in parse_answer(reverb_pb2.SampleResponse, response).entries:
        if entry.end_of_sequence:
            at, tensors = entry.info.item.inserted_at, entry.data and entry.data[0].data.tensors
            found.append(
                (at.seconds + at.nanos / 1e9, tensors[0].tensor_content if tensors else b"")
            )
    return found


def _holds_garbage(table: str) -> Unreachable:
    # Worth another attempt: the supervisor replaces the status every second.
    return Unreachable(f"its table {table!r} holds something other than a replaysvc message")
