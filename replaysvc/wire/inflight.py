"""A writer's account of what it has sent, and of what the server has acknowledged."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import math
import time
from collections.abc import Iterable, Iterator

from replaysvc.wire.codec import encode
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.rpc.connection import ServerInfo


@dataclasses.dataclass(frozen=True)
class Block:
    """Items that travel in one request."""

    request: bytes
    keys: dict[str, list[int]]  # by table
    # The shared chunks that the items point into, and the keys of those that later items may.
    chunks: dict[int, bytes] = dataclasses.field(default_factory=dict)
    keep: frozenset[int] = frozenset()

    @property
    def nbytes(self) -> int:
        return len(self.request) + sum(map(len, self.chunks.values()))


class InFlight:
    """Holds each block until all its items are acknowledged. The caller does the locking."""

    def __init__(self) -> None:
        self.unacknowledged: set[int] = set()
        self.unacknowledged_bytes = 0
        self.acknowledged = 0
        self.resent = 0
        self._blocks: collections.deque[Block] = collections.deque()
        self._on_the_wire = 0  # of the blocks, counted from the oldest
        self._chunks_on_stream: frozenset[int] = frozenset()

    def add(self, block: Block) -> None:
        self._blocks.append(block)
        for keys in block.keys.values():
            self.unacknowledged.update(keys)
        self.unacknowledged_bytes += block.nbytes

    def unsent_requests(self) -> Iterator[bytes]:
        """The requests for the blocks that the current stream has not had."""
        while self._on_the_wire < len(self._blocks):
            block = self._blocks[self._on_the_wire]
            held = self._chunks_on_stream
            fresh = [chunk for key, chunk in block.chunks.items() if key not in held]
            self._chunks_on_stream = held.union(block.chunks) & block.keep
            self._on_the_wire += 1
            yield b"".join([*fresh, block.request, encode.encode_keep(self._chunks_on_stream)])

    def acknowledge(self, keys: Iterable[int]) -> None:
        before = len(self.unacknowledged)
        self.unacknowledged.difference_update(keys)
        self.acknowledged += before - len(self.unacknowledged)
        while self._on_the_wire and self._is_done(self._blocks[0]):
            self.unacknowledged_bytes -= self._blocks.popleft().nbytes
            self._on_the_wire -= 1

    def rewind(self) -> None:
        """Starts over on a new stream, leaving out every item that was acknowledged."""
        sent = [self._blocks.popleft() for _ in range(self._on_the_wire)]
        for block in reversed(sent):
            if not self._is_done(block):
                request = encode.only_items(block.request, self.unacknowledged)
                self._blocks.appendleft(dataclasses.replace(block, request=request))
                self.resent += sum(self._waiting(keys) for keys in block.keys.values())
        self.unacknowledged_bytes = sum(block.nbytes for block in self._blocks)
        self._on_the_wire = 0
        self._chunks_on_stream = frozenset()

    def is_wire_idle(self) -> bool:
        return not self._on_the_wire

    def waiting_for(self, table: str) -> int:
        return sum(self._waiting(block.keys.get(table, ())) for block in self._blocks)

    def _waiting(self, keys: Iterable[int]) -> int:
        return len(self.unacknowledged.intersection(keys))

    def _is_done(self, block: Block) -> bool:
        return all(self.unacknowledged.isdisjoint(reversed(keys)) for keys in block.keys.values())


_MAX_MARKS = 4096
# A status is up to this old when it is read.
_STATUS_AGE_SECONDS = 1.5


class Receipts:
    def __init__(self, view: ServerInfo) -> None:
        self._view = view
        # A time, and the total acknowledged by then: one for each second with any.
        self._marks: list[tuple[float, int]] = [(-math.inf, 0)]

    def add(self, count: int) -> None:
        now, marks = time.monotonic(), self._marks
        then, total = marks[-1]
        if now // 1 == then // 1:
            marks.pop()
        elif len(marks) >= _MAX_MARKS:
            del marks[1 : _MAX_MARKS // 2 : 2]
        marks.append((now, total + count))

    def settle(self, view: ServerInfo) -> int:
        """Takes a fresh view. Returns an upper bound on the acknowledged items now gone."""
        before, self._view, status = self._view, view, view.status
        if view.identity == before.identity:
            return 0
        saved_at = -math.inf
        if status and status.start != Status.FIRST:
            has_no_new_loss = before.status and status.last_loss == before.status.last_loss
            if status.start == Status.CLEAN and has_no_new_loss:
                return 0
            if status.last_loss.after:
                # By age, not by the clock's reading: the two machines' clocks may disagree.
                age = status.published_at - status.last_loss.after + _STATUS_AGE_SECONDS
                saved_at = time.monotonic() - age
        total = self._marks[-1][1]
        del self._marks[bisect.bisect_right(self._marks, (saved_at, math.inf)) :]
        return total - self._marks[-1][1]
