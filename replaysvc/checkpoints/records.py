"""Reverb's files: one zlib stream of TFRecords.

A record is its length in 8 bytes, the length's checksum, the content and the content's checksum.
The four together are called a frame here.
"""

from __future__ import annotations

import functools
import io
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import google_crc32c

from replaysvc.errors import ReplayError

# Called now and then with the file being read and the part of it that is done, from 0 to 1.
Progress: TypeAlias = Callable[[Path, float], None]

BLOCK_BYTES = 1 << 18
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_MAX_RECORD_BYTES = 1 << 31  # protobuf's own limit


class DamagedCheckpoint(ReplayError):
    """A file of a checkpoint is missing, or is not what was written."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}")
        self.path = path


def read_blocks(path: Path, progress: Progress | None = None) -> Iterator[bytes]:
    """The file's bytes, a block at a time."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            while block := file.read(BLOCK_BYTES):
                if progress:
                    progress(path, file.tell() / max(size, 1))
                yield block
    except FileNotFoundError:
        raise DamagedCheckpoint(path, "is missing") from None
    except PermissionError:
        # Not damage: falling back to older data would not be the remedy.
        raise ReplayError(f"{path} cannot be read by this user") from None
    except OSError as error:
        raise DamagedCheckpoint(path, f"cannot be read: {error.strerror}") from None


def read_frames(path: Path, progress: Progress | None = None) -> Iterator[bytes]:
    """Each record, with its length and checksums.

    The contents are not checked one by one: zlib's checksum covers them all, at the file's end.
    """
    stream = io.BufferedReader(_Inflater(path, read_blocks(path, progress)), BLOCK_BYTES)
    while header := stream.read(_HEADER.size):
        length = _length_in(header)
        if length is None:
            raise DamagedCheckpoint(path, "holds a record with a corrupt length")
        rest = stream.read(length + _FOOTER.size)
        if len(rest) < length + _FOOTER.size:
            raise DamagedCheckpoint(path, "ends inside a record")
        yield header + rest


def content_of(frame: bytes) -> bytes:
    return frame[_HEADER.size : -_FOOTER.size]


def frame_of(content: bytes) -> bytes:
    """Adds the length and checksums."""
    return b"".join([_header_for(len(content)), content, _FOOTER.pack(_checksum(content))])


def write_frames(file: BinaryIO, frames: Iterable[bytes], level: int = 1) -> None:
    deflater = zlib.compressobj(level)
    for frame in frames:
        file.write(deflater.compress(frame))
    file.write(deflater.flush())


def sync(path: Path) -> None:
    """Returns once a file's content, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Inflater(io.RawIOBase):
    """Decompresses a file as it is read, in bounded memory."""

    def __init__(self, path: Path, blocks: Iterator[bytes]) -> None:
        self._path = path
        self._blocks = blocks
        self._zlib = zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._zlib.eof:
            block = self._zlib.unconsumed_tail or next(self._blocks, b"")
            try:
                data = self._zlib.decompress(block, min(len(buffer), BLOCK_BYTES))
            except zlib.error as error:
                raise DamagedCheckpoint(self._path, f"is corrupt: {error}") from None
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not block and not self._zlib.eof:
                raise DamagedCheckpoint(self._path, "is cut short")
        if self._zlib.unused_data or next(self._blocks, b""):
            raise DamagedCheckpoint(self._path, "has bytes after its end")
        return 0


@functools.lru_cache(maxsize=4096)
def _header_for(length: int) -> bytes:
    return _HEADER.pack(length, _checksum(length.to_bytes(8, "little")))


@functools.lru_cache(maxsize=4096)
def _length_in(header: bytes) -> int | None:
    """The length that a record's header gives, or None if the header is corrupt."""
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if length < _MAX_RECORD_BYTES and checksum == _checksum(header[:8]) else None


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as TFRecord masks it."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
