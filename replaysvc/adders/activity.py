"""What an adder has been doing, kept for the thread that reports it. Nothing here takes a lock."""

from __future__ import annotations

import collections
import contextlib
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.buffer import StepBuffer
from replaysvc.specs import nests
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.actors import RECENT_EPISODES
from replaysvc.wire.inflight import NO_BLOCK, Block

# What one report copies of a table, at most.
COPIED_ITEMS, COPIED_BYTES = 256, 256 << 10


class Tally(NamedTuple):
    """The episodes that ended in the rows up to `newest`."""

    newest: Ints
    so_far: NDArray[np.float64]  # for each environment, the return of its episode in progress
    episodes: int = 0
    total_return: float = 0.0
    returns: NDArray[np.float64] = np.zeros(0)  # of the recent episodes
    lengths: Ints = np.zeros(0, np.int64)


class Episodes:
    """Reads returns from the ring a block at a time, so that they cost `add` nothing."""

    def __init__(self, buffer: StepBuffer) -> None:
        self._buffer = buffer
        self._rewards: list[int] = nests.leaves(buffer.ring.spec.numbered().reward)
        self._tally = Tally(np.atleast_1d(buffer.cursor.newest), np.zeros(buffer.num_envs))

    def count(self) -> None:
        """Call it before rows are overwritten, and before episodes are cut off."""
        self._tally = self._advanced(self._tally)

    def tally(self) -> Tally:
        """Up to the newest row. Any thread may ask."""
        while True:
            before = self._tally
            now = self._advanced(before)
            if self._tally is before:  # or else the rows may have been overwritten meanwhile
                return now

    def _advanced(self, old: Tally) -> Tally:
        cursor, ring = self._buffer.cursor, self._buffer.ring
        newest = np.atleast_1d(cursor.newest)
        added = np.maximum(newest - old.newest, 0)
        if not (most := int(added.max())):
            return old
        # A line for each step since, and a column for each environment.
        rows = ring.rows(old.newest) + ring.num_envs * np.arange(most + 1)[:, None]
        rows[rows >= ring.zero_row] -= ring.zero_row
        # The rewards before each line. Below an environment's newest row they are anything at all.
        sums = np.zeros(rows.shape)
        with np.errstate(all="ignore"):
            for column in self._rewards:
                rewards = ring.read(column, rows[:-1]).real
                if rewards.ndim > 2:
                    rewards = rewards.astype(np.float64).reshape(most, ring.num_envs, -1).sum(2)
                sums[1:] += rewards
            np.cumsum(sums, axis=0, out=sums)

            def returns_at(line: Ints, env: Ints, t: Any) -> NDArray[np.float64]:
                before = np.where(t > line, -old.so_far[env], sums[np.maximum(line - t, 0), env])
                return sums[line, env] - before  # type: ignore[no-any-return]

            so_far = returns_at(added, np.arange(ring.num_envs), np.maximum(cursor.t, 0))
            line, env = np.divmod(np.flatnonzero(ring.is_last.take(rows[1:])), ring.num_envs)
            if not len(line):
                return old._replace(newest=newest, so_far=so_far)
            is_committed = line < added[env]
            line, env = line[is_committed] + 1, env[is_committed]
            lengths = ring.t[rows[line, env]].clip(0)
            returns = returns_at(line, env, lengths)
            return Tally(
                newest,
                so_far,
                old.episodes + len(line),
                old.total_return + float(returns.sum()),
                np.concatenate([old.returns, returns])[-RECENT_EPISODES:],
                np.concatenate([old.lengths, lengths])[-RECENT_EPISODES:],
            )


class Noted(NamedTuple):
    block: Block
    at: float  # by `time.monotonic`
    # Of this block and all before it.
    items: int
    bytes: int


class RecentBlocks:
    """For each table, the newest blocks that have not been taken: enough for one report."""

    def __init__(self) -> None:
        self.by_table: dict[str, collections.deque[Noted]] = {}
        self._newest, self._counted_bytes = Noted(NO_BLOCK, 0.0, 0, 0), 0

    def note(self, block: Block) -> None:
        """Ignores a block that it has just had."""
        last, _, items, size = self._newest
        if block is last:
            return
        items += sum(map(len, block.keys.values()))
        size += len(block.request) + sum(map(len, block.chunks.values()))
        self._newest = noted = Noted(block, time.monotonic(), items, size)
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
