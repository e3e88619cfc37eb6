"""The iterator of NumPy batches that every framework's dataset builds on."""

from __future__ import annotations

import weakref
from typing import Generic

from typing_extensions import Self

from replaysvc.datasets.reader import Reader
from replaysvc.datasets.reading import Reading
from replaysvc.specs.samples import Data, ReplaySample


class Batches(Generic[Data]):
    """An endless iterator of `ReplaySample`s. It still works after any error, and after Ctrl-C.

    Threads may share it, and each batch then goes to one of them.

    Attributes:
        spec: A `ReplaySample` of each array's shape and dtype.
        consumes: Whether sampling removes items from the table.
    """

    def __init__(self, reading: Reading) -> None:
        self.spec = reading.spec
        self.consumes = reading.consumes
        # A separate object, so that its thread does not keep this one alive.
        self._reader = Reader(reading)
        weakref.finalize(self, self._reader.shut_down, 0.0).atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ReplaySample[Data]:
        return self._reader.take(self._convert)

    @property
    def items_maybe_lost(self) -> int:
        """An upper bound on consumed items that broken connections kept from this iterator."""
        return self._reader.maybe_lost

    @property
    def samples_too_old(self) -> int:
        """How many samples `max_policy_lag` has left out."""
        return self._reader.too_old

    def close(self) -> None:
        """Ends the iteration, also for a thread that is waiting in it."""
        self._reader.shut_down(1.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _convert(self, sample: ReplaySample) -> ReplaySample:
        """The last stage, in which a framework's iterator brings a batch to its device."""
        return sample
