"""The files that hold a step table's log, in `journal/` and in each checkpoint.

Each is a record file: a `Head` in JSON, and then the records of `steps/log_records`. Only the
newest file of a running server grows, so a checkpoint shares the others with the journal, as hard
links.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pydantic

from replaysvc.config.model import Config, Table
from replaysvc.errors import ReplayError
from replaysvc.steps.disk import FileProgress, naming_read_errors, sync
from replaysvc.steps.log_records import Header, Record
from replaysvc.steps.records import Format, RecordReader

FORMAT = Format("steps", 1)
_NAME = re.compile(r"(steps-[0-9a-f]{12})-([0-9]{8,})\.log")


class Head(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)

    table: str
    # The whole configuration, as a replay.yaml document.
    declaration: dict[str, Any]
    # A random id. Clearing the table starts a new log, and the old one's files are then ignored.
    log: int
    was_cleared: bool = False
    # The table's counts before the file's first record, as in a record's header.
    index: int = 0
    inserts: int = 0
    samples: int = 0
    episodes: int = 0
    # Earlier steps were evicted, and a larger max_size does not bring them back.
    oldest: int = 0


class SavedLog:
    """One table's files.

    Attributes:
        paths: Oldest first.
        head: The head of the newest file.
        losses: Why steps are missing. It is complete once `records` has ended.
    """

    def __init__(self, heads: dict[Path, Head], unreadable: list[Path]) -> None:
        self.head = heads[max(heads, key=number_of)]
        self.paths = sorted((x for x in heads if heads[x].log == self.head.log), key=number_of)
        self.config = Config.model_validate(self.head.declaration)
        self.losses = [f"{path} has a damaged header: its steps are lost" for path in unreadable]
        # The manifest's counts, if the log ends in a checkpoint. They reveal lost last records.
        self.least_inserts = self.samples = 0
        self._heads = heads

    @property
    def table(self) -> Table:
        return self.config.tables[self.head.table]

    @functools.cached_property
    def last(self) -> Header:
        """The last record's header, with the table's counts after that record."""
        last = Header(0, inserts=self.head.inserts, samples=self.head.samples)
        for record, _ in read_records(self.paths[-1]):
            last = record.header
        return last._replace(
            inserts=last.inserts + last.steps, samples=max(last.samples, self.samples)
        )

    @property
    def oldest(self) -> int:
        """The table's oldest step, counted by its inserts."""
        return max(self.head.oldest, self.last.inserts - self.table.max_size)

    def files(self) -> list[tuple[Path, Head]]:
        """The files that may hold a step which is not evicted, each with its head."""
        first = max(
            (i for i, x in enumerate(self.paths) if self._heads[x].inserts < self.oldest), default=0
        )
        return [(path, self._heads[path]) for path in self.paths[first:]]

    def records(self, progress: FileProgress | None = None) -> Iterator[tuple[Path, Record, int]]:
        """Yields each record with its file and its end offset. Gaps are added to `losses`."""
        index, inserts, oldest = None, self.oldest, self.oldest
        for path, _ in self.files():
            for record, end in read_records(path, progress):
                header = record.header
                skips_a_record = index not in (None, header.ordinal) and header.inserts > oldest
                if header.inserts > inserts or skips_a_record:
                    self._note_loss(f"before byte {end:,} of {path}", header.inserts - inserts)
                index, inserts = header.ordinal + 1, max(inserts, header.inserts + header.steps)
                yield path, record, end
        if (missing := max(self.least_inserts, self.head.inserts) - inserts) > 0:
            self._note_loss(f"at its end, in {path.parent}", missing)

    def _note_loss(self, place: str, steps: int) -> None:
        self.losses.append(
            f"the log of table {self.head.table!r} is damaged {place}: "
            + (f"{steps:,} steps are lost" if steps > 0 else "an update or a deletion may be lost")
        )


def file_name(table: str, number: int) -> str:
    digest = hashlib.sha256(table.encode(errors="surrogatepass")).hexdigest()
    return f"steps-{digest[:12]}-{number:08}.log"


def number_of(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])


def is_log_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def files_in(folder: Path, table: str | None = None) -> list[Path]:
    start = "" if table is None else file_name(table, 0).rpartition("-")[0]
    with naming_read_errors(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return [folder / x for x in os.listdir(folder) if is_log_file(x) and x.startswith(start)]
    return []


def open_logs(paths: Iterable[Path]) -> dict[str, SavedLog]:
    """Groups files into a log for each table. Of two files with one name, the later counts."""
    heads: dict[str, dict[Path, Head]] = {}
    unreadable = []
    for path in {path.name: path for path in paths}.values():
        with _opened(path) as reader:
            if reader and reader.header is None:
                unreadable.append(path)
            elif reader and reader.header:
                try:
                    head = Head.model_validate_json(reader.header)
                except ValueError as error:
                    raise ReplayError(f"{path} is whole, but not understood: {error}") from None
                heads.setdefault(head.table, {})[path] = head
    logs = {}
    for table, own in heads.items():
        damaged = [x for x in unreadable if x.name == file_name(table, number_of(x))]
        logs[table] = SavedLog(own, damaged)
        unreadable = [x for x in unreadable if x not in damaged]
    if unreadable:
        raise ReplayError(f"{unreadable[0]} has a damaged header: restore a backup, or delete it")
    return logs


def read_records(
    path: Path, progress: FileProgress | None = None, start: int = 0
) -> Iterator[tuple[Record, int]]:
    """Yields a file's records from byte `start`, each with its end offset."""
    with _opened(path) as reader:
        if reader:
            for content in reader.records(progress, start):
                yield Record.parse(content), reader.end


def share(path: Path, folder: Path) -> None:
    """Puts a file that no longer grows into another folder too, as a copy if links do not work."""
    try:
        os.link(path, folder / path.name)
    except OSError:
        sync(draft := Path(shutil.copyfile(path, folder / "next-copy")))
        draft.rename(folder / path.name)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[RecordReader | None]:
    """Yields None if the file is gone, since a running server deletes what it has evicted."""
    with contextlib.ExitStack() as stack:
        reader = None
        with naming_read_errors(path), contextlib.suppress(FileNotFoundError):
            reader = RecordReader(path, FORMAT, stack.enter_context(path.open("rb", 1 << 16)))
        yield reader
