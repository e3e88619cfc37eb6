"""The thread that draws an iterator's batches, and the queue in which they wait for the learner.

Only that thread talks to the servers, so Ctrl-C never falls between a request and its answer.
"""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from replaysvc import lifecycle
from replaysvc.datasets.samplers import BatchSampler
from replaysvc.errors import ReplayError, ReplayTimeout, log
from replaysvc.notifier import Notifier
from replaysvc.specs.samples import ReplaySample
from replaysvc.watching.readers import ReaderMeter
from replaysvc.wire.peers import peers_of
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.retry import POLL_SECONDS, Wait, WaitReason

if TYPE_CHECKING:
    from replaysvc.datasets.plan import TablePlan

_Converted = TypeVar("_Converted")

# By default, the thread keeps as many batches ready as the learner took in this time.
_PACE_SECONDS = 0.02


class Prefetcher:
    def __init__(self, plan: TablePlan) -> None:
        self.plan, self.batch_size = plan, plan.batch_size
        self._ready: collections.deque[ReplaySample | Exception] = collections.deque()
        self._taking = threading.RLock()
        self._taken_at: collections.deque[float] = collections.deque(maxlen=plan.read_ahead[1] + 1)
        tables, name = [part.table.name for part in plan.parts], plan.options.get("name")
        self._meter = ReaderMeter(plan.shards.connections, name, tables, self._progress)
        self._waiting_threads: set[int] = set()
        self._has_room, self._has_drawn = Notifier(), Notifier()
        self._sampler: BatchSampler | None = None
        # Tables that have lost items, and that the sampler has yet to forget.
        self._cleared: collections.deque[str] = collections.deque()
        # Called by `forget`, so that a consumer can also drop batches that it took and still holds.
        self.on_forget: Callable[[], None] = lambda: None
        self._has_started = self._is_drawing = self._is_closed = self._has_ended = False
        for part in plan.parts:
            peers_of(part.table.name).readers.add(self)
        lifecycle.shut_down_at_exit(self)
        threading.Thread(target=self._run, name="replaysvc-reader", daemon=True).start()

    @property
    def maybe_lost(self) -> int:
        return self._sampler.maybe_lost if self._sampler else 0

    @property
    def too_old(self) -> int:
        return self._sampler.too_old if self._sampler else 0

    @property
    def read_ahead(self) -> int:
        """How many batches are drawn before they are asked for, at the learner's present pace."""
        least, most = self.plan.read_ahead
        return max(least, min(most, len(self._taken_at))) if self._has_started else 0

    def take(self, convert: Callable[[ReplaySample], _Converted]) -> _Converted:
        """Waits for the next batch. If the call is interrupted, that batch stays the next one."""
        lifecycle.refuse_after_fork()
        for table, *_ in self.plan.parts:
            if table.is_rate_limited:
                peers_of(table.name).note_sampling(self)
        self._meter.ask(self.batch_size)
        result = None
        try:
            while result is None:
                if not self._ready or self._is_closed:
                    with self._meter.waits.timing():
                        self._wait()
                with self._taking:
                    if ready := self._ready:
                        result = ready[0]
                        del ready[0]
                        self._note_pace()
            self._has_room.notify()
            if not isinstance(result, Exception):
                converted = convert(result)
                self._meter.count(self.batch_size)
                return converted
        except BaseException as error:
            # A batch that could not be converted would fail again.
            if result is not None and not isinstance(error, ReplayError):
                with self._taking:
                    if not (ready and ready[0] is result):
                        ready.appendleft(result)
            raise
        raise result

    def peek(self) -> ReplaySample | None:
        """The next batch, if it is ready."""
        with self._taking:
            result = self._ready[0] if self._ready else None
        return None if isinstance(result, Exception) else result

    @property
    def identities(self) -> set[int]:
        return set() if self._is_closed else self.plan.shards.identities

    def forget(self, table: str) -> None:
        # Keep batches from a queue: their items had already left the table before it changed.
        tables = [part.table for part in self.plan.parts]
        if any(each.name == table and each.max_times_sampled for each in tables):
            return
        self._cleared.append(table)
        dropped, self._ready = self._ready, collections.deque()
        self.on_forget()
        self._has_room.notify()
        if dropped and self.plan.consumes:
            message = "clearing %r dropped %d batches of %s, with their items of a queue"
            log.warning(message, table, len(dropped), self.plan.label)

    def shut_down(self, timeout: float) -> None:
        if not lifecycle.is_forked():
            self._is_closed = True
            self._meter.shut_down(timeout)
            self._has_room.notify()
            self._has_drawn.notify()
            self._has_drawn.wait_for(lambda: self._has_ended, min(timeout, 1.0))

    @property
    def _wait_reason(self) -> WaitReason:
        return self._sampler.wait_reason if self._sampler else retry.NO_ANSWER_YET

    def _progress(self) -> tuple[WaitReason, int | None]:
        behind = [part.copy.steps_behind for part in self.plan.parts if part.copy]
        return self._wait_reason, sum(behind) if behind else None

    def _note_pace(self) -> None:
        # Waits are left out of the pace, or a learner that is starved would seem a slow one.
        self._taken_at.append(now := time.monotonic() - self._meter.waits.seconds)
        while self._taken_at[0] < now - _PACE_SECONDS:
            self._taken_at.popleft()

    def _wait(self) -> None:
        plan, thread = self.plan, threading.get_ident()
        wait = Wait(f"no batch from {plan.label}", plan.shards.timeout)
        try:
            self._waiting_threads.add(thread)
            while not self._can_stop_waiting():
                # The awaited items may still be unsent, in an adder of this process.
                if plan.is_rate_limited or self._wait_reason.healthy or not self._has_started:
                    for part in plan.parts:
                        for sender in peers_of(part.table.name).senders_to(self.identities):
                            sender.send_now()
                self._has_started = True
                self._has_room.notify()
                if not self._has_drawn.wait_for(self._can_stop_waiting, POLL_SECONDS):
                    wait.check_deadline(self._wait_reason)
        except ReplayTimeout:
            # Let a draw from a queue end, so that closing after a timeout loses nothing.
            self._waiting_threads.discard(thread)
            if plan.consumes and not self.read_ahead:
                self._has_drawn.wait_for(lambda: not self._is_drawing, 4 * POLL_SECONDS)
            if not self._ready:
                raise
        finally:
            self._waiting_threads.discard(thread)
        if self._is_closed:
            raise StopIteration

    def _can_stop_waiting(self) -> bool:
        return bool(self._ready) or self._is_closed

    def _room(self) -> int:
        # A caller stops waiting before it takes its batch, so the queue is read first.
        ready = len(self._ready)
        return max(self.read_ahead, len(self._waiting_threads)) - ready

    def _run(self) -> None:
        while not self._is_closed:
            if self._has_room.wait_for(lambda: self._is_closed or self._room() > 0, 60):
                self._is_drawing = True
                if not self._is_closed and (room := self._room()) > 0:
                    self._draw(room if self.read_ahead else 1)
                self._is_drawing = False
                self._has_drawn.notify()
        unused = self._sampler.close() if self._sampler else 0
        with self._taking:
            batches = sum(not isinstance(result, Exception) for result in self._ready)
            self._ready.clear()
        if (unused := unused + batches * self.batch_size) and self.plan.consumes:
            log.warning(
                "closing lost up to %d items already drawn from %s", unused, self.plan.label
            )
        if self.too_old:
            log.info("%s: max_policy_lag left out %d samples", self.plan.label, self.too_old)
        self._has_ended = True
        self._has_drawn.notify()

    def _draw(self, room: int) -> None:
        ready = self._ready  # read first, so that a concurrent `forget` discards this draw too
        try:
            self._sampler = self._sampler or self.plan.open_sampler()
            while self._cleared:
                self._sampler.forget(self._cleared[0])
                self._cleared.popleft()
            ready.extend(list(map(self.plan.finish, self._sampler.draw(self.batch_size, room))))
        except Exception as error:
            ready.append(error)
