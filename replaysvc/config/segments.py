"""How Reverb holds a step table: many steps to an item, and every count in those items.

A segment holds `segment` steps of one environment, across episodes, and then `max_window - 1` more
rows, so that a window can start at any of its steps. It is stored as

    large   for each column of strings or of 1 KiB a step, its rows; of a frame stack, its frames
    rows    for each row, the other columns and two flags, packed as the bytes of one record
    steps   how many of its steps are its own. Only `flush` and `close` make that fewer

A key stands for a count (`wire/codec/keys`). Those of one environment's segments differ by as many
rows as lie between their starts.

This layout is part of the checkpoint's format.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from replaysvc.config import chunk_sizes, items
from replaysvc.config.items import Row
from replaysvc.config.model import RateLimit, Table
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest

MOST_REUSE = 32
_MOST_STEPS, _USUAL_BYTES = 128, 256 << 10
# Under a ratio, the limiter's slack should let a reader fetch a segment for each row of a batch.
_USUAL_BATCH = 256


class Segment(NamedTuple):
    large: tuple[Any, ...]
    rows: Any
    steps: Any


def default_steps(row: Row, max_window: int, max_size: int) -> int:
    """Longer segments would repeat fewer rows, but a fetch would ship more than its draws use."""
    usual = min(_MOST_STEPS, max(2 * MOST_REUSE, 8 * max_window))
    step_bytes = sum(leaf.frame.nbytes for leaf in nests.leaves(row))
    # A fetch also ships `max_window - 1` rows of the next segment, which must not be most of it.
    fewest = max_window if any(leaf.encoded is not leaf for leaf in nests.leaves(row)) else 1
    return min(usual, max(fewest, _USUAL_BYTES // max(1, step_bytes)), max_size)


def large_columns(row: Row) -> list[int]:
    return [column for column, leaf in enumerate(nests.leaves(row)) if chunk_sizes.is_large(leaf)]


def record_type(row: Row) -> np.dtype[Any]:
    """A field for each small column, named by its number, and then the flags."""
    small = [
        (str(column), leaf.dtype, leaf.fixed_shape)
        for column, leaf in enumerate(nests.leaves(row))
        if not chunk_sizes.is_large(leaf)
    ]
    return np.dtype([*small, ("start_of_episode", bool), ("is_last", bool)])


def signature(row: Row) -> Segment:
    leaves = nests.leaves(row)
    large = (leaves[column].frame.with_leading(None) for column in large_columns(row))
    records = Leaf((None, record_type(row).itemsize), np.dtype("uint8"))
    return Segment(tuple(large), records, Leaf((), np.dtype("int32")))


def table_reuse(table: Table) -> int:
    """The samples that one fetch of a segment counts for. A ratio holds readers to that."""
    assert table.steps
    reuse, limiter = min(MOST_REUSE, table.steps.size), table.limiter
    if not limiter.has_ratio:
        return reuse
    windows = (table.steps.size + table.steps.max_window - 1) // table.steps.max_window
    slack = (limiter.max_diff - limiter.min_diff) / 2
    return int(max(1, min(reuse, windows, slack // _USUAL_BATCH)))


def as_stored(table: Table) -> Table:
    """A step table as the plain table of segments that Reverb sees. Any other, as it is."""
    if table.steps is None:
        return table
    steps, reuse = table.steps.size, table_reuse(table)
    max_size = max(1, table.max_size // steps)
    min_size, ratio, low, high = table.limiter
    limit: dict[str, Any] = {"min_size": min(math.ceil(min_size / steps), max_size)}
    if table.limiter.has_ratio:
        fetches = ratio * steps / reuse
        # The upper bound makes room for the credit of one whole segment.
        limit |= {
            "samples_per_insert": fetches,
            "error_buffer": (low / reuse, high / reuse + fetches),
        }
    return Table.model_construct(
        signature=signature(items.row_of(table)),
        max_size=max_size,
        rate_limit=RateLimit.model_construct(**limit),
    )


def stored_signature(table: Table) -> Nest | None:
    """One item as Reverb holds it, or None for an unchecked table."""
    spec = items.item_spec(as_stored(table))
    return None if spec is None else items.stored_spec(spec)
