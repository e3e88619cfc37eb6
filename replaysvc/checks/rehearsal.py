"""An adder that checks, builds and encodes its items as usual, but sends nothing."""

from __future__ import annotations

from collections.abc import Mapping

from replaysvc.adders.adder import Adder
from replaysvc.adders.destination import ServerDestination
from replaysvc.adders.options import Options, WritePlan
from replaysvc.config.model import Table
from replaysvc.wire.held_weights import HeldWeights
from replaysvc.wire.inflight import EncodedBlock
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo, declared_table
from replaysvc.wire.writer import Writer


def rehearsal_adder(tables: Mapping[str, Table], strict: bool = True) -> Adder:
    """An adder for tables that share one environment. It needs no server."""
    options = Options(strict=strict)
    plan = WritePlan(
        _Declarations(tables), dict.fromkeys(tables), options, 0, writer_class=_Discarder
    )
    return Adder(ServerDestination(plan))


class _Declarations(Shards):
    """Has no servers, and answers from the declarations."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self.connections, self.name, self.timeout = [], "no server", None
        self.held_weights = HeldWeights()
        self._tables = tables

    def table(self, name: str) -> TableInfo:
        return declared_table(name, self._tables[name])


class _Discarder(Writer):
    """Never connects, and acknowledges each block as it comes."""

    def send(self, block: EncodedBlock) -> None:
        self.in_flight.add(block)
        for _ in self.in_flight.unsent_requests():
            self.in_flight.acknowledge(key for keys in block.keys.values() for key in keys)

    def _run(self) -> None:
        pass
