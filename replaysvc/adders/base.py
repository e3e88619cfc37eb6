"""An adder's life: lazy start, flushing, closing and counts."""

from __future__ import annotations

import copy
import dataclasses
import threading
import weakref
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from replaysvc import lifecycle
from replaysvc.adders import tables as targeting
from replaysvc.adders.buffer import History, Row
from replaysvc.adders.priorities import Priority, require_priority
from replaysvc.adders.recorder import Plan, Recorder
from replaysvc.adders.sender import Outbox
from replaysvc.adders.tables import Target
from replaysvc.config.model import Kind
from replaysvc.errors import ReplayError, ReplayTimeout, SpecError
from replaysvc.lifecycle import is_forked

_Self = TypeVar("_Self", bound="BaseAdder")


@dataclasses.dataclass(frozen=True)
class AdderStats:
    steps: int = 0
    items_sent: int = 0
    items_acknowledged: int = 0
    # For lack of room with when_full="drop", or because the adder ended first.
    items_dropped: int = 0
    # Sent again after a broken connection. Where sampling consumes items, they may come twice.
    items_resent: int = 0
    # An upper bound on acknowledged items that a crash of the server lost.
    items_maybe_lost: int = 0
    # Cut off by reset(), close() or max_length. Their unfinished tails were dropped.
    episodes_abandoned: int = 0
    # Shorter than one window, under end_of_episode: write.
    episodes_too_short: int = 0
    seconds_waiting: float = 0.0


class BaseAdder:
    def __init__(self, plan: Plan, kind: Kind | None, batch: tuple[int, ...] = ()) -> None:
        for table, priority in plan.priorities.items():
            require_priority(priority, table)
        self._plan, self._kind, self._batch = plan, kind, batch
        self._targets: list[Target] = []
        self._recorder: Recorder | None = None
        # Where no table is declared, the first observation waits here for the rest of its row.
        self._held: tuple[Any, Any] | None = None
        self._is_closed = False

    def flush(self, timeout: float | None = None) -> None:
        """Returns once the server holds every finished item."""
        if self._recorder and not self._is_closed:
            self._recorder.outbox.flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flushes and stops. After a ReplayTimeout the adder is still open, with nothing lost."""
        if self._recorder and not self._is_closed and not is_forked():
            self.flush(timeout)
            self._abandon_all(warn=False)
            self._recorder.outbox.close()
        self._is_closed = True

    def stats(self) -> AdderStats:
        recorder = self._recorder
        if recorder is None:
            return AdderStats()
        outbox, writer = recorder.outbox, recorder.outbox.writer
        return AdderStats(
            steps=recorder.steps,
            items_sent=outbox.sent,
            items_acknowledged=writer.in_flight.acknowledged,
            items_dropped=outbox.dropped,
            items_resent=writer.in_flight.resent,
            items_maybe_lost=writer.maybe_lost,
            episodes_abandoned=recorder.abandoned_episodes,
            episodes_too_short=recorder.short_episodes,
            seconds_waiting=outbox.seconds_waiting,
        )

    def add_priority_table(self, table_name: str, priority_fn: Priority) -> None:
        """Also writes every item to another table. Call it before the first step."""
        if self._targets:
            raise SpecError("add_priority_table must be called before the first step")
        if table_name in self._plan.priorities:
            raise SpecError(f"this adder already writes to {table_name!r}")
        require_priority(priority_fn, table_name)
        priorities = {**self._plan.priorities, table_name: priority_fn}
        self._plan = self._plan._replace(priorities=priorities)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
            return
        # The error must come through, and soon if the user or a timeout has asked for an end.
        self._is_closed = True
        if self._recorder:
            is_urgent = isinstance(error, KeyboardInterrupt | ReplayTimeout)
            self._recorder.outbox.shut_down(1.0 if is_urgent else self._parting_seconds)

    def __getstate__(self) -> dict[str, Any]:
        if self._recorder or self._held:
            raise ReplayError("an adder pickles only before its first step: ship a new one")
        return {**self.__dict__, "_targets": []}

    @property
    def _parting_seconds(self) -> float:
        return self._plan.shards.timeout or lifecycle.EXIT_SECONDS

    def _abandon_all(self, warn: bool) -> None:
        raise NotImplementedError

    def _require_open(self) -> None:
        if self._is_closed:
            raise ReplayError("this adder is closed")

    def _start_if_declared(self, observation: Any) -> Recorder | None:
        """Starts recording if the tables say what a row is, and else holds the observation."""
        if not self._targets:
            tables = map(self._plan.shards.table, self._plan.priorities)
            self._targets = [targeting.target_for(table, self._kind) for table in tables]
        if row := targeting.declared_row(self._targets):
            return self._adopt(Recorder(self._plan, self._targets, row, self._batch))
        spec = targeting.observation_spec(self._targets, observation, bool(self._batch))
        self._try_storing(Row(spec, (), (), (), ()), Row(observation, (), (), (), ()))
        self._held = spec, copy.deepcopy(observation)
        return None

    def _start_from_step(self, step: Row) -> tuple[Recorder, Any]:
        """Starts recording if the first step fits the tables. Returns the held observation too."""
        assert self._held is not None
        spec, observation = self._held
        row = targeting.inferred_row(self._targets, spec, step, bool(self._batch))
        self._try_storing(row, step)
        recorder = self._adopt(Recorder(self._plan, self._targets, row, self._batch))
        self._held = None
        return recorder, observation

    def _try_storing(self, spec: Row, values: Row) -> None:
        """A step that will be refused must not fix the spec."""
        stores = History(spec, 1).stores(self._batch, self._plan.options.strict)
        for store, value in zip(stores, values, strict=True):
            store(value, np.zeros(self._batch, int))

    def _adopt(self, recorder: Recorder) -> Recorder:
        self._recorder = recorder
        finalizer = weakref.finalize(self, _part, recorder.outbox, self._parting_seconds)
        finalizer.atexit = False  # `exits` does that, with one deadline for all adders
        return recorder


def _part(outbox: Outbox, timeout: float) -> None:
    # The garbage collector may run on the very thread that must read the acknowledgements.
    if threading.current_thread().daemon:
        threading.Thread(target=outbox.shut_down, args=(timeout,), daemon=True).start()
    else:
        outbox.shut_down(timeout)
