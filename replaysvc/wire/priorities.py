"""Checks priorities, and sends updates of them in the background."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc import lifecycle
from replaysvc.config.model import Prioritized
from replaysvc.errors import ReplayError, SpecError
from replaysvc.wire.codec import encode
from replaysvc.wire.generated.control_pb2 import Request
from replaysvc.wire.generated.reverb_pb2 import MutateRequest
from replaysvc.wire.rpc import control, retry
from replaysvc.wire.rpc.channel import Channel, Unreachable
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import Wait, WaitReason, log
from replaysvc.wire.tables import TableInfo

# If every priority is zero, Reverb samples the same one or two items for ever.
PRIORITY_FLOOR = 1e-8
# priority ** exponent is summed over the table, and the sum must stay finite.
_MAX_LOG10_WEIGHT = 100
MAX_PENDING_UPDATES = 1_000_000

# By address and table. Adders in this process need not wait for the server to pass it on.
_largest_seen: dict[tuple[str, str], float] = {}


def checked_priorities(values: Any, table: TableInfo) -> NDArray[np.float64]:
    """A float64 copy that cannot harm the table."""
    try:
        priorities = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise SpecError(f"table {table.name!r}: priorities must be real numbers") from None
    exponents = [
        s.prioritized for s in (table.sampler, table.remover) if isinstance(s, Prioritized)
    ]
    largest = 10 ** min(300, _MAX_LOG10_WEIGHT / (max(exponents, default=0) or 1e-9))
    is_sound = (priorities <= largest) & (priorities >= (0 if exponents else -largest))
    if not is_sound.all():
        index = int(np.argmin(is_sound))
        which = f"priority {index} of {priorities.size}" if priorities.size > 1 else "the priority"
        raise SpecError(
            f"table {table.name!r}: {which} is {priorities.flat[index]}, expected a finite number"
            + (f" from 0 to {largest:.0e}" if exponents else "")
        )
    return np.maximum(priorities, PRIORITY_FLOOR) if exponents else priorities


def largest_priority(connections: list[Connection], table: str) -> float:
    """The largest that any learner has set, as far as this process knows; at least 1."""
    largest = 1.0
    for connection in connections:
        status = connection.latest and connection.latest.status
        published = status.max_priorities.get(table, 0.0) if status else 0.0
        largest = max(largest, published, _largest_seen.get((connection.address, table), 0.0))
    return largest


class Mutation(NamedTuple):
    table: str
    keys: NDArray[np.uint64]
    priorities: NDArray[np.float64] | None  # None deletes the items

    def encode(self) -> bytes:
        if self.priorities is None:
            request = MutateRequest(table=self.table, delete_keys=self.keys.tolist())
            return request.SerializeToString()
        # Field 2 of 20 bytes: field 1, the key, and field 2, the priority.
        updates = np.empty((len(self.keys), 22), np.uint8)
        updates[:, [0, 1, 2, 13]] = 0x12, 20, 0x08, 0x11
        updates[:, 3:13] = encode.long_varints(self.keys)
        updates[:, 14:] = self.priorities.astype("<f8")[:, None].view(np.uint8)
        return MutateRequest(table=self.table).SerializeToString() + updates.tobytes()


class Mutator:
    """Applies mutations to one server in order. Reverb ignores keys that it does not hold."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        # Raised by the next call of the client's.
        self.errors: collections.deque[ReplayError] = collections.deque(maxlen=16)
        self.wait_reason = retry.NO_ANSWER_YET
        self.down_since: float | None = None
        self.pending_keys = 0
        self._pending: collections.deque[tuple[int, Callable[[], Mutation]]] = collections.deque()
        self._changed = threading.Condition()
        self._reported: dict[str, float] = {}
        self._is_running = False

    def submit(self, size: int, make: Callable[[], Mutation]) -> None:
        """`make` is called in the background, where it may wait for a device."""
        with self._changed:
            self._pending.append((size, make))
            self.pending_keys += size
            self._changed.notify_all()
            if not self._is_running:
                self._is_running = True
                lifecycle.shut_down_at_exit(self)
                threading.Thread(target=self._run, name="replaysvc-priorities", daemon=True).start()

    def wait_for_backlog(self, keys: int, wait: Wait, skip_if_down: bool) -> None:
        with self._changed:
            while not self._changed.wait_for(lambda: self.pending_keys <= keys, 0.05):
                if skip_if_down and self.down_since is not None:
                    return
                wait.check_deadline(self.wait_reason)

    def shut_down(self, timeout: float) -> None:
        wait = Wait(f"no answer to priority updates from {self.connection.address}", timeout)
        try:
            self.wait_for_backlog(0, wait, skip_if_down=False)
        except ReplayError as error:
            log.error("%s", error)
        self.discard()

    def discard(self) -> None:
        with self._changed:
            dropped, self.pending_keys = self.pending_keys, 0
            self._pending.clear()
            self._changed.notify_all()
        if dropped:
            log.warning("%d priority updates for %s were dropped", dropped, self.connection.address)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._pending, timeout=5):
                    self._is_running = False
                    return
                batch = list(self._pending)
            try:
                self._apply(batch)
            except Unreachable as error:
                self.wait_reason = retry.unreachable(error)
                self.down_since = self.down_since or time.monotonic()
                time.sleep(retry.RETRY_SECONDS)

    def _apply(self, batch: list[tuple[int, Callable[[], Mutation]]]) -> None:
        for entry in batch:
            try:
                self._send(entry[1]())
            except Unreachable:
                raise
            except Exception as error:
                log.error("a priority update was not applied: %s", error)
                self.errors.append(error if isinstance(error, ReplayError) else ReplayError(error))
            with self._changed:
                if not self._pending or self._pending[0] is not entry:
                    return
                self.pending_keys -= self._pending.popleft()[0]
                self.wait_reason, self.down_since = WaitReason("the server is busy"), None
                self._changed.notify_all()

    def _send(self, mutation: Mutation) -> None:
        self.connection.call("MutatePriorities", mutation.encode())
        if mutation.priorities is not None:
            self._report_largest(mutation.table, float(mutation.priorities.max()))

    def _report_largest(self, table: str, priority: float) -> None:
        place = self.connection.address, table
        largest = _largest_seen[place] = max(priority, _largest_seen.get(place, 0.0))
        view = self.connection.latest or self.connection.fetch_info(retry.ATTEMPT_SECONDS)
        if view.status and largest > self._reported.get(table, 1.0):
            request = Request(max_priority=Request.MaxPriority(table=table, priority=largest))

            def post(channel: Channel) -> None:
                message = request.SerializeToString()
                control.post(channel, control.REQUEST_TABLE, message, retry.ATTEMPT_SECONDS)

            with contextlib.suppress(Unreachable):  # the next update tries again
                self.connection.attempt(post)
                self._reported[table] = largest
