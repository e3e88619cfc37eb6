"""Batches of a view, dealt in rounds from fetched segments or episodes.

Reverb chooses items uniformly. Each fetch then gets a number of draws in proportion to its steps,
so that every step is equally likely. A round's draws are dealt out to its batches in turn, like
cards. There are at least as many batches as any fetch has draws, so no batch gets two from one.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np

from replaysvc.datasets import batching
from replaysvc.datasets.fetched import Fetched, Format, Starts
from replaysvc.datasets.sources import Source
from replaysvc.datasets.viewing import Viewer
from replaysvc.errors import ReplayError
from replaysvc.specs.samples import ReplaySample, SampleInfo
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.decode import Record
from replaysvc.wire.rpc.retry import WaitReason
from replaysvc.wire.sampler import POLL_SECONDS

# The means of an item's steps and starts are over about this many fetches.
_MEMORY = 4096
# A reader with this much room for batches is being waited for, so it fetches a round ahead.
_BUSY_ROOM = 3
_NOTHING_FITS = WaitReason("no episode that it holds is as long as the window", healthy=True)


def build_sample(
    viewer: Viewer,
    fetched: Fetched,
    starts: Starts,
    counts: tuple[Ints, Ints],
    random: np.random.Generator,
) -> ReplaySample:
    """`counts` are the table's steps, and those that the view can start at, by fetched item."""
    info, item = fetched.info, starts.item
    steps, possible = (count[item] for count in counts)
    drawn = SampleInfo(
        info.key[item], 1 / possible, steps, info.priority[item], info.times_sampled[item]
    )
    return ReplaySample(drawn, viewer.build(fetched, starts, random))


class _Round(NamedTuple):
    fetched: Fetched
    starts: Starts  # each field is [batches, width]
    counts: tuple[Ints, Ints]


class ViewStage:
    """`width` is the largest batch that will be asked for."""

    def __init__(self, source: Source, viewer: Viewer, width: int) -> None:
        self.batches_left = 0
        self._source, self._viewer, self._width = source, viewer, width
        self._format = Format(viewer.table)
        self._random = np.random.default_rng()
        self._round: _Round | None = None
        # Fetched for the next round, and the draws that each is owed.
        self._records: list[Record] = []
        self._draws: Ints = np.zeros(0, np.int64)
        # Decaying sums over what was fetched, and the most starts that one item has had.
        self._fetches = self._steps = self._starts = 0.0
        self._most_starts = 1

    @property
    def wait_reason(self) -> WaitReason:
        return _NOTHING_FITS if self._fetches and not self._starts else self._source.wait_reason

    @property
    def maybe_lost(self) -> int:
        return 0

    def draw(self, size: int, room: int, most: int | None = None) -> list[ReplaySample]:
        try:
            if not self.batches_left and not self._deal(room):
                return []
            assert self._round
            fetched, starts, counts = self._round
            group = most or (max(1, room // 2) if self._viewer.can_group else 1)
            group = min(group, self.batches_left)
            self.batches_left -= group
            chosen = np.s_[self.batches_left : self.batches_left + group, :size]
            flat = Starts(*(field[chosen].ravel() for field in starts))
            sample = build_sample(self._viewer, fetched, flat, counts, self._random)
        except ReplayError:  # a damaged item must not come up again for each batch of its round
            self.batches_left, self._records, self._draws = 0, [], self._draws[:0]
            raise
        return batching.split(sample, group, self._viewer.builder.nest)

    def close(self) -> int:
        self._source.close()
        return 0

    def _deal(self, room: int) -> bool:
        """Starts a round, or returns False after a short wait for more fetches."""
        self._round, deadline = None, time.monotonic() + POLL_SECONDS
        while True:
            batches = max(self._viewer.reuse, room, int(self._draws.max(initial=0)))
            if (missing := batches * self._width - int(self._draws.sum())) <= 0:
                break
            is_ahead = room >= _BUSY_ROOM and not self._viewer.table.limiter.has_ratio
            ahead = self._fetches_for(batches * self._width) if is_ahead else 0
            count = self._fetches_for(missing)
            if time.monotonic() > deadline or not self._source.poll(count, ahead):
                return False
            self._add(self._source.take(count))
        item = np.arange(len(self._draws)).repeat(self._draws)[: batches * self._width]
        used = int(item[-1]) + 1
        fetched = Fetched(self._format, self._records[:used], self._viewer.fewest_steps)
        nth = (self._random.random(len(item)) * fetched.start_counts[item]).astype(np.int64)
        order = self._random.permutation(batches)
        dealt = (
            field.reshape(self._width, batches).T[order] for field in fetched.locate(item, nth)
        )
        steps, starts = (
            np.maximum(1, np.rint(fetched.info.table_size * total / self._fetches)).astype(np.int64)
            for total in (self._steps, self._starts)
        )
        self._round, self.batches_left = _Round(fetched, Starts(*dealt), (steps, starts)), batches
        # The last fetch may have draws left for the next round.
        self._draws = self._draws - np.bincount(item, minlength=len(self._draws))
        self._keep(self._draws > 0)
        return True

    def _add(self, records: list[Record]) -> None:
        fetched = Fetched(self._format, records, self._viewer.fewest_steps)
        starts, decay = fetched.start_counts, math.exp(-len(records) / _MEMORY)
        self._fetches = self._fetches * decay + len(records)
        self._steps = self._steps * decay + int(fetched.steps.sum())
        self._starts = self._starts * decay + int(starts.sum())
        self._most_starts = max(self._most_starts, int(starts.max()))
        # Rounded up or down at random, so that the mean is exact.
        draws = starts * self._draws_a_start() + self._random.random(len(records))
        self._records += records
        self._draws = np.append(self._draws, draws.astype(np.int64))
        self._keep(self._draws > 0)
        if not self._starts:
            time.sleep(POLL_SECONDS)

    def _keep(self, is_kept: np.ndarray[tuple[int, ...], np.dtype[np.bool_]]) -> None:
        if not is_kept.all():
            self._records = [self._records[i] for i in np.flatnonzero(is_kept).tolist()]
            self._draws = self._draws[is_kept]

    def _draws_a_start(self) -> float:
        table, reuse = self._viewer.table, self._viewer.reuse
        if table.steps and table.limiter.has_ratio and self._starts:
            # The limiter counts `reuse` samples for a full segment, whatever the view leaves out.
            return min(reuse / table.steps.size * self._steps / self._starts, reuse)
        return reuse / self._most_starts

    def _fetches_for(self, draws: int) -> int:
        """An estimate, and no more than a few batches' worth at once."""
        each = self._starts / self._fetches * self._draws_a_start() if self._starts else 0
        return min(
            math.ceil(draws / (each or self._viewer.reuse) - 1e-6), max(4 * self._width, 2048)
        )
