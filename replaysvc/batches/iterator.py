"""The iterator of NumPy batches that every framework's dataset builds on."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Generic, Protocol

from typing_extensions import Self

from replaysvc.specs.samples import Data, ReplaySample


class Reader(Protocol):
    """One iterator's batches. Threads may share it."""

    @property
    def maybe_lost(self) -> int: ...

    @property
    def too_old(self) -> int: ...

    def take(self, convert: Callable[[ReplaySample], ReplaySample]) -> ReplaySample:
        """Waits for the next batch. Raises StopIteration once it is shut down."""

    def peek(self) -> ReplaySample | None:
        """The next batch, if it has been drawn already."""

    def shut_down(self, timeout: float) -> None: ...


class DirectReader:
    """A `Reader` that draws on the caller's thread, with nothing read ahead.

    `draw` is given a function that says whether the reader has been closed, to end a wait with.
    """

    maybe_lost = too_old = 0

    def __init__(
        self,
        draw: Callable[[Callable[[], bool]], ReplaySample],
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._draw, self._on_close, self._is_closed = draw, on_close, False

    def take(self, convert: Callable[[ReplaySample], ReplaySample]) -> ReplaySample:
        if self._is_closed:
            raise StopIteration
        return convert(self._draw(lambda: self._is_closed))

    def peek(self) -> None:
        return None

    def shut_down(self, timeout: float) -> None:
        self._is_closed = True
        self._on_close()


class ReadPlan(Protocol):
    """What to read, and how."""

    @property
    def batch_size(self) -> int: ...

    @property
    def spec(self) -> ReplaySample: ...

    @property
    def consumes(self) -> bool: ...

    @property
    def reads_ahead(self) -> bool: ...

    @property
    def group_size(self) -> int:
        """How many batches that are ready may be handed on as one."""

    def open(self) -> Reader: ...

    def for_worker(self, number: int) -> ReadPlan:
        """The plan for one worker of a DataLoader. It may warn, or raise."""


class Batches(Generic[Data]):
    """An endless iterator of `ReplaySample`s. It still works after any error, and after Ctrl-C.

    Threads may share it, and each batch then goes to one of them.
    """

    def __init__(self, plan: ReadPlan) -> None:
        # The reader is a separate object, so that its thread does not keep this iterator alive.
        self._plan, self._reader = plan, plan.open()
        weakref.finalize(self, self._reader.shut_down, 0.0).atexit = False

    @property
    def spec(self) -> ReplaySample:
        """Each array's shape and dtype."""
        return self._plan.spec

    @property
    def consumes(self) -> bool:
        """Whether sampling removes items from the table."""
        return self._plan.consumes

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
