"""Columns that stay compressed until they can be expanded straight into their batch."""

from __future__ import annotations

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import cramjam
import numpy as np

from replaysvc.errors import ReplayError

# Which source, the size that it expands to (0 if it is not compressed), and a range of its values.
ByteRange: TypeAlias = tuple[int, int, int, int]


class CompressedColumn:
    """A column with compressed pieces. Its length is that of its bytes."""

    __slots__ = ("_ranges", "_size", "_sources")

    def __init__(self, sources: Sequence[Any], ranges: Sequence[ByteRange], size: int) -> None:
        self._sources, self._ranges, self._size = sources, ranges, size

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        target = bytearray(self._size)
        self.copy_into(memoryview(target), 0, {})
        return bytes(target)

    def copy_into(self, target: memoryview, position: int, kept: dict[int, memoryview]) -> None:
        """`kept` holds partly used tensors for the other columns of the same item."""
        for index, expanded_size, start, stop in self._ranges:
            source, end = self._sources[index], position + stop - start
            if not expanded_size:
                target[position:end] = source[start:stop]
            elif stop - start == expanded_size:
                _expand_into(source, target[position:end])
            else:
                if id(source) not in kept:
                    kept[id(source)] = expanded(source, expanded_size)
                target[position:end] = kept[id(source)][start:stop]
            position = end


def expanded(content: bytes, size: int) -> memoryview:
    target = np.empty(size, np.uint8).data
    if size:
        _expand_into(content, target)
    return target


def _expand_into(content: bytes, target: memoryview) -> None:
    try:
        cramjam.snappy.decompress_raw_into(content, target)
    except cramjam.DecompressionError as error:
        raise ReplayError(f"a chunk does not decompress: {error}") from None


def joined(sources: Sequence[Any], ranges: Sequence[ByteRange], size: int) -> Any:
    """One column from its ranges: a buffer, a `CompressedColumn`, or a list of strings."""
    index, expanded_size, start, stop = ranges[0]
    if len(ranges) == 1 and not expanded_size:
        return sources[index][start:stop]
    if type(sources[index]) is list:
        return [string for i, _, start, stop in ranges for string in sources[i][start:stop]]
    return CompressedColumn(sources, ranges, size)


# Below this a thread costs more than it saves.
_BYTES_A_THREAD = 512 << 10
# More only fight for the GIL between pieces, even on 16 cores.
_MOST_THREADS = 4


def in_parts(work: Callable[[range], None], count: int, nbytes: int) -> None:
    """Calls `work` with ranges that together make `range(count)`, and waits for them all."""
    parts = min(nbytes // _BYTES_A_THREAD, _MOST_THREADS, count)
    if parts < 2 or (parts := min(parts, _cores())) < 2:
        work(range(count))
        return
    outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run_part(part: int) -> None:
        try:
            work(range(count * part // parts, count * (part + 1) // parts))
        except Exception as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    for part in range(1, parts):
        try:
            _helper(part, os.getpid()).put(functools.partial(run_part, part))
        except RuntimeError:  # no thread can start, as in a last flush on Python 3.12
            run_part(part)
    run_part(0)
    for error in [outcomes.get() for _ in range(parts)]:
        if error:
            raise error


@functools.cache
def _helper(number: int, process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """The inbox of a thread. Unlike an executor's, it still takes work as the process exits."""
    inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            inbox.get()()

    threading.Thread(target=serve, name=f"replaysvc-snappy-{number}", daemon=True).start()
    return inbox


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
