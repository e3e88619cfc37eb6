"""Columns that stay compressed until they can be expanded straight into their batch."""

from __future__ import annotations

from typing import Any, TypeAlias

import cramjam
import numpy as np

from replaysvc.errors import ReplayError

# A buffer, a list of strings or a `Compressed`, and a range of it.
Piece: TypeAlias = tuple[Any, int, int]


class Compressed:
    """One tensor's Snappy content."""

    __slots__ = ("_content", "size")

    def __init__(self, content: bytes, size: int) -> None:
        self._content, self.size = content, size

    def expand_into(self, target: memoryview) -> None:
        try:
            cramjam.snappy.decompress_raw_into(self._content, target)
        except cramjam.DecompressionError as error:
            raise ReplayError(f"a chunk does not decompress: {error}") from None

    def expanded(self) -> memoryview:
        target = np.empty(self.size, np.uint8).data
        if self.size:
            self.expand_into(target)
        return target


class Deferred:
    """A column with compressed pieces. Its length is that of its bytes."""

    __slots__ = ("_pieces", "_size")

    def __init__(self, pieces: list[Piece], size: int) -> None:
        self._pieces, self._size = pieces, size

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        target = bytearray(self._size)
        self.copy_into(memoryview(target), {})
        return bytes(target)

    def copy_into(self, target: memoryview, expanded: dict[Compressed, memoryview]) -> None:
        """`expanded` keeps partly used tensors for the other columns of the same item."""
        position = 0
        for source, start, stop in self._pieces:
            place = target[position : position + stop - start]
            position += stop - start
            if type(source) is not Compressed:
                place[:] = source[start:stop]
            elif stop - start == source.size:
                source.expand_into(place)
            else:
                if source not in expanded:
                    expanded[source] = source.expanded()
                place[:] = expanded[source][start:stop]


def joined(pieces: list[Piece], size: int) -> Any:
    """One column from its pieces: a buffer, a `Deferred`, or a list of strings."""
    source, start, stop = pieces[0]
    if len(pieces) == 1 and type(source) is not Compressed:
        return source[start:stop]
    if type(source) is list:
        return [string for strings, start, stop in pieces for string in strings[start:stop]]
    return Deferred(pieces, size)
