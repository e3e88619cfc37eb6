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
        tables = [_after(table, unsent) for table in tables]
        readers = [each for each in lifecycle.readers if each.reads(name, shards.identities)]
        if readers and tables[0].has_steps and tables[0].limiter.has_ratio:
            return _ask_readers(readers, tables, count)
        return sum(table.samples_allowed for table in tables) >= count

    return _settled_answer(shards, name, is_allowed)


def _ask_readers(
    readers: list[lifecycle.Reader], tables: list[TableInfo], count: int
) -> bool | None:
    """A step table's limiter counts fetches, and only a reader knows how many more it needs.

    The caller may go on to use any of the readers. None means that one is about to have a batch.
    """
    fetches = sum(table.samples_allowed for table in tables)
    if at_hand := min(reader.samples_at_hand() for reader in readers):
        return at_hand + fetches >= count
    is_full = any(table.samples_allowed and not table.inserts_allowed for table in tables)
    return None if is_full or fetches >= max(reader.batch_size for reader in readers) else False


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
