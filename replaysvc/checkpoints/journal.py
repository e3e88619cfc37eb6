"""The journal's files, in the folder `journal/` of a data directory.

A segment's name has its number, and the `taken_at` of the checkpoint that it follows,
in microseconds. It is a record file: a `JournalHeader`, and one `JournalCommit` for each sync.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from replaysvc.config.model import Config
from replaysvc.errors import ReplayError
from replaysvc.steps.disk import FileProgress, naming_read_errors, sync
from replaysvc.steps.records import Format, RecordReader, RecordWriter
from replaysvc.wire.codec import schema
from replaysvc.wire.generated.journal_pb2 import JournalCommit, JournalHeader

FOLDER = "journal"
_FORMAT = Format("journal", 2)
_NAME = re.compile(r"([0-9]{8,})-([0-9]+)\.log")


class Segment(NamedTuple):
    number: int
    follows: int
    path: Path


def stamp(taken_at: float) -> int:
    """A checkpoint's time as it appears in the names of segments. With no checkpoint, 0."""
    return round(taken_at * 1e6)


def segments(data_dir: Path, since: float = 0.0) -> list[Segment]:
    """The segments written after the checkpoint taken at `since`, oldest first."""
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


def bytes_since(data_dir: Path, since: float = 0.0) -> int:
    """The size of the segments after a checkpoint, or of all."""
    size = 0
    for segment in segments(data_dir, since):
        with contextlib.suppress(FileNotFoundError):  # it has just been pruned
            size += segment.path.stat().st_size
    return size


def start_segment(data_dir: Path, follows: int, config: Config, previous: int) -> RecordWriter:
    """Creates the next segment. `previous` is the synced size of the one before, or 0."""
    number = 1 + max((each.number for each in segments(data_dir)), default=0)
    (data_dir / FOLDER).mkdir(exist_ok=True)
    sync(data_dir)
    header = JournalHeader(declaration=json.dumps(config.to_document()), previous_bytes=previous)
    path = data_dir / FOLDER / f"{number:08}-{follows}.log"
    return RecordWriter(path, _FORMAT, header.SerializeToString())


class SegmentReader(RecordReader):
    def __init__(self, segment: Segment, file: BinaryIO, progress: FileProgress | None) -> None:
        super().__init__(segment.path, _FORMAT, file)
        self.segment, self._progress = segment, progress
        header = schema.parse(JournalHeader, self.header or b"") or JournalHeader()
        self.previous_bytes = header.previous_bytes
        try:
            self.config = self.header and Config.model_validate(json.loads(header.declaration))
        except ValueError as error:
            raise ReplayError(f"{self.path} is whole, but not understood: {error}") from None

    def commits(self) -> Iterator[JournalCommit]:
        for content in self.records(self._progress):
            if (commit := schema.parse(JournalCommit, content)) is None:
                raise ReplayError(f"{self.path} has a record that is whole, but not understood")
            yield commit


def open_segments(
    data_dir: Path, since: float, stack: contextlib.ExitStack, progress: FileProgress | None
) -> list[SegmentReader]:
    """The segments after a checkpoint. `stack` closes them."""
    with naming_read_errors(data_dir / FOLDER):
        return [
            SegmentReader(each, stack.enter_context(each.path.open("rb")), progress)
            for each in segments(data_dir, since)
        ]
