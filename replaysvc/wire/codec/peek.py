"""A few items cut out of an insert request, to be looked at later."""

from __future__ import annotations

from collections.abc import Mapping

from replaysvc.errors import ReplayError
from replaysvc.wire.codec import schema
from replaysvc.wire.codec.decode import StoredItem
from replaysvc.wire.generated.reverb_pb2 import Chunk, InsertRequest
from replaysvc.wire.generated.watching_pb2 import Copy

MAX_ITEM_BYTES = 8 << 20


def copy_newest(
    request: bytes, shared: Mapping[int, bytes], table: str, most_items: int, most_bytes: float
) -> Copy:
    """A table's last items in the request: at least one, unless that is over `MAX_ITEM_BYTES`.

    `shared` holds the encoded chunks that are not in the request itself.
    """
    parsed = InsertRequest.FromString(request)
    inline = {chunk.chunk_key: chunk for chunk in parsed.chunks}
    items, size = InsertRequest(), 0
    chunks: dict[int, bytes] = {}
    for item in (each for each in reversed(parsed.items) if each.table == table):
        keys = {part.chunk_key for x in item.flat_trajectory.columns for part in x.chunk_slices}
        new = {key: shared.get(key) or _encoded(inline[key]) for key in keys - chunks.keys()}
        size += item.ByteSize() + sum(map(len, new.values()))
        if items.items and size > most_bytes:
            break
        if size > MAX_ITEM_BYTES:
            return Copy(table=table, oversize_bytes=size)
        chunks |= new
        items.items.append(item)
        if len(items.items) >= most_items:
            break
    items.items.reverse()
    copied = b"".join([*chunks.values(), items.SerializeToString()])
    return Copy(table=table, request=copied, items=len(items.items))


def stored_items(copy: Copy) -> list[StoredItem]:
    request = schema.parse(InsertRequest, copy.request)
    if request is None:
        raise ReplayError(f"a copy of items of {copy.table!r} is damaged")
    chunks = {chunk.chunk_key: chunk for chunk in request.chunks}
    return [StoredItem(item, chunks) for item in request.items]


def _encoded(chunk: Chunk) -> bytes:
    return InsertRequest(chunks=[chunk]).SerializeToString()
