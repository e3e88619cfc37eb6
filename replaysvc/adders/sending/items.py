"""When an adder's items leave, and when `add` must wait for the server."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable

from replaysvc import lifecycle
from replaysvc.adders.options import Plan
from replaysvc.adders.recording import STEP_NOT_TAKEN
from replaysvc.adders.sending.block_priorities import BlockPriorities, PendingBlock
from replaysvc.adders.sending.blocks import BlockMaker
from replaysvc.adders.sending.flow_control import ServerLoad, block_rows, flow_for
from replaysvc.adders.sending.tails import Tails
from replaysvc.adders.staging.item_makers import ItemMaker
from replaysvc.adders.staging.stage import Stage
from replaysvc.adders.watching.activity import Episodes
from replaysvc.errors import ReplayError, ReplayTimeout
from replaysvc.watching.meters import Waits
from replaysvc.watching.peek_samples import RecentBlocks
from replaysvc.wire import limiter
from replaysvc.wire.peers import peers_of
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.tables import TableInfo

# Before dropping, wait this long so that the receiving thread can process acknowledgements.
_GRACE_SECONDS = 0.005
# Reverb makes a learner's request wait for every insert that is queued. An adder that waits longer
# than this for room keeps fewer items in flight, and then slowly more again.
_BACKLOG_SECONDS = 0.03
# With many adders on one server, also sleep 10x the queueing delay (0.25 s at most), so that
# learners get served.
_PAUSES, _LONGEST_PAUSE_SECONDS = 10, 0.25
# Items that wait only for the journal do not count against the limit in flight, but against this.
_MOST_UNSYNCED_ITEMS = 32_768
# How long a flush waits before it looks whether a limiter holds its items back.
_LOOK_SECONDS = 0.1


def _submit(priorities: BlockPriorities, recent_blocks: RecentBlocks, job: PendingBlock) -> None:
    priorities.submit(job)
    recent_blocks.add(job.block)


class Sender:
    """`make_room`, `admit` and `note_commit` are the adding thread's. Any may call the rest."""

    steps = 0

    def __init__(self, stage: Stage, makers: list[ItemMaker], plan: Plan) -> None:
        tables = [maker.table for maker in makers]
        self.flow = flow_for(plan.options, makers, stage.num_envs)
        self.is_closed = self._has_stopped = False
        self.waits, self.thread = Waits(), 0
        self.episodes, self.recent_blocks = Episodes(stage), RecentBlocks()
        self._stage, self._options, self._shards = stage, plan.options, plan.shards
        self._table_names = sorted(table.name for table in tables)
        self._block_rows = block_rows(plan.options, stage.ring.leaves, stage.num_envs)
        self._undelivered, self._tables = 0, tables
        # How many items had been taken when the last one was dropped.
        self._dropped_at = -1
        follows_max = any(maker.prioritizer.follows_max for maker in makers)
        self.writer = plan.writer_class(plan.shards, tables, plan.shard, self.send, follows_max)
        self._load = (
            ServerLoad(
                plan.shards.connections[plan.shard], self._table_names, self.writer.in_flight
            )
            if self.flow.bounds and plan.shards.connections
            else None
        )
        self._priorities = BlockPriorities(self.writer, [maker.prioritizer for maker in makers])
        # Not a method of this object, which would then be freed only by the cycle collector.
        submit = functools.partial(_submit, self._priorities, self.recent_blocks)
        self.blocks = BlockMaker(stage, makers, plan.options.delta_encoded, submit)
        self.tails = Tails(stage, makers, self.blocks)
        for table in tables:
            peers_of(table.name).senders.add(self)
        lifecycle.shut_down_at_exit(self)

    @property
    def dropped(self) -> int:
        return self._stage.cursor.dropped + self._undelivered

    @property
    def identities(self) -> set[int]:
        return set() if self._has_stopped else self._shards.identities

    @property
    def has_stopped(self) -> bool:
        return self._has_stopped

    def make_room(self) -> None:
        """Sends what is complete, so that the ring may overwrite all but what later items need."""
        self.send()
        self.episodes.count()
        self._stage.reserve(self.blocks.rows_to_keep(), self._block_rows)

    def admit(self) -> bool:
        """Waits for room for a step's items. False if they are to be dropped instead."""
        if self._priorities.error or self.writer.failure:
            self._priorities.raise_error()
            self.writer.raise_failure()
        if self._has_room():
            return True
        if self._options.when_full == "drop":
            return self._finds_room_in_time()
        # Wait briefly for pending acknowledgements, so that the next request is a full one.
        if not (self.flow.burst_seconds and self._waits_briefly(self.flow.burst_seconds)):
            self.send()
            waited = self.waits.seconds
            is_for_table = self._not_taken() >= self.flow.most_items  # and not for the disk
            self._wait_for(self._has_room, self._shards.timeout, STEP_NOT_TAKEN, in_add=True)
            if is_for_table:
                self._give_way(self.waits.seconds - waited)
            self.require_open()
        return True

    def note_commit(self, count: int) -> None:
        """Sends now, or starts the timer, after a step that completed `count` items."""
        most, block_items, burst, _ = self.flow
        if (
            self._unsent_items() >= block_items
            or (burst and time.monotonic() > self.blocks.made_at + burst)
            or (count > 1 and self._not_taken() > most)
        ):
            self.flow = self.flow.scaled(1.05)
            self.send()
            self._honour_explicit_limit()
            return
        if self.writer.timer_at == math.inf:
            # A little early, so that the block has left by the time promised.
            self.writer.set_timer((burst or self._options.max_delay) * 0.9)

    def require_open(self) -> None:
        if self.is_closed:
            raise ReplayError("this adder is closed")

    def send(self) -> None:
        """Hands every complete item to the writer."""
        self._make_blocks()
        self._priorities.wake()

    send_now = send

    def deliver(self, timeout: float | None) -> None:
        """Waits for the complete items, except those that a limiter holds back."""
        total, writer = self._prioritized_total(timeout), self.writer
        self._wait_for(lambda: writer.in_flight.done_items >= total or writer.is_limited, timeout)

    def flush(self, timeout: float | None, is_closing: bool = False) -> None:
        """Waits for the items that were complete at the call, and for no later ones."""
        lifecycle.refuse_after_fork()
        timeout = self._shards.timeout if timeout is None else timeout
        total, in_flight = self._prioritized_total(timeout), self.writer.in_flight
        # Where this thread is also the learner, no sample would come to end a limiter's wait.
        own = [
            x
            for x in self._tables
            if x.is_rate_limited and peers_of(x.name).is_sampler(self.identities)
        ]
        if own and not self._passes_limiters(own, total, timeout) and is_closing:
            return
        self._wait_for(lambda: in_flight.done_items >= total, timeout)
        self._priorities.raise_error()

    def stop(self) -> None:
        """Stops at once, and reports what is thereby lost."""
        self.is_closed = True
        self.writer.close()
        self._priorities.close()
        if not self._has_stopped and (lost := self._unacknowledged()):
            self._undelivered, names = lost, self._table_names
            log.error("an adder for %s ended with %d items that the server never took", names, lost)
        self._has_stopped = True

    def shut_down(self, timeout: float) -> None:
        if self._has_stopped or lifecycle.is_forked():
            return
        self.is_closed = True
        try:
            self.send()
            self._wait_for(lambda: not self._unacknowledged(), timeout)
            self.tails.store()
            self._priorities.wake()
            # Only briefly: with nothing else to send, the program may have stopped its server.
            self._wait_for(lambda: not self._unacknowledged(), min(timeout, 1.0))
        except Exception as error:  # a priority function may raise anything
            log.error("the last flush failed: %s", error)
        finally:
            self.stop()

    def on_the_way(self, table: str) -> int:
        unsent = self.blocks.complete_items - self.writer.in_flight.total_items
        return unsent + self.writer.waiting_for(table)

    def _make_blocks(self) -> int:
        self.writer.cancel_timer()
        return self.blocks.make()

    def _prioritized_total(self, timeout: float | None) -> int:
        total = self._make_blocks()
        self._priorities.run_here(total, timeout)
        return total

    def _passes_limiters(self, tables: list[TableInfo], total: int, timeout: float | None) -> bool:
        """Spends a ratio's credit to let items in. False if a queue has stayed full for long."""
        writer, began = self.writer, time.monotonic()
        while not writer.progress.wait_for(lambda: writer.in_flight.taken >= total, _LOOK_SECONDS):
            waited = time.monotonic() - began
            if timeout is not None and waited > timeout:
                # It raises, with the reason.
                self._wait_for(lambda: writer.in_flight.taken >= total, 0)
            self.deliver(timeout)
            if (
                writer.is_limited
                and not limiter.spend_credit(self._shards.connections, tables)
                and waited > lifecycle.EXIT_SECONDS
            ):
                return False
        return True

    def _unsent_items(self) -> int:
        return self._stage.cursor.items - self.blocks.progress.cursor.items

    def _unacknowledged(self) -> int:
        return self.blocks.complete_items - self.writer.in_flight.acknowledged

    def _not_taken(self) -> int:
        return self.blocks.complete_items - self.writer.in_flight.taken

    def _has_room(self) -> bool:
        in_flight, blocks = self.writer.in_flight, self.blocks
        return (
            blocks.complete_items - in_flight.taken < (self.flow.most_items or 1)
            and in_flight.taken - in_flight.acknowledged < _MOST_UNSYNCED_ITEMS
            and blocks.progress.job.block.total_bytes - in_flight.done_bytes
            < self._options.max_in_flight_bytes
        )

    def _give_way(self, waited: float) -> None:
        """Eases the load on a server whose queue, and not the link, has made `add` wait."""
        delays = (each.round_trip for each in self._shards.connections if each.latest)
        queued = waited - 2 * max(delays, default=0)
        if queued > _BACKLOG_SECONDS:
            self.flow = self.flow.scaled(0.5)
        if queued > 0 and self._load and self._load.is_overloaded():
            with self.waits.timing():
                time.sleep(min(_PAUSES * queued, _LONGEST_PAUSE_SECONDS))

    def _finds_room_in_time(self) -> bool:
        if self._unsent_items():
            self.send()
        taken = self.writer.in_flight.taken
        if taken != self._dropped_at and self._waits_briefly(_GRACE_SECONDS):
            return True
        if self._dropped_at < 0:
            log.warning("the server is behind, so items are being dropped; see adder.stats()")
        self._dropped_at = taken
        return False

    def _honour_explicit_limit(self) -> None:
        """One step can complete several items, and so overshoot the limit."""
        limit, timeout = self._options.max_in_flight_items, self._shards.timeout
        if limit is not None and self._options.when_full == "wait":
            try:
                self._wait_for(lambda: self._not_taken() <= limit, timeout, in_add=True)
            except ReplayTimeout as error:
                # The step is recorded, so this call succeeds. The next one finds no room.
                log.warning("%s", error)

    def _waits_briefly(self, seconds: float) -> bool:
        with self.waits.timing():
            return self.writer.progress.wait_for(self._has_room, seconds)

    def _wait_for(
        self,
        condition: Callable[[], bool],
        timeout: float | None,
        advice: str = "",
        in_add: bool = False,
    ) -> None:
        def is_done() -> bool:
            return condition() or (in_add and self._priorities.lets_add_go_on(self.flow.most_items))

        if not condition():
            with self.waits.timing():
                self.writer.wait_until(is_done, timeout, advice, self._priorities.wait_reason)
