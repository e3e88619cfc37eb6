"""The copies of items that `peek` shows. The supervisor holds them, so no checkpoint does."""

from __future__ import annotations

import collections
import time
from collections.abc import Collection
from typing import NamedTuple

from replaysvc.wire.generated.watching_pb2 import Copy

MAX_ITEMS = 4096  # of each table
MAX_BYTES = 32 << 20  # of all tables together
_OVERHEAD_BYTES = 256


class _Held(NamedTuple):
    encoded: bytes
    items: int
    at: float  # when the engine took it, in Unix seconds


class Copies:
    """The newest copies of each table's items, within the limits above. Not thread-safe."""

    def __init__(self, tables: Collection[str]) -> None:
        self._held = {table: collections.deque[_Held]() for table in tables}
        self._items, self._bytes = collections.Counter[str](), collections.Counter[str]()

    def add(self, copy: Copy, at: float) -> None:
        if (table := copy.table) not in self._held:
            return
        held = _Held(copy.SerializeToString(), copy.items, at)
        self._held[table].append(held)
        self._count(table, held, 1)
        while self._items[table] - self._held[table][0].items >= MAX_ITEMS:
            self._drop_oldest(table)
        while self._bytes.total() > MAX_BYTES:
            self._drop_oldest(max(self._bytes, key=self._bytes.__getitem__))

    def newest(self, table: str, items: int, since: float) -> list[Copy]:
        """The newest copies made after `since`, enough for `items` items, oldest first."""
        copies, now = [], time.time()
        for held in reversed(self._held.get(table, ())):
            if items <= 0 or held.at <= since:
                break
            copies.append(Copy.FromString(held.encoded))
            copies[-1].age_seconds, items = now - held.at, items - held.items
        return copies[::-1]

    def _drop_oldest(self, table: str) -> None:
        self._count(table, self._held[table].popleft(), -1)

    def _count(self, table: str, held: _Held, sign: int) -> None:
        self._items[table] += sign * held.items
        self._bytes[table] += sign * (len(held.encoded) + _OVERHEAD_BYTES)
