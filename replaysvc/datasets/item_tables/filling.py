"""Fills a batch's large arrays, on several cores."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns import ItemError
from replaysvc.errors import ReplayError
from replaysvc.wire.codec.compression import CompressedColumn, in_parts
from replaysvc.wire.codec.decode import Raw

_THREADED_BYTES = 24 << 10


class BatchFiller:
    """The deferred copies and later steps that fill a batch. Threads each run a range of items."""

    def __init__(self, keys: Sequence[int]) -> None:
        self.keys = keys
        self._steps: list[Callable[[range], None]] = []
        self._copies: list[tuple[Sequence[Raw], Any, Sequence[int]]] = []
        self._bytes = 0

    def then(self, step: Callable[[range], None]) -> None:
        self._steps.append(step)

    def copy(self, column: Sequence[Raw], batch: NDArray[Any], offsets: Sequence[int] = ()) -> None:
        """Queues a copy of each item's raw column to its offset, or to the start of its row."""
        flat = batch.reshape(-1)
        target = flat if batch.dtype.hasobject else flat.view(np.uint8).data
        stride = len(target) // len(batch)
        offsets = offsets or [i * stride for i in range(len(column))]
        self._copies.append((column, target, offsets))
        # Only decompression releases the GIL, and threads gain nothing on short pieces.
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


def transposed(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """As `zip(*rows)`, whose iterator for each row would keep the garbage collector busy."""
    return [list(map(operator.itemgetter(column), rows)) for column in range(len(rows[0]))]
