"""Files of checksummed records: a saved buffer, the journal, and the log of a step table.

A file starts with a line such as "replaysvc journal 1", which gives its kind and the version of its
format. Then come records, of which the first is a header. A record is a marker, the content's
length in 8 bytes, the CRC-32C of that length and the content in 4, and the content.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import google_crc32c

from replaysvc.errors import ReplayError
from replaysvc.steps.disk import BLOCK_BYTES, DamagedFile, FileProgress, naming_read_errors, sync

_MARKER = b"\xd7JR\x9c"
_PREFIX = struct.Struct("<4sQI")
PREFIX_BYTES = _PREFIX.size
# Records smaller than this are joined, to be written with one call.
_JOINED_BYTES = 1 << 16


class Format(NamedTuple):
    kind: str
    version: int  # the one that is written, and the newest that is read

    @property
    def first_line(self) -> bytes:
        return f"replaysvc {self.kind} {self.version}\n".encode()


class RecordWriter:
    """Makes a new file that grows. After an OSError, `append` may be repeated.

    Attributes:
        size: The bytes written so far. With `is_synced`, they are all on the disk.
    """

    def __init__(
        self, path: Path, file_format: Format, header: bytes, is_synced: bool = True
    ) -> None:
        self.size, self._is_synced = 0, is_synced
        # Named only once it is whole, so that a file without a header is a damaged one.
        draft = path.with_name(f"next-{file_format.kind}")
        self._file = draft.open("wb", buffering=0)
        try:
            self._write([file_format.first_line, _prefix(header), header])
            os.fdatasync(self._file.fileno())
            draft.rename(path)
            sync(path.parent)
        except OSError:
            self.close()
            raise

    def append(self, *contents: bytes) -> None:
        parts = [part for content in contents for part in (_prefix(content), content)]
        is_small = sum(map(len, contents)) < _JOINED_BYTES * len(contents)
        self._write([b"".join(parts)] if is_small else parts)

    def close(self) -> None:
        self._file.close()

    def _write(self, parts: list[bytes]) -> None:
        # A failed sync may have dropped pages, so a second try writes all of them again.
        end = self.size
        for part in parts:
            rest = memoryview(part)
            while rest:
                written = os.pwrite(self._file.fileno(), rest, end)
                rest, end = rest[written:], end + written
        if self._is_synced and self.size:
            os.fdatasync(self._file.fileno())
        self.size = end


class RecordReader:
    """Reads the records that a file had when it was opened, since a writer may be appending.

    Attributes:
        header: None if it is damaged.
        gaps: The ranges of bytes that hold no record, although one follows.
        end: Where the last record that was read ends.
    """

    def __init__(self, path: Path, file_format: Format, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.size = os.fstat(file.fileno()).st_size
        self.gaps: list[tuple[int, int]] = []
        self.end = 0
        with naming_read_errors(path):
            line = re.match(rb"replaysvc [a-z]+ ([0-9]{1,9})\n", self._read(0, 64))
            if line and int(line[1]) > file_format.version:
                raise ReplayError(
                    f"{path} has format version {int(line[1])}, and this replaysvc reads up to "
                    f"{file_format.version}: upgrade replaysvc"
                )
            offset = line.end() if line else len(file_format.first_line)
            self.header = self._record_at(offset)
        self._start = 0 if self.header is None else offset + _PREFIX.size + len(self.header)

    def records(self, progress: FileProgress | None = None, start: int = 0) -> Iterator[bytes]:
        """The records after the header, from byte `start` on. Damaged ones are skipped."""
        offset = self.end = max(start, self._start)
        self.gaps = []
        with naming_read_errors(self.path):
            while offset < self.size:
                content = self._record_at(offset)
                if content is None:
                    offset = self._next_marker(offset + 1)
                    continue
                if offset > self.end:
                    self.gaps.append((self.end, offset))
                offset = self.end = offset + _PREFIX.size + len(content)
                if progress:
                    progress(self.path, offset / self.size)
                yield content

    def _record_at(self, offset: int) -> bytes | None:
        prefix = self._read(offset, _PREFIX.size)
        if len(prefix) < _PREFIX.size:
            return None
        marker, length, _ = _PREFIX.unpack(prefix)
        if marker != _MARKER or offset + _PREFIX.size + length > self.size:
            return None
        content = self._file.read(length)
        return content if _prefix(content) == prefix else None

    def _next_marker(self, offset: int) -> int:
        for start in range(offset, self.size, BLOCK_BYTES):
            if (found := self._read(start, BLOCK_BYTES + len(_MARKER)).find(_MARKER)) >= 0:
                return start + found
        return self.size

    def _read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)


def write_file(path: Path, file_format: Format, contents: Iterable[bytes]) -> int:
    """Writes a whole file. Returns its size, once it is on the disk."""
    with path.open("wb") as file:
        file.write(file_format.first_line)
        for content in contents:
            file.writelines([_prefix(content), content])
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def read_file(path: Path, file_format: Format, count: int) -> list[bytes]:
    """The contents of a file that must have this many records, its header included."""
    try:
        with path.open("rb") as file:
            reader = RecordReader(path, file_format, file)
            contents = [] if reader.header is None else [reader.header, *reader.records()]
    except FileNotFoundError:
        raise DamagedFile(path, "is missing") from None
    if len(contents) != count:
        raise DamagedFile(path, "is damaged: a record does not match its checksum")
    return contents


def _prefix(content: bytes) -> bytes:
    checksum = google_crc32c.extend(google_crc32c.value(struct.pack("<Q", len(content))), content)
    return _PREFIX.pack(_MARKER, len(content), checksum)
