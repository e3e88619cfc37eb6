"""One step table on the server: it checks and numbers records, and counts steps."""

from __future__ import annotations

import dataclasses
import itertools
import secrets
import threading
import time
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaysvc.checkpoints import log_files
from replaysvc.checkpoints.log_files import Head, SavedLog
from replaysvc.checkpoints.migration import balanced_samples
from replaysvc.config.model import Config
from replaysvc.server.storage import log_storage
from replaysvc.server.storage.log_storage import LogStorage, Position, Stretch
from replaysvc.steps import encoding, log_records
from replaysvc.steps.block import Layout, last_steps, spans_of
from replaysvc.steps.disk import FileProgress
from replaysvc.steps.encoding import MalformedBlock
from replaysvc.steps.log_records import Edit, Header, Kind, Record
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.generated.steps_pb2 import LogCounts
from replaysvc.wire.tables import declared_table

# Writers to remember. Closed ones count too, in case their last records are sent again.
_MOST_WRITERS = 100_000
_NO_SPANS: Ints = np.zeros((0, 2), np.int64)


class Extent(NamedTuple):
    """A log's id and counts. It is replaced at each change, so readers need no lock."""

    log: int
    was_cleared: bool = False
    # The next record's index, and the counts before it.
    records: int = 0
    inserts: int = 0
    episodes: int = 0
    # The oldest step that is not evicted, and spans of deleted ones: all counted by `inserts`.
    oldest: int = 0
    deleted: Ints = _NO_SPANS

    @property
    def size(self) -> int:
        held = np.minimum(self.deleted[:, 1], self.deleted.sum(axis=1) - self.oldest)
        return self.inserts - self.oldest - int(held.clip(0).sum())


class Written(NamedTuple):
    """The part of a log that followers may be sent."""

    extent: Extent
    stretches: list[Stretch]

    def read(self, start: Position) -> Iterator[tuple[Record, Position]]:
        return log_storage.read(self.stretches, start, self.extent.records)

    def position_before(self, step: int) -> Position:
        """A position from which `read` soon reaches this step of the table."""
        if not self.stretches:
            return Position(self.extent.records)
        return Position(
            self.stretches[log_storage.stretch_before(self.stretches, step)].first.ordinal
        )


@dataclasses.dataclass
class _Writer:
    sequence: int
    first_environment: int


