"""Columns that stay compressed until they can be expanded straight into their batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import cramjam
import numpy as np

from replaysvc.errors import ReplayError

# Which source, the size that it expands to (0 if it is not compressed), and a range of its values.
Cut: TypeAlias = tuple[int, int, int, int]


class Deferred:
    """A column with compressed pieces. Its length is that of its bytes."""

    __slots__ = ("_cuts", "_size", "_sources")

    def __init__(self, sources: Sequence[Any], cuts: Sequence[Cut], size: int) -> None:
        self._sources, self._cuts, self._size = sources, cuts, size

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        target = bytearray(self._size)
        self.copy_into(memoryview(target), 0, {})
        return bytes(target)

    def copy_into(self, target: memoryview, position: int, kept: dict[int, memoryview]) -> None:
        """`kept` holds partly used tensors for the other columns of the same item."""
        for index, expanded_size, start, stop in self._cuts:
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


def joined(sources: Sequence[Any], cuts: Sequence[Cut], size: int) -> Any:
    """One column from its cuts: a buffer, a `Deferred`, or a list of strings."""
    index, expanded_size, start, stop = cuts[0]
    if len(cuts) == 1 and not expanded_size:
        return sources[index][start:stop]
    if type(sources[index]) is list:
        return [string for i, _, start, stop in cuts for string in sources[i][start:stop]]
    return Deferred(sources, cuts, size)
