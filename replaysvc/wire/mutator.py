"""Sends priority updates and deletions in the background."""

from __future__ import annotations

import collections
import itertools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc import lifecycle
from replaysvc.errors import ReplayError, log
from replaysvc.notifier import Notifier
from replaysvc.wire.codec import encode
from replaysvc.wire.control import journal, max_priority
from replaysvc.wire.generated.journal_pb2 import JournalEntry
from replaysvc.wire.generated.reverb_pb2 import MutateRequest
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.channel import Unreachable
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import Backoff, Wait, WaitReason
from replaysvc.wire.rpc.tasks import start_thread
from replaysvc.wire.rpc.watcher import Watcher

MAX_PENDING_UPDATES = 1_000_000
# Waiting mutations share a call, or a link with a long round trip could never keep up.
_KEYS_A_CALL = 16_384
_IDLE_SECONDS = 5.0


class Mutation(NamedTuple):
    table: str
    keys: NDArray[np.uint64]
    priorities: NDArray[np.float64] | None  # None deletes the items

    def encode(self) -> bytes:
        """Requests for one table can be joined end to end into one."""
        if self.priorities is None:
            request = MutateRequest(table=self.table, delete_keys=self.keys.tolist())
            return request.SerializeToString()
        # Field 2 of 20 bytes: field 1, the key, and field 2, the priority.
        updates = np.empty((len(self.keys), 22), np.uint8)
        updates[:, [0, 1, 2, 13]] = 0x12, 20, 0x08, 0x11
        updates[:, 3:13] = encode.long_varints(self.keys)
        updates[:, 14:] = self.priorities.astype("<f8")[:, None].view(np.uint8)
        return MutateRequest(table=self.table).SerializeToString() + updates.tobytes()


class _Pending(NamedTuple):
    make: Callable[[], Mutation]
    is_delete: bool
    submitted_at: float
    # Its keys are numbers `start` to `end` of all that were ever submitted.
    start: int
    end: int


