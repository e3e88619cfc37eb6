"""A pool that reuses the memory of large batches."""

from __future__ import annotations

import math
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

_KEPT_ARRAYS = 32
# TensorFlow and JAX take an array that starts on such a boundary without copying it.
_ALIGNMENT = 64


class ArrayPool:
    """Reuses a buffer once no array refers to it. Fresh pages cost as much as decompressing."""

    def __init__(self) -> None:
        self._kept: list[NDArray[np.uint8]] = []
        self._lock = threading.Lock()
        self._unshared = _holders([np.empty(0)], 0)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        if dtype.hasobject:
            return np.empty(shape, dtype)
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
        del kept[:-_KEPT_ARRAYS]
        return kept[-1]


def _holders(arrays: list[NDArray[Any]], index: int) -> int:
    return sys.getrefcount(arrays[index])
