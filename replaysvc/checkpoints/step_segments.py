"""Step tables as release 0.2 stored them, and their migration to a log.

That release kept a step table in Reverb, many steps to an item. Such a segment holds `segment`
steps of one environment, across episodes, and then up to `max_window - 1` more rows:

    large   for each column of strings or of 1 KiB a step, its rows; of a frame stack, its frames
    rows    for each row, the other columns and two flags, packed as the bytes of one record
    steps   how many of its steps are its own

A segment's key encodes a number (`wire/codec/keys`). Within one environment, two segments' numbers
differ by the count of rows between their starts.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaysvc.checkpoints.spool import Spool
from replaysvc.config import chunk_sizes
from replaysvc.config.model import Config, Table
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf
from replaysvc.steps import encoding
from replaysvc.steps.block import Layout, last_steps, random_first_number
from replaysvc.steps.from_rows import block_of_rows
from replaysvc.steps.log_records import Header, Kind, Record
from replaysvc.wire.codec.decode import Decoder, arrays_of
from replaysvc.wire.codec.keys import counts_of


def segment_tables(config: Config) -> dict[str, Table]:
    """The step tables that a server with this declaration kept in Reverb, as Reverb saw them."""
    return {
        name: Table.model_construct(
            signature=_signature(table), max_size=max(1, table.max_size // size)
        )
        for name, table in config.tables.items()
        if table.steps and (size := table.steps.segment)
    }


def as_log(spool: Spool, name: str, table: Table) -> Iterator[Record]:
    """Converts each segment to a log record, as if all came from one writer."""
    layout = Layout(table.row)
    signature = _signature(table)
    record_type = _record_type(table)
    decoder, writer = Decoder(signature), random_first_number()
    header = Header(Kind.STEPS, environments=1 << 31, writer=writer)
    # By the key number of a segment's successor: the segment's last step number and environment.
    ends: dict[int, tuple[int, int]] = {}
    for index in range(spool.size(name)):
        key, *_, raws = decoder.decode(spool.items(name, [index])[0])
        *large, packed, own_steps = arrays_of(raws, signature)
        rows = packed.view(record_type)[:, 0]
        columns = [
            large.pop(0) if chunk_sizes.is_large(leaf) else rows[str(i)]
            for i, leaf in enumerate(layout.declared)
        ]
        steps = np.flatnonzero(~rows["is_last"])[: int(own_steps)]
        is_first = rows["start_of_episode"] | (np.arange(len(rows)) == 0)
        block = block_of_rows(layout, columns, is_first, steps, writer + header.inserts)

        count = int(counts_of(np.array([key], np.uint64))[0])
        lasts = last_steps(block.run, len(block.previous))
        has_ended, numbers = rows["is_last"][steps[lasts] + 1], block.numbers[lasts]
        previous, environment = ends.pop(count + int(steps[0]), (0, len(ends)))
        ends[count + int(steps[-1] + 1 + has_ended[-1])] = int(numbers[-1]), environment
        block.previous[:], block.environment[:] = [previous, *numbers[:-1]], environment
        block.starts_episode[0] = rows["start_of_episode"][steps[0]]
        header = header._replace(steps=len(steps), sequence=index + 1)
        yield Record(header, memoryview(encoding.encode(block._replace(ended=numbers[has_ended]))))
        episodes = header.episodes + int(block.starts_episode.sum())
        header = header._replace(
            ordinal=index + 1, inserts=header.inserts + len(steps), episodes=episodes
        )


def _record_type(table: Table) -> np.dtype[Any]:
    """A field for each small column, named by its number, and then the flags."""
    leaves = enumerate(nests.leaves(table.row))
    small = [(str(i), x.dtype, x.fixed_shape) for i, x in leaves if not chunk_sizes.is_large(x)]
    return np.dtype([*small, ("start_of_episode", bool), ("is_last", bool)])


def _signature(table: Table) -> tuple[Leaf, ...]:
    large = filter(chunk_sizes.is_large, nests.leaves(table.row))
    records = Leaf((None, _record_type(table).itemsize), np.dtype("uint8"))
    return *(leaf.frame.with_leading(None) for leaf in large), records, Leaf((), np.dtype("int32"))
