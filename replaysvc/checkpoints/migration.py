"""Rewrites a checkpoint's tables and items so that Reverb loads them under a configuration.

Reverb takes every setting from the checkpoint, and refuses one with too many items or a bad
priority. Chunks never need to change: those that no item uses are dropped on loading.
"""

from __future__ import annotations

import dataclasses
import math
from array import array
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.checkpoints import records
from replaysvc.checkpoints.manifest import TableCounts
from replaysvc.checkpoints.reading import CHUNKS, DONE, ITEMS, TABLES, Checkpoint
from replaysvc.checkpoints.records import DamagedCheckpoint
from replaysvc.config import segments
from replaysvc.config.model import Config, Limiter, Prioritized, Table
from replaysvc.wire.codec import schema
from replaysvc.wire.generated.reverb_pb2 import Item, TableCheckpoint
from replaysvc.wire.reserved import stored_tables

# The largest priority ** exponent that keeps a table's sum of them finite, whatever its size.
_MAX_WEIGHT = 1e290


@dataclasses.dataclass(frozen=True)
class Migrated:
    """What the migration did to one table."""

    counts: TableCounts
    # Items that had reached `max_times_sampled`, or that no longer fit in `max_size`.
    removed: int
    # Priorities that were negative, NaN or too large, and became the table's largest valid one.
    mended_priorities: int
    # Of those, the too large ones. A live table accepts them, and then samples wrongly.
    infinite_priorities: int


@dataclasses.dataclass
class _TableItems:
    """One table's items: each one's index in the items file, and what decides whether it stays."""

    positions: array[int] = dataclasses.field(default_factory=lambda: array("q"))
    priorities: array[float] = dataclasses.field(default_factory=lambda: array("d"))
    times_sampled: array[int] = dataclasses.field(default_factory=lambda: array("q"))


def migrate(
    source: Checkpoint, target: Path, config: Config, discard: Collection[str] = ()
) -> dict[str, Migrated]:
    """Writes all but the chunks file into `target`, having read every record of `source`.

    Tables in `discard`, and those that `config` does not declare, are left out.
    """
    kept_tables = stored_tables(config)
    stored = {
        name: table
        for name, table in source.tables(with_reserved=True).items()
        if name in kept_tables and name not in discard
    }
    by_table, total = _scan_items(source, stored)
    keep, new_priorities = np.zeros(total, bool), np.full(total, np.nan)
    migrated, tables = {}, []
    for name, declared in kept_tables.items():
        table = segments.as_stored(declared)
        own = by_table.get(name, _TableItems())
        positions, priorities = np.asarray(own.positions), np.asarray(own.priorities)
        invalid, infinite = _bad_priorities(priorities, table)
        bad = invalid | infinite
        priorities[bad] = priorities[~bad].max(initial=0) or 1.0
        new_priorities[positions[bad]] = priorities[bad]
        room = table.max_size
        if table.queue and name in stored and stored[name].rate_limiter.max_diff == room:
            room = max(room, stored[name].max_size)  # see `copy_counters`
        kept = _items_to_keep(priorities, np.asarray(own.times_sampled), table, room)
        keep[positions[kept]] = True

        record = schema.encode_table(name, table)
        if name in stored:
            copy_counters(stored[name], record, table, len(positions), len(kept))
        tables.append(records.frame_of(record.SerializeToString()))
        limiter = record.rate_limiter
        migrated[name] = Migrated(
            TableCounts(size=len(kept), inserts=limiter.insert_count, samples=limiter.sample_count),
            removed=len(positions) - len(kept),
            mended_priorities=int(bad.sum()),
            infinite_priorities=int(infinite.sum()),
        )
    with (target / TABLES).open("wb") as file:
        records.write_frames(file, tables)
    with (target / ITEMS).open("wb") as file:
        records.write_frames(file, _item_frames(source, keep, new_priorities))
    (target / DONE).touch()
    return {name: migrated[name] for name in config.tables}


