"""Whether a table's limiter would let a call through, counting this process's unsent items."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable

from replaysvc import lifecycle
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo

_SETTLE_SECONDS = 0.5


def can_sample(shards: Shards, name: str, count: int) -> bool:
    def is_allowed(tables: list[TableInfo], unsent: int) -> bool:
        # At best, whichever shard is short gets all of this process's items.
        return sum(_after(table, unsent).samples_allowed for table in tables) >= count

    return _settled_answer(shards, name, is_allowed)


def can_insert(shards: Shards, name: str, count: int) -> bool:
    def is_allowed(tables: list[TableInfo], unsent: int) -> bool:
        return all(table.inserts_allowed - unsent >= count for table in tables)

    return _settled_answer(shards, name, is_allowed)


def _settled_answer(
    shards: Shards, name: str, is_allowed: Callable[[list[TableInfo], int], bool]
) -> bool:
    """Where the answer depends on this process's own items, sends them and lets them land first.

    Whether the server already counts an unacknowledged item cannot be known, and a wrong yes
    would leave a single thread waiting for itself.
    """
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        # Counted before the server is asked, so that no item is missed between the two.
        known = shards.identities
        unsent = sum(sender.items_bound_for(name, known) for sender in lifecycle.senders)
        tables = [info.table(name) for info in shards.fetch_info()]
        answers = {is_allowed(tables, 0), is_allowed(tables, unsent)}
        if (len(answers) == 1 and known == shards.identities) or time.monotonic() > deadline:
            return all(answers)
        for sender in lifecycle.senders:
            sender.send_now(name)
        time.sleep(0.0005)


def _after(table: TableInfo, items: int) -> TableInfo:
    items = int(min(items, table.inserts_allowed))
    size = min(table.size + items, table.max_size)
    return dataclasses.replace(table, size=size, inserts=table.inserts + items)
