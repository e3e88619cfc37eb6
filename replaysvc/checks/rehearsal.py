"""An adder that checks, builds and encodes its items as usual, but sends nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from replaysvc.adders.adder import Adder
from replaysvc.adders.destination import ServerTables
from replaysvc.adders.options import Options, Plan
from replaysvc.config.model import Table
from replaysvc.errors import ReplayError
from replaysvc.notifier import Notifier
from replaysvc.wire.held_weights import HeldWeights
from replaysvc.wire.inflight import EncodedBlock, InFlight
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.tables import TableInfo, declared_table


def rehearsal_adder(tables: Mapping[str, Table], strict: bool = True) -> Adder:
    """The tables must share one environment."""
    options = Options(strict=strict)
    plan = Plan(_Declarations(tables), dict.fromkeys(tables), options, 0, writer_class=_Discarder)
    return Adder(ServerTables(plan))


class _Declarations:
    """Stands in for the servers."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self.connections: list[Connection] = []
        self.timeout: float | None = None
        self.identities: set[int] = set()
        self.held_weights = HeldWeights()
        self._tables = tables

    def table(self, name: str) -> TableInfo:
        return declared_table(name, self._tables[name])


class _Discarder:
    """Stands in for the writer, and acknowledges each block as it comes."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.in_flight, self.progress = InFlight(), Notifier()
        self.failure: ReplayError | None = None
        self.maybe_lost, self.timer_at, self.is_limited = 0, math.inf, False
        self.log_state: tuple[int, Any] = (0, None)

    def send(self, block: EncodedBlock) -> None:
        self.in_flight.add(block)
        for _ in self.in_flight.unsent_requests():
            self.in_flight.acknowledge(key for keys in block.keys.values() for key in keys)

    def waiting_for(self, table: str) -> int:
        return 0

    def _do_nothing(self, *arguments: Any, **keywords: Any) -> None:
        pass

    request_sync = set_timer = cancel_timer = raise_failure = wait_until = close = _do_nothing
