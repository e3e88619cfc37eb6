"""Waits for a batch on a thread of its own, so that TensorFlow's threads never wait for long.

TensorFlow cannot cancel a call into Python. One that waited for a batch would hold up Ctrl-C, the
exit, and even a `break` out of a loop over a `prefetch`.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from replaysvc.batches.iterator import Batches
from replaysvc.errors import log

_POLL_SECONDS = 0.1


class PolledBatches:
    """One tf.data iterator's batches. One thread at a time may poll."""

    def __init__(self, open_batches: Callable[[], Iterator[Any]]) -> None:
        self._open = open_batches
        self._batches: Iterator[Any] | None = None
        # True asks the thread for a batch, and False ends it.
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._has_asked = self._is_closed = False
        threading.Thread(target=self._run, name="replaysvc-tf-data", daemon=True).start()

    def poll(self) -> Any:
        """The next batch, or None if it has not come yet. Raises what `next` does."""
        if not self._has_asked:
            if isinstance(self._batches, Batches) and self._batches._reader.peek():
                return next(self._batches)
            self._has_asked = True
            self._requests.put(True)
        try:
            result = self._results.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        self._has_asked = False
        if not isinstance(result, Exception):
            return result
        try:
            raise result
        finally:
            del result  # its traceback holds this frame

    def close(self) -> None:
        """Tells the thread and the reader to stop, without waiting for them."""
        self._is_closed = True
        self._requests.put(False)
        if isinstance(self._batches, Batches):
            self._batches._reader.shut_down(0.0)

    def _run(self) -> None:
        while self._requests.get():
            try:
                if self._batches is None:
                    self._batches = self._open()
                if not self._is_closed:
                    self._results.put(next(self._batches))
            except Exception as error:
                self._results.put(error)
        with contextlib.suppress(queue.Empty):
            is_batch = not isinstance(self._results.get_nowait(), Exception)
            if is_batch and isinstance(self._batches, Batches) and self._batches.consumes:
                log.warning("dropping a tf.data iterator lost a batch that it had already drawn")
