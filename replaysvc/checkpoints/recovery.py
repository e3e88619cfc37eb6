"""A checkpoint and the journal after it, read as one newer checkpoint."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaysvc.checkpoints import journal, log_files, migration, reading, step_segments, tfrecords
from replaysvc.checkpoints.item_index import TableItems, index_items
from replaysvc.checkpoints.journal import SegmentReader
from replaysvc.checkpoints.manifest import Manifest, TableCounts
from replaysvc.checkpoints.reading import CHUNKS, ITEMS, TABLES, Checkpoint
from replaysvc.checkpoints.table_history import Source, TableHistory
from replaysvc.checkpoints.tfrecords import Frames
from replaysvc.config import changes
from replaysvc.config.model import Config, Table
from replaysvc.errors import SpecError
from replaysvc.steps.disk import DamagedFile, FileProgress
from replaysvc.wire.codec import schema
from replaysvc.wire.control.journal import unpack
from replaysvc.wire.generated.journal_pb2 import JournalEntry
from replaysvc.wire.generated.reverb_pb2 import InsertRequest, TableCheckpoint
from replaysvc.wire.reserved import stored_tables


class _Parts(dict[int, list[bytes]]):
    """Joins the insert requests that were split over several journal entries.

    A request may stay incomplete. Then a checkpoint has its items, or they were never acknowledged.
    """

    def request_ending_in(self, entry: JournalEntry) -> InsertRequest | None:
        self.setdefault(entry.parts_id, []).append(entry.items)
        if len(self[entry.parts_id]) < entry.parts:
            return None
        return schema.parse(InsertRequest, b"".join(self.pop(entry.parts_id)))


class Recovery:
    """One pass over the journal after a checkpoint: what it holds, and whether it is whole.

    `since` is the checkpoint's `taken_at`. It is 0 with none, or for a seed from elsewhere.
    """

    def __init__(
        self,
        data_dir: Path,
        base: Checkpoint | None,
        since: float,
        stack: contextlib.ExitStack,
        progress: FileProgress | None = None,
    ) -> None:
        self.base = base
        self.readers = journal.open_segments(data_dir, since, stack, progress)
        self.tables: dict[str, TableHistory] = collections.defaultdict(TableHistory)
        # The configuration of the last server that ran.
        self.config = base.manifest.config if base and base.manifest else None
        self.synced_at = since
        self.entry_count = self.item_count = 0
        # By entry number: the positions of the entry's items, which follow those of the base.
        self.positions: dict[int, slice] = {}
        self._path = data_dir / journal.FOLDER
        self._has_read_base = False
        self.logs: dict[str, log_files.SavedLog] = {}
        self.new_log_paths: list[Path] = []
        self._parts = _Parts()
        for reader in self.readers:
            self._read(reader)
        self._parts.clear()
        self._read_logs()
        self._damage = list(self._find_damage(since))

    @property
    def losses(self) -> list[str]:
        """Why synced writes may be missing from the result of `checkpoint`."""
        return [f"{problem}: the writes that were there are lost" for problem in self._damage] + [
            f"table {name!r} took more than max_size items since the checkpoint, and the journal "
            "cannot tell which were used up: it keeps the newest, so unread ones may be lost"
            for name, history in self.tables.items()
            if history.may_lack_unread
        ]

    def checkpoint(self) -> Checkpoint | None:
        """The base merged with the journal, or the base itself if the journal adds nothing."""
        if not (self.entry_count or self._has_later_reads() or self.new_log_paths):
            return self.base
        self._read_base()
        if self.config is None:
            raise DamagedFile(self._path, "has lost the declaration of its tables")
        return Recovered(self.base.path if self.base else self._path, self, self.config)

    def unjournaled_items(self, recovered: Manifest | None) -> int:
        """How many of the inserts that the last server counted are missing from `recovered`."""
        known = {name: each.inserts for name, each in recovered.tables.items()} if recovered else {}
        counts = {name: each.last_counts for name, each in self.tables.items()}
        return sum(max(0, x.inserts - known.get(name, 0)) for name, x in counts.items() if x)

    def _read_logs(self) -> None:
        base = self.base
        saved = base.logs if base else {}
        own = log_files.files_in(self._path)
        self.logs = log_files.open_logs([*(base.log_paths if base else ()), *own])
        for name, log in self.logs.items():
            last = log_files.number_of(saved[name].paths[-1]) if name in saved else 0
            new = [path for path in log.paths if log_files.number_of(path) > last]
            self.new_log_paths += new
            if not new:
                log.least_inserts, log.samples = saved[name].least_inserts, saved[name].samples
                continue
            with contextlib.suppress(FileNotFoundError):  # the table has just been cleared
                self.synced_at = max(self.synced_at, new[-1].stat().st_mtime)
            if not self.readers and log.config != self.config:
                self._reconfigure(log.config)  # the last server kept no journal

    def _has_later_reads(self) -> bool:
        """Whether any queue has been read from since the base checkpoint."""
        saved = self.base.manifest.tables if self.base and self.base.manifest else {}
        counts = {name: self.tables[name].last_counts for name in saved}
        return any(each and each.reads > saved[name].samples for name, each in counts.items())

    def _read(self, reader: SegmentReader) -> None:
        if (config := reader.config) and config != self.config:
            self._reconfigure(config)
        for commit in reader.commits():
            for position, packed in enumerate(commit.entries, commit.position):
                self._read_base()
                self.entry_count += 1
                if entry := unpack(packed):
                    self._apply(entry, position)
            self.synced_at = max(self.synced_at, commit.time)
            for name, counts in commit.tables.items():
                self.tables[name].last_counts = copy.copy(counts)  # or it keeps the commit alive

    def _reconfigure(self, config: Config) -> None:
        """Clears the tables whose items do not fit `config`, as the server that ran it did."""
        found = changes.compare(self.config, config) if self.config else []
        found = self.base.changes_to(config) if self.base and not self.config else found
        self.config = config
        for change in found:
            if change.breaks_stored_data:
                self.tables[change.table].clear()

    def _read_base(self) -> None:
        """Indexes the base's items on first need, so that an empty journal costs nothing."""
        if self.base and not self._has_read_base:
            self._has_read_base = True
            for name, items in self.base.item_index().items():
                self.item_count += len(items.keys)
                if not self.tables[name].was_cleared:
                    self.tables[name].add(items, Source())

    def _apply(self, entry: JournalEntry, position: int) -> None:
        number = self.entry_count
        # Each engine counts its entries from zero.
        sent_after = number - 1 - max(0, position - entry.sent_after)
        if entry.HasField("clear"):
            self.tables[entry.clear.table].clear()
        elif entry.HasField("delete"):
            self.tables[entry.delete.table].delete(entry.delete.delete_keys, number)
        elif entry.HasField("used_up"):
            # Dated as early as possible, so that they evict no item that came in their place.
            history = self.tables[entry.used_up.table]
            history.delete(entry.used_up.delete_keys, max(0, sent_after) + 1, used_up=True)
        elif request := self._parts.request_ending_in(entry):
            source = Source(number, entry.writer, sent_after if entry.sent_after >= 0 else -1)
            first, self.item_count = self.item_count, self.item_count + len(request.items)
            self.positions[number] = slice(first, self.item_count)
            by_table = index_items([item.SerializeToString() for item in request.items], first)
            for name, items in (by_table or {}).items():
                self.tables[name].add(items, source)

    def _find_damage(self, since: float) -> Iterator[str]:
        if self.readers and self.readers[0].segment.follows != journal.stamp(since):
            yield f"{self._path} does not reach back to the checkpoint"
        for reader in self.readers:
            if reader.header is None:
                yield f"{reader.path} has a damaged header"
            for start, end in reader.gaps:
                yield f"{reader.path} is damaged from byte {start:,} to {end:,}"
        for reader, following in itertools.pairwise(self.readers):
            if following.segment.number != reader.segment.number + 1:
                yield f"{self._path} lacks the segment after {reader.path.name}"
            elif following.previous_bytes > reader.end:
                yield f"{reader.path} is damaged or cut short at byte {reader.end:,}"


