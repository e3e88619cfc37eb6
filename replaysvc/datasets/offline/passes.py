"""One pass over the steps of a saved table, through a view."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from replaysvc.batches import joining
from replaysvc.batches.joining import select
from replaysvc.datasets.fetched import Fetched
from replaysvc.datasets.view_stage import build_sample
from replaysvc.datasets.viewing import Viewer
from replaysvc.specs.samples import ReplaySample
from replaysvc.trajectories.windows import Ints, numbered


def view_pass(
    viewer: Viewer,
    fetch: Callable[[Ints], Fetched],
    start_counts: Ints,
    steps: int,
    batch_size: int,
    seed: int | None,
) -> Iterator[tuple[ReplaySample, float]]:
    """Each start once, in batches, with the part of the pass that is done.

    For a shuffle, an item's starts are split into parts of `reuse`. The parts of all the items are
    shuffled, and dealt to batches in rounds as from a live table. Only a round is in memory.
    """
    random = np.random.default_rng(seed or 0)
    parts = np.minimum(start_counts, 1) if seed is None else -(-start_counts // viewer.reuse)
    item, part = numbered(parts)
    if seed is not None:
        order = random.permutation(len(item))
        item, part = item[order], part[order]
    # Part p of n has the item's starts p, p + n, p + 2n and so on.
    sizes = -((part - start_counts[item]) // parts[item])
    ends, total = sizes.cumsum(), int(start_counts.sum())
    round_size = batch_size * viewer.reuse
    for first in range(0, total, round_size):
        positions = np.arange(first, min(first + round_size, total))
        owner = ends.searchsorted(positions, "right")
        nth = part[owner] + (ends[owner] - 1 - positions) * parts[item[owner]]
        items, local = np.unique(item[owner], return_inverse=True)
        fetched = fetch(items)
        order = np.arange(len(positions))
        if seed is None:
            nth = sizes[owner] - 1 - nth
        else:
            batches = -(-len(positions) // batch_size)
            order = np.argsort(random.permutation(batches)[order % batches], kind="stable")
        starts = fetched.locate(local, nth)
        counts = np.full(len(items), steps), np.full(len(items), total)
        for done in range(0, len(order), batch_size):
            chosen = starts.select(order[done : done + batch_size])
            progress = min(1.0, (first + done + batch_size) / total)
            yield build_sample(viewer, fetched, chosen, counts, random), progress


def rebatched(samples: Iterator[ReplaySample], size: int) -> Iterator[ReplaySample]:
    """Batches of `size` from ones of any size up to it. The last may be short."""
    waiting: list[ReplaySample] = []
    for sample in samples:
        waiting += [sample] if len(sample.info.key) else []
        if sum(len(each.info.key) for each in waiting) >= size:
            joined = joining.concatenate(waiting)
            yield select(joined, slice(size))
            waiting = [select(joined, slice(size, None))] if len(joined.info.key) > size else []
    if waiting:
        yield joining.concatenate(waiting)
