"""Whether a table's limiter would let a call through, counting this process's unsent items."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from replaysvc.errors import ReplayError
from replaysvc.wire.generated.reverb_pb2 import SampleRequest
from replaysvc.wire.peers import peers_of
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Call, Channel
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import ATTEMPT_SECONDS, FAIR_CHANCE_SECONDS, polling
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.rpc.tasks import Task
from replaysvc.wire.tables import TableInfo

_MOST_SPENT = 4096


def can_sample(shards: Shards, name: str, count: int) -> bool:
    def is_allowed(tables: list[TableInfo], unsent: int) -> bool:
        # At best, whichever shard is short gets all of this process's items.
        return sum(_after(table, unsent).samples_allowed for table in tables) >= count

    return _settled_answer(shards, name, is_allowed)


def can_insert(shards: Shards, name: str, count: int) -> bool:
    def is_allowed(tables: list[TableInfo], unsent: int) -> bool:
        return all(table.inserts_allowed - unsent >= count for table in tables)

    return _settled_answer(shards, name, is_allowed)


def spend_credit(connections: Sequence[Connection], tables: Sequence[TableInfo]) -> bool:
    """Draws and discards samples where a ratio holds inserts back. False if none was drawn.

    It leaves alone a table whose items would be used up.
    """

    def spend(connection: Connection, name: str, channel: Channel) -> int:
        table = connection.fetch_info_on(channel, fresh_status=False).table(name)
        count = 0 if table.inserts_allowed else int(min(table.samples_allowed, _MOST_SPENT))
        request = SampleRequest(table=name, num_samples=count)
        request.rate_limiter_timeout.milliseconds = int(1000 * ATTEMPT_SECONDS)
        with contextlib.closing(Call(channel, "SampleStream", 2 * ATTEMPT_SECONDS)) as call:
            drawn = count and len(messages.raw_contents(call.ask(request.SerializeToString())))
            while drawn < count:
                drawn += len(messages.raw_contents(call.receive()))
        return count

    def spend_all() -> bool:
        count = 0
        for connection in connections:
            for name in (table.name for table in tables if not table.max_times_sampled):
                with (
                    contextlib.suppress(ReplayError),
                    contextlib.closing(connection.another()) as own,
                ):
                    count += own.attempt(functools.partial(spend, own, name))
        return count > 0

    task = Task(spend_all)
    return not task.wait(3 * ATTEMPT_SECONDS) or task.result()


def _settled_answer(
    shards: Shards, name: str, is_allowed: Callable[[list[TableInfo], int], bool]
) -> bool:
    """Where the answer depends on this process's own items, sends them and lets them land first.

    Whether the server already counts an unacknowledged item cannot be known, and a wrong yes
    would leave a single thread waiting for itself.
    """
    for waited in polling():
        # Counted before the server is asked, so that no item is missed between the two.
        known, senders = shards.identities, peers_of(name).senders_to(shards.identities)
        unsent = sum(sender.on_the_way(name) for sender in senders)
        tables = [info.table(name) for info in shards.fetch_info()]
        answers = {is_allowed(tables, 0), is_allowed(tables, unsent)}
        if (len(answers) == 1 and known == shards.identities) or waited > FAIR_CHANCE_SECONDS:
            break
        for sender in senders:
            sender.send_now()
    return all(answers)


def _after(table: TableInfo, items: int) -> TableInfo:
    items = int(min(items, table.inserts_allowed))
    size = min(table.size + items, table.max_size)
    return dataclasses.replace(table, size=size, inserts=table.inserts + items)
