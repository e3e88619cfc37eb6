"""What an adder has been doing, kept for the thread that reports it. Nothing here takes a lock."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.staging.rows import StagingRing
from replaysvc.adders.staging.stage import Stage
from replaysvc.specs import nests
from replaysvc.steps.block import Block as StepBlock
from replaysvc.trajectories.windows import Flags, Ints
from replaysvc.wire.actors import RECENT_EPISODES
from replaysvc.wire.inflight import NO_BLOCK, EncodedBlock

# What one report copies of a table, at most.
COPIED_ITEMS, COPIED_BYTES = 256, 256 << 10


class Tally(NamedTuple):
    """Of the episodes that have ended."""

    episodes: int = 0
    total_return: float = 0.0
    recent: tuple[tuple[float, int], ...] = ()  # each one's return and length

    def with_ended(self, returns: list[float], lengths: list[int]) -> Tally:
        recent = (*self.recent, *zip(returns, lengths, strict=True))[-RECENT_EPISODES:]
        return Tally(self.episodes + len(returns), self.total_return + sum(returns), recent)


class _Counted(NamedTuple):
    newest: int  # a step index
    so_far: float  # the return of the episode in progress, up to that row
    tally: Tally


class Episodes:
    """Sums the rewards in a ring. One thread adds, and any may ask for the `tally`.

    One environment is counted a block at a time, since even one more call would show in the time
    of its `add`. A vector is counted in each `add`, which is cheaper than untangling its blocks.
    """

    def __init__(self, buffer: Stage) -> None:
        self._buffer, ring = buffer, buffer.ring
        self._columns: list[int] = nests.leaves(ring.spec.numbered().reward)
        kinds = [(ring.leaves[x].shape, ring.leaves[x].dtype.kind in "biuf") for x in self._columns]
        self._is_number = kinds == [((), True)]
        self._counted = _Counted(buffer.cursor.newest, 0.0, Tally())
        self._vector_so_far = np.zeros(buffer.num_envs)

    def tally(self) -> Tally:
        while True:
            before = self._counted
            now = self._advanced(before)
            if self._counted is before:  # or else the rows may have been overwritten meanwhile
                return now.tally

    def count(self) -> None:
        """Call it before committed rows are overwritten, or marked as last."""
        self._counted = self._advanced(self._counted)

    def give_up(self, chosen: Flags | bool) -> None:
        """Forgets these environments' episodes in progress."""
        if self._buffer.ring.batch:
            self._vector_so_far[chosen] = 0
        else:
            self._counted = self._advanced(self._counted)._replace(so_far=0.0)

    def add_vector_step(self, rows: Ints) -> None:
        """Takes the rows that a committed step's rewards are in."""
        self._vector_so_far += self._rewards(self._buffer.ring, rows)

    def end_in_vector(self, last: Flags, lengths: Ints) -> None:
        returns, self._vector_so_far[last] = self._vector_so_far[last].tolist(), 0
        self._counted = _Counted(0, 0.0, self._counted.tally.with_ended(returns, lengths.tolist()))

    def _advanced(self, old: _Counted) -> _Counted:
        newest, ring = self._buffer.cursor.newest, self._buffer.ring
        if ring.batch or newest <= old.newest:
            return old
        rows = np.arange(old.newest, newest + 1) & (ring.capacity - 1)
        # A step's reward is in the row before its outcome. An episode's last row has none.
        sums = self._rewards(ring, rows[:-1]).cumsum(dtype=np.float64)
        (ends,) = ring.is_last.take(rows[1:]).nonzero()
        marks, tally = [-old.so_far, *sums[ends].tolist()], old.tally
        if len(ends):
            returns = [after - before for before, after in itertools.pairwise(marks)]
            tally = tally.with_ended(returns, ring.t[rows[1:][ends]].tolist())
        return _Counted(newest, sums.item(-1) - marks[-1], tally)

    def _rewards(self, ring: StagingRing, rows: Ints) -> NDArray[Any]:
        """One number for each row."""
        if self._is_number:
            return ring.columns[self._columns[0]][rows]
        total = np.zeros(len(rows))
        for values in (ring.read(column, rows).real for column in self._columns):
            total += values.astype(np.float64).sum(axis=tuple(range(1, values.ndim)))
        return total


class Noted(NamedTuple):
    block: EncodedBlock
    at: float  # by `time.monotonic`
    # Of this block and all before it.
    items: int
    bytes: int


class RecentBlocks:
    """For each table, the newest blocks that have not been taken: enough for one report."""

    def __init__(self) -> None:
        self.by_table: dict[str, collections.deque[Noted]] = {}
        self._newest, self._counted_bytes = Noted(NO_BLOCK, 0.0, 0, 0), 0

    def note(self, block: EncodedBlock) -> None:
        """Ignores a block that it has just had."""
        last, _, items, size = self._newest
        if block.keys is last.keys:
            return
        items += sum(map(len, block.keys.values()))
        size += len(block.request) + sum(map(len, block.chunks.values()))
        noted = Noted(block, time.monotonic(), items, size)
        self._newest = noted._replace(block=NO_BLOCK._replace(keys=block.keys))  # without its data
        for table in block.keys:
            held = self.by_table.setdefault(table, collections.deque())
            held.append(noted)
            with contextlib.suppress(IndexError):  # they have just been taken
                while items - held[0].items >= COPIED_ITEMS or size - held[0].bytes >= COPIED_BYTES:
                    held.popleft()

    def take(self, table: str) -> list[Noted]:
        """Oldest first."""
        held, taken = self.by_table[table], []
        with contextlib.suppress(IndexError):
            for _ in range(len(held)):
                taken.append(held.popleft())
        return taken

    def take_byte_count(self) -> int:
        """Of all blocks since the last call."""
        before, self._counted_bytes = self._counted_bytes, self._newest.bytes
        return self._counted_bytes - before


class Activity(NamedTuple):
    """What a report says of one adder."""

    steps: int
    tally: Tally
    seconds_waiting: float
    has_stopped: bool
    recent_blocks: RecentBlocks | None = None  # to copy items from


class Waits:
    """The time that an adder has waited for its server."""

    def __init__(self) -> None:
        self.seconds, self._since = 0.0, math.inf

    def so_far(self) -> float:
        """With the wait in progress."""
        return self.seconds + max(0.0, time.monotonic() - self._since)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            self._since = started
            yield
        finally:
            self._since = math.inf
            self.seconds += time.monotonic() - started


class BlockEpisodes(NamedTuple):
    """Sums the rewards in a step writer's blocks."""

    tally: Tally
    # For each environment, the return and the length so far of its newest episode.
    so_far: NDArray[np.float64]

    def after(self, block: StepBlock, reward_columns: list[int]) -> BlockEpisodes:
        if not len(run := block.run):
            return self
        rewards = (block.columns[column].real.reshape(len(run), -1) for column in reward_columns)
        weights = sum(
            x.sum(axis=1, dtype=np.float64) if x.shape[1] != 1 else x[:, 0] for x in rewards
        )
        totals = np.stack([np.bincount(run, weights), np.bincount(run)], axis=1)
        totals += np.where(block.starts_episode[:, None], 0, self.so_far[block.environment])
        so_far = self.so_far.copy()
        so_far[block.environment] = totals  # of an environment's runs, its last
        returns, lengths = totals[block.finished].T
        return BlockEpisodes(
            self.tally.with_ended(returns.tolist(), lengths.astype(int).tolist()), so_far
        )
