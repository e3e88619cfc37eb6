"""Fills a buffer from a step table's log, whether that comes from servers or from files."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable

import numpy as np

from replaysvc.buffer import editing
from replaysvc.buffer.store import Store
from replaysvc.steps import encoding, log_records
from replaysvc.steps.block import Layout, select
from replaysvc.steps.log_records import Header, Kind, Record

# Blocks are decoded together, up to this size.
_DECODED_BYTES = 16 << 20
_MOST_WRITERS = 100_000


class LogApplier:
    """Applies log records to a store. A block that comes again, from any shard, is skipped.

    Attributes:
        seen: By writer, the sequence numbers that it has taken: a sorted list of the starts and
            the stops of their ranges.
    """

    def __init__(self, store: Store, layout: Layout, part: tuple[int, int] = (0, 1)) -> None:
        self.seen: dict[int, list[int]] = {}
        self.clears, self.lock = 0, store.lock
        self._store, self._layout, self._part = store, layout, part
        self._most_steps = 1 + _DECODED_BYTES // (1 + sum(leaf.nbytes for leaf in layout.leaves))
        store.start(layout)

    def apply(self, records: Iterable[Record], oldest: int = 0) -> None:
        """Applies records in order, skipping steps before `oldest` (a count of table inserts)."""
        with self._store.lock:
            # Raise any error now, since below a record is marked as seen before it is stored.
            self._store.settle()
            self._store.require_room()
            blocks, steps = list[Record](), 0
            for record in records:
                header = record.header
                if header.kind == Kind.STEPS and not self._is_new(header):
                    continue
                if header.kind == Kind.STEPS and header.inserts >= oldest:
                    blocks.append(record)
                    if (steps := steps + header.steps) < self._most_steps:
                        continue
                self._append(blocks)
                blocks, steps = [], 0
                if header.kind != Kind.STEPS:
                    self._change(record)
                elif header.inserts < oldest:
                    self._append([record], oldest - header.inserts)
            self._append(blocks)

    def clear(self) -> None:
        with self._store.lock:
            self._store.clear()
            self.seen, self.clears = {}, self.clears + 1

    def _append(self, records: list[Record], skipped: int = 0) -> None:
        if not records:
            return
        firsts = [record.header.first_environment for record in records]
        block = encoding.decode([record.payload for record in records], self._layout, firsts)
        rank, world = self._part
        if skipped or world > 1:
            is_own = (block.environment % world == rank)[block.run]
            block = select(block, is_own & (np.arange(len(is_own)) >= skipped))
        self._store.append(block)

    def _change(self, record: Record) -> None:
        if record.header.kind != Kind.GONE:
            editing.apply(self._store, log_records.decode_edit(record, self._layout))
        elif ring := self._store.settle():
            numbers, first = ring.open_episodes(), record.header.writer
            is_own = (numbers >= first) & (numbers < first + log_records.NUMBERS_A_WRITER)
            ring.end_episodes(numbers[:0], numbers[is_own])

    def _is_new(self, header: Header) -> bool:
        bounds, sequence = self.seen.pop(header.writer, []), header.sequence
        self.seen[header.writer] = bounds
        if len(self.seen) > _MOST_WRITERS:
            self.seen = dict(itertools.islice(self.seen.items(), _MOST_WRITERS // 2, None))
        place = bisect.bisect_right(bounds, sequence)
        if place % 2:
            return False
        # Where the new range touches its neighbours, the equal bounds cancel.
        near = slice(max(0, place - 1), place + 1)
        bounds[near] = sorted({*bounds[near]} ^ {sequence, sequence + 1})
        return True