class Mutator:
    """Applies mutations to one server in order. Reverb ignores keys that it does not hold.

    The public methods may be interrupted anywhere: each changes state in one assignment or append.
    """

    def __init__(self, watcher: Watcher) -> None:
        self.connection = watcher.connection
        self.failure: Unreachable | None = None  # from the last attempt, if it failed
        self._down_since: float | None = None
        # Guards the queues. Reentrant, since a signal handler may update or flush.
        self._lock = threading.RLock()
        self._pending: collections.deque[_Pending] = collections.deque()
        # Deletions that `drop_updates` kept. They are sent first.
        self._overdue: collections.deque[_Pending] = collections.deque()
        self._errors: collections.deque[ReplayError] = collections.deque(maxlen=16)
        self._done = 0  # how many keys have left `_pending`
        self._has_work, self._has_progressed = Notifier(), Notifier()
        self._running = threading.Lock()  # held by the thread that sends
        self._sending: Connection | None = None
        self._is_reading_arrays = False
        self._maximums = max_priority.Reporter(watcher)

    @property
    def submitted(self) -> int:
        """How many keys have been submitted so far."""
        with self._lock:
            return max(self._done, self._pending[-1].end if self._pending else 0)

    @property
    def backlog(self) -> int:
        return self.submitted - self._done

    @property
    def down_seconds(self) -> float | None:
        """For how long the server has been unreachable, if it is."""
        since = self._down_since
        return None if since is None or self._is_transferring else time.monotonic() - since

    @property
    def wait_reason(self) -> WaitReason:
        if self._is_reading_arrays:
            return WaitReason("their device is still computing them")
        if self._sending and (reason := self._sending.wait_reason):
            return reason
        if self._is_transferring:
            return retry.SLOW_LINK
        return retry.unreachable(failure) if (failure := self.failure) else retry.NO_ANSWER_YET

    def submit(self, size: int, make: Callable[[], Mutation], is_delete: bool) -> None:
        """`make` is called in the background, where it may wait for a device."""
        if not self._running.locked():
            lifecycle.shut_down_at_exit(self)
        with self._lock:
            start = self.submitted
            self._pending.append(_Pending(make, is_delete, time.monotonic(), start, start + size))
        self._wake()

    def wait_for(self, keys: int, wait: Wait, may_skip: Callable[[], bool] = lambda: False) -> bool:
        """Waits until the first `keys` ever submitted are applied. False if it skipped them."""

        def is_done() -> bool:
            with self._lock:
                return self._done >= keys and not (self._overdue and self._overdue[0].start < keys)

        while not is_done():
            self._wake()  # in case `submit` was interrupted before it did
            before = self._done
            if not self._has_progressed.wait_for(is_done, retry.POLL_SECONDS):
                if may_skip():
                    return False
                is_moving = self._done > before and not self.failure
                slowly = WaitReason("updates go in slowly", healthy=True)
                wait.check_deadline(slowly if is_moving else self.wait_reason)
        return True

    def take_error(self) -> ReplayError | None:
        """The oldest error of a mutation that could not be applied."""
        with self._lock:
            return self._errors.popleft() if self._errors else None

    def drop_updates(self) -> None:
        """Frees the memory that a lost server's updates take. Deletions are kept."""
        with self._lock:
            deletes = [each for each in self._pending if each.is_delete]
            dropped = self.backlog - sum(each.end - each.start for each in deletes)
            self._overdue.extend(deletes)
            self._finish(self.submitted)
        if dropped:
            log.warning("%d priority updates for %s were dropped", dropped, self.connection.address)

    def shut_down(self, timeout: float) -> None:
        wait = Wait(f"no answer to priority updates from {self.connection.address}", timeout)
        try:
            self.wait_for(self.submitted, wait)
        except ReplayError as error:
            log.error("%s", error)
            self.drop_updates()
            with self._lock:
                deletes, self._overdue = self._overdue, collections.deque()
            if count := sum(each.end - each.start for each in deletes):
                log.error("%d deletions for %s were dropped", count, self.connection.address)

    def close(self) -> None:
        """Frees the socket. A later mutation opens another."""
        if sending := self._sending:
            sending.close()

    @property
    def _is_transferring(self) -> bool:
        return self._sending is not None and self._sending.is_transferring

    def _wake(self) -> None:
        if self._running.locked():
            self._has_work.notify()
        else:
            start_thread(self._run)

    def _is_busy(self) -> bool:
        return bool(self._pending or self._overdue)

    def _run(self) -> None:
        backoff = Backoff()
        # Checked again after the release, for work that came as this thread was leaving.
        while self._is_busy() and self._running.acquire(blocking=False):
            while self._has_work.wait_for(self._is_busy, _IDLE_SECONDS):
                try:
                    self._send_oldest()
                except Unreachable as error:
                    self.failure, self._down_since = error, self._down_since or time.monotonic()
                    backoff.note_failure()
                    time.sleep(backoff.remaining)
                else:
                    self.failure = self._down_since = None
                    backoff.reset()
                    self._has_progressed.notify()
            self._running.release()

    def _send_oldest(self) -> None:
        with self._lock:
            queue = self._overdue or self._pending
            limit = queue[0].start + _KEYS_A_CALL if queue else 0
            batch = list(itertools.takewhile(lambda each: each.start < limit, queue))
        by_table: dict[str, list[tuple[Mutation, float]]] = collections.defaultdict(list)
        errors: list[Exception] = []
        self._is_reading_arrays = True
        for pending in batch:
            try:
                mutation = pending.make()
                by_table[mutation.table].append((mutation, pending.submitted_at))
            except Exception as error:
                errors.append(error)
        self._is_reading_arrays = False
        for table, mutations in by_table.items():
            try:
                self._send(table, mutations)
            except Unreachable:
                raise
            except Exception as error:
                errors.append(error)
        for problem in errors:
            log.error("a priority update was not applied: %s", problem)
            self._errors.append(
                problem if isinstance(problem, ReplayError) else ReplayError(problem)
            )
        end = batch[-1].end if batch else 0
        with self._lock:
            while self._overdue and self._overdue[0].end <= end:
                self._overdue.popleft()
            self._finish(end)

    def _send(self, table: str, mutations: list[tuple[Mutation, float]]) -> None:
        sending = self._sending = self._sending or self.connection.another()
        if self.failure:  # a short call finds out sooner whether the server is back
            sending.fetch_info()
        sending.change_table(
            "MutatePriorities", b"".join(mutation.encode() for mutation, _ in mutations)
        )
        if deleted := [mutation.keys for mutation, _ in mutations if mutation.priorities is None]:
            request = MutateRequest(table=table, delete_keys=np.concatenate(deleted).tolist())
            journal.submit(sending, JournalEntry(delete=request))
        for mutation, submitted_at in mutations:
            if mutation.priorities is not None:
                self._maximums.note(table, float(mutation.priorities.max(initial=0)), submitted_at)

    def _finish(self, keys: int) -> None:
        self._done = max(self._done, keys)
        while self._pending and self._pending[0].end <= keys:
            self._pending.popleft()
