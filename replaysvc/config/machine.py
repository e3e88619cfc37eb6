"""How much memory this process may use."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path, PurePosixPath

import psutil


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest limit of this process's control groups."""
    limits: list[int] = [psutil.virtual_memory().total]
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


@functools.cache  # once is enough, and a second time would have to zero the block
def keep_freed_memory() -> None:
    """Tunes glibc's allocator for a process that will allocate many large blocks.

    Freeing one large block makes glibc keep freed memory, which it would otherwise hand back to the
    system after each burst, and then fault in again.
    """
    bytes(16 << 20)
