"""What the senders to item tables and to step tables share: a writer, waiting, and closing."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable

from replaysvc import lifecycle
from replaysvc.adders.options import WritePlan
from replaysvc.adders.recording import AdderStats, Recording, step_writer
from replaysvc.config.items import Row
from replaysvc.errors import ReplayError, log
from replaysvc.steps.block import Layout, random_first_number
from replaysvc.watching import reports
from replaysvc.watching.meters import Waits
from replaysvc.wire.peers import peers_of
from replaysvc.wire.rpc.retry import WaitReason
from replaysvc.wire.tables import TableInfo

STEP_NOT_TAKEN = ". This step was not recorded: repeat the call, or reset() the adder."
# With `when_full="drop"`, wait this long first: an acknowledgement may be about to make room.
GRACE_SECONDS = 0.005


class Sender(Recording):
    """Implements `wire.peers.Sender`. A subclass calls `_register` at the end of `__init__`."""

    # "items" or "steps", for log messages.
    unit: str

    def __init__(
        self, plan: WritePlan, tables: list[TableInfo], row: Row, batch: tuple[int, ...], mode: str
    ) -> None:
        self._names = [table.name for table in tables]
        writer = step_writer(Layout(row), batch, mode, plan.options.strict)
        super().__init__(writer, f"table {', '.join(map(repr, self._names))}: ")
        self.id, self.thread = random_first_number(), threading.get_ident()
        self._tables, self._options, self._shards = tables, plan.options, plan.shards
        self._waits, self._has_stopped = Waits(), False
        # Priority "max" needs the server's status, which has the largest priority learners set.
        wants_status = any(plan.priorities[x.name] == "max" for x in tables if not x.has_steps)
        self._wire = plan.writer_class(
            plan.shards, tables, plan.shard, self.send, wants_status, writer_id=self.id
        )

    @property
    def identities(self) -> set[int]:
        return set() if self._has_stopped else self._shards.identities

    @property
    def steps(self) -> int:
        return int(self.writer.ticks[-1].steps)

    @abc.abstractmethod
    def send(self) -> None:
        """Hands all that is complete to the writer. Any thread may call it, and none waits."""

    @abc.abstractmethod
    def send_now(self) -> None: ...

    @abc.abstractmethod
    def on_the_way(self, table: str) -> int: ...

    @abc.abstractmethod
    def deliver(self, timeout: float | None) -> None: ...

    def close(self, timeout: float | None) -> None:
        if lifecycle.is_forked():
            return
        if not self.is_closed:
            try:
                self.is_closed = True  # first, so that no other thread adds behind the flush
                self._flush_to_close(timeout)
            except BaseException:
                self.is_closed = False
                raise
        self._stop()

    def shut_down(self, timeout: float) -> None:
        if self._has_stopped or lifecycle.is_forked():
            return
        self.is_closed = True
        try:
            self._flush_to_shut_down(timeout)
        except Exception as error:  # a priority function may raise anything
            log.error("the last flush failed: %s", error)
        finally:
            self._stop()

    def stats(self) -> AdderStats:
        """Subclasses add what only they count."""
        return AdderStats(
            steps=self.steps,
            items_acknowledged=self._wire.in_flight.delivered,
            items_resent=self._wire.in_flight.resent,
            items_maybe_lost=self._wire.maybe_lost,
            seconds_waiting=self._waits.seconds,
        )

    @abc.abstractmethod
    def _flush_to_close(self, timeout: float | None) -> None: ...

    @abc.abstractmethod
    def _flush_to_shut_down(self, timeout: float) -> None: ...

    @abc.abstractmethod
    def _has_room(self) -> bool: ...

    @abc.abstractmethod
    def _unacknowledged(self) -> int: ...

    @abc.abstractmethod
    def _wait_reason(self) -> WaitReason | None:
        """A reason for waiting that only this sender knows, and `wire.Writer` does not."""

    def _register(self) -> None:
        for name in self._names:
            peers_of(name).senders.add(self)
        lifecycle.shut_down_at_exit(self)

    def _require_open(self) -> None:
        if self.is_closed:
            raise ReplayError("this adder is closed")

    def _start_timer(self, seconds: float) -> None:
        """Has `send` called a little early, so that the block has left by the time promised."""
        self.thread = threading.get_ident()
        self._wire.set_timer(seconds * 0.9)

    def _wait_for(
        self, condition: Callable[[], bool], timeout: float | None, advice: str = ""
    ) -> None:
        """A timeout of None is the client's."""
        if not condition():
            timeout = self._shards.timeout if timeout is None else timeout
            with self._waits.timing():
                self._wire.wait_until(condition, timeout, advice, self._wait_reason)

    def _gets_room_within(self, seconds: float) -> bool:
        with self._waits.timing():
            return self._wire.progress.wait_for(self._has_room, seconds)

    def _warn_of_dropping(self) -> None:
        log.warning("the server is behind, so %s are being dropped; see adder.stats()", self.unit)

    def _lost(self) -> int:
        return self._unacknowledged() if self._has_stopped else 0

    def _stop(self) -> None:
        """Stops at once, and reports what is thereby lost."""
        self.is_closed = True
        self._wire.close()
        if not self._has_stopped and (lost := self._unacknowledged()):
            problem = f"ended with {lost} {self.unit} that the server never took"
            log.error("an adder for %s %s", self._names, problem)
        self._has_stopped = True
        reports.send_soon()
