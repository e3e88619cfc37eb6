"""Records for step tables: sends a writer's blocks to their logs, and keeps to their ratios."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from replaysvc import lifecycle
from replaysvc.adders.options import Plan
from replaysvc.adders.recording import STEP_NOT_TAKEN, AdderStats, StepRecording
from replaysvc.adders.watching.activity import Activity, BlockEpisodes, EpisodeTotals
from replaysvc.columns.jpeg import encoding_once
from replaysvc.config.items import Row
from replaysvc.errors import ReplayError, SpecError, log
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest
from replaysvc.steps import encoding
from replaysvc.steps.block import Layout, random_first_number
from replaysvc.steps.log import Header, Kind
from replaysvc.steps.writer import Events, Tick
from replaysvc.watching import reports
from replaysvc.watching.meters import Waits
from replaysvc.wire import step_log
from replaysvc.wire.generated.steps_pb2 import LogCounts
from replaysvc.wire.inflight import NO_BLOCK, EncodedBlock
from replaysvc.wire.peers import peers_of, process_id
from replaysvc.wire.rpc.retry import WaitReason, why_no_inserts
from replaysvc.wire.tables import TableInfo, with_counts

# Under a ratio, a writer adds this many steps at most before it asks again, or if that is more, a
# sixteenth of the slack. Writers that start together do not know of each other yet.
_RATIO_STEPS, _SLACK_PARTS = 256, 16
# Before dropping, wait this long for the server's answer.
_GRACE_SECONDS = 0.005


class StepSender(StepRecording):
    """Implements `Recording`, and `wire.peers.Sender`."""

    def __init__(
        self, plan: Plan, tables: list[TableInfo], row: Row, batch: tuple[int, ...], mode: str
    ) -> None:
        super().__init__(Layout(row), batch, mode, plan.options.strict)
        self.id, self.thread = random_first_number(), threading.get_ident()
        self.is_closed = self._has_stopped = self._has_passed_ratio = False
        self._tables, self._options, self._shards = tables, plan.options, plan.shards
        self._names = [table.name for table in tables]
        self._label = f"table {', '.join(map(repr, self._names))}"
        self._episodes = BlockEpisodes(EpisodeTotals(), np.zeros((self.writer.num_envs, 2)))
        self._waits, self._rewards = Waits(), nests.leaves(row.numbered().reward)
        self._dropped = 0
        # `commit` takes steps up to this count with no look at the server.
        self._allowed: float = 0
        # The newest block, and what completes it, so that an interrupted `send` can be finished.
        self._newest: tuple[EncodedBlock, Callable[[], None]] = (NO_BLOCK, lambda: None)
        self._lock = threading.RLock()  # reentrant, since a signal handler may close the adder
        self._out = plan.writer_class(plan.shards, tables, plan.shard, self.send, writer_id=self.id)
        for name in self._names:
            peers_of(name).senders.add(self)
        lifecycle.shut_down_at_exit(self)

    @property
    def identities(self) -> set[int]:
        return set() if self._has_stopped else self._shards.identities

    @property
    def steps(self) -> int:
        return int(self.writer.ticks[-1].steps)

    def begin(self, observation: Nest, chosen: Any) -> None:
        self.commit(self.checked(self.writer.first, observation, chosen))

    def add(self, values: tuple[Any, ...], is_last: bool) -> None:
        self.commit(self.checked(self.writer.step, values, is_last))

    def add_vector(
        self, values: tuple[Any, ...], flags: tuple[Any, Any], info: Any, mask: Any
    ) -> None:
        self.commit(self.checked(self.writer.step, values, flags, info, mask))

    def checked(self, make: Callable[..., Tick], *arguments: Any) -> Tick:
        try:
            return make(*arguments)
        except SpecError as error:
            raise SpecError(f"{self._label}: {error}") from None

    def commit(self, tick: Tick) -> None:
        if tick[5] > self._allowed or self.writer.is_full():
            tick = self.admitted(tick)
        self.append(tick)

    def append(self, tick: Tick) -> None:
        self.writer.ticks.append(tick)
        if self.is_closed:  # by another thread, whose last flush may have missed this step
            raise ReplayError("this adder is closed")
        if self._out.timer_at == math.inf:
            self.thread = threading.get_ident()
            # A little early, so that the block has left by the time promised.
            self._out.set_timer(self._options.max_delay * 0.9)
        if self._options.max_in_flight_items == 0 and self._options.when_full == "wait":
            self._flush_quietly()

    def admitted(self, tick: Tick) -> Tick:
        """Waits for room for a call's steps. Gives a tick without them if they are dropped."""
        self._out.raise_failure()
        steps = self.writer.ticks[-1].steps
        if self.writer.is_full():
            self.send()
        if tick.steps == steps or self._has_room():
            return tick
        self.send()
        if self._options.when_full == "wait":
            with self._waits.timing():
                self._out.wait_until(
                    self._has_room, self._shards.timeout, STEP_NOT_TAKEN, self._why
                )
            return tick
        self._out.request_sync()
        with self._waits.timing():
            if self._out.progress.wait_for(self._has_room, _GRACE_SECONDS * (self._allowed >= 0)):
                return tick
        if not self._dropped:
            log.warning("the server is behind, so steps are being dropped; see adder.stats()")
        self._dropped, self._allowed = self._dropped + tick.steps - steps, -1
        # No transition may span a step that is missing.
        return tick._replace(step=None, events=Events(is_cut=True), steps=steps)

    def send(self, is_last: bool = False) -> None:
        """Hands every step to the connection."""
        with self._lock:
            self._finish_sending()
            self._out.cancel_timer()
            previous, writer = self._newest[0], self.writer
            if len(writer.ticks) == 1 and not (is_last and writer.written.newest.any()):
                return
            block, forget = writer.next_block(self.id + previous.total_steps, is_last)
            if not (len(block.run) or len(block.ended) or len(block.closed)):
                forget()
                return
            counts = writer.num_envs, len(block.run), self.id, previous.total_items + 1
            record = Header(Kind.STEPS, is_last, *counts).pack(), encoding.encode(block)
            request, key = step_log.insert_request(self._names, *record)
            episodes = self._episodes.after(block, self._rewards)

            def complete() -> None:
                self._episodes = episodes
                forget()

            sent = previous.followed_by(request, {"": [key]}, steps=len(block.run))
            if self._newest[0] is previous:  # or else a signal handler has sent them meanwhile
                self._newest = sent, complete
            self._finish_sending()

    def send_now(self) -> None:
        self.send()
        self._out.request_sync()

    def on_the_way(self, table: str) -> int:
        steps: int = self.writer.ticks[-1].steps - self._out.in_flight.done_steps
        return steps

    def flush(self, timeout: float | None, is_last: bool = False) -> None:
        """It never waits for a ratio."""
        lifecycle.refuse_after_fork()
        self.send(is_last)
        total, in_flight = self._newest[0].total_items, self._out.in_flight
        if in_flight.done_items < total:
            timeout = self._shards.timeout if timeout is None else timeout
            with self._waits.timing():
                self._out.wait_until(lambda: in_flight.done_items >= total, timeout, "")
        for name in self._names:
            peers_of(name).changes += 1
        self._out.raise_failure()

    deliver = flush

    def close(self, timeout: float | None) -> None:
        if lifecycle.is_forked():
            return
        if not self.is_closed:
            try:
                self.is_closed = True  # first, so that no other thread adds behind the flush
                self.writer.ticks.append(self.writer.abandon())
                self.flush(timeout, is_last=True)
            except BaseException:
                self.is_closed = False
                raise
        self._stop()

    def shut_down(self, timeout: float) -> None:
        if self._has_stopped or lifecycle.is_forked():
            return
        self.is_closed = True
        try:
            self.flush(timeout, is_last=True)
        except ReplayError as error:
            log.error("the last flush failed: %s", error)
        finally:
            self._stop()

    def stats(self) -> AdderStats:
        in_flight = self._out.in_flight
        return AdderStats(
            steps=self.writer.ticks[-1].steps,
            items_sent=self._newest[0].total_steps,
            items_acknowledged=in_flight.done_steps,
            items_dropped=self._dropped + self.on_the_way("") * self._has_stopped,
            items_resent=in_flight.resent,
            items_maybe_lost=self._out.maybe_lost,
            seconds_waiting=self._waits.seconds,
        )

    def activity(self) -> Activity:
        has_stopped = self._has_stopped  # first, so that a last report has the last counts
        steps, totals = self.writer.ticks[-1].steps, self._episodes.totals
        return Activity(steps, totals, self._waits.so_far(), has_stopped)

    def _finish_sending(self) -> None:
        block, complete = self._newest
        self._out.send(block)
        complete()
        self._newest = block._replace(request=b""), lambda: None

    def _flush_quietly(self) -> None:
        try:
            self.flush(None)
        except ReplayError as error:
            # The step is recorded, so this call succeeds. The next one finds no room.
            log.warning("%s", error)

    def _stop(self) -> None:
        self.is_closed = True
        self._out.close()
        if not self._has_stopped and (lost := self.on_the_way("")):
            log.error(
                "an adder for %s ended with %d steps that the server never took", self._names, lost
            )
        self._has_stopped = True
        reports.send_soon()

    def _has_room(self) -> bool:
        """Also notes how far `commit` may go before it looks again."""
        in_flight, options, steps = self._out.in_flight, self._options, self.writer.ticks[-1].steps
        allowed = self._ratio_limit(steps)
        if options.max_in_flight_items is not None:
            allowed = min(allowed, in_flight.done_steps + max(1, options.max_in_flight_items))
        if (
            steps >= allowed
            or in_flight.total_bytes - in_flight.done_bytes >= options.max_in_flight_bytes
        ):
            return False
        # With few steps a block, the timer sends them all, and only this look bounds their bytes.
        self._allowed = min(allowed, steps + self.writer.num_envs * self.writer.most_ticks)
        return True

    def _ratio_limit(self, steps: int) -> float:
        """The count of this writer's steps at which a ratio holds it back."""
        counted, state = self._out.log_state
        limit = math.inf
        for table in self._tables:
            if not table.limiter.has_ratio or not self._shards.connections:
                continue
            counts = state and state.tables[table.name]
            _, ratio, low, high = table.limiter
            room = (with_counts(table, counts) if counts else table).inserts_allowed
            most = max(_RATIO_STEPS, (high - low) / ratio / _SLACK_PARTS)
            own = counted + math.ceil(min(room / max(1, counts.writers if counts else 1), most))
            if (
                counts
                and not room
                and steps >= own
                and self._is_only_learner(table, counts, steps - counted)
            ):
                own = steps + _RATIO_STEPS
            limit = min(limit, own)
        return limit

    def _is_only_learner(self, table: TableInfo, counts: LogCounts, uncounted: int) -> bool:
        """Then nobody else could end a wait."""
        if {*counts.learners} - {process_id()} or not peers_of(table.name).is_sampler(
            self.identities
        ):
            return False
        _, ratio, low, high = table.limiter
        if (
            counts.inserts + uncounted
        ) * ratio - counts.samples > 2 * high - low and not self._has_passed_ratio:
            self._has_passed_ratio = True
            log.warning(
                "table %r: this thread adds more than its samples_per_insert allows. It also "
                "samples, so it is not held back. To keep the ratio, sample while can_sample is "
                "true",
                table.name,
            )
        return True

    def _why(self) -> WaitReason | None:
        _, state = self._out.log_state
        if not state or self._out.in_flight.done_items < self._newest[0].total_items:
            return None
        tables = (with_counts(table, state.tables[table.name]) for table in self._tables)
        return next(filter(None, map(why_no_inserts, tables)), None)


