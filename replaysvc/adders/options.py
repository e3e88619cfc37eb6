"""How an adder sends, and how much it may have in flight."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from replaysvc.adders.cutters import Cutter
from replaysvc.errors import SpecError
from replaysvc.specs.arguments import require_count
from replaysvc.specs.messages import likely_fix
from replaysvc.wire.tables import TableInfo

_CONSUMED_ITEMS = 4
# About what a block and its answer take. An actor that is faster would do little but send.
_BURST_SECONDS = 0.002
_RATIO_STEPS = 256
# More would add no speed, and Reverb makes a sample request wait for the inserts queued before it.
_FREE_ITEMS = 4096
# A block's fixed cost is spread thin by this many rows, or bytes.
_BLOCK_ROWS, _BLOCK_BYTES = 1024, 4 << 20
# Chunks are cut where blocks are, so each environment should have several rows in one.
_FEWEST_BLOCK_STEPS = 8


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments that every adder takes; docs/adders.md describes them."""

    max_in_flight_items: int | None = None
    max_in_flight_bytes: int = 64 << 20
    max_delay: float = 0.25
    when_full: Literal["wait", "drop"] = "wait"
    strict: bool = False
    delta_encoded: bool = False
    shard: int | None = None

    def __post_init__(self) -> None:
        require_count(self.max_in_flight_bytes, "max_in_flight_bytes")
        for name in ("max_in_flight_items", "shard"):
            if getattr(self, name) is not None:
                require_count(getattr(self, name), name, least=0)
        if not (isinstance(self.max_delay, numbers.Real) and 0 <= self.max_delay < math.inf):
            raise SpecError(f"max_delay is {self.max_delay!r}, expected seconds from 0")
        object.__setattr__(self, "max_delay", float(self.max_delay))
        if self.when_full not in ("wait", "drop"):
            raise SpecError(f"when_full is {self.when_full!r}, expected 'wait' or 'drop'")


def options_from(keywords: Mapping[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    for name in keywords:
        if name not in known:
            raise SpecError(f"an adder has no option {name!r}: {likely_fix(name, known)}")
    return Options(**keywords)


class Window(NamedTuple):
    # `add` waits once this many finished items are unacknowledged.
    items: int
    # A block is sent once it holds this many.
    block_items: int
    # Items leave at once, unless a block left less than this long ago. None: they await others.
    burst_seconds: float | None = None


def window_for(options: Options, feeds: list[tuple[TableInfo, Cutter]], num_envs: int) -> Window:
    """The narrowest window that any of the tables asks for, unless the user set one."""
    items = options.max_in_flight_items
    if items is None:
        items = min(_default_items(table, cutter, num_envs) for table, cutter in feeds) * len(feeds)
    if options.max_delay == 0:
        return Window(items, 1)
    if any(table.max_times_sampled for table, _ in feeds):
        return Window(items, max(1, items), min(_BURST_SECONDS, options.max_delay))
    return Window(items, max(1, items // 2))


def block_steps(options: Options, row_bytes: int, num_envs: int) -> int:
    """The most steps that pass before finished items are sent, however few those are."""
    step_bytes = max(1, row_bytes) * num_envs
    steps = max(min(_BLOCK_ROWS // num_envs, _BLOCK_BYTES // step_bytes), _FEWEST_BLOCK_STEPS)
    return max(2, min(steps, options.max_in_flight_bytes // 4 // step_bytes))


def _default_items(table: TableInfo, cutter: Cutter, num_envs: int) -> int:
    if table.max_times_sampled:  # on-policy actors must not run ahead of their learner
        return max(_CONSUMED_ITEMS, num_envs)
    if table.limiter.has_ratio:
        return max(_RATIO_STEPS // cutter.period, 2 * num_envs)
    return max(_FREE_ITEMS, 4 * num_envs)
