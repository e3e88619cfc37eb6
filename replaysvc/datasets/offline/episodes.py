"""The episodes of a saved step or episode table, put together one at a time.

A step table holds many environments' segments in the order of their arrival, and any may be gone.
But a segment's key stands for a count of its environment's rows. So sorting by that brings each
environment's segments together, and a gap between two counts shows exactly where one is missing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns import NestDecoder
from replaysvc.config import items
from replaysvc.config.items import Row
from replaysvc.config.model import Table
from replaysvc.datasets.fetched import Fetched
from replaysvc.specs import nests
from replaysvc.trajectories.builders import IS_LAST, START_OF_EPISODE
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.keys import counts_of

_BLOCK_SEGMENTS = 16


class Episode(NamedTuple):
    """As much of an episode as the table holds in one piece."""

    rows: Row  # columns of `steps + 1` rows. Only the observation of the last row counts
    steps: int
    has_start: bool
    has_end: bool


class _Run(NamedTuple):
    """The steps of one episode that one item owns, and the row after them."""

    columns: list[Any]
    first_row: int  # as its item's key counts rows
    steps: int
    has_start: bool
    has_end: bool


def stored_episodes(
    table: Table, fetch: Callable[[Ints], Fetched], size: int, progress: Callable[[float], None]
) -> Iterator[Episode]:
    """Each environment's episodes, oldest first. Only one of them is in memory."""
    row = items.row_of(table)
    build, column_count = nests.builder(row), len(nests.leaves(row))
    decode = NestDecoder(row, pad_lists=True)
    order = _by_environment(fetch, size, table.steps.size) if table.steps else np.arange(size)
    block = _BLOCK_SEGMENTS if table.steps else 1

    def joined(runs: list[_Run]) -> Episode:
        columns = [
            np.concatenate([*(part[:-1] for part in parts), parts[-1][-1:]])
            for parts in zip(*(run.columns for run in runs), strict=True)
        ]
        steps = sum(run.steps for run in runs)
        return Episode(decode(build(columns)), steps, runs[0].has_start, runs[-1].has_end)

    runs: list[_Run] = []
    for start in range(0, size, block):
        for run in _runs(fetch(order[start : start + block]), column_count):
            if runs and (runs[-1].has_end or runs[-1].first_row + runs[-1].steps != run.first_row):
                yield joined(runs)
                runs = []
            runs.append(run)
        progress(min(1.0, (start + block) / size))
    if runs:
        yield joined(runs)


def _by_environment(fetch: Callable[[Ints], Fetched], size: int, segment: int) -> Ints:
    """The segments by count, except that the environment with the oldest segment comes first."""
    counts: NDArray[np.uint64] = np.empty(size, np.uint64)
    for start in range(0, size, _BLOCK_SEGMENTS):
        block = np.arange(start, min(start + _BLOCK_SEGMENTS, size))
        counts[block] = counts_of(fetch(block).info.key)
    order = np.argsort(counts)
    # A segment of one-step episodes has two rows for each step.
    groups = np.split(order, np.flatnonzero(np.diff(counts[order]) > 2 * segment) + 1)
    return np.concatenate(sorted(groups, key=lambda group: int(group.min(initial=size))))


def _runs(fetched: Fetched, column_count: int) -> Iterator[_Run]:
    sizes = zip(counts_of(fetched.info.key).tolist(), fetched.steps.tolist(), strict=True)
    for item, (count, steps) in enumerate(sizes):
        if not steps:
            continue
        step_rows = fetched.locate(np.full(steps, item), np.arange(steps)).row
        # An episode's last row is no step, so the steps' rows jump where one ends.
        bounds = [0, *(np.flatnonzero(np.diff(step_rows) > 1) + 1).tolist(), steps]
        for first, stop in itertools.pairwise(bounds):
            rows = np.arange(step_rows[first], step_rows[stop - 1] + 2)
            yield _Run(
                [fetched.read(column, rows) for column in range(column_count)],
                first_row=count + int(rows[0] - step_rows[0]),
                steps=stop - first,
                has_start=bool(fetched.read(START_OF_EPISODE, rows[:1])[0]),
                has_end=bool(fetched.read(IS_LAST, rows[-1:])[0]),
            )
