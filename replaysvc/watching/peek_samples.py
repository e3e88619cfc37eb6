"""Chooses which of the items that a process sends to one server are copied, for `peek`."""

from __future__ import annotations

import collections
import contextlib
import random
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from replaysvc.wire.codec.peek import copy_newest
from replaysvc.wire.generated.watching_pb2 import Copy
from replaysvc.wire.inflight import NO_BLOCK, EncodedBlock

# The most that one report copies from one table.
COPIED_ITEMS, COPIED_BYTES = 256, 256 << 10
# After the first `COPIED_BYTES`, a table's copies get this share of what is sent, and a trickle.
_SHARE, _BYTES_A_SECOND = 0.02, 2048
_MOST_WRITERS = 8
_random = random.SystemRandom()  # not the module's generator, which users seed


class _Sent(NamedTuple):
    block: EncodedBlock
    at: float  # by `time.monotonic`
    # Running totals, over this block and all before it.
    items: int
    bytes: int


class RecentBlocks:
    """For each table, the newest blocks sent since the last report: enough for one report."""

    def __init__(self) -> None:
        self.by_table: dict[str, collections.deque[_Sent]] = {}
        self._newest, self._counted_bytes = _Sent(NO_BLOCK, 0.0, 0, 0), 0

    def add(self, block: EncodedBlock) -> None:
        """Safe to repeat with the same block, as after Ctrl-C."""
        last, _, items, size = self._newest
        if block.keys is last.keys:
            return
        items += sum(map(len, block.keys.values()))
        size += len(block.request) + sum(map(len, block.chunks.values()))
        sent = _Sent(block, time.monotonic(), items, size)
        self._newest = sent._replace(block=NO_BLOCK._replace(keys=block.keys))  # without its data
        for table in block.keys:
            held = self.by_table.setdefault(table, collections.deque())
            held.append(sent)
            with contextlib.suppress(IndexError):  # the reporting thread has emptied it
                while items - held[0].items >= COPIED_ITEMS or size - held[0].bytes >= COPIED_BYTES:
                    held.popleft()

    def take(self, table: str) -> list[_Sent]:
        """Removes and returns a table's blocks, oldest first."""
        held, taken = self.by_table[table], []
        with contextlib.suppress(IndexError):
            for _ in range(len(held)):
                taken.append(held.popleft())
        return taken

    def take_byte_count(self) -> int:
        """The bytes of all blocks added since the last call."""
        before, self._counted_bytes = self._counted_bytes, self._newest.bytes
        return self._counted_bytes - before


class Copier:
    def __init__(self) -> None:
        # Bytes that each table may still copy. A large item overdraws this, and the next must wait.
        self._credit: dict[str, float] = collections.defaultdict(lambda: COPIED_BYTES)
        self._credited_at = time.monotonic()

    def copies(self, writers: Sequence[RecentBlocks]) -> list[Copy]:
        """Copies of some items from the writers' new blocks, within each table's byte budget."""
        then, self._credited_at = self._credited_at, time.monotonic()
        earned = dict.fromkeys(self._credit, (self._credited_at - then) * _BYTES_A_SECOND)
        waiting: dict[str, list[RecentBlocks]] = collections.defaultdict(list)
        for writer in writers:
            sent = writer.take_byte_count()
            for table, blocks in writer.by_table.copy().items():
                earned[table] = earned.get(table, 0) + sent * _SHARE
                waiting[table] += [writer] * bool(blocks)
        made: list[tuple[float, Copy]] = []
        for table, gain in earned.items():
            self._credit[table] = min(self._credit[table] + gain, COPIED_BYTES)
            chosen = _random.sample(waiting[table], min(len(waiting[table]), _MOST_WRITERS))
            # Spend only half of the credit, so that some is left for the items that come next.
            size = self._credit[table] / 2 / max(1, len(chosen))
            for writer in chosen:
                if self._credit[table] > 0:
                    count = COPIED_ITEMS // len(chosen)
                    made += self._copy(table, writer.take(table), count, size)
        return [copy for _, copy in sorted(made, key=lambda each: each[0])]

    def _copy(
        self, table: str, blocks: list[_Sent], items: int, size: float
    ) -> Iterator[tuple[float, Copy]]:
        for block, at, _, _ in reversed(blocks):
            copy = copy_newest(block.request, block.chunks, table, items, size)
            self._credit[table] -= len(copy.request)
            items, size = items - copy.items, size - len(copy.request)
            yield at, copy
            if items <= 0 or size <= 0 or 0 < copy.items < len(block.keys[table]):
                return
