"""The client's timeouts, how it retries and polls, and what a waiting caller is told."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from replaysvc.errors import ReplayTimeout, log
from replaysvc.wire.tables import TableInfo

# Without a timeout, a wait ends once the server has been out of reach for this long.
UNREACHABLE_SECONDS = 120.0
# How long a connection may be silent before its attempt is given up: usually, and at most.
ATTEMPT_SECONDS, LONGEST_ATTEMPT_SECONDS = 2.0, 20.0
# How long a change to a table may be silent. It waits for the table's lock, which a save holds.
TABLE_LOCK_SECONDS = 10.0
# Even a wait whose time is up gives one attempt this long.
FAIR_CHANCE_SECONDS = 0.5
# How often a wait checks its deadline, and any condition that cannot wake it.
POLL_SECONDS = 0.05
# How often a client asks for a server's state in the background. The status is renewed as often.
REFRESH_SECONDS = 1.0
# The slowest link assumed where progress cannot be seen, as inside a proxy's buffers.
SLOWEST_BYTES_A_SECOND = 16 << 10
# A long wait is logged after this long, and then ever less often.
_FIRST_REPORT_SECONDS = 10.0
_LONGEST_SILENCE_SECONDS = 600.0

# Not the module's generator, which users seed: actors must not retry in step, nor change its draws.
_jitter = random.SystemRandom()


class WaitReason(NamedTuple):
    """Why nothing is moving. A rate limiter is a healthy reason; a silent server is not."""

    reason: str
    healthy: bool = False


NO_ANSWER_YET = WaitReason("the server has not answered")
SLOW_LINK = WaitReason("data is moving, but the link is slow", healthy=True)


def polling(
    shortest: float = 0.0005,
    longest: float = POLL_SECONDS,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[float]:
    """Yields the seconds so far: at once, and then after each pause of a quarter of that time."""
    began = time.monotonic()
    while True:
        yield time.monotonic() - began
        sleep(min(max(shortest, (time.monotonic() - began) / 4), longest))


class Backoff:
    """When to try again. The pause is half as long as the outage so far, less a random part."""

    def __init__(self) -> None:
        self.retry_at = -math.inf
        self._down_since = math.inf

    @property
    def remaining(self) -> float:
        return max(0.0, self.retry_at - time.monotonic())

    def note_failure(self) -> None:
        now = time.monotonic()
        self._down_since = min(self._down_since, now)
        pause = min(max(2 * POLL_SECONDS, (now - self._down_since) / 2), ATTEMPT_SECONDS)
        self.retry_at = now + pause * _jitter.uniform(0.5, 1)

    def reset(self) -> None:
        self.retry_at, self._down_since = -math.inf, math.inf


class Wait:
    """The deadline of one wait. With no timeout, only a lasting unhealthy reason ends it."""

    def __init__(self, missing: str, timeout: float | None) -> None:
        """`missing` begins each message, such as "no answer from host:port"."""
        self.missing = missing
        self._timeout = timeout
        self._started = self._last_healthy = time.monotonic()
        self._next_report = _FIRST_REPORT_SECONDS

    @property
    def remaining(self) -> float:
        if self._timeout is None:
            return self._last_healthy + UNREACHABLE_SECONDS - time.monotonic()
        return self._started + self._timeout - time.monotonic()

    @property
    def attempt_seconds(self) -> float:
        """How long one attempt may be silent, for a caller that knows nothing of the link."""
        return min(LONGEST_ATTEMPT_SECONDS, max(FAIR_CHANCE_SECONDS, self.remaining))

    def check_deadline(self, why: WaitReason, advice: str = "") -> None:
        """Goes on waiting, or raises ReplayTimeout."""
        now = time.monotonic()
        if why.healthy:
            self._last_healthy = now
        elapsed = now - self._started
        if self.remaining <= 0:
            seconds = math.floor(elapsed) if self._timeout is None else self._timeout
            raise ReplayTimeout(f"{self.missing} in {seconds:g} s: {why.reason}{advice}")
        if elapsed >= self._next_report:
            self._next_report = elapsed + min(2 * elapsed, _LONGEST_SILENCE_SECONDS)
            log.warning("%s in %.0f s, still waiting: %s", self.missing, elapsed, why.reason)


def unreachable(error: Exception) -> WaitReason:
    return WaitReason(f"the server is unreachable ({error})")


def why_no_samples(table: TableInfo, wanted: int) -> WaitReason:
    if table.size > table.inserts:
        return _dead(table)
    if table.size < table.limiter.min_size:
        unit = "steps" if table.has_steps else "items"
        start = table.limiter.min_size
        return WaitReason(f"it holds {table.size} {unit} and samples start at {start}", True)
    if table.samples_allowed >= wanted:
        return NO_ANSWER_YET
    if table.max_times_sampled == 1 and table.size < wanted:
        return WaitReason(f"it holds {table.size} items and the batch needs {wanted} more", True)
    return WaitReason(f"the rate limiter waits for more inserts ({_balance(table)})", True)


def why_no_inserts(table: TableInfo) -> WaitReason | None:
    if table.size > table.inserts:
        return _dead(table)
    if table.inserts_allowed:
        return None
    if table.max_times_sampled and table.size >= table.max_size:
        return WaitReason(f"the queue is full ({table.size} items) and waits for a learner", True)
    return WaitReason(f"the rate limiter waits for more samples ({_balance(table)})", True)


def _balance(table: TableInfo) -> str:
    ratio = table.limiter.samples_per_insert
    return f"{table.inserts} inserts and {table.samples} samples, at {ratio:g} samples an insert"


def _dead(table: TableInfo) -> WaitReason:
    return WaitReason(f"{table.name!r} has stopped working, as it does after a bad priority")
