"""Which version of some weights each shard has, asked cheaply enough to ask at every step."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterable
from typing import NamedTuple

from replaysvc.errors import ReplayError, SpecError
from replaysvc.lifecycle import refuse_after_fork
from replaysvc.specs.messages import likely_fix
from replaysvc.wire import weight_tables
from replaysvc.wire.generated.weights_pb2 import WeightsHead
from replaysvc.wire.held_weights import NO_WEIGHTS
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.channel import NO_ANSWER, Call, Channel, Unreachable
from replaysvc.wire.rpc.connection import Connection, call_with_retries
from replaysvc.wire.rpc.retry import Backoff, Wait
from replaysvc.wire.rpc.server_info import ServerInfo
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.rpc.tasks import Task
from replaysvc.wire.tables import TableInfo
from replaysvc.wire.weight_tables import WeightsTables


class ShardVersion(NamedTuple):
    """One shard's newest published version, and newest claimed one."""

    head: WeightsHead
    claim: WeightsHead


class Versions:
    """Fetches the versions, from any thread. A silent shard delays one call, and no later one."""

    def __init__(self, shards: Shards, name: str, *, with_claims: bool) -> None:
        self._shards, self._name, self._tables = shards, name, WeightsTables(name)
        self._with_claims = with_claims
        # The shards that are known to declare these weights.
        self._declared: set[Connection] = set()
        self._calls: dict[Connection, Call] = {}
        # For each missing shard: when to ask it again, and its latest request.
        self._missing: dict[Connection, tuple[Backoff, Task[ShardVersion]]] = {}

    def fetch(self, wait: Wait) -> dict[Connection, ShardVersion]:
        """The versions on the shards that answer. Retries until at least one does."""
        return call_with_retries(self.fetch_once, wait, self._shards.connections)

    def fetch_once(self, patience: float = 0.0) -> dict[Connection, ShardVersion]:
        """One attempt. Missing shards get `patience` seconds to show that they are back."""
        refuse_after_fork()
        first, *others = self._shards.connections
        if not others:
            return {first: self._ask(first)}
        began, tasks = time.monotonic(), {}
        for connection in self._shards.connections:
            missing = self._missing.get(connection)
            if missing and (not missing[1].is_done or (missing[0].remaining and not patience)):
                continue
            tasks[connection] = Task(functools.partial(self._ask_shard, connection))
            if missing:
                self._missing[connection] = missing[0], tasks[connection]
        versions: dict[Connection, ShardVersion] = {}
        reason = NO_ANSWER
        for connection in sorted(tasks, key=self._missing.__contains__):
            task, is_missing = tasks[connection], connection in self._missing
            seconds = patience if is_missing and versions else retry.ATTEMPT_SECONDS
            try:
                if not task.wait(began + seconds - time.monotonic() if versions else seconds):
                    raise Unreachable(NO_ANSWER)
                versions[connection] = task.result()
            except Unreachable as failure:
                reason = str(failure)
                if is_missing and not task.is_done:
                    continue  # it may yet answer
                self._missing.setdefault(connection, (Backoff(), task))[0].note_failure()
                self._shards.note_missing(connection.address, failure)
        if not versions:
            raise Unreachable(reason)
        return versions

    def _ask_shard(self, connection: Connection) -> ShardVersion:
        version = self._ask(connection)
        self._missing.pop(connection, None)
        self._shards.note_missing(connection.address, None)
        return version

    def _ask(self, connection: Connection) -> ShardVersion:
        def ask(call: Call) -> ShardVersion:
            head = weight_tables.fetch(call, self._tables.head)
            claim = (
                weight_tables.fetch(call, self._tables.claim) if self._with_claims else NO_WEIGHTS
            )
            self._calls[connection] = call
            return ShardVersion(head, claim)

        def fetch(channel: Channel) -> ShardVersion:
            # Taken out while it is in use, so that a second thread opens another.
            call = self._calls.pop(connection, None)
            if call and call.channel is channel:
                with contextlib.suppress(Unreachable):  # the server may have restarted since
                    return ask(call)
            return ask(Call(channel, "SampleStream"))

        if connection not in self._declared:
            self._require_declared(connection)
        try:
            return connection.watched(fetch)
        except ReplayError:
            self._declared.discard(connection)  # it may come back with another replay.yaml
            raise

    def _require_declared(self, connection: Connection) -> None:
        status, where = connection.fetch_info().status, f"the server at {connection.address}"
        if status is None:
            raise SpecError(f"{where} is a stock Reverb server, which carries no weights")
        if self._name not in status.weights:
            fix = f"add `weights: [{self._name}]` to its replay.yaml"
            fix = likely_fix(self._name, sorted(status.weights)) if status.weights else fix
            raise SpecError(f"{where} has no weights {self._name!r}: {fix}")
        self._declared.add(connection)


def reserve_stamped(
    shards: Shards, connection: Connection, server: ServerInfo, tables: Iterable[TableInfo]
) -> None:
    """Reserves held versions on a restarted engine, so new weights do not reuse their numbers.

    Call it before sending steps, which carry those numbers.
    """
    epoch = server.status.started_at if server.status else 0.0
    for name in {x.declaration.origin for x in tables if x.declaration and x.declaration.origin}:
        for head in shards.held_weights.of_each_epoch(name):
            if head.version and head.epoch < epoch:
                connection.watched(functools.partial(WeightsTables(name).reserve, stamped=head))
