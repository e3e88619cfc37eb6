"""Messages between the supervisor and clients, carried by two reserved tables.

The status table holds one item, the newest; reading it consumes nothing. The request table is a
queue that only the supervisor reads.
"""

from __future__ import annotations

import secrets

import cramjam
import numpy as np

from replaysvc.config.model import RESERVED_PREFIX
from replaysvc.specs.nests import Leaf
from replaysvc.wire.codec import schema
from replaysvc.wire.generated import reverb_pb2
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.rpc.channel import Channel, Unreachable, parse_answer

STATUS_VERSION = 1
STATUS_TABLE = f"{RESERVED_PREFIX}_status"
REQUEST_TABLE = f"{RESERVED_PREFIX}_requests"
MESSAGE_SIGNATURE = Leaf((None,), np.dtype("uint8"))
_MAX_MESSAGE_BYTES = 1 << 26


def post(channel: Channel, table: str, message: bytes, timeout: float | None) -> None:
    """Inserts a message, and returns once the table holds it."""
    request = reverb_pb2.InsertRequest()
    chunk = request.chunks.add(chunk_key=secrets.randbits(64), data_tensors_len=1)
    chunk.sequence_range.end = len(message) - 1
    chunk.data.tensors.add(
        dtype=schema.dtype_code(MESSAGE_SIGNATURE.dtype),
        tensor_shape=schema.encode_shape([len(message)]).SerializeToString(),
        tensor_content=bytes(cramjam.snappy.compress_raw(message)),
    )
    item = request.items.add(key=secrets.randbits(64), table=table, priority=1)
    column = item.flat_trajectory.columns.add()
    column.chunk_slices.add(chunk_key=chunk.chunk_key, length=len(message))
    channel.exchange("InsertStream", request.SerializeToString(), timeout)


def fetch(channel: Channel, table: str, timeout: float | None) -> bytes:
    """Samples one message. Raises Unreachable if none comes in time."""
    request = reverb_pb2.SampleRequest(table=table, num_samples=1)
    # The server gives up first, so no abandoned request is left to swallow a message.
    request.rate_limiter_timeout.milliseconds = max(1, int((timeout or 2) * 500))
    response = channel.exchange("SampleStream", request.SerializeToString(), timeout)
    try:
        entry = parse_answer(reverb_pb2.SampleResponse, response).entries[0]
        content = entry.data[0].data.tensors[0].tensor_content
        if cramjam.snappy.decompress_raw_len(content) <= _MAX_MESSAGE_BYTES:
            return bytes(cramjam.snappy.decompress_raw(content))
    except (IndexError, cramjam.DecompressionError):
        pass
    raise _holds_garbage(table)


def fetch_status(channel: Channel) -> Status:
    status = schema.parse(Status, fetch(channel, STATUS_TABLE, None))
    if status is None or not status.version:
        raise _holds_garbage(STATUS_TABLE)
    return status


def _holds_garbage(table: str) -> Unreachable:
    # Worth another attempt: the supervisor replaces the status every second.
    return Unreachable(f"its table {table!r} holds something other than a replaysvc message")
