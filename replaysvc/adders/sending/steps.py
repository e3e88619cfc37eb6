"""Records for step tables: sends blocks of steps to their logs, and keeps to their ratios."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable

import numpy as np

from replaysvc import lifecycle
from replaysvc.adders.options import WritePlan
from replaysvc.adders.recording import AdderStats
from replaysvc.adders.sending.sender import GRACE_SECONDS, STEP_NOT_TAKEN, Sender
from replaysvc.adders.watching.activity import Activity, BlockEpisodes, EpisodeTotals
from replaysvc.config.items import Row
from replaysvc.errors import ReplayError, log
from replaysvc.specs import nests
from replaysvc.steps import encoding
from replaysvc.steps.log_records import Header, Kind
from replaysvc.steps.writer import Events, Tick
from replaysvc.wire.control import step_log
from replaysvc.wire.generated.steps_pb2 import LogCounts
from replaysvc.wire.inflight import NO_BLOCK, EncodedBlock
from replaysvc.wire.peers import peers_of, process_id
from replaysvc.wire.rpc.retry import WaitReason, why_no_inserts
from replaysvc.wire.tables import TableInfo, with_counts

# Under a ratio, a writer asks the server again after 256 steps, or 1/16 of the limiter's slack if
# that is more. Writers that start together would otherwise each take all of the room.
_RATIO_STEPS, _SLACK_PARTS = 256, 16


class StepSender(Sender):
    unit = "steps"

    def __init__(
        self, plan: WritePlan, tables: list[TableInfo], row: Row, batch: tuple[int, ...], mode: str
    ) -> None:
        super().__init__(plan, tables, row, batch, mode)
        self._shard = plan.shard
        self._episodes = BlockEpisodes(EpisodeTotals(), np.zeros((self.writer.num_envs, 2)))
        self._rewards = nests.leaves(row.numbered().reward)
        self._dropped = 0
        # `commit` takes steps up to this count without checking for room. -1 while it drops them.
        self._allowed: float = 0
        # The newest block, and the function that drops its ticks, to finish an interrupted `send`.
        self._newest: tuple[EncodedBlock, Callable[[], None]] = (NO_BLOCK, lambda: None)
        self._lock = threading.RLock()  # reentrant, since a signal handler may close the adder
        self._register()

    def commit(self, tick: Tick) -> None:
        if tick[5] > self._allowed or self.writer.is_full():
            tick = self.admit(tick)
        self.append(tick)

    def admit(self, tick: Tick) -> Tick:
        """Waits for room for a call's steps. Gives a tick without them if they are dropped."""
        self._wire.raise_failure()
        steps = self.steps
        if self.writer.is_full():
            self.send()
        if tick.steps == steps or self._has_room():
            return tick
        self.send()
        if self._options.when_full == "wait":
            self._wait_for(self._has_room, None, STEP_NOT_TAKEN)
            return tick
        self._wire.request_sync()
        if self._gets_room_within(GRACE_SECONDS * (self._allowed >= 0)):
            return tick
        if not self._dropped:
            self._warn_of_dropping()
        self._dropped, self._allowed = self._dropped + tick.steps - steps, -1
        # No transition may span a step that is missing.
        return tick._replace(step=None, events=Events(is_cut=True), steps=steps)

    def append(self, tick: Tick) -> None:
        self.writer.ticks.append(tick)
        if self.is_closed:  # another thread closed it, and its last flush may have missed this step
            self._require_open()
        if self._wire.timer_at == math.inf:
            self._start_timer(self._options.max_delay)
        if self._options.max_in_flight_items == 0 and self._options.when_full == "wait":
            try:
                self.flush(None)
            except ReplayError as error:
                # The step is recorded, so this call succeeds. The next one finds no room.
                log.warning("%s", error)

    def send(self, is_last: bool = False) -> None:
        with self._lock:
            self._finish_sending()
            self._wire.cancel_timer()
            previous, writer = self._newest[0], self.writer
            if len(writer.ticks) == 1 and not (is_last and writer.written.newest.any()):
                return
            block, forget = writer.next_block(self.id + previous.total_steps, is_last)
            if not (len(block.run) or len(block.ended) or len(block.closed)):
                forget()
                return
            counts = writer.num_envs, len(block.run), self.id, previous.total_items + 1
            header = Header(Kind.STEPS, is_last, *counts, first_environment=self._shard)
            record = header.pack(), encoding.encode(block)
            request, key = step_log.insert_request(self._names, *record)
            episodes = self._episodes.after(block, self._rewards)

            def complete() -> None:
                self._episodes = episodes
                forget()

            sent = previous.followed_by(request, {"": [key]}, steps=len(block.run))
            if self._newest[0] is previous:  # skipped if a signal handler sent them meanwhile
                self._newest = sent, complete
            self._finish_sending()

    def send_now(self) -> None:
        self.send()
        self._wire.request_sync()

    def on_the_way(self, table: str) -> int:
        return self._unacknowledged()

    def flush(self, timeout: float | None, is_last: bool = False) -> None:
        """Waits until the log has every step so far. A ratio does not hold these back."""
        lifecycle.refuse_after_fork()
        self.send(is_last)
        total, in_flight = self._newest[0].total_items, self._wire.in_flight
        self._wait_for(lambda: in_flight.done_items >= total, timeout)
        for name in self._names:
            peers_of(name).changes += 1
        self._wire.raise_failure()

    deliver = flush

    def stats(self) -> AdderStats:
        sent, dropped = self._newest[0].total_steps, self._dropped + self._lost()
        return dataclasses.replace(super().stats(), items_sent=sent, items_dropped=dropped)

    def activity(self) -> Activity:
        has_stopped = self._has_stopped  # read first, so that the final report has the final counts
        return Activity(self.steps, self._episodes.totals, self._waits.so_far(), has_stopped)

    def _finish_sending(self) -> None:
        block, complete = self._newest
        self._wire.send(block)
        complete()
        self._newest = block._replace(request=b""), lambda: None

    def _flush_to_close(self, timeout: float | None) -> None:
        self.writer.ticks.append(self.writer.abandon())
        self.flush(timeout, is_last=True)

    def _flush_to_shut_down(self, timeout: float) -> None:
        self.flush(timeout, is_last=True)

    def _unacknowledged(self) -> int:
        return self.steps - self._wire.in_flight.done_steps

    def _has_room(self) -> bool:
        """Whether a step may be added. Also sets how far `commit` may go before checking again."""
        in_flight, options, steps = self._wire.in_flight, self._options, self.steps
        allowed = self._ratio_limit(steps)
        if options.max_in_flight_items is not None:
            allowed = min(allowed, in_flight.done_steps + max(1, options.max_in_flight_items))
        if steps >= allowed or in_flight.held_bytes >= options.max_in_flight_bytes:
            return False
        # Check again within a block's worth of steps: the timer sends with no check of the bytes.
        self._allowed = min(allowed, steps + self.writer.num_envs * self.writer.most_ticks)
        return True

    def _ratio_limit(self, steps: int) -> float:
        """The count of this writer's steps at which a ratio holds it back."""
        counted, state = self._wire.log_state
        limit = math.inf
        for table in self._current_tables():
            if not table.limiter.has_ratio:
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

    def _current_tables(self) -> list[TableInfo]:
        """The tables as the shard last declared them, since a restart may change rate limits."""
        if not self._shards.connections:
            return []
        server = self._shards.connections[self._shard].latest
        return [server.tables.get(x.name, x) if server else x for x in self._tables]

    def _is_only_learner(self, table: TableInfo, counts: LogCounts, uncounted: int) -> bool:
        """Whether only the adding thread samples, so that it must not wait for samples."""
        is_sampler = peers_of(table.name).is_sampler(self.identities)
        if not is_sampler or {*counts.learners} - {process_id()}:
            return False
        _, ratio, low, high = table.limiter
        surplus = (counts.inserts + uncounted) * ratio - counts.samples
        if surplus > 2 * high - low:
            peers_of(table.name).warn_of_passing_the_ratio(table.name, "adds")
        return True

    def _wait_reason(self) -> WaitReason | None:
        _, state = self._wire.log_state
        if not state or self._wire.in_flight.done_items < self._newest[0].total_items:
            return None
        tables = (with_counts(table, state.tables[table.name]) for table in self._current_tables())
        return next(filter(None, map(why_no_inserts, tables)), None)
