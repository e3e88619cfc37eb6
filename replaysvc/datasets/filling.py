"""Fills a batch's large arrays: on several cores, and in memory that is used again."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import ReplayError, SpecError
from replaysvc.wire.codec.compression import CompressedColumn, in_parts
from replaysvc.wire.codec.decode import Raw

_KEPT_BUFFERS = 32
# TensorFlow and JAX take an array that starts on such a boundary without copying it.
_ALIGNMENT = 64
_THREADED_BYTES = 24 << 10


class ItemError(SpecError):
    def __init__(self, key: int, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key

    def __str__(self) -> str:
        return f"item {self.key} is left out: {self.args[1]}"


class Work:
    """Copies, and then other steps, that fill in a batch. Ranges of its items run at once."""

    def __init__(self, keys: Sequence[int]) -> None:
        self.keys = keys
        self._steps: list[Callable[[range], None]] = []
        self._copies: list[tuple[Sequence[Raw], memoryview, Sequence[int]]] = []
        self._bytes = 0

    def then(self, step: Callable[[range], None]) -> None:
        self._steps.append(step)

    def copy(self, column: Sequence[Raw], batch: NDArray[Any], offsets: Sequence[int] = ()) -> None:
        """Has each item's raw column put at its offset, or else at the start of its row."""
        stride = batch[0].nbytes
        offsets = offsets or [i * stride for i in range(len(column))]
        self._copies.append((column, batch.reshape(-1).view(np.uint8).data, offsets))
        # Only expanding releases the GIL, and for short pieces threads would just trade it.
        if CompressedColumn in map(type, column) and len(column[0]) >= _THREADED_BYTES:
            self._bytes += sum(map(len, column))

    def run(self) -> None:
        if self._copies:
            in_parts(self._fill, len(self.keys), self._bytes)

    def _fill(self, items: range) -> None:
        for step in (self._copy, *self._steps):
            step(items)

    def _copy(self, items: range) -> None:
        for i in items:
            kept: dict[int, memoryview] = {}
            for column, target, offsets in self._copies:
                raw, position = column[i], offsets[i]
                try:
                    if type(raw) is CompressedColumn:
                        raw.copy_into(target, position, kept)
                    else:
                        target[position : position + len(raw)] = raw
                except ReplayError as error:
                    raise ItemError(self.keys[i], f"it is damaged: {error}") from None


class Buffers:
    """Hands out memory again once no array is left on it. Fresh pages cost as much as Snappy."""

    def __init__(self) -> None:
        self._kept: list[NDArray[np.uint8]] = []
        self._lock = threading.Lock()
        self._unshared = _holders([np.empty(0)], 0)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            buffer = self._free(size + _ALIGNMENT)
        start = -buffer.ctypes.data % _ALIGNMENT
        return buffer[start : start + size].view(dtype).reshape(shape)

    def _free(self, size: int) -> NDArray[np.uint8]:
        kept = self._kept
        for index in range(len(kept)):
            # Every view of an array holds a reference to it.
            if size <= len(kept[index]) < 2 * size and _holders(kept, index) == self._unshared:
                kept.append(kept.pop(index))
                return kept[-1]
        kept.append(np.empty(size + size // 4, np.uint8))  # the next may need a little more
        del kept[:-_KEPT_BUFFERS]
        return kept[-1]


def _holders(arrays: list[NDArray[Any]], index: int) -> int:
    return sys.getrefcount(arrays[index])