class Both:
    """Implements `Recording` for an adder that writes to item tables and to step tables."""

    def __init__(self, items: Any, steps: StepSender) -> None:
        self._items, self._steps = items, steps

    @property
    def is_closed(self) -> bool:
        return bool(self._items.is_closed or self._steps.is_closed)

    @property
    def phase(self) -> Any:
        return self._items.phase

    def begin(self, observation: Nest, chosen: Any) -> None:
        self._together(self._steps.writer.first, self._items.begin, observation, chosen)

    def add(self, values: tuple[Any, ...], is_last: bool) -> None:
        self._together(self._steps.writer.step, self._items.add, values, is_last)

    def add_vector(
        self, values: tuple[Any, ...], flags: tuple[Any, Any], info: Any, mask: Any
    ) -> None:
        self._together(self._steps.writer.step, self._items.add_vector, values, flags, info, mask)

    def abandon(self, chosen: Any) -> None:
        self._together(self._steps.writer.abandon, self._items.abandon, chosen)

    def flush(self, timeout: float | None) -> None:
        self._steps.flush(timeout)
        self._items.flush(timeout)

    def close(self, timeout: float | None) -> None:
        self.flush(timeout)
        self._items.close(timeout)
        self._steps.close(timeout)

    def shut_down(self, timeout: float) -> None:
        self._steps.shut_down(timeout)
        self._items.shut_down(timeout)

    def stats(self) -> AdderStats:
        ours, theirs = (dataclasses.astuple(each.stats()) for each in (self._items, self._steps))
        return AdderStats(ours[0], *(a + b for a, b in zip(ours[1:], theirs[1:], strict=True)))

    def activity(self) -> Activity:
        items, steps = self._items.activity(), self._steps.activity()
        return items._replace(seconds_waiting=items.seconds_waiting + steps.seconds_waiting)  # type: ignore[no-any-return]

    def _together(
        self, make: Callable[..., Tick], record: Callable[..., None], *arguments: Any
    ) -> None:
        encoding_once(self._record, make, record, *arguments)

    def _record(
        self, make: Callable[..., Tick], record: Callable[..., None], *arguments: Any
    ) -> None:
        """The step tables get a call if and only if the item tables did, even under Ctrl-C."""
        steps, staged = self._steps, self._items.buffer
        tick, before = steps.admitted(steps.checked(make, *arguments)), staged.cursor
        try:
            record(*arguments)
        finally:
            if staged.cursor.clock > before.clock:
                steps.append(tick)
            elif staged.cursor is not before:  # episodes were given up, as for being too long
                steps.append(steps.writer.abandon(np.asarray(staged.cursor.t != before.t)))
