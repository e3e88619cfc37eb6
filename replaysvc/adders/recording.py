"""What an adder needs of the place that it writes to: a server's tables, or a buffer."""

from __future__ import annotations

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, Protocol

from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Nest
from replaysvc.steps.block import Layout
from replaysvc.steps.calls import SingleEnvWriter, VectorEnvWriter
from replaysvc.steps.writer import StepWriter, Tick

if TYPE_CHECKING:
    from replaysvc.adders.watching.origins import Origin


@dataclasses.dataclass(frozen=True)
class AdderStats:
    """An adder's counts since it was made. An item of a step table is a step.

    Attributes:
        steps: Steps recorded.
        items_sent: Items handed to the connection.
        items_acknowledged: Items that the server has taken.
        items_dropped: For lack of room with `when_full="drop"`, or because the adder ended first.
        items_resent: Sent again after a broken connection. From a queue they may come twice.
        items_maybe_lost: An upper bound on acknowledged items that a crash of the server lost.
        episodes_abandoned: Cut off by `reset`, `close` or `max_length`.
        episodes_too_short: Shorter than one window, under `end_of_episode: write`.
        seconds_waiting: Time that `add` and `flush` spent waiting for the server.
    """

    steps: int = 0
    items_sent: int = 0
    items_acknowledged: int = 0
    items_dropped: int = 0
    items_resent: int = 0
    items_maybe_lost: int = 0
    episodes_abandoned: int = 0
    episodes_too_short: int = 0
    seconds_waiting: float = 0.0


def step_writer(layout: Layout, batch: tuple[int, ...], mode: str, strict: bool) -> StepWriter:
    return (
        VectorEnvWriter(layout, batch, mode, strict) if batch else SingleEnvWriter(layout, strict)
    )


class Recording(abc.ABC):
    """An adder that has started. `writer` checks and copies each call, and a subclass commits it.

    One thread adds, and any may flush, close or ask for stats. A call that raises has changed
    nothing. `values` are the parts of a `Row`, with the observation that followed the action, and
    `chosen` is a flag for each environment. `label` begins each message about a bad value.
    """

    is_closed = False

    def __init__(self, writer: StepWriter, label: str = "") -> None:
        self.writer: Any = writer
        self.label = label

    @property
    def phase(self) -> Any:
        """For each environment: `PLAYING`, `ENDED` or `RESETTING`."""
        return self.writer.ticks[-1].phase

    def begin(self, observation: Nest, chosen: Any) -> None:
        try:
            tick = self.writer.first(observation, chosen)
        except SpecError as error:
            raise self._labelled(error) from None
        self.commit(tick)

    def add(self, values: tuple[Any, ...], is_last: bool) -> None:
        try:
            tick = self.writer.step(values, is_last)
        except SpecError as error:
            raise self._labelled(error) from None
        self.commit(tick)

    def add_vector(
        self, values: tuple[Any, ...], flags: tuple[Any, Any], info: Any, mask: Any
    ) -> None:
        """`flags` are `terminated` and `truncated`. A discount of None follows from those."""
        try:
            tick = self.writer.step(values, flags, info, mask)
        except SpecError as error:
            raise self._labelled(error) from None
        self.commit(tick)

    def abandon(self, chosen: Any) -> None:
        self.commit(self.writer.abandon(chosen))

    @abc.abstractmethod
    def commit(self, tick: Tick) -> None: ...

    @abc.abstractmethod
    def flush(self, timeout: float | None) -> None: ...

    @abc.abstractmethod
    def close(self, timeout: float | None) -> None: ...

    @abc.abstractmethod
    def shut_down(self, timeout: float) -> None:
        """Closes within `timeout`, logs whatever is lost, and never raises."""

    @abc.abstractmethod
    def stats(self) -> AdderStats: ...

    def _labelled(self, error: SpecError) -> SpecError:
        return SpecError(f"{self.label}{error}")


class Destination(Protocol):
    # Stamps steps with their actor and policy version. None for a buffer.
    origin: Origin | None
    # The limit on a flush that cannot raise, as when the adder is garbage collected.
    last_flush_seconds: float

    def refuse_after_fork(self) -> None: ...

    def declared_row(self) -> Row | None:
        """The type of a step, or None if it is to be taken from the first one."""

    def observation_type(self, observation: Nest, batch: tuple[int, ...]) -> Nest: ...

    def row_type(self, observation_type: Nest, step: Row, batch: tuple[int, ...]) -> Row: ...

    def start(self, row: Row, batch: tuple[int, ...], mode: str) -> Recording: ...
