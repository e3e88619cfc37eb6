"""Writes items that are already made, such as those read from a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.sending.chunking import items_in_each_chunk, most_items_a_chunk
from replaysvc.adders.watching.origins import Origin
from replaysvc.columns import checking, column_for
from replaysvc.config import chunk_sizes, items, limits
from replaysvc.config.model import Table
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Step, Transition, untimed_parts
from replaysvc.trajectories.windows import Ints
from replaysvc.watching import reports
from replaysvc.wire.codec import encode
from replaysvc.wire.codec.encode import Inline, Items, stored_bytes
from replaysvc.wire.codec.keys import Keys
from replaysvc.wire.inflight import NO_BLOCK, EncodedBlock
from replaysvc.wire.priorities import checked_priorities, largest_priority
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.writer import Writer

_BLOCK_BYTES = 16 << 20


def insert(shards: Shards, name: str, batch: Nest, priorities: Any, lengths: Any) -> None:
    table = shards.table(name)
    if table.has_steps:
        raise SpecError(
            f"table {name!r} holds steps, which adders write: for ready-made items, use an "
            "n_step, sequence or episode table"
        )
    if table.spec is None:
        raise SpecError(f"table {name!r} has no signature to check items against")
    try:
        if table.declaration and table.declaration.origin:
            origin = Origin(shards)
            origin.weights = table.declaration.origin
            batch = origin.stamp_items(batch, table.spec)
        columns = _columns(table.spec, table.declaration, batch, lengths)
        parts = list(_blocks_of(columns))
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
    keys, block, shard = Keys(), NO_BLOCK, shards.next_shard()
    with contextlib.closing(Writer(shards, [table], shard)) as writer:
        in_flight = writer.in_flight
        for part in parts:
            block = _block(name, [_part_of(c, part) for c in columns], checked[part], keys, block)
            writer.send(block)
            advice = f". The first {part.start} items are in; some more may follow."
            writer.wait_until(
                lambda: in_flight.acknowledged == in_flight.total_items, shards.timeout, advice
            )
    # Offer items for `peek` last, so that on a slow link their copies do not delay the insert.
    reports.offer_copies(shards.connections, shard, block)


def _blocks_of(columns: list[Inline]) -> Iterator[slice]:
    """Splits the items into slices that each fit one request."""
    sizes = np.zeros(len(columns[0].values), np.int64)
    for values, _, _ in columns:
        is_uniform = not values.dtype.hasobject
        sizes += values[:1].nbytes if is_uniform else np.fromiter(map(stored_bytes, values), int)
    if sizes.max(initial=0) > limits.MAX_ITEM_BYTES:
        raise SpecError(f"item {sizes.argmax()} has {sizes.max():,} bytes: the limit is 1 GiB")
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = ends.searchsorted(ends[start] - sizes[start] + _BLOCK_BYTES, "right")
        yield slice(start, start := max(start + 1, int(stop)))


def _block(
    table: str,
    columns: list[Inline],
    priorities: NDArray[np.float64],
    keys: Keys,
    previous: EncodedBlock,
) -> EncodedBlock:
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


def _columns(spec: Nest, table: Table | None, batch: Nest, given: Any) -> list[Inline]:
    """Checks a batch, and takes off the padding of open items."""
    batch, mask = _without_added_mask(spec, batch)
    values = _encoded(spec, batch)
    leaves = dict(nests.labelled_leaves(spec))
    is_step = isinstance(spec, Step)
    open_values = {label: values[label] for label, leaf in leaves.items() if leaf.is_open}
    if is_step and {"extras['mask']", "extras['is_last']"} <= values.keys():
        mask = values["extras['mask']"]
    lengths = None
    if given is not None:
        lengths = _given_lengths(given, open_values, least=int(is_step))
    if mask is not None and open_values:
        pads_start = bool(table and table.sequence and table.sequence.pad_start)
        masked = _masked_lengths(as_array(mask, "mask"), open_values, pads_start)
        if lengths is not None and (differs := lengths != masked).any():
            raise SpecError(f"the length and the mask of item {differs.argmax()} disagree")
        lengths = _given_lengths(masked, open_values, least=int(is_step))
    if lengths is None:
        _require_no_padding(open_values, is_step)
    starts = values["start_of_episode"] if is_step else None
    untimed = tuple(f"extras[{name!r}]" for name in untimed_parts(spec))
    columns = []
    for label, leaf in leaves.items():
        # A signature cannot tell time from another dimension of that size; either decodes alike.
        has_time = is_step and leaf.encoded.shape[:1] == spec.start_of_episode.shape
        has_time &= not label.startswith(untimed)
        columns.append(column_for(leaf, label).inline(values[label], has_time, starts, lengths))
    return columns


def _without_added_mask(spec: Nest, batch: Nest) -> tuple[Nest, Any]:
    """Removes the mask flags that a reader added, which are not stored. Also returns the mask."""
    has_extras = hasattr(spec, "extras")
    declared, given = (spec.extras, getattr(batch, "extras", ())) if has_extras else (spec, batch)
    if not isinstance(given, Mapping):
        return batch, None
    keys = items.MASK_KEYS if isinstance(spec, Step) else ("mask",)
    added = {*keys} - {key for key, _ in nests.children(declared) or ()}
    if not (added := added & {*given.keys()}):
        return batch, None
    if not (isinstance(spec, Step) or any(leaf.is_open for leaf in nests.leaves(spec))):
        return batch, None  # readers add no mask to such items, so it is refused as undeclared
    rest = {key: value for key, value in given.items() if key not in added}
    mask = given["mask"] if "mask" in added else None
    return batch._replace(extras=rest) if has_extras else rest, mask


def _encoded(spec: Nest, batch: Nest) -> dict[str, NDArray[Any]]:
    """Each leaf's checked values, by its label."""
    values: dict[str, NDArray[Any]] = {}

    def store_for(leaf: Leaf, label: str) -> checking.Store:
        if None in leaf.encoded.shape[1:]:
            raise SpecError(f"{label} is {leaf}: only a first dimension may be open")
        needs_finite = isinstance(spec, Step | Transition) and checking.must_be_finite(label)
        check = checking.leaf_check(leaf, needs_finite, strict=False)

        def store(value: Any, _: Any) -> None:
            count = next(map(len, values.values()), None)
            values[label] = column_for(leaf, label or "the batch").encode(value, (count,), check)

        return store

    checking.nest_store(spec, "", store_for)(batch, None)
    return values


