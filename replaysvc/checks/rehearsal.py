"""An adder that checks, cuts and encodes as usual, but sends nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from replaysvc.adders.adder import Adder
from replaysvc.adders.options import Options
from replaysvc.adders.recorder import Plan
from replaysvc.config.model import Table
from replaysvc.wire.inflight import Block, InFlight
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo
from replaysvc.wire.writer import Writer


def rehearsal_adder(tables: Mapping[str, Table], strict: bool = True) -> Adder:
    """The tables must share one environment."""
    options = Options(strict=strict)
    plan = Plan(_Declarations(tables), dict.fromkeys(tables), options, 0, writer_class=_Discarder)
    return Adder(plan, None)


class _Declarations(Shards):
    def __init__(self, tables: Mapping[str, Table]) -> None:
        self.connections, self.timeout = [], None
        self._tables = tables

    def table(self, name: str) -> TableInfo:
        table = self._tables[name]
        return TableInfo(
            name=name,
            size=0,
            max_size=table.max_size,
            inserts=0,
            samples=0,
            episodes=0,
            sampler=table.effective_sampler,
            remover=table.remover,
            max_times_sampled=table.effective_max_times_sampled,
            limiter=table.limiter,
            declaration=table,
            _signature=None,
        )


class _Discarder(Writer):
    def __init__(self, *_: Any) -> None:
        self.in_flight, self.view, self.failure, self.maybe_lost = InFlight(), None, None, 0

    def send(self, block: Block) -> None:
        self.in_flight.acknowledged += sum(map(len, block.keys.values()))

    def set_alarm(self, seconds: float) -> None:
        pass

    def wait_until(self, is_done: Callable[[], bool], timeout: float | None, advice: str) -> None:
        pass

    def waiting_for(self, table: str) -> int:
        return 0

    def close(self) -> None:
        pass
