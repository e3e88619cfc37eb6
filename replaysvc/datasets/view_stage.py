"""Batches of a view, dealt in rounds from fetched segments or episodes.

Reverb chooses items uniformly. Each fetch then gets a number of draws in proportion to its steps,
so that every step is equally likely. A round's draws are dealt out to its batches in turn, like
cards. There are at least as many batches as any fetch has draws, so no batch gets two from one.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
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
_MOST_FETCHES, _FETCH_BYTES = 2048, 16 << 20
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
    data = viewer.build(fetched, starts, random)
    return ReplaySample(drawn, viewer.decode(data, drawn.key))


class _Round(NamedTuple):
    fetched: Fetched
    starts: Starts  # each field is [batches, width]
    counts: tuple[Ints, Ints]


class _Means:
    """Of the steps in a fetched item, and of those that the view can start at."""

    def __init__(self) -> None:
        self.steps = self.starts = self._weight = 0.0

    def add(self, fetched: Fetched) -> None:
        count = len(fetched.steps)
        self._weight = self._weight * math.exp(-count / _MEMORY) + count
        self.steps += (fetched.steps.mean() - self.steps) * count / self._weight
        self.starts += (fetched.start_counts.mean() - self.starts) * count / self._weight


class ViewStage:
    """`width` is the largest batch that will be asked for."""

    too_old = 0

    def __init__(self, open_source: Callable[[], Source], viewer: Viewer, width: int) -> None:
        self._open_source, self._viewer, self._width = open_source, viewer, width
        self._format = Format(viewer.table)
        self._random = np.random.default_rng()
        self._source, self._means = open_source(), _Means()
        self.batches_left = 0
        self._round: _Round | None = None
        # Fetched for the next round, and the draws that each is owed.
        self._records: list[Record] = []
        self._draws: Ints = np.zeros(0, np.int64)

    @property
    def wait_reason(self) -> WaitReason:
        nothing_fits = self._means.steps and not self._means.starts
        return _NOTHING_FITS if nothing_fits else self._source.wait_reason

    @property
    def maybe_lost(self) -> int:
        return 0

    def draw(self, size: int, room: int, most: int | None = None) -> list[ReplaySample]:
        try:
            if not self.batches_left:
                self._round = None
                if not (batches := self._fetch_for_round(room)):
                    return []
                self._round, self.batches_left = self._deal(batches), batches
            assert self._round
            fetched, starts, counts = self._round
            group = most or (room if self._viewer.can_group else 1)
            group = min(group, self.batches_left)
            self.batches_left -= group
            chosen = np.s_[self.batches_left : self.batches_left + group, :size]
            flat = Starts(*(field[chosen].ravel() for field in starts))
            sample = build_sample(self._viewer, fetched, flat, counts, self._random)
        except ReplayError:  # a damaged item must not come up again for each batch of its round
            self._drop_fetched()
            raise
        return batching.split(sample, group, self._viewer.decode.build)

    def forget(self, table: str) -> None:
        self._source.close()
        self._source, self._means = self._open_source(), _Means()
        self._drop_fetched()

    def close(self) -> int:
        self._source.close()
        return 0

    def _drop_fetched(self) -> None:
        self.batches_left, self._round = 0, None
        self._records, self._draws = [], self._draws[:0]

    def _fetch_for_round(self, room: int) -> int:
        """How many batches the next round has, or 0 if a short wait did not bring enough."""
        deadline = time.monotonic() + POLL_SECONDS
        while True:
            batches = max(room, math.ceil(self._usual_draws), int(self._draws.max(initial=0)))
            if (missing := batches * self._width - int(self._draws.sum())) <= 0:
                return batches
            is_ahead = room >= _BUSY_ROOM and not self._viewer.table.limiter.has_ratio
            ahead = self._fetches_for(batches * self._width) if is_ahead else 0
            count = self._fetches_for(missing)
            if time.monotonic() > deadline or not self._source.poll(count, ahead):
                return 0
            self._add(self._source.take(count))

    def _add(self, records: list[Record]) -> None:
        fetched = Fetched(self._format, records, self._viewer.fewest_steps)
        self._means.add(fetched)
        # Rounded up or down at random, so that the mean is exact.
        draws = fetched.start_counts * self._draws_a_start + self._random.random(len(records))
        self._hold(self._records + records, np.append(self._draws, draws.astype(np.int64)))
        if not self._means.starts:
            time.sleep(POLL_SECONDS)

    def _deal(self, batches: int) -> _Round:
        item = np.arange(len(self._draws)).repeat(self._draws)[: batches * self._width]
        fetched = Fetched(self._format, self._records[: item[-1] + 1], self._viewer.fewest_steps)
        nth = (self._random.random(len(item)) * fetched.start_counts[item]).astype(np.int64)
        order = self._random.permutation(batches)
        dealt = [each.reshape(self._width, batches).T[order] for each in fetched.locate(item, nth)]
        steps, starts = (
            np.maximum(1, np.rint(fetched.info.table_size * mean)).astype(np.int64)
            for mean in (self._means.steps, self._means.starts)
        )
        # The last fetch may have draws left for the next round.
        self._hold(self._records, self._draws - np.bincount(item, minlength=len(self._draws)))
        return _Round(fetched, Starts(*dealt), (steps, starts))

    def _hold(self, records: list[Record], draws: Ints) -> None:
        (owed,) = np.nonzero(draws)
        self._records = records if len(owed) == len(draws) else [records[i] for i in owed.tolist()]
        self._draws = draws[owed]

    @property
    def _draws_a_start(self) -> float:
        """The same for every item, which is what makes steps equally likely."""
        viewer, means = self._viewer, self._means
        rate = viewer.reuse / viewer.most_steps
        if viewer.table.limiter.has_ratio and viewer.table.steps and means.starts:
            # The limiter counts on as many samples, however many steps the view cannot start at.
            return min(rate * means.steps / means.starts, viewer.reuse)
        return rate

    @property
    def _usual_draws(self) -> float:
        """What the next fetch is expected to give."""
        # Rounded, since an error in the last digit would add a batch to each round.
        return round(self._means.starts * self._draws_a_start, 9) or self._viewer.reuse

    def _fetches_for(self, draws: int) -> int:
        """An estimate. Beyond one for each row of a batch, it is limited by their size."""
        most = self._width
        if not self._viewer.table.limiter.has_ratio:
            item_bytes = (self._means.steps + self._viewer.extra_rows) * self._format.row_bytes
            most = max(most, min(_MOST_FETCHES, int(_FETCH_BYTES / item_bytes)))
        return min(math.ceil(draws / self._usual_draws), most)