def _given_lengths(given: Any, open_values: Mapping[str, NDArray[Any]], least: int) -> Ints:
    if not open_values:
        raise SpecError("lengths is for items of open length, and these have a fixed one")
    shapes = {label: values.shape[:2] for label, values in open_values.items()}
    if len({*shapes.values()}) > 1:
        raise SpecError(f"one length cannot fit columns of {shapes}: insert one item at a time")
    count, rows = shapes.popitem()[1]
    shape = (count,) if as_array(given, "lengths").ndim else ()
    lengths = np.broadcast_to(checking.cast(given, np.dtype("int64"), shape, "lengths"), count)
    if (is_wrong := (lengths < least) | (lengths > rows)).any():
        item = is_wrong.argmax()
        raise SpecError(f"item {item} has a length of {lengths[item]}, expected {least} to {rows}")
    return lengths


def _masked_lengths(
    mask: NDArray[Any], open_values: Mapping[str, NDArray[Any]], pads_start: bool
) -> Ints:
    for label, values in open_values.items():
        if values.shape[:2] != mask.shape:
            raise SpecError(f"mask has shape {mask.shape}, but {label} has {values.shape[:2]}")
    is_stored = mask != 0
    if pads_start:
        is_stored |= (is_stored.cumsum(axis=1) == 0) & is_stored.any(axis=1, keepdims=True)
    lengths: Ints = np.count_nonzero(is_stored, axis=1)
    is_wrong = is_stored != (np.arange(mask.shape[1]) < lengths[:, None])
    if is_wrong.any():
        raise SpecError(
            f"the mask of item {is_wrong.any(axis=1).argmax()} does not show padding: it must be "
            "true for its first rows, and false for the rest"
        )
    return lengths


def _require_no_padding(open_values: Mapping[str, NDArray[Any]], is_step: bool) -> None:
    """Readers pad with zeros to a batch's longest item, so only a last row of zeros is in doubt."""
    has_own_mask = bool(open_values.keys() & {"['mask']", "extras['mask']"})
    stamps = {f"{holder}[{key!r}]" for holder in ("extras", "['extras']") for key in items.ORIGIN}
    ends_in_zeros = [
        ~np.any(values[:, -1] != nests.zero_of(values.dtype), tuple(range(1, values.ndim - 1)))
        for label, values in open_values.items()
        if values.size and (len(values) > 1 or has_own_mask) and label not in stamps
    ]
    # The columns of a `Step` have one length. Any others may each be padded by themselves.
    may_be_padded = (np.all if is_step else np.any)(ends_in_zeros, axis=0)
    if ends_in_zeros and may_be_padded.any():
        raise SpecError(
            f"item {may_be_padded.argmax()} ends in zeros, which may be padding: pass `lengths`, "
            "or the mask that a reader adds with mask=True, or insert one item at a time"
        )
