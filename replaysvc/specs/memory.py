"""The memory that a full table takes in the server, estimated without compression."""

from __future__ import annotations

from replaysvc.specs import items, nests
from replaysvc.specs.model import Episode, NStep, Sequence, Table
from replaysvc.specs.nests import Leaf

# A column of this many bytes a step is stored once, and shared by the items that use it.
_SHARED_FROM_BYTES = 1024
_TRANSITIONS_IN_A_CHUNK = 8

# What Reverb 0.14 spends on messages and indexes, fitted to measurements.
_ITEM_OVERHEAD = 430
_SLICE_OVERHEAD = 140
_CHUNK_OVERHEAD = 400
_TENSOR_OVERHEAD = 550


def estimate_bytes(table: Table) -> int:
    """For a full table. Large columns are compressed, so images usually take far less.

    Episodes count at their longest. An open dimension of a `signature` counts as 1, and an
    unchecked table counts only Reverb's overhead.
    """
    spec = items.item_spec(table)
    kind = table.kind
    if kind is None:
        leaves = [] if spec is None else nests.leaves(spec)
        item = sum(_SLICE_OVERHEAD + _own_chunk(leaf.nbytes) for leaf in leaves)
    elif isinstance(kind, NStep):
        item = _transition_bytes(spec)
    else:
        item = _rows_bytes(spec, kind)
    return table.max_size * (_ITEM_OVERHEAD + item)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.0f} PB"


def _transition_bytes(spec: nests.Nest) -> int:
    def column(leaf: Leaf, *, stores_shared: bool) -> int:
        if not _is_shared(leaf):
            return _SLICE_OVERHEAD + leaf.nbytes + _TENSOR_OVERHEAD // _TRANSITIONS_IN_A_CHUNK
        frames = _frames(leaf)
        return frames * _SLICE_OVERHEAD + stores_shared * _own_chunk(leaf.nbytes // frames)

    own = nests.leaves(spec._replace(next_observation=()))
    # A large next observation is a later item's observation.
    later = nests.leaves(spec.next_observation)
    return (
        _CHUNK_OVERHEAD // _TRANSITIONS_IN_A_CHUNK
        + sum(column(leaf, stores_shared=True) for leaf in own)
        + sum(column(leaf, stores_shared=False) for leaf in later)
    )


def _rows_bytes(spec: nests.Nest, kind: Sequence | Episode) -> int:
    rows = kind.length if isinstance(kind, Sequence) else kind.max_length
    new_rows = min(kind.period, rows) if isinstance(kind, Sequence) else rows
    timed, once = spec, []
    if isinstance(kind, Sequence) and kind.first_row_only:
        extras = dict(spec.extras)
        once = nests.leaves([extras.pop(name) for name in kind.first_row_only])
        timed = spec._replace(extras=extras)
    total = _CHUNK_OVERHEAD + sum(_SLICE_OVERHEAD + _TENSOR_OVERHEAD + x.nbytes for x in once)
    for leaf in nests.leaves(timed):
        row = leaf.without_leading()
        if _is_shared(row):
            total += rows * _SLICE_OVERHEAD + new_rows * _own_chunk(row.nbytes // _frames(row))
        else:
            total += _SLICE_OVERHEAD + _TENSOR_OVERHEAD + rows * row.nbytes
    return int(total)


def _is_shared(leaf: Leaf) -> bool:
    return leaf.frame_stack_axis is not None or leaf.nbytes >= _SHARED_FROM_BYTES


def _frames(leaf: Leaf) -> int:
    return 1 if leaf.frame_stack_axis is None else leaf.fixed_shape[leaf.frame_stack_axis]


def _own_chunk(payload: int) -> int:
    return _CHUNK_OVERHEAD + _TENSOR_OVERHEAD + payload
