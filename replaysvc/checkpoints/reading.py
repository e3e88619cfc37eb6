"""Finding a checkpoint, ours or stock Reverb's, and streaming what it holds."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from replaysvc.checkpoints.item_index import TableItems, index_items
from replaysvc.checkpoints.log_files import SavedLog, open_logs
from replaysvc.checkpoints.manifest import FileDigest, Manifest
from replaysvc.checkpoints.tfrecords import Frames, read_frames
from replaysvc.config import changes
from replaysvc.config.model import RESERVED_PREFIX, Config
from replaysvc.errors import SpecError
from replaysvc.steps.disk import DamagedFile, FileProgress, exists, naming_read_errors
from replaysvc.wire.codec import schema
from replaysvc.wire.generated.checkpoint_pb2 import ItemChunks
from replaysvc.wire.generated.reverb_pb2 import Chunk, Item, TableCheckpoint

TABLES, ITEMS, CHUNKS = DATA_FILES = ("tables.tfrecord", "items.tfrecord", "chunks.tfrecord")
DONE = "DONE"
MANIFEST = "manifest.json"
FILES = (*DATA_FILES, DONE, MANIFEST)
GENERATION = re.compile(r"generation-([0-9]{8,})")

_Record = TypeVar("_Record", TableCheckpoint, Item, Chunk, ItemChunks)


class Checkpoint:
    """One checkpoint's folder. Reading raises DamagedFile, which names the file at fault."""

    has_files = True

    def __init__(self, path: Path, progress: FileProgress | None = None) -> None:
        self.path = path
        self._progress = progress

    @functools.cached_property
    def manifest(self) -> Manifest | None:
        """None for a checkpoint of stock Reverb."""
        path = self.path / MANIFEST
        is_ours = GENERATION.match(self.path.name) or exists(path)
        return Manifest.read(path) if is_ours else None

    @property
    def taken_at(self) -> float:
        """When the checkpoint was taken, in Unix seconds."""
        return self.manifest.taken_at if self.manifest else (self.path / TABLES).stat().st_mtime

    @property
    def bytes_on_disk(self) -> int:
        paths = [*(self.path / name for name in DATA_FILES), *self.log_paths]
        return sum(path.stat().st_size for path in paths)

    @property
    def log_paths(self) -> list[Path]:
        return [self.path / name for name in self.manifest.logs] if self.manifest else []

    @functools.cached_property
    def logs(self) -> dict[str, SavedLog]:
        """The log of each step table that has had steps."""
        logs = open_logs(self.log_paths)
        for name, counts in self.manifest.tables.items() if self.manifest else ():
            if name in logs:
                logs[name].least_inserts, logs[name].samples = counts.inserts, counts.samples
        return logs

    @property
    def has_checked_chunks(self) -> bool:
        """Whether the chunks are known to include all that items use, and few others."""
        return self.manifest is not None

    def verify(self) -> None:
        """Checks each file against the manifest, or with no manifest that each is whole."""
        if not exists(self.path / DONE) and self.manifest is None:
            raise DamagedFile(self.path / DONE, "is missing: the save never finished")
        for path in self.log_paths:
            if not exists(path):
                raise DamagedFile(path, "is missing")
        for name in DATA_FILES:
            path = self.path / name
            if self.manifest is None:
                for _ in self.frames(name):
                    pass
                continue
            found, expected = FileDigest.of(path, self._progress), self.manifest.files.get(name)
            if expected and found.size != expected.size:
                raise DamagedFile(path, f"has {found.size:,} bytes, not {expected.size:,}")
            if found != expected:
                raise DamagedFile(path, "does not match the hash in its manifest")

    def tables(self, with_reserved: bool = False) -> dict[str, TableCheckpoint]:
        """The settings and counts of each table that Reverb holds."""
        tables = {table.table_name: table for table in self._records(TABLES, TableCheckpoint)}
        if not (tables or self.manifest):
            raise DamagedFile(self.path / TABLES, "holds no table")
        if any(table.deprecated_items for table in tables.values()):
            raise SpecError(
                f"{self.path} is in an old format of Reverb's: load and save it with Reverb 0.14"
            )
        own = {name: tables[name] for name in tables if not name.startswith(RESERVED_PREFIX)}
        return tables if with_reserved else own

    def items(self) -> Iterator[Item]:
        """Every item, table by table, oldest first."""
        return self._records(ITEMS, Item)

    def item_index(self) -> dict[str, TableItems]:
        """The index of each table that has items."""
        parts, position = collections.defaultdict(list), 0
        for frames in self.frames(ITEMS):
            if (found := index_items(frames.contents, position)) is None:
                raise DamagedFile(self.path / ITEMS, "has an unreadable record")
            for name, items in found.items():
                parts[name].append(items)
            position += len(frames.contents)
        columns = {name: zip(*each, strict=True) for name, each in parts.items()}
        return {name: TableItems._make(map(np.concatenate, x)) for name, x in columns.items()}

    def chunks(self) -> Iterator[Chunk]:
        """Every chunk, in no order. Some may belong to no item."""
        return self._records(CHUNKS, Chunk)

    def frames(self, name: str) -> Iterator[Frames]:
        """The records of one of the data files, unparsed and with their checksums."""
        return read_frames(self.path / name, self._progress)

    def changes_to(self, config: Config) -> list[changes.Change]:
        """How `config` differs from the declaration here, or else from the stored signatures."""
        if self.manifest:
            return changes.compare(self.manifest.config, config)
        stored = self.tables()
        found = [changes.table_added(name) for name in config.tables if name not in stored]
        for name, table in stored.items():
            if name not in config.tables:
                found.append(changes.table_removed(name))
            elif table.HasField("signature"):
                signature = schema.decode_signature(table.signature)
                found += changes.compare_signature(name, signature, config.tables[name])
        return found

    def parse(self, name: str, kind: type[_Record], content: bytes) -> _Record:
        """Parses a record of the data file `name`, or raises DamagedFile."""
        if (record := schema.parse(kind, content)) is None:
            raise DamagedFile(self.path / name, "has an unreadable record")
        return record

    def _records(self, name: str, kind: type[_Record]) -> Iterator[_Record]:
        return (self.parse(name, kind, x) for frames in self.frames(name) for x in frames.contents)


def generations(folder: Path) -> list[Path]:
    """Our checkpoints in a data directory, newest first, whole or not."""
    numbered = [
        (int(match[1]), path)
        for path in folder.iterdir()
        if (match := GENERATION.fullmatch(path.name)) and _holds_any(path, FILES)
    ]
    return [path for _, path in sorted(numbered, reverse=True)]


def stock_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints under a root folder of stock Reverb: finished ones first, newest first."""
    found = []
    for path in folder.iterdir():
        # Files are no checkpoints, and neither are folders such as lost+found.
        with contextlib.suppress(NotADirectoryError, FileNotFoundError, PermissionError):
            if not GENERATION.match(path.name) and set(os.listdir(path)) & set(DATA_FILES):
                found.append(path)
    return sorted(found, key=lambda path: (_holds_any(path, (DONE,)), path.name), reverse=True)


def newest_checkpoint(path: Path, progress: FileProgress | None = None) -> Checkpoint | None:
    """The checkpoint that `path` is, or else the newest one in it. It is not verified."""
    with naming_read_errors(path):
        try:
            found = [path] if _holds_any(path, DATA_FILES) else generations(path)
            found = found or stock_checkpoints(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise SpecError(f"{path}: {error.strerror}") from None
    return Checkpoint(found[0], progress) if found else None


def _holds_any(folder: Path, names: tuple[str, ...]) -> bool:
    return any(exists(folder / name) for name in names)
