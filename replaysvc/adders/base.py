"""What single and vector adders share: a lazy start, the commit of a step, flushing and closing."""

from __future__ import annotations

import copy
import dataclasses
import threading
import weakref
from types import TracebackType
from typing import Any, NoReturn

import numpy as np
from typing_extensions import Self

from replaysvc import lifecycle
from replaysvc.adders import reports, tables
from replaysvc.adders.options import Plan
from replaysvc.adders.origins import Origin
from replaysvc.adders.priorities import Priority, require_priority
from replaysvc.adders.recording import Recording
from replaysvc.adders.ring import Ring
from replaysvc.adders.sender import Sender
from replaysvc.config.items import Row
from replaysvc.config.limits import MAX_INT32
from replaysvc.config.model import Kind
from replaysvc.errors import ReplayError, ReplayTimeout, SpecError
from replaysvc.specs.arguments import checks_keywords, require_count

# The attributes that belong to one process, and are left out of a pickle.
_RUNNING = ("_in_use", "_targets", "_recording", "_held")


@dataclasses.dataclass(frozen=True)
class AdderStats:
    """An adder's counts since it was made. An item of a step table is a segment.

    Attributes:
        steps: Steps recorded.
        items_sent: Items handed to the connection.
        items_acknowledged: Items that the server has taken.
        items_dropped: For lack of room with `when_full="drop"`, or because the adder ended first.
        items_resent: Sent again after a broken connection. From a queue they may come twice.
        items_maybe_lost: An upper bound on acknowledged items that a crash of the server lost.
        episodes_abandoned: Cut off by `reset`, `close` or `max_length`, and their tails dropped.
        episodes_too_short: Shorter than one window, under `end_of_episode: write`.
        seconds_waiting: Time that `add` and `flush` spent waiting for the server.
    """

    steps: int = 0
    items_sent: int = 0
    items_acknowledged: int = 0
    items_dropped: int = 0
    items_resent: int = 0
    items_maybe_lost: int = 0
    episodes_abandoned: int = 0
    episodes_too_short: int = 0
    seconds_waiting: float = 0.0


