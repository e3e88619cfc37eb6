"""The records of a step table's log. Each is a header and a payload, and is stored and sent whole.

kind     payload
STEPS    a block
UPDATE   keys, and new values for some of their columns
DELETE   keys of the episodes to remove; then, from the server, which of its steps those are
GONE     nothing: the writer has died, so its episodes are truncated
CLEAR    nothing. It is never stored, since the log starts afresh
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.specs import nests
from replaysvc.steps import encoding
from replaysvc.steps.block import Layout
from replaysvc.steps.encoding import MalformedBlock
from replaysvc.trajectories.windows import Ints

# A writer's steps have numbers from its id up to this many more.
NUMBERS_A_WRITER = 1 << 40

_HEADER = struct.Struct("<B?xx2I9Q")


class Kind(enum.IntEnum):
    STEPS = 1
    UPDATE = 2
    DELETE = 3
    GONE = 4
    CLEAR = 5


class Header(NamedTuple):
    kind: int
    # From the writer. `sequence` counts its records from 1, so one that is resent is known.
    is_last: bool = False
    environments: int = 0
    steps: int = 0
    writer: int = 0
    sequence: int = 0
    # From the server. `epoch` is random for each run of a server, and `ordinal` counts records.
    epoch: int = 0
    ordinal: int = 0
    # The table's counts before this record.
    inserts: int = 0
    samples: int = 0
    episodes: int = 0
    # The table's index for the writer's first environment, which decides the learner (`part`) that
    # gets each. A writer sends its shard's index as a minimum, or all shards would start at rank 0.
    first_environment: int = 0
    # When the server received the record, in Unix milliseconds.
    time: int = 0

    def pack(self) -> bytes:
        return _HEADER.pack(*self)


class Record(NamedTuple):
    header: Header
    payload: memoryview

    @classmethod
    def parse(cls, content: bytes | memoryview) -> Record:
        if len(content) < _HEADER.size:
            raise MalformedBlock("it is cut short")
        return cls(Header._make(_HEADER.unpack_from(content)), memoryview(content)[_HEADER.size :])

    def pack(self) -> bytes:
        return b"".join([self.header.pack(), self.payload])


class Edit(NamedTuple):
    """A change to stored steps."""

    keys: NDArray[np.uint64]
    # A value for each key, by column. None deletes the keys' episodes.
    columns: dict[int, NDArray[Any]] | None = None


def join_records(records: Iterable[Record]) -> bytes:
    """Packs records into one message. `records_in` unpacks them."""
    return encoding.join([part for x in records for part in (x.header.pack(), x.payload)])


def records_in(joined: bytes) -> list[Record]:
    parts = encoding.split(joined) if joined else []
    headers = (Header._make(_HEADER.unpack(part)) for part in parts[::2])
    return list(map(Record, headers, parts[1::2]))


def has_part(header: Header, part: tuple[int, int]) -> bool:
    """Whether the learner with this `(rank, world)` needs the record."""
    rank, world = part
    is_own = (rank - header.first_environment) % world < header.environments
    return is_own or header.kind != Kind.STEPS


def encode_deletion(keys: NDArray[np.uint64], deleted: Ints | None = None) -> bytes:
    """`deleted` are spans of the table's steps, counted by its inserts."""
    spans = b"" if deleted is None else deleted.tobytes()
    return encoding.join([keys.astype("<u8").tobytes(), spans])


def encode_update(edit: Edit) -> bytes:
    assert edit.columns is not None
    keys, columns = edit.keys.astype("<u8").tobytes(), np.array(list(edit.columns), "<i8").tobytes()
    return encoding.join([keys, columns, *map(encoding.encode_column, edit.columns.values())])


def decode_edit(record: Record, layout: Layout) -> Edit:
    parts = encoding.split(record.payload)
    if len(parts) < 2 or len(parts[0]) % 8 or len(parts[1]) % 8:
        raise MalformedBlock("it does not start with keys")
    keys, columns = np.frombuffer(parts[0], "<u8"), np.frombuffer(parts[1], "<i8").tolist()
    if record.header.kind == Kind.DELETE:
        return Edit(keys)
    _, _, *changeable = layout.columns
    if len(columns) != len(parts) - 2 or not {*columns} <= {*nests.leaves(changeable)}:
        raise MalformedBlock("it names other columns than rewards, discounts and extras")
    encoding.require_size(len(keys), [layout.leaves[column] for column in columns])
    values = (
        encoding.decode_column([part], [len(keys)], layout.leaves[column], layout.labels[column])
        for column, part in zip(columns, parts[2:], strict=True)
    )
    return Edit(keys, dict(zip(columns, values, strict=True)))


def deleted_spans(record: Record) -> Ints:
    return np.frombuffer(encoding.split(record.payload)[1], "<i8").reshape(-1, 2)
