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
    def is_allowed(tables: list[TableInfo], unsent: int) -> bool | None:
        # At best, whichever shard is short gets all of this process's items.
        allowed = sum(_after(table, unsent).samples_allowed for table in tables)
        declared = tables[0].declaration
        if not (declared and declared.steps and declared.limiter.has_ratio):
            return allowed >= count
        # The limiter counts fetches, and only a reader knows how many more it needs.
        known = (reader.samples_at_hand(name, shards.identities) for reader in lifecycle.readers)
        at_hand = max((samples for samples in known if samples is not None), default=None)
        if at_hand is None or at_hand:
            return (at_hand or 0) + allowed >= count
        return None if allowed else False

    return _settled_answer(shards, name, is_allowed)


def can_insert(shards: Shards, name: str, count: int) -> bool:
    def is_allowed(tables: list[TableInfo], unsent: int) -> bool:
        steps = tables[0].declaration and tables[0].declaration.steps
        items = count / steps.size if steps else count
        return all(table.inserts_allowed - unsent >= items for table in tables)

    return _settled_answer(shards, name, is_allowed)


def _settled_answer(
    shards: Shards, name: str, is_allowed: Callable[[list[TableInfo], int], bool | None]
) -> bool:
    """Where the answer depends on this process's own items, sends them and lets them land first.

    Whether the server already counts an unacknowledged item cannot be known, and a wrong yes
    would leave a single thread waiting for itself. `is_allowed` gives None for "not yet known".
    """
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        # Counted before the server is asked, so that no item is missed between the two.
        known = shards.identities
        unsent = sum(sender.items_bound_for(name, known) for sender in lifecycle.senders)
        tables = [info.table(name) for info in shards.fetch_info()]
        answers = {is_allowed(tables, 0), is_allowed(tables, unsent)}
        is_settled = answers in ({True}, {False}) and known == shards.identities
        if is_settled or time.monotonic() > deadline:
            return all(answers)
        for sender in lifecycle.senders:
            sender.send_now(name)
        time.sleep(0.0005)


def _after(table: TableInfo, items: int) -> TableInfo:
    items = int(min(items, table.inserts_allowed))
    size = min(table.size + items, table.max_size)
    return dataclasses.replace(table, size=size, inserts=table.inserts + items)
