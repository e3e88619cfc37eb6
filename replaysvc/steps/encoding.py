"""A block as bytes, as it is sent and as it is stored. All numbers are little-endian.

A block is a count of parts in 4 bytes, each part's size in 4 bytes, and the parts: the arrays of
`_HEAD`, the columns, and the last rows. A column of strings is their lengths as int64, and then the
strings. One of 1 KiB a row or more has its first row XORed into the others, which leaves little of
a game's frames, and is then one LZ4 block with its size before it. Any other is its array's bytes.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import Any

import cramjam
import numpy as np
from numpy.typing import NDArray

from replaysvc.config.chunk_sizes import LARGE_ROW_BYTES
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Leaf
from replaysvc.steps.block import Block, Layout, with_runs_joined

# Limit on a block's decoded size, so that it fits one gRPC message and one LZ4 block.
MAX_BLOCK_BYTES = 3 << 29

_HEAD = {
    "spans": Leaf((2,), np.dtype("<i8")),
    "run": Leaf((), np.dtype("<i4")),
    "environment": Leaf((), np.dtype("<i8")),
    "previous": Leaf((), np.dtype("<i8")),
    "starts_episode": Leaf((), np.dtype(bool)),
    "ended": Leaf((), np.dtype("<i8")),
    "closed": Leaf((), np.dtype("<i8")),
}
_MAX_NUMBER = 1 << 62


class MalformedBlock(SpecError):
    """Bytes are not a block of the expected type of step."""


def encode(block: Block) -> bytes:
    head = [np.asarray(getattr(block, name), leaf.dtype) for name, leaf in _HEAD.items()]
    parts = [*map(_bytes_of, head), *map(encode_column, [*block.columns, *block.last_rows])]
    return join(parts)


def join(parts: Sequence[bytes | memoryview]) -> bytes:
    """The parts as one string of bytes, with their count and sizes first. `split` undoes it."""
    return b"".join([struct.pack(f"<{1 + len(parts)}I", len(parts), *map(len, parts)), *parts])


def decode(
    encoded: Sequence[bytes | memoryview], layout: Layout, first_environments: Sequence[int] = ()
) -> Block:
    """Decodes consecutive blocks into one, which is far faster than decoding each.

    `first_environments` has an offset for each block, which is added to its environment indices.
    """
    by_block, least = list(map(split, encoded)), len(_HEAD) + len(layout.leaves)
    for count in set(map(len, by_block)):
        if count - least not in (layout.observation_count, len(layout.last_leaves)):
            raise MalformedBlock(
                f"it has {count} parts, expected {least + layout.observation_count}"
            )
    return _decode(by_block, layout, first_environments)


def decode_runs(encoded: Sequence[bytes | memoryview]) -> Block:
    """As `decode`, but with no columns."""
    return _decode(list(map(split, encoded)), Layout(Row((), (), (), (), ())), ())


def without_columns(encoded: bytes | memoryview) -> bytes:
    """An encoded block cut down to the parts that `decode_runs` needs."""
    return join(split(encoded)[: len(_HEAD)])


def _decode(
    by_block: list[list[memoryview]], layout: Layout, first_environments: Sequence[int]
) -> Block:
    by_part = list(zip(*by_block, strict=False))
    head, counts = {}, {}
    for (name, leaf), parts in zip(_HEAD.items(), by_part, strict=False):
        counts[name] = [len(part) // leaf.nbytes for part in parts]
        head[name] = decode_column(parts, counts[name], leaf, name)
    steps, runs = counts["run"], counts["previous"]
    _require(counts["environment"] == counts["starts_episode"] == runs, "its runs differ in number")
    _require_sound_numbers(head["spans"], sum(steps))
    require_size(max(steps), layout.leaves)
    require_size(max(runs), layout.last_leaves[: layout.observation_count])

    own_runs = np.repeat(np.array(runs, np.int32), steps)
    _require(np.all(head["run"].view(np.uint32) < own_runs), "a step's run does not exist")
    head["run"] = head["run"] + np.repeat(np.cumsum([0, *runs[:-1]], dtype=np.int32), steps)
    run_count = sum(runs)
    _require(np.bincount(head["run"], minlength=run_count).all(), "a run has no step")

    if any(first_environments):
        head["environment"] = head["environment"] + np.repeat(first_environments, runs)

    labels, columns = layout.labels, by_part[len(_HEAD) :]
    block = Block(
        columns=list(map(decode_column, columns, itertools.repeat(steps), layout.leaves, labels)),
        last_rows=[
            decode_column(parts, runs, leaf, f"last {labels[column]}")
            for parts, leaf, column in zip(
                columns[len(layout.leaves) :], layout.last_leaves, layout.last_columns, strict=False
            )
        ],
        **head,
    )
    return with_runs_joined(block) if len(by_block) > 1 and run_count else block


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def encode_column(column: NDArray[Any]) -> bytes | memoryview:
    if column.dtype.hasobject:
        strings = column.ravel().tolist()
        return b"".join([np.fromiter(map(len, strings), "<i8").data, *strings])
    if column[:1].nbytes < LARGE_ROW_BYTES:
        return _bytes_of(column)
    rows = np.frombuffer(_bytes_of(column), np.uint8).reshape(len(column), -1)
    changes = rows ^ rows[0]
    changes[0] = rows[0]
    return bytes(cramjam.lz4.compress_block(changes.reshape(-1)))


def split(encoded: bytes | memoryview) -> list[memoryview]:
    count = int.from_bytes(encoded[:4], "little")
    _require(len(encoded) >= 4 + 4 * count, "it is cut short")
    sizes = struct.unpack_from(f"<{count}I", encoded, 4)
    ends, whole = list(itertools.accumulate(sizes, initial=4 + 4 * count)), memoryview(encoded)
    _require(ends[-1] == len(whole), "its parts do not add up to its size")
    return [whole[start:end] for start, end in itertools.pairwise(ends)]


def decode_column(
    parts: Sequence[memoryview], rows: list[int], leaf: Leaf, label: str
) -> NDArray[Any]:
    """The parts of several blocks, which have these numbers of rows, as one array."""
    shape, problem = (sum(rows), *leaf.fixed_shape), f"its {label} is not {leaf} for each row"
    if leaf.dtype.hasobject:
        pairs = zip(parts, rows, strict=True)
        strings = [x for part, count in pairs for x in _strings(part, count * leaf.raw_size)]
        return np.array(strings, object).reshape(shape)
    if leaf.nbytes < LARGE_ROW_BYTES:
        _require(list(map(len, parts)) == [count * leaf.nbytes for count in rows], problem)
        joined = parts[0] if len(parts) == 1 else b"".join(parts)
        return np.frombuffer(joined, leaf.dtype).reshape(shape)
    array = np.empty((sum(rows), leaf.nbytes), np.uint8)
    for part, own in zip(parts, np.split(array, np.cumsum(rows[:-1])), strict=True):
        if own.size:
            try:
                size = cramjam.lz4.decompress_block_into(part, own.reshape(-1).data)
            except cramjam.DecompressionError:
                size = -1
            _require(size == own.size, problem)
            own[1:] ^= own[0]
    return array.view(leaf.dtype).reshape(shape)


def _strings(part: memoryview, count: int) -> list[bytes]:
    problem = "its strings do not have the lengths that it gives"
    _require(len(part) >= 8 * count, problem)
    lengths = np.frombuffer(part, "<u8", count).tolist()
    ends = list(itertools.accumulate(lengths, initial=8 * count))
    _require(ends[-1] == len(part), problem)
    return [bytes(part[start:end]) for start, end in itertools.pairwise(ends)]


def require_size(rows: int, leaves: Sequence[Leaf]) -> None:
    size = rows * sum(leaf.nbytes for leaf in leaves if not leaf.dtype.hasobject)
    _require(size <= MAX_BLOCK_BYTES, f"it expands to {size:,} bytes, and the limit is 1.5 GiB")


def _require_sound_numbers(spans: NDArray[np.int64], steps: int) -> None:
    is_sound = np.all((spans > 0) & (spans < _MAX_NUMBER)) and sum(spans[:, 1].tolist()) == steps
    _require(is_sound, "its steps' numbers are out of range, or do not match their count")


def _require(is_sound: Any, problem: str) -> None:
    if not is_sound:
        raise MalformedBlock(problem)
