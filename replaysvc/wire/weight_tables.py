"""Published weights on one server.

Each name has three reserved tables. Each holds one item, and an item's priority is its version, so
a late arrival cannot push out a newer one.

    body    the weights, as one item of many chunks: a sample gets one version whole
    head    a `WeightsHead`, inserted once the body is there
    claim   a `WeightsHead` whose key is its version: of two publishers, only one gets it in

Claims are not saved, and a crash can set the head back. Steps that carry the numbers of lost
versions must not pass for those of new ones, so a writer reserves its number before it sends them.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from replaysvc.config.machine import keep_freed_memory
from replaysvc.config.model import RESERVED_PREFIX, Table
from replaysvc.errors import ReplayError
from replaysvc.wire.codec import encode
from replaysvc.wire.codec.weights import MAX_ENCODED_BYTES
from replaysvc.wire.generated.reverb_pb2 import Chunk as StoredChunk
from replaysvc.wire.generated.reverb_pb2 import (
    InsertRequest,
    SampleRequest,
    SampleResponse,
    Trajectory,
)
from replaysvc.wire.generated.weights_pb2 import WeightsHead
from replaysvc.wire.inflight import NO_BLOCK, EncodedBlock
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Call, Channel, parse_answer

NEWEST_ONLY = Table(
    signature=messages.MESSAGE_SIGNATURE, max_size=1, sampler="max_heap", remover="min_heap"
)
# The tables are never empty once the supervisor has begun to serve.
_SAMPLE_MILLISECONDS = 2000


class WeightsTables:
    def __init__(self, name: str) -> None:
        self.body, self.head, self.claim = (
            f"{RESERVED_PREFIX}_weights_{role}/{name}" for role in ("body", "head", "claim")
        )

    def start(self, channel: Channel, epoch: float, timeout: float) -> None:
        """Inserts version 0, so that asking never has to wait for a first one."""
        _post(channel, self.head, WeightsHead(claim=1), timeout)
        _post(channel, self.claim, WeightsHead(epoch=epoch), timeout)

    def claim_version(self, channel: Channel, after: int, claim: int) -> int:
        """A version that no other publisher has. Repeating it with the same `claim` is harmless."""
        with contextlib.closing(Call(channel, "SampleStream")) as call:
            while (last := fetch(call, self.claim)).claim != claim or last.version <= after:
                last.version = last.body_version = max(after, last.version) + 1
                last.claim = claim
                _post(channel, self.claim, last, None)
        return last.version

    def reserve(self, channel: Channel, stamped: WeightsHead) -> None:
        """Tells publishers and readers that steps carry this version of an earlier epoch."""
        claim = secrets.randbits(64)
        with contextlib.closing(Call(channel, "SampleStream")) as call:
            while True:
                last, head = fetch(call, self.claim), fetch(call, self.head)
                is_later = head.epoch > stamped.epoch
                if stamped.version <= (head.continues if is_later else head.version):
                    return
                # New weights got the same number first. Unless more are coming, they are moved.
                collides = is_later and stamped.version == head.version >= last.body_version
                if last.stamped.version < stamped.version:
                    last.version = max(last.version + 1, stamped.version)
                    last.stamped.CopyFrom(WeightsHead(version=stamped.version, epoch=stamped.epoch))
                elif not collides:
                    return
                elif last.claim == claim:
                    head.version, head.last_lost = last.version, last.stamped.version
                    _post(channel, self.head, head, None)
                    return
                else:
                    last.version += 1
                last.claim = claim
                _post(channel, self.claim, last, None)

    def blocks(self, chunks: list[Chunk], head: WeightsHead) -> tuple[EncodedBlock, EncodedBlock]:
        """The blocks to send for one version: the body's, and then the head's."""
        body = _block(self.body, chunks, head.version, NO_BLOCK)
        return body, _block(self.head, [_chunk(head.SerializeToString())], head.version, body)

    def download(self, channel: Channel) -> tuple[int, NDArray[np.uint8]]:
        keep_freed_memory()
        with contextlib.closing(Call(channel, "SampleStream")) as call:
            (entry,) = parse_answer(SampleResponse, call.ask(_sample(self.body))).entries
            version = int(entry.info.item.priority)
            content, places = _make_room(entry.info.item.flat_trajectory)
            while True:
                for chunk in entry.data:
                    _copy(chunk.data.tensors[0].tensor_content, places.pop(chunk.chunk_key))
                if not places:
                    return version, content
                (entry,) = parse_answer(SampleResponse, call.receive()).entries


def fetch(call: Call, table: str) -> WeightsHead:
    """Samples a head or claim table on an open `SampleStream`, at half the cost of a new one."""
    return fetch_with_time(call, table)[0]


def fetch_with_time(call: Call, table: str) -> tuple[WeightsHead, float]:
    """As `fetch`, with the time of insertion in Unix seconds."""
    (entry,) = parse_answer(SampleResponse, call.ask(_sample(table))).entries
    at = entry.info.item.inserted_at
    return head_in(entry.data[0]), at.seconds + at.nanos / 1e9


def head_in(chunk: StoredChunk) -> WeightsHead:
    content = chunk.data.tensors[0].tensor_content  # under 128 bytes, so its prefix has one size
    return parse_answer(WeightsHead, content[len(encode.literal_prefix(1)) :])


# A key, the size of the content, and the encoded chunk.
Chunk = tuple[int, int, bytes]


def make_chunks(parts: Iterable[NDArray[np.uint8]]) -> list[Chunk]:
    """Copies the parts, so their owner may change them once this returns."""
    return list(map(_chunk, messages.cut_into_parts(part.data for part in parts)))


def _chunk(content: bytes) -> Chunk:
    """Encodes a chunk without compression, as weights hardly shrink."""
    request, size = InsertRequest(), len(content)
    key = messages.add_chunk(request, encode.literal_prefix(size) + content, size)
    return key, size, request.SerializeToString()


def _item(table: str, chunks: list[Chunk], version: int, key: int) -> bytes:
    request = InsertRequest()
    column = request.items.add(key=key, table=table, priority=version).flat_trajectory.columns.add()
    for chunk_key, size, _ in chunks:
        column.chunk_slices.add(chunk_key=chunk_key, length=size)
    return request.SerializeToString()


def _block(table: str, chunks: list[Chunk], version: int, previous: EncodedBlock) -> EncodedBlock:
    key = secrets.randbits(64)
    encoded = {chunk_key: content for chunk_key, _, content in chunks}
    return previous.followed_by(_item(table, chunks, version, key), {table: [key]}, encoded)


def _post(channel: Channel, table: str, head: WeightsHead, timeout: float | None) -> None:
    chunk = _chunk(head.SerializeToString())
    request = chunk[2] + _item(table, [chunk], head.version, key=head.version + 1)
    channel.exchange("InsertStream", request, timeout)


def _sample(table: str) -> bytes:
    request = SampleRequest(table=table, num_samples=1)
    request.rate_limiter_timeout.milliseconds = _SAMPLE_MILLISECONDS
    return request.SerializeToString()


def _make_room(item: Trajectory) -> tuple[NDArray[np.uint8], dict[int, NDArray[np.uint8]]]:
    """An array for the whole, and the part of it that each chunk fills."""
    slices = [part for column in item.columns for part in column.chunk_slices]
    ends = np.cumsum([0, *(max(0, part.length) for part in slices)]).tolist()
    if ends[-1] > MAX_ENCODED_BYTES:
        raise ReplayError("the stored weights are damaged: they are over the size limit")
    content = np.empty(ends[-1], np.uint8)
    return content, {x.chunk_key: content[ends[i] : ends[i + 1]] for i, x in enumerate(slices)}


def _copy(tensor_content: bytes, place: NDArray[np.uint8]) -> None:
    prefix = encode.literal_prefix(len(place))
    if len(tensor_content) != len(prefix) + len(place) or not tensor_content.startswith(prefix):
        raise ReplayError("the stored weights are damaged: a chunk has the wrong size")
    place[:] = np.frombuffer(tensor_content, np.uint8, offset=len(prefix))
