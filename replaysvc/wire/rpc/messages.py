"""Messages between the supervisor and clients, carried by reserved tables.

The status table holds one item, the newest; reading it consumes nothing. The tables of requests and
of notes are queues that only the supervisor reads. It leaves answers to notes in a fourth.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator

import cramjam
import numpy as np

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
NOTE_TABLE = f"{RESERVED_PREFIX}_notes"
ANSWER_TABLE = f"{RESERVED_PREFIX}_answers"
STEPS_TABLE = f"{RESERVED_PREFIX}_steps"
LOG_STATE_TABLE = f"{RESERVED_PREFIX}_logs"
# Each follower of a step table is lent one.
MAILBOXES = [f"{RESERVED_PREFIX}_{number}" for number in range(64)]
MESSAGE_SIGNATURE = Leaf((None,), np.dtype("uint8"))
_MAX_MESSAGE_BYTES = 1 << 26


def post(channel: Channel, table: str, message: bytes, timeout: float | None, key: int = 0) -> None:
    """Inserts a message, and returns once the table holds it."""
    channel.exchange("InsertStream", message_request(table, message, key), timeout)


def message_request(table: str, message: bytes, key: int = 0) -> bytes:
    return raw_request(table, bytes(cramjam.snappy.compress_raw(message)), key, len(message))


def raw_request(table: str, content: bytes, key: int = 0, length: int = 1) -> bytes:
    """Reverb never looks at an item's content, so bulky ones need not be in Snappy."""
    request = reverb_pb2.InsertRequest()
    chunk = request.chunks.add(chunk_key=secrets.randbits(64), data_tensors_len=1)
    chunk.sequence_range.end = length - 1
    chunk.data.tensors.add(
        dtype=schema.dtype_code(MESSAGE_SIGNATURE.dtype),
        tensor_shape=schema.encode_shape([length]).SerializeToString(),
        tensor_content=content,
    )
    item = request.items.add(key=key or secrets.randbits(64), table=table, priority=1)
    column = item.flat_trajectory.columns.add()
    column.chunk_slices.add(chunk_key=chunk.chunk_key, length=length)
    return request.SerializeToString()


def endless_request(table: str) -> bytes:
    """For a queue's items as they come."""
    return reverb_pb2.SampleRequest(table=table, num_samples=(1 << 31) - 1).SerializeToString()


def raw_contents(response: bytes) -> list[bytes]:
    """Of the items in an answer to that. One that holds something else gives an empty one."""
    entries = parse_answer(reverb_pb2.SampleResponse, response).entries
    return [_content_of(entry) for entry in entries if entry.end_of_sequence]


def drain(channel: Channel, table: str) -> Iterator[list[bytes]]:
    """The raw contents of a queue's items as they come. Ends by raising Unreachable."""
    with contextlib.closing(Call(channel, "SampleStream")) as call:
        yield raw_contents(call.ask(endless_request(table)))
        while True:
            yield raw_contents(call.receive())


def fetch(channel: Channel, table: str, timeout: float | None) -> bytes:
    """Samples one message. Raises Unreachable if none comes in time."""
    request = reverb_pb2.SampleRequest(table=table, num_samples=1)
    # The server gives up first, so no abandoned request is left to swallow a message.
    request.rate_limiter_timeout.milliseconds = max(1, int((timeout or 2) * 500))
    response = channel.exchange("SampleStream", request.SerializeToString(), timeout)
    for entry in parse_answer(reverb_pb2.SampleResponse, response).entries[:1]:
        if (message := _message_in(entry)) is not None:
            return message
    raise _holds_garbage(table)


def follow(channel: Channel, table: str) -> Iterator[list[tuple[float, bytes]]]:
    """A queue's messages as they come, each with the time of its insertion, until an error."""
    request = reverb_pb2.SampleRequest(table=table, num_samples=1 << 30)
    with contextlib.closing(Call(channel, "SampleStream")) as call:
        response = call.ask(request.SerializeToString())
        while True:
            entries = parse_answer(reverb_pb2.SampleResponse, response).entries
            found = ((entry.info.item.inserted_at, _message_in(entry)) for entry in entries)
            yield [(at.seconds + at.nanos / 1e9, message) for at, message in found if message]
            response = call.receive()


def remove(channel: Channel, table: str, keys: list[int], timeout: float | None) -> None:
    request = reverb_pb2.MutateRequest(table=table, delete_keys=keys)
    channel.call("MutatePriorities", request.SerializeToString(), timeout)


def fetch_status(channel: Channel) -> Status:
    status = schema.parse(Status, fetch(channel, STATUS_TABLE, None))
    if status is None or not status.version:
        raise _holds_garbage(STATUS_TABLE)
    return status


def fetch_log_state(channel: Channel) -> LogState:
    state = schema.parse(LogState, fetch(channel, LOG_STATE_TABLE, None))
    if state is None or not state.tables:
        raise _holds_garbage(LOG_STATE_TABLE)
    return state


def _content_of(entry: reverb_pb2.SampleResponse.Entry) -> bytes:
    try:
        return entry.data[0].data.tensors[0].tensor_content
    except IndexError:
        return b""


def _message_in(entry: reverb_pb2.SampleResponse.Entry) -> bytes | None:
    with contextlib.suppress(cramjam.DecompressionError):
        content = _content_of(entry)
        if cramjam.snappy.decompress_raw_len(content) <= _MAX_MESSAGE_BYTES:
            return bytes(cramjam.snappy.decompress_raw(content))
    return None


def _holds_garbage(table: str) -> Unreachable:
    # Worth another attempt: the supervisor replaces the status every second.
    return Unreachable(f"its table {table!r} holds something other than a replaysvc message")
