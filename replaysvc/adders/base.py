"""What single and vector adders share: a lazy start, one thread at a time, and closing."""

from __future__ import annotations

import copy
import threading
import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from typing_extensions import Self

from replaysvc.adders.recording import AdderStats, Destination, Recording
from replaysvc.config.items import Row
from replaysvc.config.limits import MAX_INT32
from replaysvc.errors import ReplayError, ReplayTimeout, SpecError
from replaysvc.specs.arguments import require_count
from replaysvc.specs.nests import Nest
from replaysvc.steps.block import Layout
from replaysvc.steps.calls import ENDED
from replaysvc.steps.packing import Packer

if TYPE_CHECKING:
    from replaysvc.adders.staging.priorities import Priority
    from replaysvc.adders.watching.origins import Origin


class BaseAdder:
    def __init__(
        self, destination: Destination, batch: tuple[int, ...] = (), mode: str = ""
    ) -> None:
        self._destination, self._batch, self._mode = destination, batch, mode
        self._is_closed = False
        self.__setstate__({})

    @property
    def policy_version(self) -> int:
        """What a table with an `origin` stores with each step.

        It is the version that this thread last fetched or published, until a number is assigned.
        Assigning None makes it follow the weights again.
        """
        return self._origin.version if self._origin else 0

    @policy_version.setter
    def policy_version(self, version: int | None) -> None:
        if version is not None:
            require_count(version, "policy_version", least=0)
            if version > MAX_INT32:
                raise SpecError(f"policy_version is {version}, and the limit is {MAX_INT32:,}")
        if self._origin:
            self._origin.fixed_version = None if version is None else int(version)

    def flush(self, timeout: float | None = None) -> None:
        """Returns once the server holds every complete item; of a step table, every step.

        Args:
            timeout: Seconds until `ReplayTimeout`. By default, the client's timeout.
        """
        if self._recording and not self._recording.is_closed:
            self._recording.flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flushes and stops. After a `ReplayTimeout` the adder is still open, with nothing lost.

        Args:
            timeout: As for `flush`.
        """
        if self._recording:
            self._recording.close(timeout)
        self._is_closed = True

    def stats(self) -> AdderStats:
        """The counts so far. Any thread may ask."""
        return self._recording.stats() if self._recording else AdderStats()

    def add_priority_table(self, table_name: str, priority_fn: Priority) -> None:
        """Also writes every item to another table, at this priority. Call it before any step."""
        if (
            self._recording
            or self._first_observations
            or not hasattr(self._destination, "add_table")
        ):
            raise SpecError("add_priority_table must be called before the first step to a server")
        self._destination.add_table(table_name, priority_fn)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
            return
        # Closing must not replace the error, nor long delay a Ctrl-C or a timeout.
        self._is_closed = True
        if self._recording:
            is_urgent = isinstance(error, KeyboardInterrupt | ReplayTimeout)
            self._recording.shut_down(1.0 if is_urgent else self._destination.last_flush_seconds)

    def __getstate__(self) -> dict[str, Any]:
        if self._recording or self._first_observations:
            raise ReplayError("an adder pickles only before its first step: ship a new one")
        return {name: value for name, value in vars(self).items() if name != "_in_use"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._origin: Origin | None = self._destination.origin
        # Held in `add`, `add_first` and `reset`. A second thread is refused, and does not wait.
        self._in_use = threading.Lock()
        self._recording: Recording | None = None
        # If the table declares no types, they are taken from the first step. Until then, first
        # observations wait here, each as (spec, value, mask of the environments that it starts).
        self._first_observations: list[tuple[Nest, Nest, Any]] = []

    def _require_usable(self) -> None:
        self._destination.refuse_after_fork()
        if self._is_closed or (self._recording and self._recording.is_closed):
            raise ReplayError("this adder is closed")
        if self._in_use.locked():
            self._refuse_second_thread()

    def _refuse_second_thread(self) -> NoReturn:
        raise ReplayError(
            "another call is adding to this adder, and their episodes would be mixed up: give "
            "each thread an adder of its own"
        )

    def _begin(self, observation: Nest, chosen: Any) -> None:
        if not self._recording and (row := self._destination.declared_row()):
            self._start(row)
        if self._recording:
            self._recording.begin(observation, chosen)
            return
        spec = self._destination.observation_type(observation, self._batch)
        self._try_packing(Row(spec, (), (), (), ()), Row(observation, (), (), (), ()), chosen)
        self._first_observations.append((spec, copy.deepcopy(observation), np.copy(chosen)))

    def _start_from_step(self, step: Row, stepped: Any = True) -> Recording:
        row = self._destination.row_type(self._first_observations[0][0], step, self._batch)
        self._try_packing(row, step, stepped)
        recording = self._recording or self._start(row)
        for _, observation, chosen in self._first_observations:
            if np.any(chosen & (recording.phase < 0)):  # skips those that an interrupted call began
                recording.begin(observation, chosen)
        self._first_observations = []
        return recording

    def _abandon(self, chosen: Any) -> None:
        if self._in_use.locked():
            self._refuse_second_thread()
        with self._in_use:
            waiting = (
                (spec, value, own & ~np.asarray(chosen))
                for spec, value, own in self._first_observations
            )
            self._first_observations = [each for each in waiting if each[2].any()]
            if self._recording and np.any(chosen & (self._recording.phase != ENDED)):
                self._destination.refuse_after_fork()
                self._recording.abandon(chosen)

    def _try_packing(self, spec: Row, values: Row, chosen: Any) -> None:
        """Raises for values that would be refused, so that those never decide the spec."""
        packer = Packer(Layout(spec), self._batch)
        packer.ignore(~np.asarray(chosen))
        for pack, value in zip(packer.pack, values, strict=True):
            if value is not None or not self._batch:  # a vector's discounts may be left out
                pack(value, [])

    def _start(self, row: Row) -> Recording:
        recording = self._destination.start(row, self._batch, self._mode)
        seconds = self._destination.last_flush_seconds
        # At exit, `lifecycle` shuts all adders down instead, with one shared deadline.
        weakref.finalize(self, shut_down_safely, recording, seconds).atexit = False
        self._recording = recording
        return recording


def shut_down_safely(recording: Recording, timeout: float) -> None:
    # The garbage collector may run on the very thread that must read the acknowledgements.
    if threading.current_thread().daemon:
        threading.Thread(target=recording.shut_down, args=(timeout,), daemon=True).start()
    else:
        recording.shut_down(timeout)


def keep_given_origins(adder: BaseAdder) -> None:
    """Lets the adder accept steps that carry their own actor and policy version, as imports do."""
    if adder._origin:
        adder._origin.is_given = True
