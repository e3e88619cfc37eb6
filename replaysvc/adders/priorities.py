"""Where a new item's priority comes from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.cutters import Cut, Cutter
from replaysvc.errors import SpecError
from replaysvc.specs.arrays import as_array
from replaysvc.wire.priorities import checked_priorities
from replaysvc.wire.tables import TableInfo


@dataclasses.dataclass(frozen=True)
class BlockPriority:
    """A priority function that takes a block of items at once, and returns one number for each.

    It runs when the block is sent, which may be on a background thread.
    """

    function: Callable[[Any], Any]


Priority: TypeAlias = float | Literal["max"] | Callable[[Any], Any] | BlockPriority | None


def priorities_by_table(tables: str | Sequence[str], priority: Any) -> dict[str, Priority]:
    """From one priority for all the tables, or a mapping that names some of them."""
    names = [tables] if isinstance(tables, str) else list(tables)
    if not names or len(set(names)) < len(names):
        raise SpecError(f"expected a table's name or a list of different ones, got {tables!r}")
    if not isinstance(priority, Mapping):
        return dict.fromkeys(names, priority)
    if strays := [name for name in priority if name not in names]:
        raise SpecError(f"priority names {strays}, but this adder writes to {names}")
    return {name: priority.get(name) for name in names}


def require_priority(priority: Any, table: str) -> None:
    is_number = isinstance(priority, int | float | np.number)
    is_function = callable(priority) or isinstance(priority, BlockPriority)
    if not (is_number or is_function or priority is None or priority == "max"):
        raise SpecError(
            f"table {table!r}: priority is {priority!r}, expected a number, 'max', a function of "
            "one item or a BlockPriority"
        )


class Prioritizer:
    def __init__(
        self, priority: Priority, table: TableInfo, cutter: Cutter, largest: Callable[[], float]
    ) -> None:
        # As in Acme, a function of one item runs in the `add` that finishes the item.
        self.is_eager = callable(priority)
        self.earlier: list[float] = []
        self._priority: Any = 1.0 if priority is None else priority
        self._table, self._cutter, self._largest = table, cutter, largest
        if not self.is_eager and not isinstance(self._priority, str | BlockPriority):
            self._priority = float(checked_priorities(self._priority, table))

    def of_each(self, cut: Cut) -> list[float]:
        items = self._cutter.each(cut) if len(cut.start) else []
        return [float(self._checked(self._priority(item), 1)[0]) for item in items]

    def of_block(self, cut: Cut) -> NDArray[np.float64]:
        count = len(cut.start)
        if self.is_eager:
            return np.array(self.earlier)
        if isinstance(self._priority, BlockPriority):
            return self._checked(self._priority.function(self._cutter.block(cut)), count)
        return self.largest(count) if self._priority == "max" else np.full(count, self._priority)

    def largest(self, count: int) -> NDArray[np.float64]:
        return np.full(count, self._largest())

    def _checked(self, result: Any, count: int) -> NDArray[np.float64]:
        label = f"table {self._table.name!r}: the priority function's result"
        values = as_array(result, label)
        if values.size != count:
            raise SpecError(f"{label} has shape {values.shape}, expected {count} number(s)")
        return checked_priorities(values.reshape(count), self._table)
