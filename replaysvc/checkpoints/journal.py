"""The journal's files, in the folder `journal/` of a data directory.

A segment is named for its number and for the checkpoint that it follows, by that one's `taken_at`
in microseconds. It holds a line that gives the format's version, and then records: a
`JournalHeader`, and one `JournalCommit` for each sync. A record is a marker, the content's length
in 8 bytes, the CRC-32C of that length and the content in 4 bytes, and the content.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import google_crc32c

from replaysvc.checkpoints.records import BLOCK_BYTES, Progress, sync
from replaysvc.config.model import Config
from replaysvc.errors import ReplayError
from replaysvc.wire.codec import schema
from replaysvc.wire.generated.journal_pb2 import JournalCommit, JournalHeader

FOLDER = "journal"
FORMAT_VERSION = 1
_FIRST_LINE = b"replaysvc journal %d\n" % FORMAT_VERSION
_NAME = re.compile(r"([0-9]{8,})-([0-9]+)\.log")
_MARKER = b"\xd7JR\x9c"
_PREFIX = struct.Struct("<4sQI")


class Segment(NamedTuple):
    number: int
    follows: int
    path: Path


def stamp(taken_at: float) -> int:
    """What the segments that follow a checkpoint know it by. With no checkpoint, 0."""
    return round(taken_at * 1e6)


def segments(data_dir: Path, since: float = 0.0) -> list[Segment]:
    """Oldest first, from the first that holds what came after a checkpoint taken at `since`."""
    try:
        matches = map(_NAME.fullmatch, os.listdir(data_dir / FOLDER))
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = sorted(Segment(int(m[1]), int(m[2]), data_dir / FOLDER / m[0]) for m in matches if m)
    own = [each for each in found if each.follows == stamp(since)]
    later = own or [each for each in found if each.follows > stamp(since)]
    return found[found.index(later[0]) :] if later else []


def prune(data_dir: Path, since: float) -> None:
    """Deletes the segments that a checkpoint taken at `since` has no need of."""
    needed = segments(data_dir, since)
    for segment in segments(data_dir):
        if segment not in needed:
            segment.path.unlink(missing_ok=True)


class SegmentWriter:
    """Makes the next segment. After an OSError, `append` may be repeated."""

    def __init__(self, data_dir: Path, follows: int, config: Config, previous_bytes: int) -> None:
        number = 1 + max((each.number for each in segments(data_dir)), default=0)
        path = data_dir / FOLDER / f"{number:08}-{follows}.log"
        path.parent.mkdir(exist_ok=True)
        header = JournalHeader(
            declaration=json.dumps(config.to_document()), previous_bytes=previous_bytes
        )
        self.size = 0  # of what is synced
        # Named only once it is whole, so that a segment without a header is a damaged one.
        draft = path.with_name("next")
        self._file = draft.open("wb", buffering=0)
        try:
            self._write(_FIRST_LINE, *_record(header.SerializeToString()))
            draft.rename(path)
            sync(path.parent)
            sync(data_dir)
        except OSError:
            self.close()
            raise

    def append(self, commit: JournalCommit) -> None:
        """Returns once the commit is on the disk."""
        self._write(*_record(commit.SerializeToString()))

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


def _record(content: bytes) -> tuple[bytes, bytes]:
    return _PREFIX.pack(_MARKER, len(content), _checksum(content)), content


def _checksum(content: bytes) -> int:
    return int(google_crc32c.extend(google_crc32c.value(struct.pack("<Q", len(content))), content))


class SegmentReader:
    """Holds the file open, and reads only what it had at first, as a server may be at work."""

    def __init__(self, segment: Segment, file: BinaryIO, progress: Progress | None) -> None:
        self.segment = segment
        self.size = os.fstat(file.fileno()).st_size
        # The ranges of bytes that hold no record although one follows, and where the last one ends.
        self.gaps: list[tuple[int, int]] = []
        self.end = 0
        self._file, self._progress = file, progress
        line = re.match(rb"replaysvc journal ([0-9]{1,9})\n", self._read(0, 64))
        if line and int(line[1]) > FORMAT_VERSION:
            raise ReplayError(
                f"{segment.path} has format version {int(line[1])}, and this replaysvc reads up "
                f"to {FORMAT_VERSION}: upgrade replaysvc"
            )
        content = self._record_at(len(_FIRST_LINE))
        self.header = None if content is None else schema.parse(JournalHeader, content)
        self._start = len(_FIRST_LINE) + _PREFIX.size + len(content) if content else 0

    @property
    def config(self) -> Config | None:
        """None if the header is damaged."""
        try:
            return (
                Config.model_validate(json.loads(self.header.declaration)) if self.header else None
            )
        except ValueError as error:
            raise ReplayError(
                f"{self.segment.path} is whole, but not understood: {error}"
            ) from None

    def commits(self) -> Iterator[JournalCommit]:
        """Passes over what is damaged, and notes it in `gaps`."""
        self.gaps, self.end = [], self._start
        offset = self._start
        while offset < self.size:
            content = self._record_at(offset)
            commit = None if content is None else schema.parse(JournalCommit, content)
            if content is None or commit is None:
                offset = self._next_marker(offset + 1)
                continue
            if offset > self.end:
                self.gaps.append((self.end, offset))
            offset = self.end = offset + _PREFIX.size + len(content)
            if self._progress:
                self._progress(self.segment.path, offset / self.size)
            yield commit

    def _record_at(self, offset: int) -> bytes | None:
        prefix = self._read(offset, _PREFIX.size)
        if len(prefix) < _PREFIX.size:
            return None
        marker, length, checksum = _PREFIX.unpack(prefix)
        if marker != _MARKER or offset + _PREFIX.size + length > self.size:
            return None
        content = self._read(offset + _PREFIX.size, length)
        return content if _checksum(content) == checksum else None

    def _next_marker(self, offset: int) -> int:
        for start in range(offset, self.size, BLOCK_BYTES):
            if (found := self._read(start, BLOCK_BYTES + len(_MARKER)).find(_MARKER)) >= 0:
                return start + found
        return self.size

    def _read(self, offset: int, size: int) -> bytes:
        with _naming(self.segment.path):
            self._file.seek(offset)
            return self._file.read(size)


def open_segments(
    data_dir: Path, since: float, stack: contextlib.ExitStack, progress: Progress | None
) -> list[SegmentReader]:
    """The segments after a checkpoint. `stack` closes them."""
    with _naming(data_dir / FOLDER):
        return [
            SegmentReader(each, stack.enter_context(each.path.open("rb")), progress)
            for each in segments(data_dir, since)
        ]


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReplayError(f"{error.filename or path} cannot be read: {error.strerror}") from None
