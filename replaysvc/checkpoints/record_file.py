"""Append-only files of checksummed records, whatever the records mean.

A file holds a line such as "replaysvc journal 1", which gives its kind and its format's version,
and then records, of which the first is a header. A record is a marker, the content's length in 8
bytes, the CRC-32C of that length and the content in 4 bytes, and the content.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import google_crc32c

from replaysvc.checkpoints.disk import BLOCK_BYTES, Progress, naming_read_errors, sync
from replaysvc.errors import ReplayError

_MARKER = b"\xd7JR\x9c"
_PREFIX = struct.Struct("<4sQI")


class Format(NamedTuple):
    kind: str
    version: int  # the one that is written, and the newest that is read

    @property
    def first_line(self) -> bytes:
        return f"replaysvc {self.kind} {self.version}\n".encode()


class RecordWriter:
    """Makes a new file. After an OSError, `append` may be repeated."""

    def __init__(self, path: Path, file_format: Format, header: bytes) -> None:
        self.size = 0  # of what is synced
        # Named only once it is whole, so that a file without a header is a damaged one.
        draft = path.with_name("next")
        self._file = draft.open("wb", buffering=0)
        try:
            self._write(file_format.first_line, _prefix(header), header)
            draft.rename(path)
            sync(path.parent)
        except OSError:
            self.close()
            raise

    def append(self, content: bytes) -> None:
        """Returns once the record is on the disk."""
        self._write(_prefix(content), content)

    def close(self) -> None:
        self._file.close()

    def _write(self, *parts: bytes) -> None:
        # A failed sync may have dropped pages, so a second try writes all of them again.
        end = self.size
        for part in parts:
            rest = memoryview(part)
            while rest:
                written = os.pwrite(self._file.fileno(), rest, end)
                rest, end = rest[written:], end + written
        os.fdatasync(self._file.fileno())
        self.size = end


class RecordReader:
    """Reads only what the file had at first, as a writer may be at work."""

    def __init__(self, path: Path, file_format: Format, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.size = os.fstat(file.fileno()).st_size
        # The ranges of bytes that hold no record although one follows, and where the last one ends.
        self.gaps: list[tuple[int, int]] = []
        self.end = 0
        line = re.match(rb"replaysvc [a-z]+ ([0-9]{1,9})\n", self._read(0, 64))
        if line and int(line[1]) > file_format.version:
            raise ReplayError(
                f"{path} has format version {int(line[1])}, and this replaysvc reads up to "
                f"{file_format.version}: upgrade replaysvc"
            )
        offset = line.end() if line else len(file_format.first_line)
        self.header = self._record_at(offset)  # None if it is damaged
        self._start = 0 if self.header is None else offset + _PREFIX.size + len(self.header)

    def records(self, progress: Progress | None = None) -> Iterator[bytes]:
        """Those after the header. Passes over what is damaged, and notes it in `gaps`."""
        self.gaps, self.end = [], self._start
        offset = self._start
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
        content = self._read(offset + _PREFIX.size, length)
        return content if _prefix(content) == prefix else None

    def _next_marker(self, offset: int) -> int:
        for start in range(offset, self.size, BLOCK_BYTES):
            if (found := self._read(start, BLOCK_BYTES + len(_MARKER)).find(_MARKER)) >= 0:
                return start + found
        return self.size

    def _read(self, offset: int, size: int) -> bytes:
        with naming_read_errors(self.path):
            self._file.seek(offset)
            return self._file.read(size)


def _prefix(content: bytes) -> bytes:
    checksum = google_crc32c.extend(google_crc32c.value(struct.pack("<Q", len(content))), content)
    return _PREFIX.pack(_MARKER, len(content), checksum)