class BaseAdder:
    def __init__(self, plan: Plan, kind: Kind | None, batch: tuple[int, ...] = ()) -> None:
        for table, priority in plan.priorities.items():
            require_priority(priority, table)
        self._plan, self._kind, self._batch, self._is_closed = plan, kind, batch, False
        self.__setstate__({})

    @property
    def policy_version(self) -> int:
        """What a table with an `origin` stores with each step.

        It is the version that this thread last fetched or published, until a number is assigned.
        Assigning None makes it follow the weights again.
        """
        return self._origin.version

    @policy_version.setter
    def policy_version(self, version: int | None) -> None:
        if version is not None:
            require_count(version, "policy_version", least=0)
            if version > MAX_INT32:
                raise SpecError(f"policy_version is {version}, and the limit is {MAX_INT32:,}")
        self._origin.fixed_version = None if version is None else int(version)

    @checks_keywords()
    def flush(self, timeout: float | None = None) -> None:
        """Returns once the server holds every item that was complete at the call.

        Args:
            timeout: Seconds until `ReplayTimeout`. By default, the client's timeout.
        """
        if self._recording and not self._recording.sender.is_closed:
            self._recording.sender.flush(timeout)

    @checks_keywords()
    def close(self, timeout: float | None = None) -> None:
        """Flushes and stops. After a `ReplayTimeout` the adder is still open, with nothing lost.

        Args:
            timeout: As for `flush`.
        """
        if self._recording and not lifecycle.is_forked():
            self._recording.close(timeout)
            reports.send_soon()
        self._is_closed = True

    def stats(self) -> AdderStats:
        """The counts so far. Any thread may ask."""
        recording = self._recording
        if recording is None:
            return AdderStats()
        cursor, sender = recording.buffer.cursor, recording.sender
        return AdderStats(
            steps=cursor.steps,
            items_sent=sender.blocks.progress.job.block.total_items,
            items_acknowledged=sender.writer.in_flight.acknowledged,
            items_dropped=sender.dropped,
            items_resent=sender.writer.in_flight.resent,
            items_maybe_lost=sender.writer.maybe_lost,
            episodes_abandoned=recording.abandoned_episodes,
            episodes_too_short=recording.short_episodes,
            seconds_waiting=sender.seconds_waiting,
        )

    @checks_keywords()
    def add_priority_table(self, table_name: str, priority_fn: Priority) -> None:
        """Also writes every item to another table, at this priority. Call it before any step."""
        if self._targets:
            raise SpecError("add_priority_table must be called before the first step")
        if table_name in self._plan.priorities:
            raise SpecError(f"this adder already writes to {table_name!r}")
        require_priority(priority_fn, table_name)
        priorities = {**self._plan.priorities, table_name: priority_fn}
        self._plan = self._plan._replace(priorities=priorities)

    def __enter__(self) -> Self:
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
        if self._recording:
            is_urgent = isinstance(error, KeyboardInterrupt | ReplayTimeout)
            self._recording.sender.shut_down(1.0 if is_urgent else self._last_flush_seconds)
            reports.send_soon()

    def __getstate__(self) -> dict[str, Any]:
        if self._recording or self._held:
            raise ReplayError("an adder pickles only before its first step: ship a new one")
        return {name: value for name, value in vars(self).items() if name not in _RUNNING}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Release 0.1 pickled no origin.
        self._origin: Origin = state.get("_origin") or Origin(
            self._plan.shards, self._plan.options.name
        )
        # Held in `add`, `add_first` and `reset`. A second thread is refused, and does not wait.
        self._in_use = threading.Lock()
        self._targets: list[tables.Target] = []
        self._recording: Recording | None = None
        # Where no table is declared, the first observation and its spec wait for the first step.
        self._held: tuple[Any, Any] | None = None

    @property
    def _last_flush_seconds(self) -> float:
        return self._plan.shards.timeout or lifecycle.EXIT_SECONDS

    def _require_usable(self) -> None:
        lifecycle.refuse_after_fork()
        if self._is_closed or (self._recording and self._recording.sender.is_closed):
            raise ReplayError("this adder is closed")
        if self._in_use.locked():
            self._refuse_second_thread()

    def _refuse_second_thread(self) -> NoReturn:
        raise ReplayError(
            "another call is adding to this adder, and their episodes would be mixed up: give "
            "each thread an adder of its own"
        )

    def _start_if_declared(self, observation: Any) -> Recording | None:
        """Starts recording if the tables say what a row is, and else holds the observation."""
        if not self._targets:
            found = map(self._plan.shards.table, self._plan.priorities)
            self._targets = [tables.target_for(table, self._kind) for table in found]
        self._origin.weights = tables.origin_of(self._targets)
        if row := tables.declared_row(self._targets):
            return self._start(row)
        spec = tables.observation_spec(self._targets, observation)
        self._try_storing(Row(spec, (), (), (), ()), Row(observation, (), (), (), ()))
        self._held = spec, copy.deepcopy(observation)
        return None

    def _try_storing(self, spec: Row, values: Row) -> None:
        """Raises for values that would be refused, so that those never decide the spec."""
        ring = Ring(spec, (), self._plan.options.strict)
        for store, value in zip(ring.store, values, strict=True):
            store(value, np.intp(0))

    def _start(self, row: Row) -> Recording:
        recording = Recording(self._plan, self._targets, row, self._batch)
        finalizer = weakref.finalize(self, _shut_down, recording.sender, self._last_flush_seconds)
        finalizer.atexit = False  # `lifecycle` does that, with one deadline for all adders
        self._recording = recording
        reports.watch(self._plan, self._origin, recording)
        return recording


def _shut_down(sender: Sender, timeout: float) -> None:
    # The garbage collector may run on the very thread that must read the acknowledgements.
    if threading.current_thread().daemon:
        threading.Thread(target=sender.shut_down, args=(timeout,), daemon=True).start()
    else:
        sender.shut_down(timeout)


def keep_given_origins(adder: BaseAdder) -> None:
    """For an import, whose steps were made by others."""
    adder._origin.is_given = True