class StepLog:
    """One thread takes records and writes them. Any may read `written`, or save the log."""

    def __init__(self, name: str, config: Config, folder: Path | None, is_synced: bool) -> None:
        self.name, self.table = name, declared_table(name, config.tables[name])
        self.samples = 0
        self._config, self._layout = config, Layout(config.tables[name].row)
        self._storage = LogStorage(name, folder, is_synced, self.table.max_size)
        self._epoch = secrets.randbits(64)
        self._extent = Extent(secrets.randbits(64))
        self.written = Written(self._extent, [])
        self._unwritten: list[Record] = []
        # After a clear, the new log's start, until its first file is written.
        self._fresh_start: Extent | None = None
        self._writers: dict[int, _Writer] = {}
        self._environments = 0
        # For each open writer, the value of `_uptime` when it was last heard from.
        self._heard_at: dict[int, float] = {}
        self._uptime = 0.0
        self._lock = threading.Lock()  # guards `_storage`

    def restore(self, saved: SavedLog, progress: FileProgress) -> None:
        head = saved.head
        self._extent = Extent(head.log, head.was_cleared, oldest=saved.oldest, inserts=saved.oldest)
        header = None
        for record in self._storage.adopt(saved, progress):
            self._count(record, header := record.header)
            self.samples = header.samples
        if header and header.kind == Kind.STEPS:
            starts = int(encoding.decode_runs([record.payload]).starts_episode.sum())
            self._extent = self._extent._replace(episodes=header.episodes + starts)
        if head.index > self._extent.records or saved.least_inserts > self._extent.inserts:
            inserts = max(head.inserts, saved.least_inserts)
            ordinal = max(head.index - 1, self._extent.records)
            episodes = max(head.episodes, self._extent.episodes)
            self._count(None, Header(0, ordinal=ordinal, inserts=inserts, episodes=episodes))
        self.samples = max(self.samples, head.samples, saved.samples)
        if self.table.limiter.has_ratio and self.table.limiter != saved.table.limiter:
            self.samples = balanced_samples(
                self.table.limiter, self._extent.inserts, self._extent.size
            )
        self._storage.remove_unused()
        self._publish()

    def counts(self) -> LogCounts:
        extent, stretches = self.written
        first = stretches[0].first if stretches else Header(0, inserts=extent.oldest)
        # Episodes are estimated, as if they began evenly over the evicted and the held steps.
        share = extent.size / max(1, extent.inserts - first.inserts)
        episodes = max(min(1, extent.size), round((extent.episodes - first.episodes) * share))
        return LogCounts(
            size=extent.size,
            inserts=extent.inserts,
            samples=self.samples,
            episodes=episodes,
            writers=len(self._heard_at),
        )

    def take(self, record: Record) -> None:
        """Checks and appends a record, unless it is a repeat. MalformedBlock changes nothing."""
        header, payload, starts = record.header, record.payload, 0
        writer = self._writers.get(header.writer)
        if writer and header.sequence <= writer.sequence:
            return
        if header.kind == Kind.STEPS:
            starts = self._checked_starts(record)
        elif header.kind == Kind.UPDATE:
            log_records.decode_edit(record, self._layout)
        elif header.kind == Kind.DELETE:
            self.write()  # `_deletion` looks the steps up in what is written
            payload = memoryview(self._deletion(log_records.decode_edit(record, self._layout)))
        elif header.kind == Kind.CLEAR:
            self.clear(is_for_followers=True)
            self._writers[header.writer] = _Writer(header.sequence, 0)
            return
        else:
            raise MalformedBlock(f"it is of an unknown kind, {header.kind}")
        unused = max(self._environments, header.first_environment % (1 << 16))
        first_environment = writer.first_environment if writer else unused
        steps = header.steps * (header.kind == Kind.STEPS)
        self._append(
            header._replace(first_environment=first_environment, steps=steps), payload, starts
        )

    def clear(self, is_for_followers: bool) -> None:
        self._fresh_start = self._extent = Extent(secrets.randbits(64), is_for_followers)
        self._unwritten = []

    def close_missing_writers(self, seconds: float, limit: float, alive: Container[int]) -> None:
        """Ends the episodes of writers silent for over `limit`, after `seconds` more of uptime."""
        self._uptime += seconds
        for writer, heard_at in list(self._heard_at.items()):
            if self._uptime - heard_at > limit and writer not in alive:
                self._append(Header(Kind.GONE, is_last=True, writer=writer), memoryview(b""), 0)

    def write(self) -> None:
        """Writes the pending records to the storage. After an OSError it may be repeated."""
        with self._lock:
            if not (self._unwritten or self._fresh_start):
                return
            if start := self._fresh_start:
                self._storage.restart()
                self._storage.write(self._head(start, 0), [])
                self._storage.remove_unused()
                self._fresh_start, self.written, self.samples = None, Written(start, []), 0
            self._storage.write(self._head(self.written.extent, self.samples), self._unwritten)
            self._unwritten = []
            self._publish()

    def save(self, folder: Path) -> tuple[LogCounts, dict[str, int]]:
        """Puts all that is written into a checkpoint. Also returns the files' sizes, by name."""
        with self._lock:
            paths = self._storage.seal()
            for path in paths:
                log_files.share(path, folder)
            return self.counts(), {path.name: path.stat().st_size for path in paths}

    def _head(self, extent: Extent, samples: int) -> Head:
        return Head(
            table=self.name,
            declaration=self._config.to_document(),
            log=extent.log,
            was_cleared=extent.was_cleared,
            index=extent.records,
            inserts=extent.inserts,
            samples=samples,
            episodes=extent.episodes,
            oldest=extent.oldest,
        )

    def _publish(self) -> None:
        self._storage.evict(self._extent.oldest)
        self.written = Written(self._extent, self._storage.stretches)

    def _append(self, header: Header, payload: memoryview, starts: int) -> None:
        extent = self._extent
        header = header._replace(
            epoch=self._epoch,
            ordinal=extent.records,
            inserts=extent.inserts,
            samples=0 if self._fresh_start else self.samples,
            episodes=extent.episodes,
            time=int(1000 * time.time()),
        )
        self._unwritten.append(Record(header, payload))
        self._count(self._unwritten[-1], header._replace(episodes=header.episodes + starts))

    def _count(self, record: Record | None, header: Header) -> None:
        """Updates the counts for a new or a restored record. Lost steps count as deleted."""
        extent, inserts = self._extent, header.inserts + header.steps
        deleted, oldest = extent.deleted, max(extent.oldest, inserts - self.table.max_size)
        if header.inserts > extent.inserts:
            deleted = np.append(deleted, [[extent.inserts, header.inserts - extent.inserts]], 0)
        if record and header.kind == Kind.DELETE:
            deleted = np.concatenate([deleted, log_records.deleted_spans(record)])
            deleted = deleted[deleted.sum(axis=1) > oldest]
        counts = header.ordinal + 1, max(inserts, extent.inserts), header.episodes, oldest, deleted
        self._extent = Extent(extent.log, extent.was_cleared, *counts)
        if header.kind == Kind.STEPS and not header.is_last:
            self._heard_at[header.writer] = self._uptime
        else:
            self._heard_at.pop(header.writer, None)
        if header.sequence:
            self._writers.pop(header.writer, None)
            self._writers[header.writer] = _Writer(header.sequence, header.first_environment)
            self._environments = max(
                self._environments, header.first_environment + header.environments
            )
        if len(self._writers) > _MOST_WRITERS:
            self._writers = dict(itertools.islice(self._writers.items(), _MOST_WRITERS // 2, None))

    def _checked_starts(self, record: Record) -> int:
        """How many episodes begin in a block. Followers must be able to decode whatever passes."""
        header, block = record.header, encoding.decode([record.payload], self._layout)
        offsets = [first - header.writer for first in block.spans[:, 0].tolist()]
        if len(block.last_rows) != self._layout.observation_count:
            raise MalformedBlock("its last rows have other columns than the observation's")
        are_its_own = all(0 <= offset < log_records.NUMBERS_A_WRITER for offset in offsets)
        if len(block.run) != header.steps or not are_its_own:
            raise MalformedBlock("its steps are not those that its header gives")
        if np.any(block.environment.view(np.uint64) >= header.environments):
            raise MalformedBlock("it has more environments than its header gives")
        return int(np.count_nonzero(block.starts_episode))

    def _deletion(self, edit: Edit) -> bytes:
        """Encodes a deletion, adding each episode's newest step, which followers likely hold.

        The given keys stay, since a copy may hold steps that the log has evicted or lost.
        """
        numbers, extent = (edit.keys >> np.uint64(1)).astype(np.int64), self._extent
        writers = np.array([x for x in self._writers if x < 1 << 62], np.int64)
        is_wanted = np.searchsorted(
            np.sort(numbers), [writers, writers + log_records.NUMBERS_A_WRITER]
        )
        wanted = set(writers[is_wanted[0] < is_wanted[1]].tolist())
        runs, places = [], []
        held = self.written.read(self.written.position_before(extent.oldest))
        for record, _ in held if wanted else ():
            if (header := record.header).kind == Kind.STEPS and header.writer in wanted:
                runs.append(encoding.without_columns(record.payload))
                places.append(np.arange(header.inserts, header.inserts + header.steps))
        if not runs:
            return log_records.encode_deletion(edit.keys)
        block, place = encoding.decode_runs(runs), np.concatenate(places)
        starts, stops = np.sort(extent.deleted[:, 0]), np.sort(extent.deleted.sum(axis=1))
        was_deleted = starts.searchsorted(place, "right") != stops.searchsorted(place, "right")
        is_held = (place >= extent.oldest) & ~was_deleted
        episodes = np.unique(block.run[is_held & np.isin(block.numbers, numbers)])
        newest = block.numbers[last_steps(block.run, len(block.previous))[episodes]]
        deleted = spans_of(place[is_held & np.isin(block.run, episodes)] + 1) - [1, 0]
        return log_records.encode_deletion(
            np.union1d(edit.keys, (newest << 1).view(np.uint64)), deleted
        )
