"""Draws one learner's batches from a step table's copy, and counts them for its reports."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from replaysvc import lifecycle
from replaysvc.buffer.viewers import Viewer
from replaysvc.datasets.step_tables.table_copy import TableCopy
from replaysvc.specs.samples import ReplaySample
from replaysvc.watching.readers import ReaderMeter
from replaysvc.wire.rpc.retry import WaitReason
from replaysvc.wire.rpc.shards import Shards


class CopyReader:
    """Threads may share it. `name` is the learner's."""

    def __init__(self, shards: Shards, copy: TableCopy, name: str | None) -> None:
        self._copy = copy
        self._meter = ReaderMeter(shards.connections, name, [copy.table.name], self._progress)

    def draw(
        self, viewer: Viewer, size: int, random: np.random.Generator, is_closed: Callable[[], bool]
    ) -> ReplaySample:
        """Waits for steps and for the rate limiter. Raises StopIteration once `is_closed`."""
        copy, meter = self._copy, self._meter
        lifecycle.refuse_after_fork()
        meter.ask(size)
        copy.note_sampling()
        if not (sample := copy.try_drawing(viewer, size, random)):
            with meter.waits.timing():
                sample = copy.draw(viewer, size, random, is_closed)
        meter.count(size)
        return sample

    def close(self) -> None:
        self._meter.shut_down(0.0)

    def _progress(self) -> tuple[WaitReason, int]:
        return self._copy.wait_reason, self._copy.steps_behind
