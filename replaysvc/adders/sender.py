"""Holds finished items, sends them in blocks, and holds `add` back when too many are in flight."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from replaysvc import lifecycle
from replaysvc.adders.buffer import ENV_SHIFT, FIRST_PLACE, History
from replaysvc.adders.chunking import Packer
from replaysvc.adders.cutters import Cutter
from replaysvc.adders.options import Options, window_for
from replaysvc.adders.priorities import Prioritizer
from replaysvc.errors import ReplayError, ReplayTimeout
from replaysvc.lifecycle import is_forked, refuse_after_fork
from replaysvc.trajectories.windows import Ints
from replaysvc.wire import local
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.tables import TableInfo
from replaysvc.wire.writer import Writer

_BUSY_SECONDS = 0.5
_GRACE_SECONDS = 0.005
_STEP_NOT_TAKEN = ". This step was not recorded: repeat the call, or reset() the adder."


@dataclasses.dataclass(frozen=True)
class Feed:
    """One table that an adder writes to."""

    table: TableInfo
    cutter: Cutter
    prioritizer: Prioritizer


class Outbox:
    """Its owner holds `lock` around each change to the history, and around calls marked so."""

    def __init__(
        self,
        history: History,
        feeds: list[Feed],
        options: Options,
        timeout: float | None,
        make_writer: Callable[[Callable[[], None]], Writer],
    ) -> None:
        self.lock = threading.Lock()
        self.feeds = feeds
        self.tables = frozenset(feed.table.name for feed in feeds)
        # The places of rows that finished items not yet sent, and how many items that is.
        self.arrivals = array.array("q")
        self.unsent = 0
        # For each environment: the place of its newest row, and of the first since a reset.
        self.newest = (np.arange(history.num_envs, dtype=np.int64) << ENV_SHIFT) + FIRST_PLACE - 1
        self.run_starts = self.newest + 1
        self.sent = self.dropped = 0
        self.seconds_waiting = self._sent_at = 0.0
        # How many items had been acknowledged when the last one was dropped.
        self._stalled_at = -1
        self.is_closed = False
        self.window = window_for(options, [(f.table, f.cutter) for f in feeds], history.num_envs)
        self.is_eager = any(feed.prioritizer.is_eager for feed in feeds)
        self._options, self._timeout = options, timeout
        self._packer = Packer(
            history, {f.table.name: f.cutter for f in feeds}, options.delta_encoded
        )
        self._late_error: Exception | None = None
        self.writer = make_writer(self.hurry)
        self._ledger = self.writer.in_flight
        local.register(self)
        lifecycle.shut_down_at_exit(self)

    def admit(self) -> bool:
        """Locked. Waits for room for a step's items, or returns False if they are to be dropped."""
        if self._late_error or self.writer.failure:
            self._raise_errors()
        if self._has_room():
            return True
        if self._options.when_full == "drop":
            return self._gets_room_in_time()
        # The rest of a burst's answers are near, and make room for a whole block.
        if self.window.burst_seconds and self._awaits_room(self.window.burst_seconds):
            return True
        self.send()
        self._wait_until(self._has_room, self._timeout, _STEP_NOT_TAKEN)
        return True

    def prioritize(self, arrivals: Ints) -> None:
        """Locked. Runs the functions of single items. If one fails, nothing has changed."""
        eager = [feed for feed in self.feeds if feed.prioritizer.is_eager]
        results = [f.prioritizer.of_each(f.cutter.cut(arrivals, self.run_starts)) for f in eager]
        for feed, priorities in zip(eager, results, strict=True):
            feed.prioritizer.earlier += priorities

    def note_items(self, count: int) -> None:
        """Locked. Counts the items of the places just put in `arrivals`."""
        self.unsent += count
        most, block_items, burst = self.window
        if (
            self.unsent >= block_items
            or (burst and time.monotonic() > self._sent_at + burst)
            or (count > 1 and self.unsent + len(self._ledger.unacknowledged) > most)
        ):
            self.send()
            self._honour_explicit_limit()
        elif self.unsent == count:
            # A little early, so that the block has left by the time promised.
            self.writer.set_alarm((burst or self._options.max_delay) * 0.9)

    def note_dropped(self, count: int) -> None:
        if not self.dropped:
            log.warning("the server is behind, so items are being dropped; see adder.stats()")
        self.dropped += count

    def send(self) -> None:
        """Locked. Hands every finished item to the writer."""
        if not self.unsent:
            return
        arrivals, cuts = np.array(self.arrivals, np.int64), {}
        for feed in self.feeds:
            cut = feed.cutter.cut(arrivals, self.run_starts)
            if not len(cut.start):
                continue
            try:
                priorities = feed.prioritizer.of_block(cut)
            except Exception as error:
                name = feed.table.name
                log.error("items for %r get the largest priority instead: %s", name, error)
                self._late_error, priorities = error, feed.prioritizer.largest(len(cut.start))
            cuts[feed.table.name] = cut, priorities
        self.writer.send(self._packer.pack(cuts, self.newest))
        self._sent_at = time.monotonic()
        self.sent, self.unsent, self.arrivals = self.sent + self.unsent, 0, array.array("q")
        for feed in self.feeds:
            feed.prioritizer.earlier = []

    def flush(self, timeout: float | None) -> None:
        refuse_after_fork()
        self._send_unless_busy(_BUSY_SECONDS)
        timeout = self._timeout if timeout is None else timeout
        self._wait_until(self._is_drained, timeout, "")
        self._raise_late_error()

    def close(self) -> None:
        """Stops at once, and reports what is thereby lost."""
        self.is_closed = True
        self.writer.close()
        if lost := self.unsent + len(self._ledger.unacknowledged):
            self.dropped += lost
            names = sorted(self.tables)
            log.error("an adder for %s ended with %d items that the server never took", names, lost)

    def shut_down(self, timeout: float) -> None:
        if self.is_closed or is_forked():
            return
        try:
            self._send_unless_busy(min(timeout, _BUSY_SECONDS))
            self._wait_until(self._is_drained, timeout, "")
        except ReplayError as error:
            log.error("the last flush failed: %s", error)
        finally:
            self.close()

    def hurry(self) -> None:
        if not self._send_unless_busy(0.01):
            self.writer.set_alarm(0.01)

    def items_bound_for(self, table: str) -> int:
        if self.is_closed or table not in self.tables:
            return 0
        return self.unsent + self.writer.waiting_for(table)

    def _send_unless_busy(self, seconds: float) -> bool:
        """An `add` that holds the lock for long is waiting for room, and has sent everything."""
        if not self.lock.acquire(timeout=seconds):
            return False
        try:
            self.send()
        finally:
            self.lock.release()
        return True

    def _is_drained(self) -> bool:
        return not self.unsent and not self._ledger.unacknowledged

    def _has_room(self) -> bool:
        in_flight = self._ledger
        return (
            self.unsent + len(in_flight.unacknowledged) < (self.window.items or 1)
            and in_flight.unacknowledged_bytes < self._options.max_in_flight_bytes
        )

    def _awaits_room(self, seconds: float) -> bool:
        with self._timing_the_wait():
            return self.writer.wait_briefly(self._has_room, seconds)

    def _gets_room_in_time(self) -> bool:
        """A server that keeps up seems behind when a busy actor keeps the GIL from its answers."""
        self.send()
        acknowledged = self._ledger.acknowledged
        if acknowledged != self._stalled_at and self._awaits_room(_GRACE_SECONDS):
            return True
        self._stalled_at = acknowledged
        return False

    def _honour_explicit_limit(self) -> None:
        """One step can finish several items, and so overshoot the limit."""
        limit, unacknowledged = self._options.max_in_flight_items, self._ledger.unacknowledged
        if limit is not None and len(unacknowledged) > limit and self._options.when_full == "wait":
            try:
                self._wait_until(lambda: len(unacknowledged) <= limit, self._timeout, "")
            except ReplayTimeout as error:
                # The step is recorded, so this call succeeds. The next one finds no room.
                log.warning("%s", error)

    def _wait_until(self, is_done: Callable[[], bool], timeout: float | None, advice: str) -> None:
        with self._timing_the_wait():
            self.writer.wait_until(is_done, timeout, advice)

    @contextlib.contextmanager
    def _timing_the_wait(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds_waiting += time.monotonic() - started

    def _raise_errors(self) -> None:
        self._raise_late_error()
        self.writer.raise_failure()

    def _raise_late_error(self) -> None:
        error, self._late_error = self._late_error, None
        if error:
            raise error
