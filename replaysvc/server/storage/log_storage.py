"""Where the records of one step table lie: in the journal's folder, or else in memory."""

from __future__ import annotations

import bisect
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from replaysvc.checkpoints import log_files
from replaysvc.checkpoints.log_files import Head, SavedLog
from replaysvc.steps.disk import FileProgress, sync
from replaysvc.steps.log_records import Header, Record
from replaysvc.steps.records import PREFIX_BYTES, RecordWriter

# A search for a record reads at most about this much, and a file is at least this large.
_STRETCH_BYTES = 1 << 20
# A table spans about this many files. They are deleted whole, so the log is up to one larger.
_FILES_A_TABLE = 16


class Stretch(NamedTuple):
    """Consecutive records, about `_STRETCH_BYTES` of them: one entry in the log's index."""

    first: Header
    # A file and a byte in it, or with no data directory the records themselves.
    place: Path | list[bytes]
    offset: int = 0


class Position(NamedTuple):
    """A record's index, with its stretch and its offset there if those are known."""

    record: int
    stretch: Stretch | None = None
    offset: int = 0


class LogStorage:
    """One log's records. One thread at a time writes, and any may read what is written."""

    def __init__(self, table: str, folder: Path | None, is_synced: bool, max_size: int) -> None:
        self._table, self._folder, self._is_synced = table, folder, is_synced
        self._file_steps = max_size // _FILES_A_TABLE
        # Readers share this list, so it is only appended to or replaced.
        self.stretches: list[Stretch] = []
        self._paths: list[Path] = []
        self._writer: RecordWriter | None = None
        # The table's inserts before the newest file, and the size of the newest stretch.
        self._first_insert = self._stretch_bytes = 0
        self._number = max(map(log_files.number_of, self._files()), default=0)

    def adopt(self, saved: SavedLog, progress: FileProgress) -> Iterator[Record]:
        """Takes over a stored log, and gives each of its records."""
        self._number = max(self._number, log_files.number_of(saved.paths[-1]))
        if self._folder:
            self._paths = [self._folder / path.name for path, _ in saved.files()]
            self._folder.mkdir(exist_ok=True)
            for path, _ in saved.files():
                if path.parent != self._folder:
                    log_files.share(path, self._folder)
        start = 0
        for path, record, end in saved.records(progress):
            if not self._folder:
                self._keep_in_memory(record.header, record.pack())
            elif not self.stretches or self.stretches[-1].place != self._folder / path.name:
                self.stretches.append(Stretch(record.header, self._folder / path.name))
            elif start - self.stretches[-1].offset >= _STRETCH_BYTES:
                self.stretches.append(Stretch(record.header, self._folder / path.name, start))
            start = end
            yield record

    def write(self, head: Head, records: list[Record]) -> None:
        """Appends records. `head` starts a new file, if one is due. Repeatable after OSError."""
        contents = [record.pack() for record in records]
        if not self._folder:
            for record, content in zip(records, contents, strict=True):
                self._keep_in_memory(record.header, content)
            return
        if (
            self._writer
            and self._writer.size >= _STRETCH_BYTES
            and head.inserts - self._first_insert >= self._file_steps
        ):
            self.seal()
        if not self._writer:
            self._folder.mkdir(exist_ok=True)
            sync(self._folder.parent)
            path = self._folder / log_files.file_name(self._table, self._number + 1)
            self._writer = RecordWriter(
                path, log_files.FORMAT, head.model_dump_json().encode(), self._is_synced
            )
            self._number, self._first_insert = self._number + 1, head.inserts
            self._paths, self._stretch_bytes = [*self._paths, path], _STRETCH_BYTES
        offset = self._writer.size
        self._writer.append(*contents)
        for record, content in zip(records, contents, strict=True):
            if self._stretch_bytes >= _STRETCH_BYTES:
                self.stretches.append(Stretch(record.header, self._paths[-1], offset))
                self._stretch_bytes = 0
            self._stretch_bytes += PREFIX_BYTES + len(content)
            offset += PREFIX_BYTES + len(content)

    def seal(self) -> list[Path]:
        """Closes the newest file, and returns all the files. None of them will grow again."""
        if writer := self._writer:
            self._writer = None
            writer.close()
            os.truncate(self._paths[-1], writer.size)  # a failed write may have left a part
        return self._paths

    def evict(self, oldest: int) -> None:
        """Frees the stretches and files that hold only steps before `oldest`."""
        first = stretch_before(self.stretches, oldest)
        if first and isinstance(place := self.stretches[first].place, Path):
            unused = self._paths[: self._paths.index(place)]
            self._paths = self._paths[len(unused) :]
            for path in unused:
                path.unlink(missing_ok=True)
        self.stretches = self.stretches[first:] if first else self.stretches

    def restart(self) -> None:
        """Forgets every record. The files stay until `remove_unused`, after the next `write`."""
        self.seal()
        self.stretches, self._paths = [], []

    def remove_unused(self) -> None:
        for path in {*self._files()} - {*self._paths}:
            with contextlib.suppress(OSError):  # the next start ignores it, and tries again
                path.unlink()

    def _files(self) -> list[Path]:
        return log_files.files_in(self._folder, self._table) if self._folder else []

    def _keep_in_memory(self, header: Header, content: bytes) -> None:
        if not self.stretches or self._stretch_bytes >= _STRETCH_BYTES:
            self.stretches.append(Stretch(header, []))
            self._stretch_bytes = 0
        place = self.stretches[-1].place
        assert isinstance(place, list)
        place.append(content)
        self._stretch_bytes += len(content)


def stretch_before(stretches: list[Stretch], step: int) -> int:
    """The index of the last stretch that begins before this step of the table, or else 0."""
    return max(0, bisect.bisect_left(stretches, step, key=lambda x: x.first.inserts) - 1)


def read(stretches: list[Stretch], start: Position, stop: int) -> Iterator[tuple[Record, Position]]:
    """The records from `start`, or else from the next that is left, to the index `stop`.

    Each comes with the position after it.
    """
    first = max(0, bisect.bisect_right(stretches, start.record, key=lambda x: x.first.ordinal) - 1)
    for number in range(first, len(stretches) * (start.record < stop)):
        stretch, offset = stretches[number], stretches[number].offset
        end = min([stop, *(x.first.ordinal for x in stretches[number + 1 : number + 2])])
        offset = start.offset if stretch is start.stretch else offset
        if isinstance(place := stretch.place, Path):
            found = log_files.read_records(place, start=offset)
        else:
            found = ((Record.parse(place[i]), i + 1) for i in range(offset, len(place)))
        for record, after in found:
            if start.record <= (index := record.header.ordinal) < end:
                yield record, Position(index + 1, stretch, after)
            if index + 1 >= end:
                break
        if end == stop:
            return
