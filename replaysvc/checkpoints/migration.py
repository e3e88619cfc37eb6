"""Rewrites a checkpoint so that Reverb loads it under a configuration.

Reverb takes every setting from the checkpoint, and refuses one with too many items or a bad
priority.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.checkpoints import tfrecords
from replaysvc.checkpoints.item_index import TableItems
from replaysvc.checkpoints.manifest import TableCounts
from replaysvc.checkpoints.reading import CHUNKS, DONE, ITEMS, TABLES, Checkpoint
from replaysvc.checkpoints.tfrecords import Frames
from replaysvc.config.model import Config, Table
from replaysvc.config.sampling import Limiter, Prioritized
from replaysvc.steps.disk import DamagedFile
from replaysvc.wire.codec import schema
from replaysvc.wire.generated.checkpoint_pb2 import ItemChunks
from replaysvc.wire.generated.reverb_pb2 import Chunk, Item, TableCheckpoint
from replaysvc.wire.reserved import item_tables, stored_tables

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
    # How many of those were too large. A live table accepts them, and then samples wrongly.
    infinite_priorities: int


def migrate(
    source: Checkpoint,
    target: Path,
    config: Config,
    discard: Collection[str] = (),
    *,
    to_keep: bool = True,
) -> dict[str, Migrated]:
    """Writes Reverb's files, which hold all but the step tables, into `target`.

    Tables in `discard`, and those that `config` does not declare, are left out. Unless the files
    are `to_keep`, they are only for loading at once, and are made in the quickest way.
    """
    kept_tables = stored_tables(config)
    stored = {
        name: table
        for name, table in source.tables(with_reserved=True).items()
        if name in kept_tables and name not in discard
    }
    by_table, new_priorities = source.item_index(), dict[int, float]()
    keep = np.zeros(sum(len(each.positions) for each in by_table.values()), bool)
    migrated, tables = {}, []
    for name, table in kept_tables.items():
        own = by_table.get(name, TableItems()) if name in stored else TableItems()
        positions, priorities = own.positions, own.priorities.copy()
        invalid, infinite = _bad_priorities(priorities, table)
        bad = invalid | infinite
        priorities[bad] = priorities[~bad].max(initial=0) or 1.0
        new_priorities.update(zip(positions[bad].tolist(), priorities[bad].tolist(), strict=True))
        room = table.max_size
        if table.queue and name in stored and stored[name].rate_limiter.max_diff == room:
            room = max(room, stored[name].max_size)  # see `copy_counters`
        kept = _items_to_keep(priorities, own.times_sampled, table, room)
        keep[positions[kept]] = True

        record = schema.encode_table(name, table)
        if name in stored:
            copy_counters(stored[name], record, table, len(positions), len(kept))
        tables.append(record.SerializeToString())
        limiter = record.rate_limiter
        migrated[name] = Migrated(
            TableCounts(size=len(kept), inserts=limiter.insert_count, samples=limiter.sample_count),
            removed=len(positions) - len(kept),
            mended_priorities=int(bad.sum()),
            infinite_priorities=int(infinite.sum()),
        )
    items = tfrecords.select_frames(_with_priorities(source, new_priorities), keep)
    chunks = source.frames(CHUNKS)
    if must_check := to_keep or not source.has_checked_chunks:
        used: set[int] = set()
        items, chunks = _noting_chunks(source, items, used), _only_chunks(source, used)
    tfrecords.write_frames(target / TABLES, [Frames.of(tables)])
    tfrecords.write_frames(target / ITEMS, items, compress=to_keep)
    if source.has_files and not to_keep:
        collections.deque(chunks if must_check else (), maxlen=0)
        (target / CHUNKS).symlink_to(source.path / CHUNKS)
    else:
        tfrecords.write_frames(target / CHUNKS, chunks, compress=to_keep)
    (target / DONE).touch()
    return {name: migrated[name] for name in item_tables(config)}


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


def _with_priorities(source: Checkpoint, new_priorities: dict[int, float]) -> Iterator[Frames]:
    """The source's items, with the priorities replaced at the positions in `new_priorities`."""
    positions = itertools.count()

    def mended(content: bytes) -> bytes:
        if (priority := new_priorities.get(next(positions))) is None:
            return content
        item = source.parse(ITEMS, Item, content)
        item.priority = priority
        return item.SerializeToString()

    for frames in source.frames(ITEMS):
        yield Frames.of(list(map(mended, frames.contents))) if new_priorities else frames


def _noting_chunks(source: Checkpoint, items: Iterator[Frames], used: set[int]) -> Iterator[Frames]:
    for frames in items:
        merged = source.parse(ITEMS, ItemChunks, b"".join(frames.contents))
        used.update(merged.flat_trajectory.columns.chunk_slices.chunk_key)
        yield frames


def _only_chunks(source: Checkpoint, used: set[int]) -> Iterator[Frames]:
    """The chunks whose keys are in `used`. Reverb would load all before it dropped the rest."""
    missing = used | {0}  # protobuf leaves a key of 0 out, so any item may use that chunk
    for frames in source.frames(CHUNKS):
        keep = []
        for content in frames.contents:
            keep.append((key := source.parse(CHUNKS, Chunk, content).chunk_key) in missing)
            missing.discard(key)
        yield frames.select(keep)
    # Reverb answers a missing chunk by starting with part of the data, and says nothing.
    if count := len(missing - {0}):
        raise DamagedFile(source.path / CHUNKS, f"lacks {count:,} chunks that items use")
