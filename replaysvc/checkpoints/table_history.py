"""Works out which items a table holds, from its checkpoint and the journal's entries after it."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.checkpoints.item_index import TableItems
from replaysvc.checkpoints.migration import removal_order
from replaysvc.config.model import Table
from replaysvc.wire.generated.journal_pb2 import JournalCommit


class Source(NamedTuple):
    """Where some items were found. The journal's entries count from 1; the checkpoint is 0."""

    entry: int = 0
    writer: int = 0
    # These items entered their table after all items of the entries up to this one. -1: unknown.
    sent_after: int = -1


class TableHistory:
    """The items that entered one table, in order."""

    def __init__(self) -> None:
        self.was_cleared = False
        # Set by `outcome` if it evicted items that may be unread, in favour of newer ones.
        self.may_lack_unread = False
        self._columns = [bytearray() for _ in TableItems._fields]
        self._sources: list[Source] = []
        self._counts: list[int] = []  # of each source's items
        # Keys that were deleted or used up, each with the entry by which that happened.
        self._deleted_keys, self._deleted_by = array("Q"), array("q")
        self._has_used_up = False
        # The table's counts in the journal's last commit.
        self.last_counts: JournalCommit.Counts | None = None

    def add(self, items: TableItems, source: Source) -> None:
        for column, values in zip(self._columns, items, strict=True):
            column += values.tobytes()
        self._sources.append(source)
        self._counts.append(len(items.keys))

    def delete(self, keys: Iterable[int], entry: int, *, used_up: bool = False) -> None:
        self._has_used_up |= used_up
        self._deleted_keys.extend(keys)
        self._deleted_by.extend([entry] * (len(self._deleted_keys) - len(self._deleted_by)))

    def clear(self) -> None:
        self.was_cleared, self.last_counts = True, None
        self._columns, self._sources, self._counts = [bytearray() for _ in self._columns], [], []

    def outcome(self, table: Table, saved_inserts: int = 0) -> tuple[TableItems, int]:
        """The items that stay, and how many inserts the checkpoint lacks."""
        dtypes = (column.dtype for column in TableItems())
        items = TableItems._make(map(np.frombuffer, map(bytes, self._columns), dtypes))
        keys = items.keys
        entries, writers, sent_after = (
            np.repeat(np.array([each[field] for each in self._sources], dtype), self._counts)
            for field, dtype in enumerate((np.int64, np.uint64, np.int64))
        )
        # A writer may send an item again, and the checkpoint may have one that was journaled later.
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first = first[inverse]
        is_new = first == np.arange(len(keys))
        repeats_saved = np.flatnonzero(~is_new & (entries[first] == 0))
        # Whatever a writer sent before a saved item was also saved, or had left the table by then.
        for writer, last in dict(zip(writers[repeats_saved], repeats_saved, strict=True)).items():
            is_new[:last] &= (writers[:last] != writer) | (entries[:last] == 0)
        # A saved item that the journal repeats takes that entry's place in the order, since it
        # may have come after items that were read before the checkpoint.
        latest = entries.copy()
        np.maximum.at(latest, first[repeats_saved], entries[repeats_saved])
        deleted_by = self._entries_that_delete(keys)
        rows = np.flatnonzero(is_new & (deleted_by < 0) if table.queue else is_new)
        added, most = int((is_new & (entries > 0)).sum()), self._most_held(table, saved_inserts)
        if most < len(rows):
            held = _among_last(most, latest[rows], writers[rows], sent_after[rows])
            # Only a clear takes items out of the count of inserts.
            added -= 0 if table.queue else int((entries[rows[~held]] > 0).sum())
            rows = rows[held]
        if not table.queue:
            order = removal_order(items.priorities[rows], table)
            if table.max_times_sampled and not self._has_used_up:
                order = np.arange(len(rows))  # the newest are the likeliest to be unread
            stays = _survivors(order, entries[rows], deleted_by[rows], table.max_size)
            if table.max_times_sampled and not table.sampler == table.remover == "fifo":
                self.may_lack_unread = bool((~stays & (deleted_by[rows] < 0)).any())
            rows = rows[stays]
        return items.take(rows), added

    def _most_held(self, table: Table, saved_inserts: int) -> int:
        """A count n such that every item that the table held was among the last n to enter."""
        counts = self.last_counts
        if counts is None:
            return table.max_size if table.queue else sum(self._counts)
        # The checkpoint may be newer than the counts.
        unread = max(counts.inserts, saved_inserts) - counts.reads
        return min(unread, max(table.max_size, counts.size)) if table.queue else unread

    def _entries_that_delete(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        """For each key, the first entry that deletes it, or -1."""
        deleted, first = np.unique(np.asarray(self._deleted_keys, np.uint64), return_index=True)
        if not len(deleted):
            return np.full(len(keys), -1)
        found = np.minimum(np.searchsorted(deleted, keys), len(deleted) - 1)
        return np.where(deleted[found] == keys, np.asarray(self._deleted_by)[first][found], -1)


def _among_last(
    count: int, entries: NDArray[Any], writers: NDArray[Any], sent_after: NDArray[Any]
) -> NDArray[np.bool_]:
    """Marks the items that fewer than `count` others are known to have followed.

    One writer's items entered the table in the journal's order. Those of different writers may
    have reached the table in another order than the journal.
    """
    by_writer = np.argsort(writers, kind="stable")
    ends = np.searchsorted(writers[by_writer], writers[by_writer], side="right")
    by_same_writer = np.empty(len(writers), np.int64)
    by_same_writer[by_writer] = ends - 1 - np.arange(len(writers))
    by_any = len(entries) - np.searchsorted(np.sort(sent_after), entries)
    marks: NDArray[np.bool_] = np.maximum(by_same_writer, by_any) < count
    return marks


def _survivors(
    order: NDArray[Any], entries: NDArray[Any], deleted_by: NDArray[Any], max_size: int
) -> NDArray[np.bool_]:
    """Marks the items that are neither deleted nor evicted. `order` has the first to go first.

    An item that was evicted stays so, even if deletions have made room since.
    """
    count = len(order)
    if (deleted_by < 0).all() or count <= max_size:
        stays: NDArray[np.bool_] = deleted_by < 0
        stays[order[: max(0, count - max_size)]] = False
        return stays
    # By row: the items to delete once that row has entered. No item goes before it has entered.
    due: dict[int, list[int]] = {}
    for row in np.flatnonzero(deleted_by >= 0).tolist():
        due.setdefault(max(row, int(np.searchsorted(entries, deleted_by[row])) - 1), []).append(row)
    ranks, start = np.argsort(order), min(due)
    heap: list[int] = np.sort(ranks[:start])[-max_size:].tolist()
    held = set(heap)
    for row, rank in enumerate(ranks[start:].tolist(), start):
        held.add(rank)
        heapq.heappush(heap, rank)
        while len(held) > max_size:
            held.discard(heapq.heappop(heap))
        held.difference_update(ranks[each] for each in due.get(row, ()))
    return np.isin(ranks, list(held))
