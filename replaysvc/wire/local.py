"""Lets samplers reach the adders of their own process.

A thread that adds and then samples would otherwise wait for its own adder's delay to run out.
"""

from __future__ import annotations

import dataclasses
import threading
import time
import weakref
from collections.abc import Callable, Collection
from typing import Protocol

from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo

_SETTLE_SECONDS = 0.5


class Outbox(Protocol):
    tables: frozenset[str]
    unsent: int

    def items_bound_for(self, table: str) -> int:
        """An upper bound on the finished items that the server has not acknowledged."""

    def hurry(self) -> None:
        """Sends what is finished, without waiting."""


_outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()
_lock = threading.RLock()


def register(outbox: Outbox) -> None:
    with _lock:
        _outboxes.add(outbox)


def outboxes() -> list[Outbox]:
    with _lock:
        return list(_outboxes)


def hurry(tables: Collection[str]) -> None:
    for outbox in outboxes():
        if outbox.unsent and not outbox.tables.isdisjoint(tables):
            outbox.hurry()


def can_sample(shards: Shards, name: str, count: int) -> bool:
    def allowed(tables: list[TableInfo], own: int) -> bool:
        # At best, whichever shard is short gets all of this process's items.
        return sum(_after(table, own).samples_allowed for table in tables) >= count

    return _settle(shards, name, allowed)


def can_insert(shards: Shards, name: str, count: int) -> bool:
    def allowed(tables: list[TableInfo], own: int) -> bool:
        return all(table.inserts_allowed - own >= count for table in tables)

    return _settle(shards, name, allowed)


def _settle(shards: Shards, name: str, allowed: Callable[[list[TableInfo], int], bool]) -> bool:
    """Where the answer hangs on this process's own items, sends them and lets them land first.

    Whether the server already counts an unacknowledged item cannot be known, and a wrong yes
    would leave a single thread waiting for itself.
    """
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        own = sum(outbox.items_bound_for(name) for outbox in outboxes())
        tables = [view.table(name) for view in shards.fetch_info()]
        answers = {allowed(tables, 0), allowed(tables, own)}
        if len(answers) == 1 or time.monotonic() > deadline:
            return all(answers)
        hurry([name])
        time.sleep(0.0005)


def _after(table: TableInfo, items: int) -> TableInfo:
    items = int(min(items, table.inserts_allowed))
    size = min(table.size + items, table.max_size)
    return dataclasses.replace(table, size=size, inserts=table.inserts + items)
