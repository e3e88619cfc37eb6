"""How the steps in a buffer become the segments of a step table."""

from __future__ import annotations

import secrets
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.feeds import Feed, Items
from replaysvc.adders.priorities import Prioritizer
from replaysvc.adders.ring import RECORD, Ring
from replaysvc.adders.staged import Cursor
from replaysvc.config import segments
from replaysvc.config.items import Row
from replaysvc.config.model import Steps
from replaysvc.trajectories.builders import Builder, Columns, Field, read_windows
from replaysvc.trajectories.windows import Ints, numbered
from replaysvc.wire.codec.keys import Keys, keys_of
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.tables import TableInfo

# Many environments fill their segments at once, and are then encoded a few at a time.
_BLOCK_BYTES = 4 << 20


class _SegmentBuilder(Builder):
    def __init__(self, row: Row) -> None:
        super().__init__(segments.signature(row))
        columns = [*segments.large_columns(row), RECORD]
        self.fields = [*(Field(column, "all") for column in columns), Field(None, "first")]

    def leaves(
        self, source: Columns, start: Ints, length: Ints, skip: Collection[int] = (), lead: Any = 0
    ) -> Any:
        return read_windows(source, self.fields, start, length, None, skip)


class SegmentFeed(Feed):
    """Where each environment's next segment starts is for its caller to remember."""

    crosses_episodes = True

    def __init__(self, table: TableInfo, row: Row, kind: Steps, prioritizer: Prioritizer) -> None:
        super().__init__(table, _SegmentBuilder(row), prioritizer)
        self.period, self._window = kind.size, kind.max_window
        self.reach = self.period + self._window
        self._made = self._short = 0
        self._has_warned = False
        self._random = np.random.default_rng()
        self._key_offset = np.uint64(secrets.randbits(62))  # leaves room for any step index

    def segments(
        self,
        ring: Ring,
        cursor: Cursor,
        next_starts: Ints,
        cut_short: bool = False,
        most: int | None = None,
    ) -> tuple[Items, Ints]:
        """Up to `most` full segments, and where the next ones start.

        `cut_short` adds a segment of the other steps that no later step can change a window of,
        and of all the steps of finished episodes.
        """
        newest, t = np.atleast_1d(cursor.newest), np.atleast_1d(cursor.t)
        # In an episode that goes on, the newest row still lacks its action.
        ends = newest + (t < 0)
        ready_ends = ends - (self._window - 1)
        if cut_short:
            ready_ends = np.maximum(ready_ends, np.where(t < 0, ends, newest - t))
        ready_rows = ready_ends - next_starts
        (envs,) = np.nonzero(ready_rows >= (1 if cut_short else self.period))
        if not len(envs):
            return Items(envs, envs, envs, np.zeros(0, bool), envs), next_starts
        # Environments fill their segments together, and the first sent are the first evicted.
        self._random.shuffle(envs)
        steps, counts = _steps_in(ring, next_starts[envs], ready_rows[envs])
        whole = -(-counts // self.period) if cut_short else counts // self.period
        owner, nth = (each[:most] for each in numbered(whole))
        own_steps = np.minimum(self.period, counts[owner] - nth * self.period)
        first = (counts.cumsum() - counts)[owner] + nth * self.period
        start, last = steps[first], steps[first + own_steps - 1]
        length = np.minimum(last + self._window, ends[envs[owner]]) - start
        after = next_starts.copy()
        np.maximum.at(after, envs[owner], last + 1)
        return Items(last, start, length, np.ones(len(owner), bool), own_steps), after

    def most_a_block(self, ring: Ring) -> int:
        return max(1, _BLOCK_BYTES // (self.reach * ring.stored_row_bytes))

    def leaves(self, ring: Ring, items: Items, skip: Collection[int]) -> list[Any]:
        assert items.own_steps is not None
        return [*super().leaves(ring, items, skip)[:-1], items.own_steps.astype(np.int32)]

    def keys(self, items: Items, fresh: Keys) -> NDArray[np.uint64]:
        """They count rows, so that a checkpoint shows which segment follows which."""
        return keys_of(items.start.astype(np.uint64) + self._key_offset)

    def count_short(self, items: Items, cursor: Cursor) -> None:
        """Warns once if most are short. That takes more than a flush and a close can make."""
        assert items.own_steps is not None
        self._made += len(items.own_steps)
        self._short += np.count_nonzero(items.own_steps < self.period)
        is_mostly_short = self._made >= 8 + 4 * np.size(cursor.t) and 2 * self._short > self._made
        if is_mostly_short and not self._has_warned:
            self._has_warned = True
            log.warning(
                "table %r: most of this adder's segments are short, yet each takes the place of "
                "%d steps. Flush less often, raise max_delay, or declare a smaller steps.segment",
                *(self.table.name, self.period),
            )


def _steps_in(ring: Ring, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """The indices in these runs of rows, less episodes' last rows, and how many each run has."""
    run, offset = numbered(lengths)
    indices = starts[run] + offset
    is_step = ~ring.is_last.take(ring.rows(indices))
    return indices[is_step], np.bincount(run[is_step], minlength=len(starts))