class Recovered(Checkpoint):
    """The result of a `Recovery`. Its records are read from the base and from the journal."""

    has_files = False

    def __init__(self, path: Path, recovery: Recovery, config: Config) -> None:
        super().__init__(path)
        self.recovery = recovery
        self._stays = np.zeros(recovery.item_count, bool)
        self._items: dict[str, TableItems] = {}
        base, counts = recovery.base, {}
        saved = base.tables(with_reserved=True) if base else {}
        # A server may have discarded a table, and died before it had started another log for it.
        self.logs = {
            name: log
            for name, log in recovery.logs.items()
            if not any(
                x.table == name and x.breaks_stored_data
                for x in changes.compare(log.config, config)
            )
        }
        self._tables = []
        for name, table in {
            **stored_tables(config),
            **step_segments.segment_tables(config),
        }.items():
            record, counts[name] = self._merge(name, table, saved.get(name))
            self._tables.append(record)
        earlier = base.manifest.model_dump() if base and base.manifest else {}
        cleared = {name for name, history in recovery.tables.items() if history.was_cleared}
        maximums = earlier.get("max_priorities", {}).items()
        self.manifest = Manifest.model_validate(
            {
                **earlier,
                "taken_at": recovery.synced_at,
                "tables": {name: counts[name] for name in config.tables if name in counts},
                "files": {},
                "logs": {},
                "declaration": config.to_document(),
                "max_priorities": {name: top for name, top in maximums if name not in cleared},
            }
        )

    @property
    def bytes_on_disk(self) -> int:
        base, readers = self.recovery.base, self.recovery.readers
        size = (base.bytes_on_disk if base else 0) + sum(reader.size for reader in readers)
        for path in self.recovery.new_log_paths:
            with contextlib.suppress(FileNotFoundError):  # it has just been evicted
                size += path.stat().st_size
        return size

    @property
    def has_checked_chunks(self) -> bool:
        """A short journal adds little to the base, so loading it all takes little more memory."""
        base = self.recovery.base
        is_short = base is not None and self.bytes_on_disk < 1.1 * base.bytes_on_disk
        return bool(base and base.has_checked_chunks and is_short)

    def verify(self) -> None:
        """The base was verified, and the journal's records are checked as they are read."""

    def item_index(self) -> dict[str, TableItems]:
        places = np.cumsum(self._stays) - 1
        return {name: x._replace(positions=places[x.positions]) for name, x in self._items.items()}

    def frames(self, name: str) -> Iterator[Frames]:
        base = self.recovery.base
        if name == TABLES:
            yield Frames.of([table.SerializeToString() for table in self._tables])
        elif name == ITEMS:
            yield from tfrecords.select_frames(base.frames(name) if base else (), self._stays)
            yield from self._new_items()
        elif name == CHUNKS:
            yield from base.frames(name) if base else ()
            for request, _, _ in self._requests():
                yield Frames.of([chunk.SerializeToString() for chunk in request.chunks])

    def _merge(
        self, name: str, table: Table, saved: TableCheckpoint | None
    ) -> tuple[TableCheckpoint, TableCounts]:
        history, record = self.recovery.tables[name], schema.encode_table(name, table)
        old = saved if saved and not history.was_cleared else schema.encode_table(name, table)
        items, added = history.outcome(table, old.rate_limiter.insert_count)
        self._items[name], self._stays[items.positions], size = items, True, len(items.keys)
        old.rate_limiter.insert_count += added
        migration.copy_counters(old, record, table, 0, size)
        limiter = record.rate_limiter
        inserts = limiter.insert_count
        # The samples since the checkpoint are not known, and actors must not wait for them again.
        debt = inserts * limiter.samples_per_insert - limiter.sample_count - limiter.max_diff
        if debt > 0 and not table.queue:
            limiter.sample_count = migration.balanced_samples(table.limiter, inserts, size)
        return record, TableCounts(size=size, inserts=inserts, samples=limiter.sample_count)

    def _new_items(self) -> Iterator[Frames]:
        newest = 0  # Reverb's next checkpoint will order the items by these times, in nanoseconds
        for request, stays, synced_at in self._requests():
            newest = max(newest, int(synced_at * 1e9))
            items = list(itertools.compress(request.items, stays))
            for item in items:
                newest += 1
                item.inserted_at.seconds, item.inserted_at.nanos = divmod(newest, 10**9)
            yield Frames.of([item.SerializeToString() for item in items])

    def _requests(self) -> Iterator[tuple[InsertRequest, bytes, float]]:
        """Yields each request with a surviving item, a mask of those items, and its sync time."""
        commits = (commit for reader in self.recovery.readers for commit in reader.commits())
        entries = ((packed, commit.time) for commit in commits for packed in commit.entries)
        parts = _Parts()
        for number, (packed, synced_at) in enumerate(entries, 1):
            stays = self._stays[self.recovery.positions.get(number, slice(0))]
            entry = unpack(packed)
            if not entry or not (entry.parts > 1 or stays.any()):
                continue
            if (request := parts.request_ending_in(entry)) and stays.any():
                yield request, stays.tobytes(), synced_at


def open_newest(
    folder: str | os.PathLike[str],
    stack: contextlib.ExitStack,
    progress: FileProgress | None = None,
) -> tuple[Checkpoint, list[str]]:
    """The verified checkpoint that `folder` is, or the newest one in it with the journal after it.

    Also returns what that journal has lost. `stack` closes the journal's files.
    """
    path = Path(folder)
    return with_journal(path, reading.newest_checkpoint(path, progress), stack, progress)


def with_journal(
    folder: Path,
    base: Checkpoint | None,
    stack: contextlib.ExitStack,
    progress: FileProgress | None,
) -> tuple[Checkpoint, list[str]]:
    """As `open_newest`, from a given checkpoint of the folder, or from none."""
    if base:
        base.verify()
    is_own = base is not None and reading.GENERATION.match(base.path.name)
    recovery = Recovery(folder, base, base.taken_at if base and is_own else 0.0, stack, progress)
    if (found := recovery.checkpoint()) is None:
        raise SpecError(f"{folder} is not a checkpoint and holds none")
    return found, recovery.losses
