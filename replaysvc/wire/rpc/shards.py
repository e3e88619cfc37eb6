"""The servers behind one client: usually one, or several shards with the same tables."""

from __future__ import annotations

import functools
import itertools
import os
import re
import socket
import time
import zlib
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from replaysvc.errors import SpecError, log
from replaysvc.lifecycle import refuse_after_fork
from replaysvc.specs.differences import nest_differences
from replaysvc.wire.held_weights import HeldWeights
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.channel import NO_ANSWER, Tls, Unreachable
from replaysvc.wire.rpc.connection import Connection, call_with_retries
from replaysvc.wire.rpc.retry import Wait
from replaysvc.wire.rpc.server_info import ServerInfo
from replaysvc.wire.rpc.tasks import Task
from replaysvc.wire.rpc.watcher import Watcher
from replaysvc.wire.tables import TableInfo, combined

_writers_made = itertools.count()


class Shards:
    def __init__(
        self, addresses: str | Sequence[str], timeout: float | None = None, tls: Tls | None = None
    ) -> None:
        addresses = re.split(r"\s*,\s*", addresses) if isinstance(addresses, str) else addresses
        if not isinstance(addresses, Sequence) or not all(isinstance(a, str) for a in addresses):
            raise SpecError(f"expected 'host:port', a list of those or a client, got {addresses!r}")
        if not addresses or len(set(addresses)) < len(addresses):
            raise SpecError(f"expected one or more different addresses, got {list(addresses)}")
        if timeout is not None and not timeout >= 0:
            raise SpecError(f"timeout must be a number of seconds or None, not {timeout!r}")
        self.connections = [Connection(address, tls) for address in addresses]
        self.timeout = timeout
        self.name = ", ".join(addresses)
        self.watchers = {each: Watcher(each) for each in self.connections}
        self.held_weights = HeldWeights()
        # By step table, the client's copy of it.
        self.copies: dict[str, Any] = {}
        self._missing: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {"connections": self.connections, "timeout": self.timeout}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another process starts afresh: it has fetched no weights, and has no copies."""
        addresses = [each.address for each in state["connections"]]
        Shards.__init__(self, addresses, state["timeout"], state["connections"][0].tls)

    @property
    def identities(self) -> set[int]:
        """The engines' identities as last seen. Unlike an address, each has only one spelling."""
        return {each.latest.identity for each in self.connections if each.latest}

    def fetch_info(self, fresh_status: bool = False) -> list[ServerInfo]:
        """The shards that answer, once at least one does."""
        refuse_after_fork()
        wait = Wait(f"no answer from {self.name}", self.timeout)
        attempt = functools.partial(self._fetch_info_once, wait, fresh_status)
        return call_with_retries(attempt, wait, self.connections)

    def table(self, name: str) -> TableInfo:
        """A table as the first shard has it. Raises SpecError if another's differs."""
        first, *others = self.fetch_info()
        for server in others:
            require_same_items(first.table(name), server, f"on {first.address}")
            ours, theirs = (each.table(name).declaration for each in (first, server))
            if ours and theirs and ours != theirs:
                keys = [key for key, value in ours if getattr(theirs, key) != value]
                raise SpecError(
                    f"table {name!r} is declared with another {', '.join(keys)} at "
                    f"{server.address} than at {first.address}: shards need the same replay.yaml"
                )
        return first.table(name)

    def combined_tables(self) -> dict[str, TableInfo]:
        """Each table, with its counts summed over the shards that answer."""
        servers = self.fetch_info()
        return {
            name: combined([each.tables[name] for each in servers if name in each.tables])
            for name in servers[0].tables
        }

    def next_shard(self) -> int:
        """Gives each new writer the next shard, from a start that differs between processes."""
        start = zlib.crc32(socket.gethostname().encode()) + os.getpid()
        return (start + next(_writers_made)) % len(self.connections)

    def note_missing(self, address: str, error: Exception | None) -> None:
        """Reports a shard once when it is lost, and once when it returns (no error)."""
        if error and address not in self._missing:
            self._missing.add(address)
            log.warning("shard %s is unreachable (%s); going on without it", address, error)
        elif not error and address in self._missing:
            self._missing.discard(address)
            log.warning("shard %s is back", address)

    def close(self) -> None:
        self.copies = {}
        for connection in self.connections:
            connection.close()

    def _fetch_info_once(self, wait: Wait, fresh_status: bool) -> list[ServerInfo]:
        if len(self.connections) == 1:
            return [self.connections[0].fetch_info(fresh_status=fresh_status)]
        tasks = {
            connection: Task(functools.partial(connection.fetch_info, fresh_status=fresh_status))
            for connection in self.connections
        }
        answers: dict[Connection, ServerInfo] = {}
        errors = dict.fromkeys(self.connections, Unreachable(NO_ANSWER))
        # Once one shard has answered, the silent ones are not waited for beyond this.
        deadline = time.monotonic() + min(retry.ATTEMPT_SECONDS, max(0.25, wait.remaining / 2))
        while tasks and (
            not answers or time.monotonic() < deadline or any(c.is_transferring for c in tasks)
        ):
            for connection, task in list(tasks.items()):
                if task.wait(0.01):
                    try:
                        answers[connection] = tasks.pop(connection).result()
                        del errors[connection]
                    except Unreachable as error:
                        errors[connection] = error
        if not answers:
            raise errors[self.connections[0]]
        for connection in self.connections:
            self.note_missing(connection.address, errors.get(connection))
        return [answers[connection] for connection in self.connections if connection in answers]


class _Client(Protocol):
    @property
    def server_address(self) -> str: ...


# Our client, a `reverb.Client`, or one or more addresses.
Server: TypeAlias = _Client | Shards | str | Sequence[str]


def shards_of(client: Server) -> Shards:
    shards = getattr(client, "_shards", client)
    if isinstance(shards, Shards):
        return shards
    addresses: Any = getattr(client, "server_address", client)
    return Shards(addresses)


def require_same_items(known: TableInfo, server: ServerInfo, where: str = "before") -> None:
    """Raises SpecError unless the server's table of this name holds the items that `known` did."""
    found = server.table(known.name)
    problems = []
    if known.has_steps and found.has_steps:  # equal transitions can come of other stored steps
        was, now = (t.declaration.row for t in (known, found) if t.declaration)
        problems = [str(difference) for difference in nest_differences(was, now)]
    elif known.spec is not None and found.spec is not None:
        problems = [str(difference) for difference in nest_differences(known.spec, found.spec)]
    elif known.spec is not found.spec:
        problems = ["only one of the two has a signature"]
    old, new = (table.declaration and table.declaration.kind for table in (known, found))
    if old and new and old != new:
        problems.append(f"its items are {new!r}, expected {old!r}")
    if bool(known.max_times_sampled) != bool(found.max_times_sampled):
        problems.append("sampling consumes items in only one of the two")
    if problems:
        raise SpecError(
            f"table {known.name!r} at {server.address} is not as it was {where}: "
            + "; ".join(problems)
        )
