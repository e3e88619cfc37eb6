"""The memory that a full table takes in the server, estimated without compression."""

from __future__ import annotations

from replaysvc.config import chunk_sizes
from replaysvc.config.kinds import Episode, NStep, Sequence, Steps
from replaysvc.config.model import Table
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest

# The bytes that Reverb 0.14 spends on messages and indexes, fitted to measurements.
_ITEM_OVERHEAD = 430
_SLICE_OVERHEAD = 170
_CHUNK_OVERHEAD = 400
_TENSOR_OVERHEAD = 550


def estimate_bytes(table: Table) -> int:
    """The bytes of a full table. Large columns are compressed, so images usually take far less.

    Episodes and lists count at their longest, and strings and JPEGs at a usual size. Any other
    open dimension of a `signature` counts as 1, and an unchecked table counts only Reverb's
    overhead.
    """
    spec, kind = table.item_spec, table.kind
    spec = None if spec is None else nests.map_leaves(lambda leaf: leaf.encoded, spec)
    if isinstance(kind, Steps):
        return table.max_size * sum(leaf.frame.nbytes for leaf in nests.leaves(table.row))
    if kind is None:
        item = _inline([] if spec is None else [leaf.nbytes for leaf in nests.leaves(spec)], 1)
    elif isinstance(kind, NStep):
        item = _transition_bytes(spec)
    else:
        item = _window_bytes(spec, kind)
    return round(table.max_size * (_ITEM_OVERHEAD + item))


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.0f} PB"


def _transition_bytes(spec: Nest) -> float:
    leaves = nests.leaves(spec)
    # A large next observation is a later item's observation.
    stored = filter(chunk_sizes.is_large, nests.leaves(spec._replace(next_observation=())))
    return (
        _inline([leaf.nbytes for leaf in leaves if not chunk_sizes.is_large(leaf)], 1)
        + _SLICE_OVERHEAD * sum(map(chunk_sizes.is_large, leaves))
        + sum(
            _shared(leaf, 1, chunk_sizes.TRANSITION_CHUNK_ROWS, chunk_sizes.TRANSITION_CHUNK_BYTES)
            for leaf in stored
        )
    )


def _window_bytes(spec: Nest, kind: Sequence | Episode) -> float:
    rows = kind.length if isinstance(kind, Sequence) else kind.max_length
    new_rows = min(kind.period, rows) if isinstance(kind, Sequence) else rows
    inline, shared = [], 0.0
    if isinstance(kind, Sequence) and kind.first_row_only:
        extras = dict(spec.extras)
        once = nests.leaves([extras.pop(name) for name in kind.first_row_only])
        inline, spec = [leaf.nbytes for leaf in once], spec._replace(extras=extras)
    for row in map(Leaf.without_leading, nests.leaves(spec)):
        if (
            chunk_sizes.is_large(row)
            or row.nbytes * (rows - new_rows) > chunk_sizes.MAX_REPEATED_BYTES
        ):
            shared += _shared(row, new_rows, max(new_rows, 16), chunk_sizes.SEQUENCE_CHUNK_BYTES)
            shared += _SLICE_OVERHEAD * (1 + rows / max(new_rows, 16))
        else:
            inline.append(rows * row.nbytes)
    return shared + _inline(inline, rows)


def _inline(sizes: list[int], rows: int) -> float:
    """The bytes that one item takes for inline columns of these sizes, with overhead."""
    chunk = _CHUNK_OVERHEAD + len(sizes) * _TENSOR_OVERHEAD
    sharers = chunk_sizes.inline_items(sum(sizes), rows)
    return sum(sizes) + len(sizes) * _SLICE_OVERHEAD + chunk / sharers


def _shared(row: Leaf, count: int, chunk_rows: int, chunk_bytes: int) -> float:
    """The bytes of `count` steps of one shared column. A frame stack adds one frame a step."""
    size = row.frame.nbytes
    rows_in_a_chunk = max(1, min(chunk_bytes // max(1, size), chunk_rows))
    return count * (size + (_CHUNK_OVERHEAD + _TENSOR_OVERHEAD) / rows_in_a_chunk)
