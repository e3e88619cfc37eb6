"""An adder's arguments, checked and with their defaults."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypedDict

from replaysvc.adders.staging.priorities import Priority
from replaysvc.config import values
from replaysvc.errors import SpecError
from replaysvc.specs.arguments import require_count, require_known
from replaysvc.trajectories.builders import PaddingFn
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.writer import Writer


class FlowOptions(TypedDict, total=False):
    """The `AdderOptions` that Acme's `EpisodeAdder` does not take by position."""

    max_delay: float
    max_in_flight_bytes: int
    when_full: Literal["wait", "drop"]
    strict: bool
    shard: int | None
    name: str | None


class AdderOptions(FlowOptions, total=False):
    """The keyword arguments that every adder takes.

    Attributes:
        max_delay: Seconds until a complete item, or a step table's step, leaves. 0.25.
        max_in_flight_items: `add` waits while this many items, or steps, are unacknowledged. 0
            makes it synchronous. The default depends on the table.
        max_in_flight_bytes: The same in bytes. 64 MiB.
        when_full: "drop" drops and counts a step's items, where "wait" (the default) would wait.
        strict: Also refuses NaN anywhere, and values outside their declared bounds.
        delta_encoded: Stores integer arrays as differences over time, compressed.
        shard: The index of the server to write to. By default, adders take them in turn.
        name: The actor's, in `Client.actors` and for its steps' origin. By default, "host:pid".
    """

    max_in_flight_items: int | None
    delta_encoded: bool


@dataclasses.dataclass(frozen=True)
class Options:
    """`AdderOptions`, checked and with their defaults."""

    max_in_flight_items: int | None = None
    max_in_flight_bytes: int = 64 << 20
    max_delay: float = 0.25
    when_full: Literal["wait", "drop"] = "wait"
    strict: bool = False
    delta_encoded: bool = False
    shard: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        require_count(self.max_in_flight_bytes, "max_in_flight_bytes")
        for name in ("max_in_flight_items", "shard"):
            if getattr(self, name) is not None:
                require_count(getattr(self, name), name, least=0)
        if not (isinstance(self.max_delay, numbers.Real) and 0 <= self.max_delay < math.inf):
            raise SpecError(f"max_delay is {self.max_delay!r}, expected seconds from 0")
        object.__setattr__(self, "max_delay", float(self.max_delay))
        if self.name is not None:
            require_name(self.name, "name")
        if self.when_full not in ("wait", "drop"):
            raise SpecError(f"when_full is {self.when_full!r}, expected 'wait' or 'drop'")


def require_name(value: object, label: str) -> None:
    try:
        values.name(value)
    except SpecError as error:
        raise SpecError(f"{label}: {error}") from None


class WritePlan(NamedTuple):
    """Where an adder writes, and how."""

    shards: Shards
    priorities: Mapping[str, Priority]  # by table
    options: Options
    shard: int  # the shard to write to, unless it is down
    padding_fn: PaddingFn | None = None
    writer_class: type[Writer] = Writer


def make_plan(
    shards: Shards,
    priorities: Mapping[str, Priority],
    options: AdderOptions,
    padding_fn: PaddingFn | None = None,
) -> WritePlan:
    require_known(options, AdderOptions.__annotations__)
    checked = Options(**options)
    shard = shards.next_shard() if checked.shard is None else checked.shard
    if shard >= len(shards.connections):
        raise SpecError(f"shard is {shard}, but the client has {len(shards.connections)} servers")
    return WritePlan(shards, dict(priorities), checked, shard, padding_fn)
