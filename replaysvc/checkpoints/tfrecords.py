"""Reverb's files: one zlib stream of TFRecords.

A record is its length in 8 bytes, the length's checksum, the content and the content's checksum.
The four together are called a frame here.
"""

from __future__ import annotations

import functools
import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from replaysvc.steps.disk import BLOCK_BYTES, DamagedFile, FileProgress, exists, naming_read_errors

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_MAX_RECORD_BYTES = 1 << 31  # protobuf's own limit


def read_blocks(path: Path, progress: FileProgress | None = None) -> Iterator[bytes]:
    """The file's bytes, a block at a time."""
    if not exists(path):
        raise DamagedFile(path, "is missing")
    with naming_read_errors(path), path.open("rb") as file:
        size = path.stat().st_size
        while block := file.read(BLOCK_BYTES):
            if progress:
                progress(path, file.tell() / max(size, 1))
            yield block


class Frames(NamedTuple):
    """Consecutive records. Work on a checkpoint is done many records at a time, for speed."""

    data: bytes  # with their lengths and checksums
    contents: list[bytes]

    @classmethod
    def of(cls, contents: list[bytes]) -> Frames:
        parts = ((_header_for(len(x)), x, _FOOTER.pack(_checksum(x))) for x in contents)
        return cls(b"".join(itertools.chain.from_iterable(parts)), contents)

    def select(self, keep: Sequence[bool] | NDArray[np.bool_]) -> Frames:
        if np.all(keep):
            return self
        sizes = np.array(list(map(len, self.contents))) + _HEADER.size + _FOOTER.size
        data = np.frombuffer(self.data, np.uint8)[np.repeat(keep, sizes)].tobytes()
        return Frames(data, list(itertools.compress(self.contents, keep)))


def read_frames(path: Path, progress: FileProgress | None = None) -> Iterator[Frames]:
    """Reads records in batches. Only zlib's checksum is verified, which covers the whole file."""
    waiting, needed = bytearray(), 0
    for block in _inflated(path, read_blocks(path, progress)):
        waiting += block
        if len(waiting) >= needed:
            data = bytes(waiting)
            contents, end, needed = _split(data)
            if needed >= _MAX_RECORD_BYTES:
                raise DamagedFile(path, "holds a record with a corrupt length")
            del waiting[:end]
            if contents:
                yield Frames(data[:end], contents)
    if waiting:
        raise DamagedFile(path, "ends inside a record")


def write_frames(path: Path, batches: Iterable[Frames], compress: bool = True) -> None:
    # ISA-L writes zlib's format at about the same size, and is five to ten times as fast.
    deflater = isal_zlib.compressobj(1) if compress else zlib.compressobj(0)
    with path.open("wb") as file:
        for frames in batches:
            file.write(deflater.compress(frames.data))
        file.write(deflater.flush())


def select_frames(batches: Iterable[Frames], keep: NDArray[np.bool_]) -> Iterator[Frames]:
    """Leaves out the records for which `keep` is false. `keep` may be longer than needed."""
    end = 0
    for frames in batches:
        start, end = end, end + len(frames.contents)
        yield frames.select(keep[start:end])


def _split(data: bytes) -> tuple[list[bytes], int, int]:
    """The contents of the whole records, where those end, and the next one's size if known."""
    contents: list[bytes] = []
    start, size = 0, len(data)
    unpack, header, footer = _HEADER.unpack_from, _HEADER.size, _FOOTER.size
    while (first := start + header) <= size:
        last = first + unpack(data, start)[0]
        if last + footer > size:
            return contents, start, last + footer - start
        contents.append(data[first:last])
        start = last + footer
    return contents, start, 0


def _inflated(path: Path, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Decompresses a file as it is read, in bounded memory."""
    inflater = isal_zlib.decompressobj()
    while not inflater.eof:
        block = inflater.unconsumed_tail or next(blocks, b"")
        try:
            data = inflater.decompress(block, BLOCK_BYTES)
        except isal_zlib.IsalError as error:  # type: ignore[misc]  # its stub gives an instance
            raise DamagedFile(path, f"is corrupt: {error}") from None
        if not (data or block or inflater.eof):
            raise DamagedFile(path, "is cut short")
        yield data
    if inflater.unused_data or next(blocks, b""):
        raise DamagedFile(path, "has bytes after its end")


@functools.lru_cache(maxsize=4096)
def _header_for(length: int) -> bytes:
    return _HEADER.pack(length, _checksum(length.to_bytes(8, "little")))


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as TFRecord masks it."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
