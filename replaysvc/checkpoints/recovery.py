"""A checkpoint and the journal after it, read as one newer checkpoint."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaysvc.checkpoints import journal, migration, reading, records
from replaysvc.checkpoints.journal import SegmentReader
from replaysvc.checkpoints.manifest import Manifest, TableCounts
from replaysvc.checkpoints.reading import CHUNKS, ITEMS, TABLES, Checkpoint
from replaysvc.checkpoints.records import DamagedCheckpoint, Progress
from replaysvc.checkpoints.table_history import Source, TableHistory
from replaysvc.config import changes, segments
from replaysvc.config.model import Config, Table
from replaysvc.errors import ReplayError
from replaysvc.wire.codec import schema
from replaysvc.wire.generated.journal_pb2 import JournalEntry
from replaysvc.wire.generated.reverb_pb2 import Chunk, InsertRequest, Item, TableCheckpoint
from replaysvc.wire.reserved import stored_tables
from replaysvc.wire.rpc.journal import unpack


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
        progress: Progress | None = None,
    ) -> None:
        self.base = base
        self.readers = journal.open_segments(data_dir, since, stack, progress)
        self.tables: dict[str, TableHistory] = collections.defaultdict(TableHistory)
        # The configuration of the last server, and whether an earlier one had another.
        self.config = base.manifest.config if base and base.manifest else None
        self.is_mixed = self.config is None and base is not None
        self.synced_at = since
        self.entry_count = self.item_count = 0
        # Of each entry with items: its number, and their serial numbers.
        self.serials: dict[int, range] = {}
        # By table, as the last server counted them.
        self.inserts: dict[str, int] = {}
        self._path = data_dir / journal.FOLDER
        self._has_read_base = False
        for reader in self.readers:
            self._read(reader)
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
        """The base itself, if the journal adds nothing to it."""
        if not self.entry_count:
            return self.base
        if self.config is None:
            raise DamagedCheckpoint(self._path, "has lost the declaration of its tables")
        return Recovered(self.base.path if self.base else self._path, self, self.config)

    def unjournaled_items(self, recovered: Manifest | None) -> int:
        """How many more inserts the last server had counted than came back."""
        known = {name: each.inserts for name, each in recovered.tables.items()} if recovered else {}
        return sum(max(0, count - known.get(name, 0)) for name, count in self.inserts.items())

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
                self.tables[name].note_size(counts.size, self.entry_count)
                self.inserts[name] = counts.inserts

    def _reconfigure(self, config: Config) -> None:
        """A server started with this, so it was allowed to discard the items that did not fit."""
        found = changes.compare(self.config, config) if self.config else []
        found = self.base.changes_to(config) if self.base and not self.config else found
        self.config, self.is_mixed = config, self.is_mixed or self.config is not None
        for change in found:
            if change.breaks_stored_data:
                self.tables[change.table].clear()

    def _read_base(self) -> None:
        """Called for the first entry, so that a start with an empty journal costs nothing."""
        if self.base and not self._has_read_base:
            self._has_read_base, source = True, Source()
            for serial, item in enumerate(self.base.items()):
                self.item_count = serial + 1
                if not (history := self.tables[item.table]).was_cleared:
                    history.add(serial, item, source)

    def _apply(self, entry: JournalEntry, position: int) -> None:
        number = self.entry_count
        if entry.HasField("clear"):
            self.tables[entry.clear.table].clear()
        elif entry.HasField("delete"):
            self.tables[entry.delete.table].delete(entry.delete.delete_keys, number)
        elif request := schema.parse(InsertRequest, entry.items):
            # Each engine counts its entries from zero.
            sent_after = number - 1 - max(0, position - entry.sent_after)
            source = Source(number, entry.writer, sent_after if entry.sent_after >= 0 else -1)
            first, self.item_count = self.item_count, self.item_count + len(request.items)
            self.serials[number] = range(first, self.item_count)
            for serial, item in enumerate(request.items, first):
                self.tables[item.table].add(serial, item, source)

    def _find_damage(self, since: float) -> Iterator[str]:
        if self.readers and self.readers[0].segment.follows != journal.stamp(since):
            yield f"{self._path} does not reach back to the checkpoint"
        for reader in self.readers:
            if reader.header is None:
                yield f"{reader.segment.path} has a damaged header"
            for start, end in reader.gaps:
                yield f"{reader.segment.path} is damaged from byte {start:,} to {end:,}"
        for reader, following in itertools.pairwise(self.readers):
            if following.segment.number != reader.segment.number + 1:
                yield f"{self._path} lacks the segment after {reader.segment.path.name}"
            elif following.header and following.header.previous_bytes > reader.end:
                yield f"{reader.segment.path} is damaged or cut short at byte {reader.end:,}"


class Recovered(Checkpoint):
    """It has no files of its own: its records are read from the base and from the journal."""

    def __init__(self, path: Path, recovery: Recovery, config: Config) -> None:
        super().__init__(path)
        self.recovery = recovery
        self._stays = np.zeros(recovery.item_count, bool)
        self._used_chunks: set[int] | None = None
        base, counts = recovery.base, {}
        saved = base.tables(with_reserved=True) if base else {}
        self._tables = []
        for name, table in stored_tables(config).items():
            record, counts[name] = self._merge(name, segments.as_stored(table), saved.get(name))
            self._tables.append(record)
        earlier = base.manifest.model_dump() if base and base.manifest else {}
        cleared = {name for name, history in recovery.tables.items() if history.was_cleared}
        maximums = earlier.get("max_priorities", {}).items()
        self.manifest = Manifest.model_validate(
            {
                **earlier,
                "taken_at": recovery.synced_at,
                "tables": {name: counts[name] for name in config.tables},
                "files": {},
                "declaration": config.to_document(),
                "max_priorities": {name: top for name, top in maximums if name not in cleared},
            }
        )

    @property
    def bytes_on_disk(self) -> int:
        base, readers = self.recovery.base, self.recovery.readers
        return (base.bytes_on_disk if base else 0) + sum(reader.size for reader in readers)

    def verify(self) -> None:
        """The base was verified, and the journal's records are checked as they are read."""

    def items(self) -> Iterator[Item]:
        """Each table's are oldest first."""
        used: set[int] = set()
        for item in self._items():
            for column in item.flat_trajectory.columns:
                for part in column.chunk_slices:
                    used.add(part.chunk_key)
            yield item
        self._used_chunks = used

    def chunks(self) -> Iterator[Chunk]:
        """Only those in use, since Reverb reads all into memory before it drops any."""
        if self._used_chunks is None:
            collections.deque(self.items(), maxlen=0)
        missing, base = set(self._used_chunks or ()), self.recovery.base
        journaled = (chunk for request, _, _ in self._requests() for chunk in request.chunks)
        for chunk in itertools.chain(base.chunks() if base else (), journaled):
            if chunk.chunk_key in missing:
                missing.remove(chunk.chunk_key)
                yield chunk
        if missing:
            raise DamagedCheckpoint(self.path, f"lacks {len(missing):,} chunks that items use")

    def frames(self, name: str) -> Iterator[bytes]:
        messages = {TABLES: iter(self._tables), ITEMS: self.items(), CHUNKS: self.chunks()}[name]
        return (records.frame_of(message.SerializeToString()) for message in messages)

    def write(self, folder: Path) -> Checkpoint:
        """Writes Reverb's files, for loading at once. Compressing them would only take time."""
        for name in reading.DATA_FILES:
            with (folder / name).open("wb") as file:
                records.write_frames(file, self.frames(name), level=0)
        return Checkpoint(folder)

    def _merge(
        self, name: str, table: Table, saved: TableCheckpoint | None
    ) -> tuple[TableCheckpoint, TableCounts]:
        history, record = self.recovery.tables[name], schema.encode_table(name, table)
        serials, added = history.outcome(table)
        self._stays[serials] = True
        old = saved if saved and not history.was_cleared else schema.encode_table(name, table)
        old.rate_limiter.insert_count += added
        migration.copy_counters(old, record, table, 0, len(serials))
        limiter = record.rate_limiter
        inserts = limiter.insert_count
        # The samples since the checkpoint are not known, and actors must not wait for them again.
        debt = inserts * limiter.samples_per_insert - limiter.sample_count - limiter.max_diff
        if debt > 0 and not table.queue:
            limiter.sample_count = migration.balanced_samples(table.limiter, inserts, len(serials))
        return record, TableCounts(size=len(serials), inserts=inserts, samples=limiter.sample_count)

    def _items(self) -> Iterator[Item]:
        # Reverb's next checkpoint will order the items by these times, in nanoseconds.
        newest, base = 0, self.recovery.base
        for item in itertools.compress(base.items() if base else (), self._stays):
            newest = max(newest, item.inserted_at.seconds * 10**9 + item.inserted_at.nanos)
            yield item
        for request, serials, synced_at in self._requests():
            newest = max(newest, int(synced_at * 1e9))
            for item in itertools.compress(
                request.items, self._stays[serials.start : serials.stop]
            ):
                newest += 1
                item.inserted_at.seconds, item.inserted_at.nanos = divmod(newest, 10**9)
                yield item

    def _requests(self) -> Iterator[tuple[InsertRequest, range, float]]:
        """The entries that have an item which stays: with their serial numbers, and their time."""
        commits = (commit for reader in self.recovery.readers for commit in reader.commits())
        entries = ((packed, commit.time) for commit in commits for packed in commit.entries)
        for number, (packed, synced_at) in enumerate(entries, 1):
            serials = self.recovery.serials.get(number, range(0))
            if self._stays[serials.start : serials.stop].any() and (entry := unpack(packed)):
                yield InsertRequest.FromString(entry.items), serials, synced_at


def open_newest(
    folder: str | os.PathLike[str], stack: contextlib.ExitStack, progress: Progress | None = None
) -> tuple[Checkpoint, list[str]]:
    """The verified checkpoint that `folder` is, or the newest one in it with the journal after it.

    Also returns what that journal has lost. `stack` closes the journal's files.
    """
    path = Path(folder)
    try:
        base = reading.find_checkpoint(path, progress)
    except ReplayError:
        if not os.path.isdir(path / journal.FOLDER):
            raise
        base = None
    if base:
        base.verify()
    is_own = base is not None and reading.GENERATION.match(base.path.name)
    recovery = Recovery(path, base, base.taken_at if base and is_own else 0.0, stack, progress)
    return recovery.checkpoint() or reading.find_checkpoint(path), recovery.losses
