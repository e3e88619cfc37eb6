"""A saved table's steps, put into a buffer's store in temporary files."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaysvc.buffer import listing
from replaysvc.buffer.buffer import Buffer
from replaysvc.buffer.log_applier import LogApplier
from replaysvc.buffer.store import Settings, Store
from replaysvc.checkpoints import step_segments
from replaysvc.checkpoints.log_files import SavedLog
from replaysvc.checkpoints.spool import Contents, Spool
from replaysvc.columns import NestDecoder
from replaysvc.config.items import Row
from replaysvc.config.model import Table
from replaysvc.specs import nests
from replaysvc.steps.block import Layout
from replaysvc.steps.disk import FileProgress
from replaysvc.steps.log_records import Record


class StoredEpisode(NamedTuple):
    """As much of an episode as the table holds in one piece."""

    rows: Row  # columns of `steps + 1` rows. Only the observation of the last row counts
    steps: int
    has_start: bool
    has_end: bool


class SavedSteps(NamedTuple):
    store: Store
    stored_bytes: int = 0
    inserts: int = 0
    samples: int = 0

    def contents(self) -> Contents:
        ring = self.store.ring
        assert ring is not None
        rows = np.sort(listing.by_episode(ring))
        priorities = np.ones(len(rows)) if ring.priorities is None else ring.priorities[rows]
        return Contents(self.stored_bytes, len(np.unique(ring.episode[rows])), priorities)

    def episodes(self, progress: Callable[[float], None]) -> Iterator[StoredEpisode]:
        """Yields the episodes in the order in which they began, reading one at a time."""
        if not (ring := self.store.ring):
            return
        row, columns = ring.layout.row, nests.leaves(ring.layout.columns)
        build, decode = nests.builder(row), NestDecoder(row, pad_lists=True)
        listed = listing.episodes(ring)
        for done, (keys, length, _, ending, has_start) in enumerate(listed, 1):
            with self.store.lock:
                leaves = ring.read(columns, ring.find(keys.view(np.int64)))
            yield StoredEpisode(decode(build(leaves)), length, has_start, ending != "open")
            progress(done / len(listed))


def of_buffer(folder: Path) -> tuple[Table, SavedSteps]:
    """A saved `Buffer`, with the declaration of a step table like it."""
    buffer = Buffer.load(folder, compress=True, path=tempfile.gettempdir())
    environment = buffer._row()._asdict()
    extras = environment.pop("extras")
    table = Table.model_validate(
        {"steps": {}, "max_size": buffer.max_size, "environment": environment, "extras": extras}
    )
    ring = buffer._store.start(Layout(buffer._row()))
    size = sum(path.stat().st_size for path in folder.glob("*.rec"))
    return table, SavedSteps(buffer._store, size, ring.count)


def of_log(table: Table, log: SavedLog, progress: FileProgress) -> SavedSteps:
    inserts = log.last.inserts
    # A running server may have added records since the counts were read.
    records = (
        x for _, x, _ in log.records(progress) if x.header.inserts < inserts or not x.header.steps
    )
    steps = _replayed(table, records, log.oldest, inserts - log.oldest)
    return steps._replace(inserts=inserts, samples=log.last.samples)


def without_log(table: Table, spool: Spool, name: str) -> SavedSteps:
    """A step table that has had no steps, or whose steps release 0.2 stored as items."""
    if not (table.steps and table.steps.segment):
        return _replayed(table, (), 0, 0)
    most_steps = spool.size(name) * table.steps.segment
    return _replayed(table, step_segments.as_log(spool, name, table), 0, most_steps)


def on_disk(max_size: int) -> Settings:
    return Settings(max(1, max_size), compress=True, path=Path(tempfile.gettempdir()))


def _replayed(table: Table, records: Iterable[Record], oldest: int, most_steps: int) -> SavedSteps:
    store, size = Store(on_disk(most_steps)), 0

    def measured(record: Record) -> Record:
        nonlocal size
        size += len(record.payload)
        return record

    LogApplier(store, Layout(table.row)).apply(map(measured, records), oldest)
    return SavedSteps(store, size, inserts=len(store))
