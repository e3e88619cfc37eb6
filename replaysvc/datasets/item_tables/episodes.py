"""Views of an episode table: its items become blocks of steps, and a buffer's views read those."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.buffer.column_storage import Storage
from replaysvc.buffer.ring import Ring
from replaysvc.buffer.store import Settings, Store
from replaysvc.buffer.viewers import Viewer
from replaysvc.columns import ItemError
from replaysvc.config import items
from replaysvc.config.model import Table
from replaysvc.datasets.item_tables.sources import ItemSource
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import INFO_SPEC, ReplaySample, SampleInfo, Step
from replaysvc.steps.block import Block, Layout, random_first_number
from replaysvc.steps.from_rows import block_of_rows
from replaysvc.trajectories.builders import IS_LAST, MASK, START_OF_EPISODE
from replaysvc.wire.codec.decode import RawItem, arrays_of
from replaysvc.wire.rpc.retry import POLL_SECONDS, WaitReason

_USUAL_REUSE = 32
_MOST_FETCHES = 1024
_NOTHING_FITS = WaitReason("no episode that it holds is as long as the window", healthy=True)


class EpisodeFormat:
    """Where each column of a step is in one table's items."""

    def __init__(self, table: Table) -> None:
        assert table.episode
        self.layout, self.signature = Layout(table.row), table.stored_signature
        self.max_length = table.episode.max_length
        *step, extras = self.layout.columns
        extras = items.with_mask(extras, MASK, IS_LAST) if table.episode.mask else extras
        self._order = nests.leaves(Step._make([*step, START_OF_EPISODE, extras]))

    def columns(self, record: RawItem) -> tuple[list[NDArray[Any]], int]:
        """One item's columns without padding, and its number of steps."""
        found = dict(zip(self._order, arrays_of(record[5], self.signature), strict=True))
        rows, leaves = len(found[START_OF_EPISODE]), self.layout.declared
        if IS_LAST in found and found[IS_LAST].any():
            rows = int(found[IS_LAST].argmax()) + 1
        columns = [found[i][: rows + leaf.older_frames] for i, leaf in enumerate(leaves)]
        for column, leaf in zip(columns, leaves, strict=True):
            if leaf.nbytes and len(column) != rows + leaf.older_frames:
                raise ItemError(record[0], "it is damaged: its columns differ in length")
        if IS_LAST not in found and 2 < rows == self.max_length and self._is_padded(columns):
            raise SpecError(
                "an episode seems to be padded, and without `mask: true` on its table a view "
                "cannot tell its steps from the padding: declare that, or add with no padding_fn"
            )
        return columns, max(0, rows - 1)

    def block(self, episodes: Sequence[tuple[list[NDArray[Any]], int]], first_number: int) -> Block:
        """A block of episodes as `columns` returns them. Each must have at least one step."""
        rows = np.array([steps + 1 for _, steps in episodes])
        is_first, is_last = np.zeros((2, rows.sum()), bool)
        is_first[rows.cumsum() - rows], is_last[rows.cumsum() - 1] = True, True
        columns = list(map(np.concatenate, zip(*(own for own, _ in episodes), strict=True)))
        block = block_of_rows(
            self.layout, columns, is_first, np.flatnonzero(~is_last), first_number
        )
        return block._replace(closed=first_number + (rows - 1).cumsum() - 1)

    def stored(self, groups: Iterable[Sequence[RawItem]], settings: Settings) -> Store:
        """A buffer's store with these items' steps."""
        store, number = Store(settings), random_first_number()
        ring = store.start(self.layout)
        for records in groups:
            if episodes := [each for each in map(self.columns, records) if each[1]]:
                store.append(self.block(episodes, number + ring.count))
        return store

    def _is_padded(self, columns: list[NDArray[Any]]) -> bool:
        """Whether the last row has one value throughout, and the row before is no step either."""
        numeric = [(i, x) for i, x in enumerate(columns) if x.size and x.dtype.kind not in "Ob"]
        last = np.concatenate([x[-1].ravel() for _, x in numeric])
        before = np.concatenate(
            [x[-2].ravel() for i, x in numeric if i >= self.layout.observation_count]
        )
        if len(fills := np.unique(last)) != 1:
            return False
        return bool(np.all((before == 0) | (before == fills[0]) | np.isnan(before)))


