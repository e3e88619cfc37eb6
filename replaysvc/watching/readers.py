"""What an iterator or a buffer counts, so that its servers can list it as a learner."""

from __future__ import annotations

import secrets
import time
import weakref
from collections.abc import Callable, Sequence

from replaysvc.watching import reports
from replaysvc.watching.meters import Waits
from replaysvc.wire.generated.watching_pb2 import Report
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import WaitReason

# A shorter wait is an ordinary round trip, and is reported with no reason.
_LONG_WAIT_SECONDS = 1.0


class ReaderMeter:
    """Implements `reports.Meter`. It takes no lock, and does not keep its reader alive.

    `progress` is a method of the reader. It gives why the reader waits, and by how many steps its
    copies of step tables trail their logs, or None if it has no copy.
    """

    def __init__(
        self,
        servers: Sequence[Connection],
        name: str | None,
        tables: Sequence[str],
        progress: Callable[[], tuple[WaitReason, int | None]],
    ) -> None:
        self.waits = Waits()
        self._servers, self._name, self._tables = servers, name, tables
        self._progress, self._id = weakref.WeakMethod(progress), secrets.randbits(64)
        self._samples, self._sampled_at, self._batch_size = 0, 0.0, 0
        self._is_closed = False

    def ask(self, size: int) -> None:
        """Call it before each batch. Reports start with the first."""
        if not self._batch_size:
            reports.watch_reader(self._servers, self)
        self._batch_size = size

    def count(self, size: int) -> None:
        self._samples += size
        self._sampled_at = time.monotonic()

    def shut_down(self, timeout: float) -> None:
        self._is_closed = True
        if self._batch_size:
            reports.send_soon()

    def measure(self) -> reports.Measurement:
        progress = self._progress()
        report = Report(
            id=self._id,
            name=self._name or reports.default_name(),
            tables=self._tables,
            is_closed=self._is_closed or not progress,  # first, so that `count` is then final
            count=self._samples,
            batch_size=self._batch_size,
        )
        if progress and not report.is_closed:
            why, behind = progress()
            if behind is not None:
                report.steps_behind = behind
            if self.waits.in_progress() > _LONG_WAIT_SECONDS:
                report.wait_reason = why.reason
        return reports.Measurement(report, self.waits.so_far(), counted_at=self._sampled_at)