def _scan_items(source: Checkpoint, names: Collection[str]) -> tuple[dict[str, _TableItems], int]:
    """The named tables' items, and the count of all items. Raises if one lacks a chunk."""
    by_table, used_chunks, total = {name: _TableItems() for name in names}, array("Q"), 0
    for total, item in enumerate(source.items(), 1):
        own = by_table.get(item.table)
        if own is not None:
            own.positions.append(total - 1)
            own.priorities.append(item.priority)
            own.times_sampled.append(item.times_sampled)
            columns = item.flat_trajectory.columns
            used_chunks.extend({part.chunk_key for each in columns for part in each.chunk_slices})
    stored_chunks = array("Q", (chunk.chunk_key for chunk in source.chunks()))
    # Reverb answers a missing chunk by starting with part of the data, and says nothing.
    if missing := len(np.setdiff1d(used_chunks, stored_chunks)):
        raise DamagedCheckpoint(source.path / CHUNKS, f"lacks {missing:,} chunks that items use")
    return by_table, total


def _bad_priorities(priorities: NDArray[Any], table: Table) -> tuple[NDArray[Any], NDArray[Any]]:
    """Two masks: the priorities that a prioritized selector refuses, and that overflow its sum."""
    invalid, infinite = np.zeros((2, len(priorities)), bool)
    for selector in (table.effective_sampler, table.remover):
        if isinstance(selector, Prioritized):
            invalid = ~(priorities >= 0)
            with np.errstate(all="ignore"):
                infinite |= ~invalid & (priorities**selector.prioritized > _MAX_WEIGHT)
    return invalid, infinite


def _items_to_keep(
    priorities: NDArray[Any], times_sampled: NDArray[Any], table: Table, room: int
) -> NDArray[Any]:
    """The indices of the items that are not used up, and that the table's remover would keep."""
    indices = np.flatnonzero(times_sampled < (table.effective_max_times_sampled or math.inf))
    excess = len(indices) - room
    if excess <= 0:
        return indices
    return np.delete(indices, removal_order(priorities[indices], table)[:excess])


def removal_order(priorities: NDArray[Any], table: Table) -> NDArray[Any]:
    """The indices of items, given oldest first, in the order in which the remover takes them."""
    indices = np.arange(len(priorities))
    draws = np.random.default_rng(0).exponential(size=len(priorities))
    if isinstance(table.remover, Prioritized):
        # Sorting exponential draws divided by the weights is a weighted draw without replacement.
        with np.errstate(divide="ignore"):
            order = draws / priorities**table.remover.prioritized
    else:
        order = {
            "fifo": indices,
            "lifo": -indices,
            "min_heap": priorities,
            "max_heap": -priorities,
            "uniform": draws,
        }[table.remover]
    return np.argsort(order, kind="stable")


def copy_counters(
    old: TableCheckpoint, new: TableCheckpoint, table: Table, old_size: int, size: int
) -> None:
    """Gives `new` the counters of `old`, adjusted so that its rate limiter can make progress."""
    was, now = old.rate_limiter, new.rate_limiter
    new.num_deleted_episodes = old.num_deleted_episodes
    new.num_unique_samples = old.num_unique_samples
    # Reverb stores an item with an invalid priority, but fails before it counts the insert.
    now.insert_count = max(was.insert_count, was.delete_count + old_size)
    now.delete_count = now.insert_count - size
    now.sample_count = was.sample_count
    old_limiter = Limiter(
        was.min_size_to_sample, was.samples_per_insert, was.min_diff, was.max_diff
    )
    if table.queue:
        now.sample_count = now.delete_count
        # A recovered queue can be overfull. Its limiter then holds inserts back until it is not.
        new.max_size = max(new.max_size, size)
    elif table.limiter.has_ratio and table.limiter != old_limiter:
        now.sample_count = balanced_samples(table.limiter, now.insert_count, size)


def balanced_samples(limiter: Limiter, inserts: int, size: int) -> int:
    """The sample count that puts the limiter midway between its bounds once sampling can start."""
    balance = min(max(limiter.min_size * limiter.samples_per_insert, limiter.min_diff), 2.0**62)
    if limiter.max_diff - limiter.min_diff < 2.0**62:
        balance = (limiter.min_diff + limiter.max_diff) / 2
    inserts_by_then = inserts + max(0, limiter.min_size - size)
    return max(0, round(inserts_by_then * limiter.samples_per_insert - balance))


def _item_frames(
    source: Checkpoint, keep: NDArray[Any], new_priorities: NDArray[Any]
) -> Iterator[bytes]:
    """The records of the items to keep. NaN in `new_priorities` leaves a priority as it is."""
    for frame, kept, priority in zip(source.frames(ITEMS), keep, new_priorities, strict=True):
        if kept and math.isnan(priority):
            yield frame
        elif kept:
            item = Item.FromString(records.content_of(frame))
            item.priority = priority
            yield records.frame_of(item.SerializeToString())
