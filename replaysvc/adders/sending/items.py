"""Records for item tables: commits each call to the stage once there is room, and sends blocks.

Stage -> BlockMaker -> BlockPriorities -> wire.Writer
"""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from replaysvc import lifecycle
from replaysvc.adders.options import WritePlan
from replaysvc.adders.recording import AdderStats
from replaysvc.adders.sending.block_priorities import BlockPriorities
from replaysvc.adders.sending.flow_control import ServerLoad, block_rows, flow_for
from replaysvc.adders.sending.item_blocks import BlockMaker
from replaysvc.adders.sending.sender import GRACE_SECONDS, STEP_NOT_TAKEN, Sender
from replaysvc.adders.sending.tails import Tails
from replaysvc.adders.staging.item_makers import ItemMaker
from replaysvc.adders.staging.priorities import Prioritizer
from replaysvc.adders.staging.stage import EpisodeTooLong, NewRows, Stage
from replaysvc.adders.tables import Target
from replaysvc.adders.watching.activity import Activity, Episodes
from replaysvc.config.items import Row
from replaysvc.errors import ReplayTimeout, SpecError, log
from replaysvc.steps.writer import Tick
from replaysvc.wire import limiter
from replaysvc.wire.peers import peers_of
from replaysvc.wire.priorities import largest_priority
from replaysvc.wire.rpc.retry import POLL_SECONDS, WaitReason
from replaysvc.wire.tables import TableInfo

# Limit on items that wait only for the journal. They do not count as in flight.
_MOST_UNSYNCED_ITEMS = 32_768


