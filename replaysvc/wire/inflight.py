"""Blocks that the server has yet to acknowledge."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from replaysvc.wire.codec import encode


class EncodedBlock(NamedTuple):
    """Items that travel in one request."""

    request: bytes
    keys: Mapping[str, list[int]]  # by table
    # The shared chunks that the items point into, and the keys of those that later items may use.
    chunks: Mapping[int, bytes]
    keep: frozenset[int]
    # Running totals, over this block and all before it.
    total_items: int
    total_bytes: int
    # A step table's block travels as one item, so its steps and their running total are kept too.
    steps: int = 0
    total_steps: int = 0

    def followed_by(
        self,
        request: bytes,
        keys: Mapping[str, list[int]],
        chunks: Mapping[int, bytes] | None = None,
        keep: frozenset[int] = frozenset(),
        steps: int = 0,
    ) -> EncodedBlock:
        """A new block whose running totals continue from this one's."""
        chunks = chunks or {}
        items, size = sum(map(len, keys.values())), len(request) + sum(map(len, chunks.values()))
        totals = self.total_items + items, self.total_bytes + size, steps, self.total_steps + steps
        return EncodedBlock(request, keys, chunks, keep, *totals)


NO_BLOCK = EncodedBlock(b"", {}, {}, frozenset(), 0, 0)


class InFlight:
    """Holds each block until all its items are acknowledged. The caller does the locking.

    An item is taken once its table holds it. With no journal, that acknowledges it. With one, its
    block must be synced too.
    """

    def __init__(self) -> None:
        self.taken = self.acknowledged = self.resent = 0
        # The totals of the newest block that is acknowledged along with all before it.
        self.done_items = self.done_bytes = self.done_steps = 0
        # The blocks that are taken and wait for the journal, and those after them.
        self.unsynced: collections.deque[EncodedBlock] = collections.deque()
        self._blocks: collections.deque[EncodedBlock] = collections.deque()
        self._last_taken = NO_BLOCK  # the newest taken block, kept only for its totals
        self._has_journal = False
        # How many of `_blocks` were sent: on the current stream, and on any.
        self._on_stream = self._ever_sent = 0
        self._unacknowledged: set[int] = set()  # the keys of items that are sent and not taken
        self._chunks_on_stream: frozenset[int] = frozenset()

    @property
    def total_items(self) -> int:
        return self._newest.total_items

    @property
    def held_bytes(self) -> int:
        return self._newest.total_bytes - self.done_bytes

    @property
    def delivered(self) -> int:
        """What is acknowledged, as its adder counts: steps for step tables, and else items."""
        return self.done_steps or self.acknowledged

    @property
    def sent_items(self) -> int:
        """How many items have been sent on any stream."""
        newest = self._blocks[self._ever_sent - 1] if self._ever_sent else self._last_taken
        return newest.total_items

    @property
    def has_unsent(self) -> bool:
        return self._on_stream < len(self._blocks)

    def add(self, block: EncodedBlock) -> None:
        """Ignores a block that was added before. It is one append, so it cannot be half done."""
        if block.total_items > self.total_items:
            self._blocks.append(block)

    def unsent_requests(self) -> Iterator[bytes]:
        """The requests for the blocks that the current stream has not had."""
        while self.has_unsent:
            block, request = self._blocks[self._on_stream], None
            if self._on_stream == self._ever_sent:
                self._unacknowledged.update(*block.keys.values())
                self._ever_sent, request = self._ever_sent + 1, block.request
            elif waiting := sum(map(self._waiting, block.keys.values())):
                request = encode.only_items(block.request, self._unacknowledged)
                self.resent += block.steps or waiting
            self._on_stream += 1
            if request:
                held = self._chunks_on_stream
                fresh = [chunk for key, chunk in block.chunks.items() if key not in held]
                self._chunks_on_stream = held.union(block.chunks) & block.keep
                yield b"".join([*fresh, request, encode.encode_keep(self._chunks_on_stream)])

    def acknowledge(self, keys: Iterable[int]) -> None:
        """Notes that the tables have taken these items."""
        before = len(self._unacknowledged)
        self._unacknowledged.difference_update(keys)
        self.taken += before - len(self._unacknowledged)
        while self._ever_sent and self._is_done(block := self._blocks[0]):
            self._last_taken = EncodedBlock(
                b"", {}, {}, frozenset(), block.total_items, block.total_bytes
            )
            self.unsynced.append(self._blocks.popleft())
            self._ever_sent, self._on_stream = self._ever_sent - 1, max(0, self._on_stream - 1)
        if not self._has_journal:
            self.note_synced(self._last_taken)
            self.acknowledged = max(self.acknowledged, self.taken)

    def oldest_unsynced(self, most_bytes: int) -> list[EncodedBlock]:
        """At least one block, if there is any. It needs no lock."""
        blocks, limit = list(self.unsynced), self.done_bytes + most_bytes
        return blocks[:1] + [block for block in blocks[1:] if block.total_bytes <= limit]

    def note_synced(self, newest: EncodedBlock) -> None:
        """Acknowledges the blocks that are taken, up to this one."""
        while self.unsynced and self.unsynced[0].total_items <= newest.total_items:
            block = self.unsynced.popleft()
            self.done_steps = block.total_steps
            self.done_bytes, self.done_items = block.total_bytes, block.total_items
        self.acknowledged = max(self.acknowledged, self.done_items)

    def rewind(self, has_journal: bool = False, has_all_taken: bool = True) -> None:
        """Starts over on a new stream, which gets every item that its server may lack."""
        if self._has_journal and not has_all_taken:
            self._ever_sent += len(self.unsynced)
            self._blocks.extendleft(reversed(self.unsynced))
            self.unsynced.clear()
            for block in itertools.islice(self._blocks, self._ever_sent):
                self._unacknowledged.update(*block.keys.values())
            self.taken = self.done_items
        self._on_stream, self._chunks_on_stream, self._has_journal = 0, frozenset(), has_journal
        self.acknowledge(())

    def is_stream_idle(self) -> bool:
        return not self._on_stream and not self.unsynced

    def waiting_for(self, table: str) -> int:
        """How many of a table's items the server has yet to take, whether sent or not."""
        keys = [block.keys.get(table, ()) for block in self._blocks]
        sent, unsent = keys[: self._ever_sent], keys[self._ever_sent :]
        return sum(map(self._waiting, sent)) + sum(map(len, unsent))

    @property
    def _newest(self) -> EncodedBlock:
        try:
            return self._blocks[-1]
        except IndexError:
            return self._last_taken

    def _waiting(self, keys: Iterable[int]) -> int:
        return len(self._unacknowledged.intersection(keys))

    def _is_done(self, block: EncodedBlock) -> bool:
        return all(self._unacknowledged.isdisjoint(reversed(keys)) for keys in block.keys.values())
