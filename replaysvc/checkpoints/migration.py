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
from replaysvc.config.model import Config, Limiter, Prioritized, Table
from replaysvc.wire.codec import schema
from replaysvc.wire.generated.reverb_pb2 import Item, TableCheckpoint

# A table's weights must have a finite sum, however many there are.
_MAX_WEIGHT = 1e290


@dataclasses.dataclass(frozen=True)
class Migrated:
    """What became of one table."""

    counts: TableCounts
    removed: int
    mended_priorities: int
    # Of those, the ones that a live table accepts, and that then ruin its sampling.
    infinite_priorities: int


@dataclasses.dataclass
class _Rows:
    """One table's items: where each is in the file, and what decides its fate."""

    positions: array[int] = dataclasses.field(default_factory=lambda: array("q"))
    priorities: array[float] = dataclasses.field(default_factory=lambda: array("d"))
    times_sampled: array[int] = dataclasses.field(default_factory=lambda: array("q"))


def migrate(
    source: Checkpoint, target: Path, config: Config, discard: Collection[str] = ()
) -> dict[str, Migrated]:
    """Writes all but the chunks file into `target`, having read every record of `source`.

    Tables in `discard`, and those that `config` does not declare, are left out.
    """
    stored = {
        name: table
        for name, table in source.tables().items()
        if name in config.tables and name not in discard
    }
    rows, total = _survey(source, stored)
    keep, new_priorities = np.zeros(total, bool), np.full(total, np.nan)
    migrated, tables = {}, []
    for name, table in config.tables.items():
        own = rows.get(name, _Rows())
        positions, priorities = np.asarray(own.positions), np.asarray(own.priorities)
        invalid, infinite = _bad_priorities(priorities, table)
        bad = invalid | infinite
        priorities[bad] = priorities[~bad].max(initial=0) or 1.0
        new_priorities[positions[bad]] = priorities[bad]
        kept = _survivors(priorities, np.asarray(own.times_sampled), table)
        keep[positions[kept]] = True

        record = schema.encode_table(name, table)
        if name in stored:
            _carry_counts(stored[name], record, table, len(positions), len(kept))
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
    return migrated


def _survey(source: Checkpoint, names: Collection[str]) -> tuple[dict[str, _Rows], int]:
    """The named tables' rows and the number of all items. Checks that their chunks are there."""
    rows, used_chunks, total = {name: _Rows() for name in names}, array("Q"), 0
    for total, item in enumerate(source.items(), 1):
        own = rows.get(item.table)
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
    return rows, total


def _bad_priorities(priorities: NDArray[Any], table: Table) -> tuple[NDArray[Any], NDArray[Any]]:
    """Which ones a prioritized selector refuses, and which overflow its sums."""
    invalid, infinite = np.zeros((2, len(priorities)), bool)
    for selector in (table.effective_sampler, table.remover):
        if isinstance(selector, Prioritized):
            invalid = ~(priorities >= 0)
            with np.errstate(all="ignore"):
                infinite |= ~invalid & (priorities**selector.prioritized > _MAX_WEIGHT)
    return invalid, infinite


def _survivors(priorities: NDArray[Any], times_sampled: NDArray[Any], table: Table) -> NDArray[Any]:
    """The indices of the items that are not used up, and that the table's remover would keep."""
    indices = np.flatnonzero(times_sampled < (table.effective_max_times_sampled or math.inf))
    excess = len(indices) - table.max_size
    if excess <= 0:
        return indices
    priorities = priorities[indices]
    waits = np.random.default_rng(0).exponential(size=len(indices))
    if isinstance(table.remover, Prioritized):
        # A race of exponential clocks is a weighted draw without replacement.
        with np.errstate(divide="ignore"):
            order = waits / priorities**table.remover.prioritized
    else:
        order = {
            "fifo": indices,
            "lifo": -indices,
            "min_heap": priorities,
            "max_heap": -priorities,
            "uniform": waits,
        }[table.remover]
    return np.delete(indices, np.argsort(order, kind="stable")[:excess])


def _carry_counts(
    old: TableCheckpoint, new: TableCheckpoint, table: Table, old_size: int, size: int
) -> None:
    was, now = old.rate_limiter, new.rate_limiter
    new.num_deleted_episodes = old.num_deleted_episodes
    new.num_unique_samples = old.num_unique_samples
    # The insert that kills a table stores its item without counting it.
    now.insert_count = max(was.insert_count, was.delete_count + old_size)
    now.delete_count = now.insert_count - size
    now.sample_count = was.sample_count
    old_limiter = Limiter(
        was.min_size_to_sample, was.samples_per_insert, was.min_diff, was.max_diff
    )
    if table.queue:
        now.sample_count = now.delete_count
    elif table.limiter.has_ratio and table.limiter != old_limiter:
        now.sample_count = _balanced_samples(table.limiter, now.insert_count, size)


def _balanced_samples(limiter: Limiter, inserts: int, size: int) -> int:
    """The count of samples at which neither side owes the other, once sampling can start."""
    balance = min(max(limiter.min_size * limiter.samples_per_insert, limiter.min_diff), 2.0**62)
    if limiter.max_diff - limiter.min_diff < 2.0**62:
        balance = (limiter.min_diff + limiter.max_diff) / 2
    inserts_by_then = inserts + max(0, limiter.min_size - size)
    return max(0, round(inserts_by_then * limiter.samples_per_insert - balance))


def _item_frames(
    source: Checkpoint, keep: NDArray[Any], new_priorities: NDArray[Any]
) -> Iterator[bytes]:
    for frame, kept, priority in zip(source.frames(ITEMS), keep, new_priorities, strict=True):
        if kept and math.isnan(priority):
            yield frame
        elif kept:
            item = Item.FromString(records.content_of(frame))
            item.priority = priority
            yield records.frame_of(item.SerializeToString())
