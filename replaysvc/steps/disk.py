"""Reading and syncing files. An I/O error is never taken for damage, or for a missing file."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from replaysvc.errors import ReplayError

# Called now and then with the file being read and the part of it that is done, from 0 to 1.
FileProgress: TypeAlias = Callable[[Path, float], None]

BLOCK_BYTES = 1 << 18
# Windows and some network file systems cannot sync a folder, and a parent folder may not be
# readable.
_CANNOT_SYNC_FOLDER = (errno.EINVAL, errno.EBADF, errno.EACCES)


class DamagedFile(ReplayError):
    """A stored file is missing, or is not what was written."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}")
        self.path = path


@contextlib.contextmanager
def naming_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReplayError(f"{error.filename or path} cannot be read: {error.strerror}") from None


def exists(path: Path) -> bool:
    """Unlike `os.path.exists`, raises where the disk cannot tell."""
    with naming_read_errors(path):
        try:
            os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
    return True


def sync(path: Path) -> None:
    """Returns once a file's content, or a folder's names, are on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not (error.errno in _CANNOT_SYNC_FOLDER and path.is_dir()):
            raise OSError(error.errno, error.strerror, str(path)) from None
