"""When an adder's items leave, and when `add` must wait for the server."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from replaysvc import lifecycle
from replaysvc.adders.block_priorities import BlockPriorities, Job
from replaysvc.adders.buffer import Cursor, StepBuffer, completed_steps
from replaysvc.adders.chunking import BlockEncoder
from replaysvc.adders.feeds import Feed, ItemFeed, Items
from replaysvc.adders.options import Plan, block_rows, flow_for
from replaysvc.adders.segmenting import SegmentFeed
from replaysvc.errors import ReplayError, ReplayTimeout
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.encode import Keys
from replaysvc.wire.inflight import NO_BLOCK
from replaysvc.wire.rpc.retry import log

# Before dropping, wait this long so that the receiving thread can process acknowledgements.
_GRACE_SECONDS = 0.005
# Reverb makes a learner's request wait for every insert that is queued. An adder that waits longer
# than this for room keeps fewer items in flight, and then slowly more again.
_BACKLOG_SECONDS = 0.03
_STEP_NOT_TAKEN = ". This step was not recorded: repeat the call, or reset() the adder."


class _Sent(NamedTuple):
    """How far the buffer has been encoded, and the last block that this gave."""

    cursor: Cursor
    job: Job
    # For each step table: the step index at which each environment's next segment starts.
    next_starts: Mapping[SegmentFeed, Ints]
    dropped_segments: int = 0


class Sender:
    """`make_room`, `admit`, `prioritize` and `note_commit` are the adding thread's alone."""

    def __init__(self, buffer: StepBuffer, feeds: list[Feed], plan: Plan) -> None:
        self.flow = flow_for(plan.options, feeds, buffer.num_envs)
        self.is_closed = False
        self.seconds_waiting = 0.0
        self._undelivered = 0
        self._buffer, self._feeds, self._options = buffer, feeds, plan.options
        self._shards = plan.shards
        self._block_rows = block_rows(plan.options, feeds, buffer.ring.leaves, buffer.num_envs)
        # Held while a block is encoded. Reentrant, since a signal handler may close the adder.
        self._lock = threading.RLock()
        first = np.atleast_1d(buffer.cursor.newest) + 1
        next_starts = {feed: first for feed in feeds if isinstance(feed, SegmentFeed)}
        self.has_segments = bool(next_starts)
        self._item_feeds = [feed for feed in feeds if isinstance(feed, ItemFeed)]
        self._sent = _Sent(buffer.cursor, Job(NO_BLOCK, {}), next_starts)
        self._timer_cuts = self.has_segments and plan.options.has_max_delay
        self._adding_thread = 0
        self._sent_at = 0.0
        self._encoder: BlockEncoder | None = None
        self._episode_salt = Keys().one()
        # How many items had been acknowledged when the last one was dropped.
        self._dropped_at = -1
        self._has_stopped = False
        follows_max = any(feed.prioritizer.follows_max for feed in feeds)
        tables = [feed.table for feed in feeds]
        self.writer = plan.writer_class(plan.shards, tables, plan.home, self._on_timer, follows_max)
        self._priorities = BlockPriorities(self.writer, [feed.prioritizer for feed in feeds])
        lifecycle.senders.add(self)
        lifecycle.shut_down_at_exit(self)

    @property
    def items_sent(self) -> int:
        return self._sent.job.block.total_items

    @property
    def dropped(self) -> int:
        return self._buffer.cursor.dropped + self._sent.dropped_segments + self._undelivered

    def make_room(self) -> None:
        """Sends what is complete, so that the ring may overwrite all but what later items need."""
        self._adding_thread = threading.get_ident()
        if self.has_segments and self._options.when_full == "drop":
            self._finds_room_in_time()
        elif self.has_segments:
            self.admit()
        self.send()
        cursor, leaves = self._buffer.cursor, self._buffer.ring.leaves
        older_rows = int(
            (cursor.newest + 1 - self._oldest_needed(cursor, self._sent.next_starts)).max()
        )
        older_frames = max((leaf.older_frames for leaf in leaves), default=0)
        self._buffer.reserve(older_rows + older_frames, self._block_rows)

    def admit(self) -> bool:
        """Waits for room for a step's items. False if they are to be dropped instead."""
        if self._priorities.error or self.writer.failure:
            self._priorities.raise_error()
            self.writer.raise_failure()
        if self._has_room():
            return True
        if self._options.when_full == "drop":
            self.send()
            return self._finds_room_in_time()
        # Wait briefly for pending acknowledgements, so that the next request is a full one.
        if not (self.flow.burst_seconds and self._waits_briefly(self.flow.burst_seconds)):
            self.send()
            waited = self.seconds_waiting
            self._wait_for(self._has_room, self._shards.timeout, _STEP_NOT_TAKEN, in_add=True)
            # A wait that the link's own delay does not explain is the server's queue.
            delay = max(
                (each.round_trip for each in self._shards.connections if each.latest), default=0
            )
            if self.seconds_waiting - waited > _BACKLOG_SECONDS + 2 * delay:
                self.flow = self.flow.scaled(0.5)
            self.require_open()
        return True

    def note_commit(self, count: int) -> None:
        """Sends now, or starts the timer, after a step that completed `count` items."""
        most, block_items, burst, _ = self.flow
        items = self._buffer.cursor.items
        if (
            items - self._sent.cursor.items >= block_items
            or (burst and time.monotonic() > self._sent_at + burst)
            or (count > 1 and self._unacknowledged() > most)
        ):
            self.flow = self.flow.scaled(1.05)
            self.send()
            self._honour_explicit_limit()
        if self.writer.timer_at == math.inf and (
            self.has_segments or items > self._sent.cursor.items
        ):
            # A little early, so that the block has left by the time promised.
            self.writer.set_timer((burst or self._options.max_delay) * 0.9)

    def require_open(self) -> None:
        if self.is_closed:
            raise ReplayError("this adder is closed")

    def send(self, cut_short: bool = False) -> None:
        """Hands every complete item to the writer. `cut_short` adds segments that are not full."""
        self._encode(cut_short)
        self._priorities.wake()

    def flush(self, timeout: float | None) -> None:
        """Waits for the items that were complete at the call, and for no later ones."""
        lifecycle.refuse_after_fork()
        timeout = self._shards.timeout if timeout is None else timeout
        total = self._encode(cut_short=True)
        self._priorities.run_here(total, timeout)
        self._wait_for(lambda: self.writer.in_flight.done_items >= total, timeout)
        self._priorities.raise_error()

    def stop(self) -> None:
        """Stops at once, and reports what is thereby lost."""
        self.is_closed = True
        self.writer.close()
        self._priorities.close()
        if not self._has_stopped and (lost := self._unacknowledged()):
            self._undelivered = lost
            names = sorted(feed.table.name for feed in self._feeds)
            log.error("an adder for %s ended with %d items that the server never took", names, lost)
        self._has_stopped = True

    def shut_down(self, timeout: float) -> None:
        if self._has_stopped or lifecycle.is_forked():
            return
        self.is_closed = True
        try:
            if self.has_segments:
                self.send()
                self._buffer.end_episodes()
            self.send(cut_short=True)
            self._wait_for(lambda: not self._unacknowledged(), timeout)
        except ReplayError as error:
            log.error("the last flush failed: %s", error)
        finally:
            self.stop()

    def items_bound_for(self, table: str, servers: set[int]) -> int:
        own = (each.latest.identity for each in self._shards.connections if each.latest)
        if self._has_stopped or not self._writes_to(table) or servers.isdisjoint(own):
            return 0
        sent, cursor, ring = self._sent, self._buffer.cursor, self._buffer.ring
        unsent = self._complete_items() - self.writer.in_flight.total_items
        for feed, next_starts in sent.next_starts.items():
            unsent += len(feed.segments(ring, cursor, next_starts, False, limit=False)[0].start)
        return unsent + self.writer.waiting_for(table)

    def send_now(self, table: str, is_starved: bool = False) -> None:
        if not self._has_stopped and self._writes_to(table):
            self.send(cut_short=is_starved and self._adding_thread == threading.get_ident())

    def _on_timer(self) -> None:
        self.send(cut_short=self._timer_cuts)

    def _writes_to(self, table: str) -> bool:
        return any(feed.table.name == table for feed in self._feeds)

    def _encode(self, cut_short: bool) -> int:
        """Queues blocks of the items completed since the last. Returns the items queued so far."""
        with self._lock:
            sent = self._sent
            self._priorities.submit(sent.job)  # again, in case an interrupt cut the last call short
            if cut_short or not self._timer_cuts:
                self.writer.cancel_timer()
            cursor, has_more = self._buffer.cursor, True
            while has_more:
                after, has_more = self._encode_block(sent, cursor, cut_short)
                if self._sent is not sent:  # a signal handler has sent these items meanwhile
                    break
                sent = self._sent = after
                self._priorities.submit(sent.job)
            return self.items_sent

    def _encode_block(self, sent: _Sent, cursor: Cursor, cut_short: bool) -> tuple[_Sent, bool]:
        """Also tells whether more segments may be ready."""
        ring = self._buffer.ring
        found: dict[Feed, Items] = {}
        if cursor.items > sent.cursor.items:
            steps = completed_steps(ring, sent.cursor, cursor)
            found = {feed: feed.items(ring, steps, cursor.run_start) for feed in self._item_feeds}
        next_starts, dropped, has_more = {}, sent.dropped_segments, False
        for feed, starts in sent.next_starts.items():
            segments, next_starts[feed] = feed.segments(ring, cursor, starts, cut_short)
            has_more |= len(segments.start) == feed.most_a_block(ring)
            if self._options.when_full == "drop" and not cut_short and self._is_stalled():
                dropped += len(segments.start)
            elif len(segments.start):
                found[feed] = segments
                if not self.is_closed:
                    feed.note_sent(segments, self._buffer.num_envs)
        found = {feed: items for feed, items in found.items() if len(items.start)}
        job = self._job(found, self._oldest_needed(cursor, next_starts)) if found else sent.job
        return _Sent(cursor, job, next_starts, dropped), has_more

    def _job(self, found: Mapping[Feed, Items], oldest_needed: Ints) -> Job:
        ring = self._buffer.ring
        items = {feed: (each, feed.prioritizer.of_items(each.step)) for feed, each in found.items()}
        unprioritized = {
            feed.prioritizer: feed.builder.batch(ring, each.start, each.length)
            for feed, each in found.items()
            if feed.prioritizer.block_function
        }
        # Taken out while it works: if that is interrupted, the next block starts a new one.
        encoder, self._encoder = self._encoder, None
        delta = self._options.delta_encoded
        encoder = encoder or BlockEncoder(ring, self._feeds, self._episode_salt, delta)
        block = encoder.next_block(ring, items, oldest_needed, self._sent.job.block)
        self._encoder, self._sent_at = encoder, time.monotonic()
        return Job(block, unprioritized)

    def prioritize(self, steps: Ints) -> None:
        """Runs the priority functions of single items, on the items that staged rows complete."""
        ring, run_start = self._buffer.ring, self._buffer.cursor.run_start
        for feed in self._item_feeds:
            if feed.prioritizer.item_function:
                items = feed.items(ring, steps, run_start)
                each = (
                    feed.builder.each(ring, items.start, items.length) if len(items.start) else []
                )
                feed.prioritizer.stage(items.step, each, np.atleast_1d(self._sent.cursor.newest))

    def _oldest_needed(self, cursor: Cursor, next_starts: Mapping[SegmentFeed, Ints]) -> Ints:
        """For each environment, the first row that a later item can hold."""
        positions = [np.atleast_1d(field) for field in cursor[:3]]
        of_items = (feed.oldest_needed(*positions) for feed in self._item_feeds)
        return functools.reduce(np.minimum, [*of_items, *next_starts.values()])

    def _complete_items(self) -> int:
        """A segment counts from when it is encoded."""
        sent = self._sent
        return sent.job.block.total_items + self._buffer.cursor.items - sent.cursor.items

    def _unacknowledged(self) -> int:
        return self._complete_items() - self.writer.in_flight.acknowledged

    def _is_stalled(self) -> bool:
        return self._dropped_at == self.writer.in_flight.acknowledged

    def _has_room(self) -> bool:
        in_flight = self.writer.in_flight
        return (
            self._complete_items() - in_flight.acknowledged < (self.flow.most_items or 1)
            and self._sent.job.block.total_bytes - in_flight.done_bytes
            < self._options.max_in_flight_bytes
        )

    def _finds_room_in_time(self) -> bool:
        if self._has_room():
            return True
        acknowledged = self.writer.in_flight.acknowledged
        if not self._is_stalled() and self._waits_briefly(_GRACE_SECONDS):
            return True
        if self._dropped_at < 0:
            log.warning("the server is behind, so items are being dropped; see adder.stats()")
        self._dropped_at = acknowledged
        return False

    def _honour_explicit_limit(self) -> None:
        """One step can complete several items, and so overshoot the limit."""
        limit = self._options.max_in_flight_items
        if limit is not None and self._options.when_full == "wait":
            try:
                self._wait_for(
                    lambda: self._unacknowledged() <= limit, self._shards.timeout, in_add=True
                )
            except ReplayTimeout as error:
                # The step is recorded, so this call succeeds. The next one finds no room.
                log.warning("%s", error)

    def _waits_briefly(self, seconds: float) -> bool:
        with self._timing_the_wait():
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
            with self._timing_the_wait():
                self.writer.wait_until(is_done, timeout, advice, self._priorities.wait_reason)

    @contextlib.contextmanager
    def _timing_the_wait(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds_waiting += time.monotonic() - started
