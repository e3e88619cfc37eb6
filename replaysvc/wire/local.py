"""Lets samplers reach the adders of their own process.

A thread that adds and then samples would otherwise wait for its own adder's delay to run out.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Collection
from typing import Protocol

from replaysvc.wire.connection import ServerView
from replaysvc.wire.shards import Shards


class Outbox(Protocol):
    tables: frozenset[str]
    unsent: int

    def items_bound_for(self, server: ServerView | None, table: str) -> int:
        """Finished items that the server has not acknowledged."""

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
    """Counts this process's own items too: an iterator would hurry them in."""
    allowed = 0.0
    # Looking first, an item that lands in between goes uncounted rather than counted twice.
    for view in shards.look():
        table, own = view.table(name), _items_bound_for(view, name)
        own = int(min(own, table.inserts_allowed))
        size = min(table.size + own, table.max_size)
        allowed += dataclasses.replace(
            table, size=size, inserts=table.inserts + own
        ).samples_allowed
    return allowed >= count


def can_insert(shards: Shards, name: str, count: int) -> bool:
    """Whether every shard has room for `count` items after this process's own."""
    while True:
        before = _items_bound_for(None, name)
        rooms = [view.table(name).inserts_allowed for view in shards.look()]
        # An item that landed meanwhile would be counted twice.
        if min(rooms) - before >= count or _items_bound_for(None, name) >= before:
            return min(rooms) - before >= count


def _items_bound_for(server: ServerView | None, table: str) -> int:
    return sum(outbox.items_bound_for(server, table) for outbox in outboxes())
