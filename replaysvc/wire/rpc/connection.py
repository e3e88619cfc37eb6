"""What a client knows about one server, and its short calls to it."""

from __future__ import annotations

import dataclasses
import difflib
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from replaysvc.config.model import RESERVED_PREFIX, Table
from replaysvc.errors import ReplayError, SpecError
from replaysvc.wire import declarations
from replaysvc.wire.generated import reverb_pb2
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.rpc import control, retry, tls
from replaysvc.wire.rpc.channel import Channel, Tls, Unreachable
from replaysvc.wire.rpc.retry import Wait
from replaysvc.wire.tables import TableInfo, decode_table

_Result = TypeVar("_Result")
_CALL_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class ServerInfo:
    """A server at one moment."""

    address: str
    # Changes whenever the engine starts.
    identity: int
    tables: dict[str, TableInfo]
    # None from a stock Reverb server.
    status: Status | None
    # Why this client cannot use some of the tables.
    unusable: dict[str, SpecError]

    def table(self, name: str) -> TableInfo:
        if name in self.unusable:
            raise SpecError(*self.unusable[name].args)
        if name in self.tables:
            return self.tables[name]
        close = difflib.get_close_matches(str(name), self.tables, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"it has {sorted(self.tables)}"
        raise SpecError(f"the server at {self.address} has no table {name!r}: {hint}")


class Connection:
    """Connects on first use, and afresh after any failure. Safe to share between threads."""

    def __init__(self, address: str, tls: Tls | None = None) -> None:
        match = re.fullmatch(r"[^\s/]+:(\d{1,5})|(?:dns|unix):\S+", address)
        if not match or not 0 < int(match[1] or 1) < 65536:
            raise SpecError(f"the address {address!r} is not of the form 'host:port'")
        self.address = address
        self.tls = tls
        self.latest: ServerInfo | None = None
        self._lock = threading.Lock()
        self._channel: Channel | None = None

    def __reduce__(self) -> tuple[type[Connection], tuple[str, Tls | None]]:
        return Connection, (self.address, self.tls)

    def attempt(self, action: Callable[[Channel], _Result]) -> _Result:
        with self._lock:
            channel = self._channel = self._channel or Channel(self.address, self.tls)
        try:
            return action(channel)
        except KeyboardInterrupt:
            self._channel = None  # gRPC may have been interrupted while it held a lock
            raise
        except Unreachable as error:
            with self._lock:
                if self._channel is channel:
                    self._channel = None
            channel.close()
            if fault := self._tls_fault(error):
                # Waiting mends no first attempt, but in a run a certificate may be being renewed.
                raise (Unreachable if self.latest else ReplayError)(fault) from None
            raise

    def _tls_fault(self, error: Unreachable) -> str | None:
        if self.tls:
            suspect = str(error) != "no answer"
        else:  # a proxy hangs up on a client without TLS
            suspect = not self.latest and bool(re.search("Socket closed|reset by peer", str(error)))
        return tls.tls_fault(self.address, self.tls) if suspect else None

    def call(self, method: str, request: bytes) -> bytes:
        """One attempt at a call that is harmless to repeat."""
        return self.attempt(lambda channel: channel.call(method, request, _CALL_SECONDS))

    def fetch_info(self, timeout: float, *, fresh_status: bool = False) -> ServerInfo:
        """One attempt. The status is read once for each engine unless `fresh_status` is set."""
        return self.attempt(lambda channel: self.fetch_info_on(channel, timeout, fresh_status))

    def fetch_info_on(self, channel: Channel, timeout: float, fresh_status: bool) -> ServerInfo:
        info = reverb_pb2.ServerInfoResponse.FromString(channel.call("ServerInfo", b"", timeout))
        identity = info.tables_state_id.high << 64 | info.tables_state_id.low
        latest, status = self.latest, None
        if latest and latest.identity == identity and not fresh_status:
            status = latest.status
        elif any(table.name == control.STATUS_TABLE for table in info.table_info):
            status = Status.FromString(control.fetch(channel, control.STATUS_TABLE, timeout))
            if status.version > control.STATUS_VERSION:
                raise ReplayError(f"the server at {self.address} is too new: upgrade replaysvc")
        declared = declarations.read(status) if status else {}
        unusable = {name: each for name, each in declared.items() if isinstance(each, SpecError)}
        tables = {
            table.name: decode_table(
                table, each if isinstance(each := declared.get(table.name), Table) else None
            )
            for table in sorted(info.table_info, key=lambda table: table.name)
            if not table.name.startswith(RESERVED_PREFIX)
        }
        view = self.latest = ServerInfo(self.address, identity, tables, status, unusable)
        return view

    def close(self) -> None:
        """Frees the socket. A later call opens another."""
        with self._lock:
            channel, self._channel = self._channel, None
        if channel:
            channel.close()


def call_with_retries(attempt: Callable[[], _Result], wait: Wait) -> _Result:
    """Repeats an attempt until the server answers or the wait runs out."""
    while True:
        try:
            return attempt()
        except Unreachable as error:
            wait_reason = retry.unreachable(error)
        wait.check_deadline(wait_reason)
        time.sleep(retry.RETRY_SECONDS)
