"""What a server says of itself: its tables, and its supervisor's status."""

from __future__ import annotations

import dataclasses
import difflib

from replaysvc.config.model import RESERVED_PREFIX, Table
from replaysvc.errors import ReplayError, SpecError
from replaysvc.wire import declarations
from replaysvc.wire.generated import reverb_pb2
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.generated.steps_pb2 import LogState
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel, Unreachable, parse_answer
from replaysvc.wire.tables import TableInfo, declared_table, decode_table, with_counts


@dataclasses.dataclass(frozen=True)
class ServerInfo:
    """A server at one moment."""

    address: str
    # Changes whenever the engine starts.
    identity: int
    tables: dict[str, TableInfo]
    # None from a stock Reverb server.
    status: Status | None
    # When the status was asked for, by `time.monotonic`.
    status_asked_at: float
    # Why this client cannot use some of the tables.
    unusable: dict[str, SpecError]
    # How many entries its journal has taken, or None if it keeps no journal.
    journal_entries: int | None
    # None if it has no step table.
    logs: LogState | None

    def table(self, name: str) -> TableInfo:
        if name in self.unusable:
            raise SpecError(*self.unusable[name].args)
        if name in self.tables:
            return self.tables[name]
        close = difflib.get_close_matches(str(name), self.tables, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"it has {sorted(self.tables)}"
        raise SpecError(f"the server at {self.address} has no table {name!r}: {hint}")


def identity_of(info: reverb_pb2.ServerInfoResponse) -> int:
    return info.tables_state_id.high << 64 | info.tables_state_id.low


def fetch_insert_counts(channel: Channel, server: ServerInfo) -> dict[str, int]:
    """Inserts by table. Raises Unreachable if the engine restarted, as its counts start again."""
    info = parse_answer(reverb_pb2.ServerInfoResponse, channel.call("ServerInfo", b"", None))
    if identity_of(info) != server.identity:
        raise Unreachable("it restarted")
    return messages.insert_counts(info)


def describe(
    address: str,
    info: reverb_pb2.ServerInfoResponse,
    status: Status | None,
    asked_at: float,
    logs: LogState | None,
) -> ServerInfo:
    if status and (status.version > messages.STATUS_VERSION or not status.declarations):
        raise ReplayError(
            f"{address} cannot be used: {declarations.mismatch(status.release or '0.1')}"
        )
    if status and status.HasField("journal") and not status.release:  # it misreads long entries
        raise ReplayError(f"{address} cannot be used: {declarations.mismatch('0.2')}")
    declared = declarations.read(status) if status else {}
    unusable = {name: each for name, each in declared.items() if isinstance(each, SpecError)}
    usable = {name: each for name, each in declared.items() if isinstance(each, Table)}
    tables = {
        table.name: decode_table(table, usable.get(table.name))
        for table in info.table_info
        if not table.name.startswith(RESERVED_PREFIX)
    }
    for name, own in logs.tables.items() if logs else ():
        if name in usable:
            tables[name] = with_counts(declared_table(name, usable[name]), own)
    tables = dict(sorted(tables.items()))
    entries = messages.insert_counts(info).get(messages.JOURNAL_TABLE)
    return ServerInfo(address, identity_of(info), tables, status, asked_at, unusable, entries, logs)
