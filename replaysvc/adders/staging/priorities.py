"""Where a new item's priority comes from."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders.staging.ring import ENV_SHIFT
from replaysvc.columns import NestDecoder
from replaysvc.errors import SpecError
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Nest
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.priorities import checked_priorities
from replaysvc.wire.tables import TableInfo

STEPS_TAKE_NO_PRIORITY = (
    "table {!r} holds steps, whose priorities belong to each learner: a new step gets the largest "
    "so far. For priorities from actors, use an n_step, sequence or episode table"
)


@dataclasses.dataclass(frozen=True)
class BlockPriority:
    """A priority function that takes a block of items at once, and returns one number for each.

    It runs on a background thread as the block is sent, or in `flush` and `close`. If it fails,
    the items go in as under "max", and the adder's next call raises the error.

    It may take a lock that the actor holds around `add`, which waits 0.1 s for it and then runs up
    to 256 more items ahead. A `flush` that has waited a second runs it again on its own thread, so
    flush under that lock only if it is an `RLock`.

    Attributes:
        function: Takes the items as one nest of arrays, like a batch's `data`.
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
    """The priorities of one table's new items."""

    def __init__(self, priority: Priority, table: TableInfo, largest: Callable[[], float]) -> None:
        self.table = table
        self.item_function = priority if callable(priority) else None
        self.block_function = priority.function if isinstance(priority, BlockPriority) else None
        self._largest = largest
        self._decode = NestDecoder(() if table.spec is None else table.spec)
        self._constant: float | None = None
        if not (self.item_function or self.block_function or isinstance(priority, str)):
            self._constant = float(checked_priorities(1.0 if priority is None else priority, table))
        # What `item_function` gave, by the step index of the row that completed the items.
        self._staged: dict[int, list[float]] = {}
        self._most_staged = 0

    def stage(self, steps: Ints, items: Sequence[Nest], sent: Ints) -> None:
        """Runs `item_function`. `sent` is each environment's newest row that has been encoded."""
        assert self.item_function
        if len(self._staged) > self._most_staged:
            self._staged = {i: x for i, x in self._staged.items() if i > sent[i >> ENV_SHIFT]}
            self._most_staged = 2 * len(self._staged) + 1024
        results = collections.defaultdict(list)
        for step, item in zip(steps.tolist(), items, strict=True):
            results[step].append(float(self._checked(self.item_function(self._decode(item)), 1)[0]))
        self._staged.update(results)

    def of_items(self, steps: Ints) -> NDArray[np.float64]:
        """Priorities of the items that these rows completed. `of_block` may replace them later."""
        if self.item_function:
            return np.array([x for i in dict.fromkeys(steps.tolist()) for x in self._staged[i]])
        return np.full(len(steps), self._largest() if self._constant is None else self._constant)

    def of_block(self, items: Nest, count: int) -> NDArray[np.float64]:
        assert self.block_function
        return self._checked(self.block_function(self._decode(items)), count)

    def _checked(self, result: Any, count: int) -> NDArray[np.float64]:
        label = f"table {self.table.name!r}: the priority function's result"
        values = as_array(result, label)
        if values.size != count:
            raise SpecError(f"{label} has shape {values.shape}, expected {count} number(s)")
        return checked_priorities(values.reshape(count), self.table)