class EpisodeSampler:
    """Fetches whole episodes, and deals samples of each to several batches, like cards.

    Reverb draws episodes uniformly. Each then gives samples in proportion to its steps, so that
    every step is equally likely. `width` is the largest batch that will be asked for.
    """

    too_old = maybe_lost = 0

    def __init__(
        self,
        open_source: Callable[[Nest], ItemSource],
        table: Table,
        viewer: Viewer,
        reuse: int | None,
        width: int,
    ) -> None:
        self._format, self._viewer, self._width = EpisodeFormat(table), viewer, width
        self._open_source = functools.partial(open_source, self._format.signature)
        self._source = self._open_source()
        self._random = np.random.default_rng()
        most_steps = max(1, self._format.max_length - 1)
        samples_an_episode = round(most_steps / np.prod(viewer.key_shape))
        self._reuse = reuse or max(1, min(_USUAL_REUSE, samples_an_episode))
        self._draws_a_start = self._reuse / most_steps
        # Over all fetches: their number, their steps, and the steps that the view can start at.
        self._totals = np.zeros(3)
        # For the next deal: each episode's record, columns and steps, and the samples that it owes.
        self._held: list[tuple[RawItem, tuple[list[NDArray[Any]], int]]] = []
        self._owed: list[int] = []
        self._dealt: list[Callable[[int], ReplaySample]] = []

    @property
    def wait_reason(self) -> WaitReason:
        return (
            _NOTHING_FITS if self._totals[0] and not self._totals[2] else self._source.wait_reason
        )

    def draw(self, size: int, room: int, most: int | None = None) -> list[ReplaySample]:
        deadline = time.monotonic() + POLL_SECONDS
        while not self._dealt:
            batches = max(self._owed, default=1)
            if (missing := batches * self._width - sum(self._owed)) <= 0:
                self._deal(batches)
            elif time.monotonic() > deadline or not self._fetch(missing):
                return []
        return [self._dealt.pop()(size)]

    def forget(self, table: str) -> None:
        self._source.close()
        self._source, self._totals = self._open_source(), np.zeros(3)
        self._held, self._owed, self._dealt = [], [], []

    def close(self) -> int:
        self._source.close()
        return 0

    def _starts(self, steps: Any) -> Any:
        return np.maximum(0, steps - self._viewer.needs.ended_steps + 1)

    def _fetch(self, draws: int) -> bool:
        fetches, _, starts = self._totals
        usual = self._draws_a_start * starts / fetches if starts else self._reuse
        if not self._source.poll(count := min(math.ceil(draws / usual), _MOST_FETCHES)):
            return False
        for record in self._source.take(count):
            episode = self._format.columns(record)
            self._totals += 1, episode[1], (starts := self._starts(episode[1]))
            # Rounded up or down at random, so that the mean is exact.
            if owed := int(starts * self._draws_a_start + self._random.random()):
                self._held.append((record, episode))
                self._owed.append(owed)
        if not self._totals[2]:
            time.sleep(POLL_SECONDS)
        return True

    def _deal(self, batches: int) -> None:
        """Deals the owed samples to `batches` batches, at most one of each fetch to a batch."""
        item = np.arange(len(self._owed)).repeat(self._owed)[: batches * self._width]
        records, episodes = zip(*self._held[: item[-1] + 1], strict=True)
        left = (self._owed - np.bincount(item, minlength=len(self._owed))).tolist()
        self._held = list(itertools.compress(self._held, left))
        self._owed = list(filter(None, left))
        steps = np.array([count for _, count in episodes])
        viewer = self._viewer
        random = self._random
        ring = Ring(self._format.layout, int(steps.sum()), Storage(False, None), False)
        ring.append(self._format.block(episodes, random_first_number()))
        rows = (steps.cumsum() - steps)[item] + random.integers(self._starts(steps)[item])
        keys, _, sizes, priorities, times = (
            np.array(x, leaf.dtype)
            for x, leaf in zip(zip(*records, strict=True), INFO_SPEC, strict=False)
        )
        # The table's steps are estimated from its episodes.
        means = self._totals[1:] / self._totals[0]
        steps_held, starts_held = np.rint(np.outer(means, sizes)).clip(1)
        info = keys, 1 / starts_held, steps_held.astype(np.int64), priorities, times

        def batch(number: int, size: int) -> ReplaySample:
            own = np.s_[number : number + size * batches : batches]
            gathered = viewer.gather(ring, rows[own], random)._replace(keys=keys[item[own]])
            return ReplaySample(
                SampleInfo(*(each[item[own]] for each in info)), viewer.build(gathered)
            )

        self._dealt = [functools.partial(batch, number) for number in random.permutation(batches)]
