"""The servers behind one client: usually one, or several shards with the same tables."""

from __future__ import annotations

import functools
import itertools
import os
import re
import socket
import zlib
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from replaysvc.errors import SpecError
from replaysvc.lifecycle import refuse_after_fork
from replaysvc.specs.differences import nest_differences
from replaysvc.wire.generated.reverb_pb2 import ResetRequest
from replaysvc.wire.rpc.channel import Tls, Unreachable
from replaysvc.wire.rpc.connection import Connection, ServerInfo, call_with_retries
from replaysvc.wire.rpc.retry import Wait, log
from replaysvc.wire.tables import TableInfo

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
        self._missing: set[str] = set()

    @property
    def identities(self) -> set[int]:
        """Of the engines as last seen. Unlike an address, an identity has only one spelling."""
        return {each.latest.identity for each in self.connections if each.latest}

    def fetch_info(self, fresh_status: bool = False) -> list[ServerInfo]:
        """The shards that answer, once at least one does."""
        refuse_after_fork()
        wait = Wait(f"no answer from {self.name}", self.timeout)
        return call_with_retries(
            lambda: self._fetch_info_once(wait.attempt_seconds, fresh_status), wait
        )

    def table(self, name: str) -> TableInfo:
        """A table as the first shard has it. Raises SpecError if another's differs."""
        first, *others = self.fetch_info()
        for view in others:
            require_same_items(first.table(name), view, f"on {first.address}")
            ours, theirs = (v.table(name).declaration for v in (first, view))
            if ours and theirs and ours != theirs:
                keys = [key for key, value in ours if getattr(theirs, key) != value]
                raise SpecError(
                    f"table {name!r} is declared with another {', '.join(keys)} at "
                    f"{view.address} than at {first.address}: shards need the same replay.yaml"
                )
        return first.table(name)

    def clear(self, name: str) -> None:
        self.table(name)
        request = ResetRequest(table=name).SerializeToString()
        for connection in self.connections:
            wait = Wait(f"no answer to clearing {name!r} from {connection.address}", self.timeout)
            call_with_retries(functools.partial(connection.call, "Reset", request), wait)

    def next_home(self) -> int:
        """Deals shards to writers in turn, from a start that differs between processes."""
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
        for connection in self.connections:
            connection.close()

    def _fetch_info_once(self, timeout: float, fresh_status: bool) -> list[ServerInfo]:
        views, errors = [], {}
        for connection in self.connections:
            try:
                views.append(connection.fetch_info(timeout, fresh_status=fresh_status))
            except Unreachable as error:
                errors[connection.address] = error
        if not views:
            raise next(iter(errors.values()))
        for connection in self.connections:
            self.note_missing(connection.address, errors.get(connection.address))
        return views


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


def require_same_items(known: TableInfo, view: ServerInfo, where: str = "before") -> None:
    """Raises SpecError unless the server's table of this name holds the items that `known` did."""
    found = view.table(known.name)
    problems = []
    if known.spec is not None and found.spec is not None:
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
            f"table {known.name!r} at {view.address} is not as it was {where}: "
            + "; ".join(problems)
        )
