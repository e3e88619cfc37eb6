"""The options of one pass over a saved table, and the filters that they give."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypedDict

import numpy as np

from replaysvc.checkpoints.spool import Spool
from replaysvc.datasets.policy_lag import fresh_versions, is_fresh
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Leaf
from replaysvc.specs.samples import ReplaySample
from replaysvc.wire.held_weights import NO_WEIGHTS
from replaysvc.wire.weight_tables import WeightsTables, head_in

# Takes a batch, and gives a boolean for each of its items.
Filter: TypeAlias = Callable[[ReplaySample], Any]


class PassOptions(TypedDict, total=False):
    """The keyword arguments of one pass over a saved table.

    Attributes:
        seed: Shuffles the pass, in the same way each time. Without it, the oldest come first.
        where: Takes a batch, and gives a boolean for each row. Those that pass fill whole batches.
        drop_remainder: Drops a last batch that is short.
        reuse: Has no effect here, where every sample is read by itself.
        pad_to: As for a live table, as are `mask`, `pad_lists` and `extras`.
        max_policy_lag: As for a live table, behind the weights that the checkpoint holds.
    """

    seed: int | None
    where: Filter | None
    drop_remainder: bool
    reuse: int | None
    pad_to: int | None
    mask: bool
    pad_lists: bool
    extras: Iterable[str] | None
    max_policy_lag: int | None


def only_fresh(spool: Spool, weights: str, max_lag: int, where: Filter | None) -> Filter:
    """Extends `where` to drop samples over `max_lag` versions behind the checkpoint's weights."""
    table = WeightsTables(weights).head
    items = spool.items(table, range(spool.size(table)))
    heads = [head_in(chunk) for item in items for chunk in item.chunks.values()]
    allowed = fresh_versions(max_lag, [NO_WEIGHTS, *heads])
    return lambda sample: is_fresh(sample.data, allowed) & (not where or verdicts(where, sample))


def verdicts(where: Filter, sample: ReplaySample) -> Any:
    """Calls the filter on a batch, and checks that it gave one boolean for each item."""
    count = len(sample.info.key)
    given = np.asarray(where(sample))
    if given.dtype != bool or given.shape != (count,):
        found = Leaf(given.shape, given.dtype)
        raise SpecError(f"`where` gave {found}, expected bool[{count}]: one for each item")
    return given
