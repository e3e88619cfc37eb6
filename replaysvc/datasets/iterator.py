"""The iterator of NumPy batches that every framework's dataset builds on."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Sequence

from replaysvc import lifecycle
from replaysvc.datasets.batching import split
from replaysvc.datasets.filling import ItemError
from replaysvc.datasets.reading import Reading
from replaysvc.datasets.sources import open_source
from replaysvc.lifecycle import is_forked, refuse_after_fork
from replaysvc.specs.samples import ReplaySample
from replaysvc.wire import local
from replaysvc.wire.codec.decode import Record
from replaysvc.wire.rpc.retry import Wait, log
from replaysvc.wire.sampler import POLL_SECONDS


class Batches:
    """An endless iterator of `ReplaySample`s. It still works after any error that it raises."""

    def __init__(self, reading: Reading) -> None:
        # A `ReplaySample` of each array's shape and dtype.
        self.spec = reading.batcher.spec(reading.batch_size)
        # Whether sampling removes items from the table.
        self.consumes = reading.consumes
        self._reader = _Reader(reading)
        weakref.finalize(self, self._reader.close).atexit = False

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> ReplaySample:
        return self._reader.next_batch()

    @property
    def items_maybe_lost(self) -> int:
        """An upper bound on consumed items that broken connections kept from this iterator."""
        return self._reader.source.maybe_lost

    def close(self) -> None:
        """Ends the iteration, also for a thread that is waiting in it."""
        self._reader.close()

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Reader:
    """Apart from `Batches`, so that the thread which reads ahead does not keep that alive."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._names = [table.name for table, _ in reading.shares]
        self._label = f"{', '.join(map(repr, self._names))} at {reading.shards.name}"
        self._is_rate_limited = any(table.is_rate_limited for table, _ in reading.shares)
        self.source = open_source(reading.shards, reading.shares, reading.batcher.signature)
        self._source_lock = threading.Lock()
        self._ready: collections.deque[ReplaySample | Exception] = collections.deque()
        # The rest of a batch that one of its items spoilt.
        self._spared: list[Record] = []
        self._changed = threading.Condition()
        self._has_started = self._is_closed = False
        lifecycle.shut_down_at_exit(self)

    def next_batch(self) -> ReplaySample:
        refuse_after_fork()
        wait = None
        while not self._is_closed:
            # What is awaited may be sitting in an adder of this very thread.
            may_starve = (
                self._is_rate_limited or self.source.wait_reason.healthy or not self._has_started
            )
            if may_starve and not self._ready:
                local.hurry(self._names)
            wait = wait or Wait(f"no batch from {self._label}", self._reading.shards.timeout)
            sample = (
                self._take_ready() if self._reading.read_ahead else next(iter(self._draw(1)), None)
            )
            self._has_started = True
            if sample is not None:
                return sample
            if not self._is_closed:
                wait.check_deadline(self.source.wait_reason)
        raise StopIteration

    def close(self) -> None:
        if self._is_closed or is_forked():
            return
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        # A draw in progress ends the source itself.
        self._release_source()

    def shut_down(self, timeout: float) -> None:
        self.close()
        if self._source_lock.acquire(timeout=min(timeout, 1.0)):
            self._source_lock.release()

    def _draw(self, room: int) -> list[ReplaySample]:
        """Up to `room` batches, or none if the first is not there yet."""
        size = self._reading.batch_size
        try:
            with self._source_lock:
                group = max(1, room // 2) if self._reading.can_group else 1
                missing = max(0, group * size - len(self._spared))
                if self._is_closed or not self.source.poll(missing, (room - group) * size):
                    return []
                records = self._spared + self.source.take(missing)
                records, self._spared = records[: group * size], records[group * size :]
                try:
                    return split(self._reading.batcher.assemble(records), group)
                except ItemError as error:
                    self._spared += [record for record in records if record[0] != error.key]
                    raise
        finally:
            if self._is_closed:
                self._release_source()

    def _take_ready(self) -> ReplaySample | None:
        with self._changed:
            if not self._has_started:
                self._has_started = True
                threading.Thread(
                    target=self._read_ahead, name="replaysvc-batches", daemon=True
                ).start()
            if not self._ready:
                self._changed.wait(POLL_SECONDS)
            if not self._ready:
                return None
            result = self._ready.popleft()
            self._changed.notify_all()
        if isinstance(result, Exception):
            raise result
        return result

    def _read_ahead(self) -> None:
        limit = self._reading.read_ahead
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or len(self._ready) < limit)
                if self._is_closed:
                    return
                room = limit - len(self._ready)
            results: Sequence[ReplaySample | Exception]
            try:
                results = self._draw(room)
            except Exception as error:
                results = [error]
            if results:
                with self._changed:
                    self._ready.extend(results)
                    self._changed.notify_all()

    def _release_source(self) -> None:
        if not self._source_lock.acquire(blocking=False):
            return
        try:
            unused = self.source.close() + len(self._ready) * self._reading.batch_size
            unused += len(self._spared)
            self._ready.clear()
            self._spared = []
        finally:
            self._source_lock.release()
        if unused and self._reading.consumes:
            log.warning("closing lost up to %d items already drawn from %s", unused, self._label)
