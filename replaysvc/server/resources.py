"""Memory and open files: how much a process uses, and its limits."""

from __future__ import annotations

import ctypes
import dataclasses
import mmap
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class OpenFiles:
    """What an engine reports. Each client's connection is one file."""

    count: int = 0
    limit: int = 0
    free_for_clients: int = 1
    # Connections that this engine has refused for lack of files.
    refused: int = 0


def resident_bytes(pid: int) -> int:
    """A process's resident memory, or 0 if it has ended."""
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def return_freed_memory() -> None:
    """Returns freed memory to the system. glibc keeps it until it is asked."""
    ctypes.CDLL(None).malloc_trim(0)
