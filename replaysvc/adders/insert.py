"""Writes items that are already made, such as those read from a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders import validation
from replaysvc.adders.chunking import items_in_each_chunk, most_items_a_chunk
from replaysvc.adders.origins import Origin
from replaysvc.config import chunk_sizes, items
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Step, Transition
from replaysvc.trajectories import frames
from replaysvc.wire.codec import encode
from replaysvc.wire.codec.encode import Inline, Items, Keys
from replaysvc.wire.inflight import NO_BLOCK, Block
from replaysvc.wire.priorities import checked_priorities, largest_priority
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import refuse_step_table
from replaysvc.wire.writer import Writer

_BLOCK_BYTES = 16 << 20


def insert(shards: Shards, name: str, batch: Nest, priorities: Any) -> None:
    table = shards.table(name)
    refuse_step_table(table, "insert")
    if table.spec is None:
        raise SpecError(f"table {name!r} has no signature to check items against")
    try:
        if table.declaration and table.declaration.origin:
            origin = Origin(shards)
            origin.weights = table.declaration.origin
            batch = origin.stamp_items(batch, table.spec)
        columns = _columns(table.spec, batch)
    except SpecError as error:
        raise SpecError(f"table {name!r}: {error}") from None
    count = len(columns[0].values)
    if isinstance(priorities, str) and priorities == "max":
        shards.fetch_info(fresh_status=True)
        priorities = largest_priority(shards.connections, name)
    given = as_array(1.0 if priorities is None else priorities, "priorities")
    if given.shape not in ((), (count,)):
        raise SpecError(f"priorities has shape {given.shape}, expected ({count},)")
    checked = checked_priorities(np.broadcast_to(given, (count,)), table)
    if not count:
        return
    step = max(1, _BLOCK_BYTES // max(1, sum(column.values[0].nbytes for column in columns)))
    keys, block = Keys(), NO_BLOCK
    with contextlib.closing(Writer(shards, [table], shards.next_home())) as writer:
        in_flight = writer.in_flight
        for start in range(0, count, step):
            part = slice(start, start + step)
            block = _block(name, [_part_of(c, part) for c in columns], checked[part], keys, block)
            writer.send(block)
            advice = f". The first {start} items are in; some more may follow."
            writer.wait_until(
                lambda: in_flight.acknowledged == in_flight.total_items, shards.timeout, advice
            )


def _block(
    table: str, columns: list[Inline], priorities: NDArray[np.float64], keys: Keys, previous: Block
) -> Block:
    count = len(priorities)
    sizes = items_in_each_chunk(np.zeros(count, bool), most_items_a_chunk(columns))
    chunk_keys = keys.many(len(sizes))
    made = Items(table, keys.many(count), priorities, columns, sizes, chunk_keys, chunk_keys)
    is_large = any(column.values[0, :1].nbytes >= chunk_sizes.LARGE_ROW_BYTES for column in columns)
    request = encode.encode_items(made, compress=is_large)
    return previous.followed_by(request, {table: made.keys.tolist()})


def _part_of(column: Inline, part: slice) -> Inline:
    lengths = None if column.lengths is None else column.lengths[part]
    return Inline(column.values[part], column.squeeze, lengths)


def _columns(spec: Nest, batch: Nest) -> list[Inline]:
    """Checks a batch, and takes off the padding of open items where a mask shows it."""
    mask = None
    if isinstance(spec, Step) and isinstance(getattr(batch, "extras", None), Mapping):
        mask = batch.extras.get("mask")
        declared = spec.extras if isinstance(spec.extras, Mapping) else {}
        # A mask that the reader added is not stored.
        extras = {
            k: v for k, v in batch.extras.items() if k in declared or k not in items.MASK_KEYS
        }
        batch = batch._replace(extras=extras)
    lengths = None if mask is None else np.count_nonzero(as_array(mask, "mask"), axis=1)
    arrays: dict[str, NDArray[Any]] = {}

    def keep(_: Leaf, label: str) -> validation.Store:
        return lambda value, _: arrays.update({label: as_array(value, label or "the batch")})

    validation.nest_store(spec, "", keep)(batch, None)
    expected = dict(nests.labelled_leaves(spec))
    count = next(iter(arrays.values())).shape[:1] or (1,)
    columns = []
    for label, leaf in expected.items():
        is_open = leaf.shape[:1] == (None,)
        shape = (*arrays[label].shape[1:2], *leaf.shape[1:]) if is_open else leaf.shape
        values = validation.cast(arrays[label], leaf.dtype, (*count, *shape), label)
        if isinstance(spec, Step | Transition) and validation.must_be_finite(label):
            validation.require_finite(values, label)
        if leaf.frame_stack_axis is not None:
            starts = arrays.get("start_of_episode") if isinstance(spec, Step) else None
            columns.append(_frames(values, leaf, starts, lengths, label))
        elif is_open or (isinstance(spec, Step) and leaf.shape[:1] == spec.start_of_episode.shape):
            columns.append(Inline(values, False, lengths if is_open else None))
        else:
            columns.append(Inline(values[:, None], True))
    return columns


def _frames(stacks: NDArray[Any], leaf: Leaf, starts: Any, lengths: Any, label: str) -> Inline:
    assert leaf.frame_stack_axis is not None
    stacks = np.moveaxis(stacks, leaf.frame_stack_axis + 1, 1 if starts is None else 2)
    if starts is None:
        return Inline(stacks, False)
    runs = []
    for index, item in enumerate(stacks):
        rows = item if lengths is None else item[: lengths[index]]
        run = frames.frames_of(rows, starts[index])
        if run is None:
            raise SpecError(f"{label} of item {index} is not a stack of the last frames")
        runs.append(run)
    sizes = np.array([len(run) for run in runs], np.int64)
    padded = np.zeros((len(runs), max(sizes, default=0), *stacks.shape[3:]), leaf.dtype)
    for row, run in zip(padded, runs, strict=True):
        row[: len(run)] = run
    return Inline(padded, False, sizes)
