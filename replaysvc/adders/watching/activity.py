"""What an adder has been doing, kept for the thread that reports it. Nothing here takes a lock."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.staging.ring import StagingRing
from replaysvc.adders.staging.stage import Stage
from replaysvc.adders.watching.origins import Origin
from replaysvc.specs import nests
from replaysvc.steps.block import Block as StepBlock
from replaysvc.trajectories.windows import Flags, Ints
from replaysvc.watching.peek_samples import RecentBlocks
from replaysvc.watching.reports import Measurement
from replaysvc.wire.actors import RECENT_EPISODES
from replaysvc.wire.generated.watching_pb2 import Report


class EpisodeTotals(NamedTuple):
    """Counts and returns of the episodes that have ended."""

    episodes: int = 0
    total_return: float = 0.0
    recent: tuple[tuple[float, int], ...] = ()  # each one's return and length

    def with_ended(self, returns: list[float], lengths: list[int]) -> EpisodeTotals:
        recent = (*self.recent, *zip(returns, lengths, strict=True))[-RECENT_EPISODES:]
        return EpisodeTotals(self.episodes + len(returns), self.total_return + sum(returns), recent)


class _Counted(NamedTuple):
    newest: int  # a step index
    so_far: float  # the return of the episode in progress, up to that row
    totals: EpisodeTotals


class Episodes:
    """Sums the rewards in a ring. One thread adds, and any may ask for the `totals`.

    One environment is counted a block at a time, since even one more call would show in the time
    of its `add`. A vector is counted in each `add`, which is cheaper than untangling its blocks.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage, ring = stage, stage.ring
        self._columns: list[int] = nests.leaves(ring.spec.numbered().reward)
        kinds = [(ring.leaves[x].shape, ring.leaves[x].dtype.kind in "biuf") for x in self._columns]
        self._is_number = kinds == [((), True)]
        self._counted = _Counted(stage.cursor.newest, 0.0, EpisodeTotals())
        self._vector_so_far = np.zeros(stage.num_envs)

    def totals(self) -> EpisodeTotals:
        while True:
            before = self._counted
            now = self._advanced(before)
            if self._counted is before:  # if not, the rows may have been overwritten, so retry
                return now.totals

    def count(self) -> None:
        """Counts the new rows. Call it before they are overwritten, or marked as last."""
        self._counted = self._advanced(self._counted)

    def give_up(self, chosen: Flags | bool) -> None:
        """Forgets these environments' episodes in progress."""
        if self._stage.ring.batch:
            self._vector_so_far[chosen] = 0
        else:
            self._counted = self._advanced(self._counted)._replace(so_far=0.0)

    def add_vector_step(self, rows: Ints) -> None:
        """Adds a committed step's rewards, which are in these rows of the ring, to the returns."""
        self._vector_so_far += self._rewards(self._stage.ring, rows)

    def end_in_vector(self, last: Flags, lengths: Ints) -> None:
        returns, self._vector_so_far[last] = self._vector_so_far[last].tolist(), 0
        self._counted = _Counted(0, 0.0, self._counted.totals.with_ended(returns, lengths.tolist()))

    def _advanced(self, old: _Counted) -> _Counted:
        newest, ring = self._stage.cursor.newest, self._stage.ring
        if ring.batch or newest <= old.newest:
            return old
        rows = np.arange(old.newest, newest + 1) & (ring.capacity - 1)
        # A step's reward is in the row before its outcome. An episode's last row has none.
        sums = self._rewards(ring, rows[:-1]).cumsum(dtype=np.float64)
        (ends,) = ring.is_last.take(rows[1:]).nonzero()
        marks, totals = [-old.so_far, *sums[ends].tolist()], old.totals
        if len(ends):
            returns = [after - before for before, after in itertools.pairwise(marks)]
            totals = totals.with_ended(returns, ring.t[rows[1:][ends]].tolist())
        return _Counted(newest, sums.item(-1) - marks[-1], totals)

    def _rewards(self, ring: StagingRing, rows: Ints) -> NDArray[Any]:
        """Each row's reward, summed over all its leaves and elements."""
        if self._is_number:
            return ring.columns[self._columns[0]][rows]
        total = np.zeros(len(rows))
        for values in (ring.read(column, rows).real for column in self._columns):
            total += values.astype(np.float64).sum(axis=tuple(range(1, values.ndim)))
        return total


class Activity(NamedTuple):
    """What a report says of one adder."""

    steps: int
    totals: EpisodeTotals
    seconds_waiting: float
    has_stopped: bool
    recent_blocks: RecentBlocks | None = None  # the source of copies for `peek`


class _Recording(Protocol):
    def activity(self) -> Activity: ...

    def shut_down(self, timeout: float) -> None: ...


class AdderMeter:
    """Implements `reports.Meter`. `key` is random, and also names the adder in a table's log."""

    def __init__(self, adder: _Recording, key: int, origin: Origin, tables: list[str]) -> None:
        self._adder, self._key, self._origin, self._tables = adder, key, origin, tables

    def shut_down(self, timeout: float) -> None:
        self._adder.shut_down(timeout)

    def measure(self) -> Measurement:
        steps, totals, waited, has_stopped, recent_blocks = self._adder.activity()
        recent = len(totals.recent)
        report = Report(
            id=self._key,
            name=self._origin.name,
            actor_id=self._origin.id,
            tables=self._tables,
            count=steps,
            episodes=totals.episodes,
            total_return=totals.total_return,
            recent_episodes=recent,
            mean_return=sum(value for value, _ in totals.recent) / max(1, recent),
            mean_length=sum(length for _, length in totals.recent) / max(1, recent),
            policy_version=self._origin.reported_version,
            is_closed=has_stopped,
        )
        return Measurement(report, waited, recent_blocks)


class BlockEpisodes(NamedTuple):
    """Sums the rewards in a step writer's blocks."""

    totals: EpisodeTotals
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
        so_far[block.environment] = totals  # an environment with several runs keeps its last
        returns, lengths = totals[block.finished].T
        return BlockEpisodes(
            self.totals.with_ended(returns.tolist(), lengths.astype(int).tolist()), so_far
        )