class ItemSender(Sender):
    unit = "items"

    def __init__(
        self, plan: WritePlan, targets: list[Target], row: Row, batch: tuple[int, ...], mode: str
    ) -> None:
        makers = [_item_maker(plan, target, row) for target in targets]
        super().__init__(plan, [target.table for target in targets], row, batch, mode)
        self._stage = stage = Stage(self.writer, makers)
        self.flow = flow_for(plan.options, makers, stage.num_envs)
        self._priorities = BlockPriorities(self._wire, [maker.prioritizer for maker in makers])
        self._blocks = BlockMaker(stage, self._priorities, plan.options.delta_encoded)
        self._tails, self._episodes = Tails(stage, self._blocks), Episodes(stage)
        self._load = ServerLoad(plan, self._names, self._wire.in_flight)
        self._block_rows = block_rows(plan.options, stage.ring.leaves, stage.num_envs)
        self._has_item_functions = any(maker.prioritizer.item_function for maker in makers)
        self._abandoned_episodes = 0
        # The next `_unchecked_calls` calls are sure to have room and to leave no block due, so
        # `commit` skips its checks, as long as at most `_unchecked_ends` of them end an episode.
        self._unchecked_calls = self._unchecked_ends = 0
        self._may_complete_items = False  # whether the unchecked calls may complete any
        # How many items the tables had taken when the last one was dropped.
        self._dropped_at = -1
        self._register()

    def commit(self, tick: Tick) -> None:
        self._unchecked_calls -= 1
        if tick.events:  # an episode ends; with no step, it was abandoned
            self._unchecked_ends = self._unchecked_ends - 1 if tick.step else -1
        has_error = self._wire.failure or self._priorities.error
        if self._unchecked_calls < 0 or self._unchecked_ends < 0 or has_error:
            self._commit_with_checks(tick)
            return
        self.writer.ticks.append(tick)
        if self.is_closed:  # another thread closed it, and its last flush may have missed this step
            self._require_open()
        if self._wire.timer_at == math.inf and self._may_complete_items:
            self._start_timer(self._options.max_delay)

    def send(self) -> None:
        self._make_blocks()
        self._priorities.wake()

    send_now = send

    def on_the_way(self, table: str) -> int:
        self._stage.copy_waiting()
        unsent = self._blocks.complete_items - self._wire.in_flight.total_items
        return unsent + self._wire.waiting_for(table)

    def deliver(self, timeout: float | None) -> None:
        """Waits for the complete items, except those that a limiter holds back."""
        total, wire = self._send_from_this_thread(timeout), self._wire
        self._wait_for(lambda: wire.in_flight.done_items >= total or wire.is_limited, timeout)

    def flush(self, timeout: float | None, is_closing: bool = False) -> None:
        """Waits for the items that were complete at the call, and for no later ones."""
        lifecycle.refuse_after_fork()
        timeout = self._shards.timeout if timeout is None else timeout
        total, in_flight = self._send_from_this_thread(timeout), self._wire.in_flight
        # Where this thread is also the learner, no sample would come to end a limiter's wait.
        limited = (table for table in self._tables if table.is_rate_limited)
        own = [table for table in limited if peers_of(table.name).is_sampler(self.identities)]
        if own and not self._passes_limiters(own, total, timeout) and is_closing:
            return
        self._wait_for(lambda: in_flight.done_items >= total, timeout)
        self._priorities.raise_error()

    def stats(self) -> AdderStats:
        return dataclasses.replace(
            super().stats(),
            items_sent=self._blocks.newest_block.total_items,
            items_dropped=self._stage.cursor.dropped + self._lost(),
            episodes_abandoned=self._abandoned_episodes,
            episodes_too_short=self._tails.short_episodes,
        )

    def activity(self) -> Activity:
        has_stopped = self._has_stopped  # read first, so that the final report has the final counts
        self._stage.copy_waiting()
        # An adder whose table has changed under it has items that no longer fit.
        blocks = None if self._wire.failure else self._blocks.recent
        return Activity(
            self.steps, self._episodes.totals(), self._waits.so_far(), has_stopped, blocks
        )

    def _commit_with_checks(self, tick: Tick) -> None:
        self._unchecked_calls = 0
        self._stage.copy_waiting()
        items = self._stage_call(tick)
        self._require_open()
        if items:
            self._send_when_due(items)
        most, block_items, burst, _ = self.flow
        room = min(block_items - 1 - self._blocks.unsent_items, most - self._not_taken())
        self._may_complete_items = room > 0 and not (burst or self._has_item_functions)
        room *= self._may_complete_items
        self._unchecked_calls, self._unchecked_ends = self._stage.calls_that_may_wait(room)

    def _stage_call(self, tick: Tick) -> int:
        """Returns how many items the call completed that are to be sent."""
        stage = self._stage
        if tick.step is None and tick.events:  # from `abandon`
            self._tails.note_reset(tick.events.is_cut)
            self._give_up(tick.events.is_cut)
            return 0
        if stage.is_full:
            self._make_room_in_stage()
        try:
            new = stage.write(tick)
        except SpecError as error:
            raise self._labelled(error) from None
        except EpisodeTooLong as error:
            raise self._drop_long_episodes(*error.args) from None
        is_kept = new.items > 0 and self._admit()
        if is_kept and self._has_item_functions:
            stage.prioritize(new, self._blocks.newest_encoded)
        stage.commit(tick, new, is_kept)
        self._count_episodes(tick, new)
        return new.items * is_kept

    def _make_room_in_stage(self) -> None:
        """Sends what is complete, so that the ring may overwrite all but what later items need."""
        self.send()
        self._episodes.count()
        self._stage.reserve(self._blocks.rows_to_keep(), self._block_rows)

    def _count_episodes(self, tick: Tick, new: NewRows) -> None:
        if new.reward_rows is not None:
            self._episodes.add_vector_step(new.reward_rows)
            if tick.events and new.lengths is not None:
                self._episodes.end_in_vector(tick.events.ends, new.lengths)
        if new.lengths is not None:
            self._tails.note_ends(new.lengths)

    def _give_up(self, chosen: Any) -> None:
        """Ends these environments' episodes with no further item."""
        if np.any(chosen & (self._stage.cursor.t >= 0)):
            self.send()
        self._episodes.give_up(chosen)
        self._abandoned_episodes += self._stage.cut_episodes(self.writer.abandon(chosen), chosen)

    def _drop_long_episodes(self, chosen: Any) -> SpecError:
        self._give_up(chosen)
        which = f"environments {np.flatnonzero(chosen)[:10].tolist()}: " if np.ndim(chosen) else ""
        return SpecError(
            f"{which}{self.label}the episode is longer than max_length ({self._stage.max_rows} "
            "rows, one more than its actions) and was dropped; start the next with add_first"
        )

    def _admit(self) -> bool:
        """Waits for room for a step's items. False if they are to be dropped instead."""
        if self._priorities.error or self._wire.failure:
            self._priorities.raise_error()
            self._wire.raise_failure()
        if self._has_room():
            return True
        if self._options.when_full == "drop":
            return self._gets_room_before_dropping()
        # Wait briefly for pending acknowledgements, so that the next request is a full one.
        if not (self.flow.burst_seconds and self._gets_room_within(self.flow.burst_seconds)):
            self.send()
            before = self._waits.seconds
            is_for_table = self._not_taken() >= self.flow.most_items  # false: waiting for the disk
            self._wait_in_add(self._has_room, STEP_NOT_TAKEN)
            if is_for_table:
                self.flow, pause = self._load.after_waiting(self.flow, self._waits.seconds - before)
                if pause:
                    with self._waits.timing():
                        time.sleep(pause)
            self._require_open()
        return True

    def _gets_room_before_dropping(self) -> bool:
        if self._blocks.unsent_items:
            self.send()
        taken = self._wire.in_flight.taken
        if taken != self._dropped_at and self._gets_room_within(GRACE_SECONDS):
            return True
        if self._dropped_at < 0:
            self._warn_of_dropping()
        self._dropped_at = taken
        return False

    def _send_when_due(self, count: int) -> None:
        """Sends now, or starts the timer, after a step that completed `count` items."""
        most, block_items, burst, _ = self.flow
        if (
            self._blocks.unsent_items >= block_items
            or (burst and time.monotonic() > self._blocks.made_at + burst)
            or (count > 1 and self._not_taken() > most)
        ):
            self.flow = self.flow.scaled(1.05)
            self.send()
            self._keep_to_users_limit()
        elif self._wire.timer_at == math.inf:
            self._start_timer(burst or self._options.max_delay)

    def _keep_to_users_limit(self) -> None:
        """One step can complete several items, and so overshoot `max_in_flight_items`."""
        limit = self._options.max_in_flight_items
        if limit is not None and self._options.when_full == "wait":
            try:
                self._wait_in_add(lambda: self._not_taken() <= limit)
            except ReplayTimeout as error:
                # The step is recorded, so this call succeeds. The next one finds no room.
                log.warning("%s", error)

    def _wait_in_add(self, condition: Callable[[], bool], advice: str = "") -> None:
        """Also stops waiting if a `BlockPriority` function is slow: it may need the user's lock."""
        lets_add_go_on = functools.partial(self._priorities.lets_add_go_on, self.flow.most_items)
        self._wait_for(lambda: condition() or lets_add_go_on(), None, advice)

    def _make_blocks(self) -> int:
        self._wire.cancel_timer()
        return self._blocks.make()

    def _send_from_this_thread(self, timeout: float | None) -> int:
        """Makes blocks and runs `BlockPriority` functions here. Returns the total of items."""
        total = self._make_blocks()
        self._priorities.run_here(total, timeout)
        return total

    def _passes_limiters(self, tables: list[TableInfo], total: int, timeout: float | None) -> bool:
        """Discards samples until a ratio lets the items in. False if a limiter blocks for long."""
        wire, began = self._wire, time.monotonic()
        while not wire.progress.wait_for(lambda: wire.in_flight.taken >= total, 2 * POLL_SECONDS):
            waited = time.monotonic() - began
            if timeout is not None and waited > timeout:
                self._wait_for(lambda: wire.in_flight.taken >= total, 0)  # raises, with the reason
            self.deliver(timeout)
            if (
                wire.is_limited
                and not limiter.spend_credit(self._shards.connections, tables)
                and waited > lifecycle.EXIT_SECONDS
            ):
                return False
        return True

    def _flush_to_close(self, timeout: float | None) -> None:
        self.send()
        self._tails.store()
        self.flush(timeout, is_closing=True)
        self._give_up(True)

    def _flush_to_shut_down(self, timeout: float) -> None:
        self.send()
        self._wait_for(lambda: not self._unacknowledged(), timeout)
        self._tails.store()
        self._priorities.wake()
        # Only briefly: with nothing else to send, the program may have stopped its server.
        self._wait_for(lambda: not self._unacknowledged(), min(timeout, 1.0))

    def _has_room(self) -> bool:
        in_flight, blocks = self._wire.in_flight, self._blocks
        return (
            blocks.complete_items - in_flight.taken < (self.flow.most_items or 1)
            and in_flight.taken - in_flight.acknowledged < _MOST_UNSYNCED_ITEMS
            and blocks.newest_block.total_bytes - in_flight.done_bytes
            < self._options.max_in_flight_bytes
        )

    def _unacknowledged(self) -> int:
        return self._blocks.complete_items - self._wire.in_flight.acknowledged

    def _not_taken(self) -> int:
        return self._blocks.complete_items - self._wire.in_flight.taken

    def _wait_reason(self) -> WaitReason | None:
        return self._priorities.wait_reason()

    def _stop(self) -> None:
        self._priorities.close()
        super()._stop()


def _item_maker(plan: WritePlan, target: Target, row: Row) -> ItemMaker:
    table, kind = target
    largest = functools.partial(largest_priority, plan.shards.connections, table.name)
    prioritizer = Prioritizer(plan.priorities[table.name], table, largest)
    return ItemMaker(table, kind, row, plan.padding_fn, prioritizer)
