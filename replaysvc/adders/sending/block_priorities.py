"""Runs `BlockPriority` functions between an adder's encoder and its writer.

The actor may hold a lock around `add` that such a function also takes. So the function never runs
in `add`, but on a thread of its own, and `add` waits for it only briefly.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Mapping, Sequence

from replaysvc.adders.staging.priorities import Prioritizer
from replaysvc.errors import log
from replaysvc.notifier import Notifier
from replaysvc.specs.nests import Nest
from replaysvc.wire.codec import encode
from replaysvc.wire.inflight import EncodedBlock
from replaysvc.wire.rpc.retry import WaitReason
from replaysvc.wire.writer import Writer

# Each time `add` has waited this long for the function, it may run this many more items ahead.
_PATIENCE_SECONDS, _ITEMS_AHEAD = 0.1, 256
_MOST_BYTES_AHEAD = 64 << 20
# A function that has not returned by then may be waiting for a lock that the flushing thread holds.
_TAKE_OVER_SECONDS = 1.0


@dataclasses.dataclass(eq=False)
class PendingBlock:
    """A block, and those of its items that still lack their priorities."""

    block: EncodedBlock
    items: Mapping[Prioritizer, Nest]
    # The thread that has claimed it, under the key 0. `setdefault` claims atomically.
    claim: dict[int, int] = dataclasses.field(default_factory=dict)


class BlockPriorities:
    """Gives blocks their priorities and sends them in order. With no function, sends at once."""

    def __init__(self, writer: Writer, prioritizers: Sequence[Prioritizer]) -> None:
        self.error: Exception | None = None
        self._writer = writer
        self._jobs: collections.deque[PendingBlock] = collections.deque()
        self._changed = Notifier()
        self._is_closed = False
        self._may_reach, self._waiting_since = 0, math.inf
        self._has_thread = any(each.block_function for each in prioritizers)
        if self._has_thread:
            threading.Thread(target=self._run, name="replaysvc-block-priority", daemon=True).start()

    def submit(self, job: PendingBlock) -> None:
        """Does nothing if the job was submitted before."""
        if not self._has_thread:
            self._writer.send(job.block)
        elif not self._is_done(job) and job not in list(self._jobs)[-1:]:
            self._jobs.append(job)

    def wake(self) -> None:
        self._changed.notify()

    def run_here(self, total_items: int, timeout: float | None) -> None:
        """Runs the jobs up to this item on the calling thread, which may hold the user's lock."""
        patience = _TAKE_OVER_SECONDS if timeout is None else min(timeout, _TAKE_OVER_SECONDS)
        try:
            for job in list(self._jobs):
                if job.block.total_items > total_items:
                    break
                if not self._claims(job):
                    is_done = self._changed.wait_for(
                        functools.partial(self._is_done, job), patience
                    )
                    if not is_done and patience < _TAKE_OVER_SECONDS:
                        break
                self._finish(job)
        finally:
            for job in list(self._jobs):
                if job.claim.get(0) == threading.get_ident():
                    job.claim.clear()
            self.wake()

    def lets_add_go_on(self, most_items: int) -> bool:
        """Whether `add` lacks room only because a function is slow, and has waited long enough."""
        in_flight, jobs = self._writer.in_flight, list(self._jobs)
        if not jobs or in_flight.total_items - in_flight.acknowledged >= max(1, most_items):
            self._waiting_since = math.inf
            return False
        newest, now = jobs[-1].block, time.monotonic()
        if newest.total_bytes - in_flight.done_bytes > _MOST_BYTES_AHEAD:
            return False
        if newest.total_items >= self._may_reach:
            self._waiting_since = min(self._waiting_since, now)
            if now - self._waiting_since >= _PATIENCE_SECONDS:
                self._may_reach, self._waiting_since = newest.total_items + _ITEMS_AHEAD, math.inf
        return newest.total_items < self._may_reach

    def wait_reason(self) -> WaitReason | None:
        in_flight = self._writer.in_flight
        if self._jobs and in_flight.acknowledged == in_flight.total_items:
            return WaitReason("its BlockPriority function has not returned")
        return None

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error:
            raise error

    def close(self) -> None:
        self._is_closed = True
        self.wake()

    def _run(self) -> None:
        def has_work() -> bool:
            return self._is_closed or any(map(self._claims, list(self._jobs)[:1]))

        while not self._is_closed:
            if self._changed.wait_for(has_work, 1.0) and not self._is_closed:
                for job in filter(self._claims, list(self._jobs)[:1]):
                    self._finish(job)

    def _claims(self, job: PendingBlock) -> bool:
        return job.claim.setdefault(0, threading.get_ident()) == threading.get_ident()

    def _is_done(self, job: PendingBlock) -> bool:
        return job.block.total_items <= self._writer.in_flight.total_items

    def _finish(self, job: PendingBlock) -> None:
        if not self._is_done(job):
            priorities = {}
            for prioritizer, items in job.items.items():
                name = prioritizer.table.name
                try:
                    priorities[name] = prioritizer.of_block(items, len(job.block.keys[name]))
                except Exception as error:
                    log.error("items for %r get the largest priority instead: %s", name, error)
                    self.error = error
            request = encode.with_priorities(job.block.request, priorities)
            self._writer.send(job.block._replace(request=request))
        with contextlib.suppress(ValueError):  # another thread has taken it over
            self._jobs.remove(job)
        self._changed.notify()
