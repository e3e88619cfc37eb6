"""Keeps priorities within the range that a table can sample by."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.config.sampling import Prioritized
from replaysvc.errors import SpecError, log
from replaysvc.wire.control import max_priority
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.tables import TableInfo

# If every priority is zero, Reverb samples the same one or two items for ever.
PRIORITY_FLOOR = 1e-8
# An item's weight is priority ** exponent, and Reverb keeps running sums of weights. A large weight
# leaves a rounding error behind when it goes, which must stay far below the smallest weight.
_LEAST_WEIGHT, _WIDEST_WEIGHT_RATIO = 1e-5, 1e10
# Above this total, rounding makes Reverb rebuild its sums so often that the table stalls.
_MOST_TOTAL_WEIGHT = 1e10
# A larger max_size stands for "no limit", and is never reached.
_MOST_ITEMS = 10**7
# A weight beyond this comes from a learner that has diverged, and is refused like infinity.
_LOG10_ABSURD_WEIGHT = 100

_tables_warned_of: set[str] = set()


def checked_priorities(values: Any, table: TableInfo) -> NDArray[np.float64]:
    """A float64 copy, clipped to the table's range. Raises SpecError for invalid priorities."""
    try:
        priorities = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise SpecError(f"table {table.name!r}: priorities must be real numbers") from None
    exponents = _exponents(table)
    largest = _priority_of(_LOG10_ABSURD_WEIGHT, max(exponents, default=0))
    is_sound = (priorities <= largest) & (priorities >= (0 if exponents else -largest))
    if not is_sound.all():
        index = int(np.argmin(is_sound))
        which = f"priority {index} of {priorities.size}" if priorities.size > 1 else "the priority"
        raise SpecError(
            f"table {table.name!r}: {which} is {priorities.flat[index]}, expected a finite number"
            + (f" from 0 to {largest:.0e}" if exponents else "")
        )
    return _clipped(priorities, table) if exponents else priorities


def largest_priority(connections: list[Connection], table: str) -> float:
    """The largest that any learner has set, within the table's range; at least 1."""
    largest = max(max_priority.known(connection, table) for connection in connections)
    for connection in connections:
        if connection.latest and (info := connection.latest.tables.get(table)):
            # A client of another release may have reported anything.
            largest = min(largest, priority_range(info)[1])
    return largest


def priority_range(table: TableInfo) -> tuple[float, float]:
    exponent = max(_exponents(table), default=0)
    if not exponent:
        return PRIORITY_FLOOR, _priority_of(_LOG10_ABSURD_WEIGHT, 0)
    least = max(PRIORITY_FLOOR, _priority_of(math.log10(_LEAST_WEIGHT), exponent))
    most_weight = min(
        least**exponent * _WIDEST_WEIGHT_RATIO,
        _MOST_TOTAL_WEIGHT / min(table.max_size, _MOST_ITEMS),
    )
    return least, _priority_of(math.log10(most_weight), exponent)


def _clipped(priorities: NDArray[np.float64], table: TableInfo) -> NDArray[np.float64]:
    least, most = priority_range(table)
    clipped = np.minimum(np.maximum(priorities, least), most)
    if table.name not in _tables_warned_of:
        # A priority near zero means "the lowest", so clipping it up needs no warning.
        changed = (clipped != priorities) & (priorities > PRIORITY_FLOOR)
        if changed.any():
            _tables_warned_of.add(table.name)
            log.warning(
                "table %r: a priority of %g is outside the range that it can sample by, so this "
                "and later ones are clipped to between %.3g and %.3g. Rescale your priorities.",
                *(table.name, priorities[changed].flat[0], least, most),
            )
    return clipped


def _exponents(table: TableInfo) -> list[float]:
    selectors = table.sampler, table.remover
    return [each.prioritized for each in selectors if isinstance(each, Prioritized)]


def _priority_of(log10_weight: float, exponent: float) -> float:
    return float(10 ** min(300, log10_weight / (exponent or 1e-9)))
