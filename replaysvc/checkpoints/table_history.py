"""Works out which items a table holds, from its checkpoint and the journal's entries after it."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.checkpoints.migration import removal_order
from replaysvc.config.model import Table
from replaysvc.wire.generated.reverb_pb2 import Item


class Source(NamedTuple):
    """Where some items were found. The journal's entries count from 1; the checkpoint is 0."""

    entry: int = 0
    writer: int = 0
    # The items entered their table after all those of this entry and earlier ones.
    sent_after: int = -1


class TableHistory:
    """The items that entered one table, in order. Each is known by its serial number."""

    def __init__(self) -> None:
        self.was_cleared = False
        # Set by `outcome`, if items that may have been used up took the place of others.
        self.may_lack_unread = False
        self._serials, self._keys, self._priorities = array("q"), array("Q"), array("d")
        self._sources: list[Source] = []
        self._counts: list[int] = []  # of each source's items
        # Deleted keys, each with the entry that deleted it.
        self._deleted_keys, self._deleted_by = array("Q"), array("q")
        # An entry, and how many items the table held soon after it.
        self._last_size: tuple[int, int] | None = None

    def add(self, serial: int, item: Item, source: Source) -> None:
        self._serials.append(serial)
        self._keys.append(item.key)
        self._priorities.append(item.priority)
        if not self._sources or self._sources[-1] is not source:
            self._sources.append(source)
            self._counts.append(0)
        self._counts[-1] += 1

    def delete(self, keys: Iterable[int], entry: int) -> None:
        self._deleted_keys.extend(keys)
        self._deleted_by.extend([entry] * (len(self._deleted_keys) - len(self._deleted_by)))

    def clear(self) -> None:
        self.was_cleared = True
        del self._serials[:], self._keys[:], self._priorities[:], self._sources[:], self._counts[:]

    def note_size(self, size: int, entry: int) -> None:
        self._last_size = entry, size

    def outcome(self, table: Table) -> tuple[NDArray[np.int64], int]:
        """The serial numbers of the items that stay, and how many inserts the checkpoint lacks."""
        keys = np.asarray(self._keys, np.uint64)
        entries, writers, sent_after = (
            np.repeat(np.array([each[field] for each in self._sources], dtype), self._counts)
            for field, dtype in enumerate((np.int64, np.uint64, np.int64))
        )
        # A writer may send an item again, and the checkpoint may have one that was journaled later.
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first = first[inverse]
        is_new = first == np.arange(len(keys))
        repeats_saved = np.flatnonzero(~is_new & (entries[first] == 0))
        # What its writer sent before such an item is in the checkpoint too, or had gone by then.
        for writer, last in dict(zip(writers[repeats_saved], repeats_saved, strict=True)).items():
            is_new[:last] &= (writers[:last] != writer) | (entries[:last] == 0)
        deleted_by = self._entries_that_delete(keys)
        if table.queue:
            # Such an item may have come after others that the checkpoint lacks, as they were read.
            latest = entries.copy()
            np.maximum.at(latest, first[repeats_saved], entries[repeats_saved])
            rows = np.flatnonzero(is_new & (deleted_by < 0))
            rows = rows[self._unread(table, latest[rows], writers[rows], sent_after[rows])]
        else:
            rows = np.flatnonzero(is_new)
            order = removal_order(np.asarray(self._priorities)[rows], table)
            if table.max_times_sampled:  # the newest are the likeliest to be unread
                order = np.arange(len(rows))
                is_in_order = table.sampler == table.remover == "fifo"
                self.may_lack_unread = len(rows) > table.max_size and not is_in_order
            rows = rows[_survivors(order, entries[rows], deleted_by[rows], table.max_size)]
        return np.asarray(self._serials, np.int64)[rows], int((is_new & (entries > 0)).sum())

    def _entries_that_delete(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        """For each key, the first such entry, or -1."""
        deleted, first = np.unique(np.asarray(self._deleted_keys, np.uint64), return_index=True)
        if not len(deleted):
            return np.full(len(keys), -1)
        found = np.minimum(np.searchsorted(deleted, keys), len(deleted) - 1)
        return np.where(deleted[found] == keys, np.asarray(self._deleted_by)[first][found], -1)

    def _unread(
        self, table: Table, entries: NDArray[Any], writers: NDArray[Any], sent_after: NDArray[Any]
    ) -> NDArray[np.bool_]:
        """Marks each item that a queue may still have held, and then the newest, up to its size.

        The journal has no reads, but a queue holds only the last items that entered it.
        """
        stays = _among_last(table.max_size, entries, writers, sent_after)
        if self._last_size:
            entry, size = self._last_size
            seen = entries <= entry
            stays[seen] &= _among_last(size, entries[seen], writers[seen], sent_after[seen])
        room = max(0, table.max_size - int(stays.sum()))
        stays[np.flatnonzero(~stays)[::-1][:room]] = True
        return stays


def _among_last(
    count: int, entries: NDArray[Any], writers: NDArray[Any], sent_after: NDArray[Any]
) -> NDArray[np.bool_]:
    """Marks the items that fewer than `count` others are known to have followed.

    One writer's items entered in the journal's order. Those of several may have overtaken each
    other on their way to it.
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
    # An item goes once all that came before its deletion have entered, and it has too.
    due: dict[int, list[int]] = {}
    for row in np.flatnonzero(deleted_by >= 0).tolist():
        due.setdefault(max(row, int(np.searchsorted(entries, deleted_by[row])) - 1), []).append(row)
    held: set[int] = set()
    heap: list[int] = []
    ranks = np.argsort(order).tolist()
    for row, rank in enumerate(ranks):
        held.add(rank)
        heapq.heappush(heap, rank)
        while len(held) > max_size:
            held.discard(heapq.heappop(heap))
        held.difference_update(ranks[each] for each in due.get(row, ()))
    return np.isin(ranks, list(held))
