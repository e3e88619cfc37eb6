"""Published weights on one server.

Each name has three reserved tables. Each holds one item, and an item's priority is its version, so
a late arrival cannot push out a newer one.

    body    the weights, as one item of many chunks: a sample gets one version whole
    head    a `WeightsHead`, inserted once the body is there
    claim   a `WeightsHead` whose key is its version: of two publishers, only one gets it in
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from replaysvc.config.model import RESERVED_PREFIX, Table
from replaysvc.errors import ReplayError
from replaysvc.wire.codec import encode, schema
from replaysvc.wire.codec.weights import MAX_ENCODED_BYTES
from replaysvc.wire.generated.reverb_pb2 import (
    InsertRequest,
    SampleRequest,
    SampleResponse,
    Trajectory,
)
from replaysvc.wire.generated.weights_pb2 import WeightsHead
from replaysvc.wire.inflight import NO_BLOCK, Block
from replaysvc.wire.rpc import control
from replaysvc.wire.rpc.channel import Call, Channel, keep_freed_memory, parse_answer

NEWEST_ONLY = Table(
    signature=control.MESSAGE_SIGNATURE, max_size=1, sampler="max_heap", remover="min_heap"
)
# Small enough to stay in the processor's cache while gRPC and protobuf copy it.
_CHUNK_BYTES = 1 << 20
# The tables are never empty once the supervisor has begun to serve.
_SAMPLE_MILLISECONDS = 2000


class WeightsTables:
    def __init__(self, name: str) -> None:
        self.body, self.head, self.claim = (
            f"{RESERVED_PREFIX}_weights_{role}/{name}" for role in ("body", "head", "claim")
        )

    def start(self, channel: Channel, timeout: float) -> None:
        """Inserts version 0, so that asking never has to wait for a first one."""
        for table in (self.head, self.claim):
            _post(channel, table, WeightsHead(claim=1), timeout)

    def fetch_head(self, call: Call) -> WeightsHead:
        """On a `SampleStream`. Keeping one open costs half as much as making new ones."""
        return _head_in(call.ask(_sample(self.head)))

    def claim_version(self, channel: Channel, after: int, claim: int) -> int:
        """A version that no other publisher has. Repeating it with the same `claim` is harmless."""
        while True:
            last = _head_in(channel.exchange("SampleStream", _sample(self.claim), None))
            if last.claim == claim and last.version > after:
                return last.version
            head = WeightsHead(version=max(after, last.version) + 1, claim=claim)
            _post(channel, self.claim, head, None)

    def blocks(self, chunks: list[Chunk], version: int) -> tuple[Block, Block]:
        """The body's and the head's."""
        head = WeightsHead(version=version, bytes=sum(size for _, size, _ in chunks))
        body = _block(self.body, chunks, version, NO_BLOCK)
        return body, _block(self.head, [_chunk(head.SerializeToString())], version, body)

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


# A key, the size of the content, and the encoded chunk.
Chunk = tuple[int, int, bytes]


def make_chunks(parts: Iterable[NDArray[np.uint8]]) -> list[Chunk]:
    """Copies the parts, so their owner may change them once this returns."""
    return [_chunk(b"".join(pieces)) for pieces in _in_pieces(parts)]


def _in_pieces(parts: Iterable[NDArray[np.uint8]]) -> Iterator[list[memoryview]]:
    pieces, room = [], _CHUNK_BYTES
    for part in parts:
        while len(part):
            piece, part = part[:room], part[room:]
            pieces.append(piece.data)
            if not (room := room - len(piece)):
                yield pieces
                pieces, room = [], _CHUNK_BYTES
    if pieces:
        yield pieces


def _chunk(content: bytes) -> Chunk:
    """Not compressed, as weights hardly shrink."""
    request, size = InsertRequest(), len(content)
    chunk = request.chunks.add(chunk_key=secrets.randbits(64), data_tensors_len=1)
    chunk.sequence_range.end = size - 1
    chunk.data.tensors.add(
        dtype=schema.dtype_code(control.MESSAGE_SIGNATURE.dtype),
        tensor_shape=schema.encode_shape([size]).SerializeToString(),
        tensor_content=encode.literal_prefix(size) + content,
    )
    return chunk.chunk_key, size, request.SerializeToString()


def _item(table: str, chunks: list[Chunk], version: int, key: int) -> bytes:
    request = InsertRequest()
    column = request.items.add(key=key, table=table, priority=version).flat_trajectory.columns.add()
    for chunk_key, size, _ in chunks:
        column.chunk_slices.add(chunk_key=chunk_key, length=size)
    return request.SerializeToString()


def _block(table: str, chunks: list[Chunk], version: int, previous: Block) -> Block:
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


def _head_in(response: bytes) -> WeightsHead:
    (entry,) = parse_answer(SampleResponse, response).entries
    content = entry.data[0].data.tensors[0].tensor_content
    return parse_answer(WeightsHead, content[len(encode.literal_prefix(1)) :])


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
