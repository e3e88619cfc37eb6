"""Memory and open files: how much a process uses, and its limits."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import mmap
import os
from pathlib import Path, PurePosixPath


@dataclasses.dataclass(frozen=True)
class OpenFiles:
    """What an engine reports. Each client's connection is one file."""

    count: int = 0
    limit: int = 0
    free_for_clients: int = 1
    # Connections that this engine has refused for lack of files.
    refused: int = 0


def resident_bytes(pid: int) -> int:
    """0 for a process that has ended."""
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest limit of this process's control groups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                mount, name = root / "sys/fs/cgroup", "memory.max"
            elif "memory" in controllers.split(","):
                mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
            else:
                continue
            own = PurePosixPath(group.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    limits.append(int((mount / folder / name).read_text()))
    return min(limits)


def return_freed_memory() -> None:
    """glibc keeps what was freed until it is asked."""
    ctypes.CDLL(None).malloc_trim(0)
