"""The keys of items and chunks, which clients choose.

A key is a count of 63 bits, mixed: Reverb uses a key as its own hash, and crawls when many keys are
alike. The top bit is set, so every key is ten bytes on the wire, as the fast codecs need.
"""

from __future__ import annotations

import secrets

import numpy as np
from numpy.typing import NDArray

_TOP_BIT, _LOW_BITS, _HALF = np.uint64(1 << 63), np.uint64((1 << 63) - 1), np.uint64(32)
_ODD = 0x9E3779B97F4A7C15  # the golden ratio's first bits
_FACTOR, _INVERSE = np.uint64(_ODD), np.uint64(pow(_ODD, -1, 1 << 63))


def mixed_keys(counts: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return _mixed(counts, _FACTOR) | _TOP_BIT


def counts_of(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Undoes `mixed_keys`. Segments that release 0.2 saved have their order in their keys."""
    return _mixed(keys & _LOW_BITS, _INVERSE)


def _mixed(values: NDArray[np.uint64], factor: np.uint64) -> NDArray[np.uint64]:
    """Xorshift, multiply, xorshift. Each xorshift undoes itself, so `_INVERSE` reverses it."""
    values = (values ^ values >> _HALF) * factor & _LOW_BITS
    return values ^ values >> _HALF


class Keys:
    """Fresh keys, counted from a random start."""

    def __init__(self) -> None:
        self._next = secrets.randbits(62)
        self._spare: list[int] = []

    def one(self) -> int:
        self._spare = self._spare or self.many(64).tolist()
        return self._spare.pop()

    def many(self, count: int) -> NDArray[np.uint64]:
        first = self._next
        self._next += int(count)  # NumPy 2 would try to fit the sum into a count's own dtype
        return mixed_keys(np.arange(first, self._next, dtype=np.uint64))
