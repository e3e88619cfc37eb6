"""manifest.json: what one of our checkpoints holds, and the hashes to verify its files by.

Its keys are the fields of `Manifest`, and `checksum`, which is the SHA-256 of the others.
"""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import pydantic

from replaysvc.checkpoints.log_files import is_log_file
from replaysvc.checkpoints.tfrecords import read_blocks
from replaysvc.config.model import Config
from replaysvc.errors import ReplayError
from replaysvc.steps.disk import DamagedFile, FileProgress

FORMAT_VERSION = 2  # version 1 has no `logs`
_MAX_BYTES = 1 << 26


class _Model(pydantic.BaseModel):
    # Unknown keys are ignored, so adding one needs no new version.
    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)


class FileDigest(_Model):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path, progress: FileProgress | None = None) -> FileDigest:
        size, digest = 0, hashlib.sha256()
        for block in read_blocks(path, progress):
            size += len(block)
            digest.update(block)
        return cls(size=size, sha256=digest.hexdigest())


class TableCounts(_Model):
    size: int
    inserts: int
    samples: int


class Manifest(_Model):
    version: int = FORMAT_VERSION
    # Unix seconds. Whatever was acknowledged before this time is in the checkpoint.
    taken_at: float
    tables: dict[str, TableCounts]
    files: dict[str, FileDigest]
    # The files of the step tables' logs, with their sizes. Their records have checksums.
    logs: dict[str, int] = {}
    # The configuration, as a replay.yaml document.
    declaration: dict[str, Any]
    # By table, the value behind `priority="max"`.
    max_priorities: dict[str, float] = {}
    # From when to when the server's latest crash lost acknowledged items, in Unix seconds.
    last_loss: tuple[float, float] | None = None
    # That span for every start that was not clean, oldest first.
    losses: list[tuple[float, float]] = []
    # For each loss that the journal recovered: its end, and how many items the journal lacked.
    recoveries: list[tuple[float, int]] = []

    @property
    def config(self) -> Config:
        return Config.model_validate(self.declaration)

    @property
    def total_bytes(self) -> int:
        return sum(file.size for file in self.files.values()) + sum(self.logs.values())

    def write(self, path: Path) -> None:
        document = self.model_dump()
        text = json.dumps({**document, "checksum": _checksum(document)}, indent=1)
        path.write_text(text + "\n", encoding="ascii")

    @classmethod
    def read(cls, path: Path) -> Manifest:
        content = bytearray()
        for block in read_blocks(path):
            content += block
            if len(content) > _MAX_BYTES:
                raise DamagedFile(path, f"is larger than {_MAX_BYTES:,} bytes")
        try:
            document = json.loads(content)
            is_newer = document["version"] > FORMAT_VERSION
        except (ValueError, TypeError, KeyError, RecursionError):
            raise DamagedFile(path, "is not a manifest") from None
        if is_newer:
            raise ReplayError(
                f"{path} has format version {document['version']}, and this replaysvc reads up to "
                f"{FORMAT_VERSION}: upgrade replaysvc"
            )
        if document.pop("checksum", None) != _checksum(document):
            raise DamagedFile(path, "does not match its checksum")
        try:
            manifest = cls.model_validate(document)
            Config.model_validate(manifest.declaration)
            if not all(map(is_log_file, manifest.logs)):
                raise ValueError("it names a file that is no log")
        except ValueError as error:
            raise ReplayError(f"{path} is whole, but not understood: {error}") from None
        return manifest


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document).encode()).hexdigest()
