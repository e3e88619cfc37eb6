"""Snappy: columns that are decompressed straight into their batch, and threads to share the work.

Snappy releases the GIL, so large batches and blocks gain from several threads.
"""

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

# A thread with less to do than this costs more than it saves.
_MIN_BYTES_PER_THREAD = 512 << 10
# More threads only compete for the GIL between calls to Snappy, even on 16 cores.
_MAX_THREADS = 4

# One slice of a column: the index of its tensor among the item's, that tensor's decompressed size
# (0 if it is not compressed), and the slice's start and stop within the decompressed bytes.
ByteRange: TypeAlias = tuple[int, int, int, int]


class CompressedColumn:
    """A column in several slices, or in compressed ones. `len` is its size once decompressed."""

    __slots__ = ("_ranges", "_size", "_tensors")

    def __init__(self, tensors: Sequence[Any], ranges: Sequence[ByteRange], size: int) -> None:
        self._tensors, self._ranges, self._size = tensors, ranges, size

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        target = bytearray(self._size)
        self.copy_into(memoryview(target), 0, {})
        return bytes(target)

    def copy_into(self, target: memoryview, position: int, cache: dict[int, memoryview]) -> None:
        """Writes the column's bytes into `target`, from `position` on.

        `cache` holds tensors of which only a slice was needed. Pass the same one for all the
        columns of an item, so that a tensor that they share is decompressed once.
        """
        for index, full_size, start, stop in self._ranges:
            tensor, end = self._tensors[index], position + stop - start
            if not full_size:
                target[position:end] = tensor[start:stop]
            elif stop - start == full_size:
                _decompress_into(tensor, target[position:end])
            else:
                if id(tensor) not in cache:
                    cache[id(tensor)] = decompressed(tensor, full_size)
                target[position:end] = cache[id(tensor)][start:stop]
            position = end


def decompressed(content: bytes, size: int) -> memoryview:
    target = np.empty(size, np.uint8).data
    if size:
        _decompress_into(content, target)
    return target


def _decompress_into(content: bytes, target: memoryview) -> None:
    try:
        cramjam.snappy.decompress_raw_into(content, target)
    except cramjam.DecompressionError as error:
        raise ReplayError(f"a chunk does not decompress: {error}") from None


def join_slices(tensors: Sequence[Any], ranges: Sequence[ByteRange], size: int) -> Any:
    """One column from its slices: a buffer, a `CompressedColumn`, or a list of strings."""
    index, full_size, start, stop = ranges[0]
    if len(ranges) == 1 and not full_size:
        return tensors[index][start:stop]
    if type(tensors[index]) is list:
        return [string for i, _, start, stop in ranges for string in tensors[i][start:stop]]
    return CompressedColumn(tensors, ranges, size)


def in_parts(work: Callable[[range], None], count: int, nbytes: int) -> None:
    """Splits `range(count)` among as many threads as `nbytes` repays, and waits for them all."""
    parts = min(nbytes // _MIN_BYTES_PER_THREAD, _MAX_THREADS, count)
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
            _worker_queue(part, os.getpid()).put(functools.partial(run_part, part))
        except RuntimeError:  # Python 3.12 starts no thread during a flush at exit.
            run_part(part)
    run_part(0)
    for error in [outcomes.get() for _ in range(parts)]:
        if error:
            raise error


@functools.cache
def _worker_queue(number: int, process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """Starts a worker thread. Unlike an executor, it still takes work while the process exits.

    `process` is part of the cache's key, since a forked child has none of its parent's threads.
    """
    tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    threading.Thread(target=serve, name=f"replaysvc-snappy-{number}", daemon=True).start()
    return tasks


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
