"""Files of checksummed records: a saved buffer, the journal, and the log of a step table.

A file starts with a line that gives its kind and the version of its format. A record is a marker,
the content's length in 8 bytes, the CRC-32C of that length and the content in 4, and the content.
"""

from __future__ import annotations

import errno
import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path

import google_crc32c

from replaysvc.errors import ReplayError

MARKER = b"\xd7JR\x9c"
PREFIX = struct.Struct("<4sQI")


class DamagedFile(ReplayError):
    """A stored file is missing, or is not what was written."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}")
        self.path = path


def first_line(kind: str, version: int) -> bytes:
    return f"replaysvc {kind} {version}\n".encode()


def version_in(head: bytes, kind: str, newest: int, path: Path) -> int | None:
    """Of a file that starts with these bytes, or None if it is no such file."""
    line = re.match(rb"replaysvc %s ([0-9]{1,9})\n" % kind.encode(), head)
    if line and int(line[1]) > newest:
        raise ReplayError(
            f"{path} has format version {int(line[1])}, and this replaysvc reads up to {newest}: "
            "upgrade replaysvc"
        )
    return int(line[1]) if line else None


def prefix_of(content: bytes) -> bytes:
    return PREFIX.pack(MARKER, len(content), checksum(content))


def checksum(content: bytes) -> int:
    return int(google_crc32c.extend(google_crc32c.value(struct.pack("<Q", len(content))), content))


def write_file(path: Path, kind: str, version: int, contents: Iterable[bytes]) -> int:
    """Returns its size, once it is on the disk."""
    with path.open("wb") as file:
        file.write(first_line(kind, version))
        for content in contents:
            file.writelines([prefix_of(content), content])
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def read_file(path: Path, kind: str, newest: int, count: int) -> list[bytes]:
    """The contents of a file that has this many records. Raises DamagedFile."""
    try:
        with path.open("rb") as file:
            size, contents = os.fstat(file.fileno()).st_size, []
            if version_in(file.readline(64), kind, newest, path) is None:
                raise DamagedFile(path, f"is damaged: it does not start as a {kind} file does")
            for _ in range(count):
                prefix = file.read(PREFIX.size).ljust(PREFIX.size)
                contents.append(file.read(min(PREFIX.unpack(prefix)[1], size)))
                if prefix != prefix_of(contents[-1]):
                    raise DamagedFile(path, "is damaged: a record does not match its checksum")
            return contents
    except FileNotFoundError:
        raise DamagedFile(path, "is missing") from None


def sync_folder(path: Path) -> None:
    """Makes the names in a folder last. Windows and some file systems cannot, and need not."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF):
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)
