"""Bounds the strings in a staging ring, whose sizes no declaration gives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from replaysvc.adders.staging.item_makers import ItemMaker
from replaysvc.adders.staging.ring import StagingRing
from replaysvc.config import limits
from replaysvc.errors import SpecError
from replaysvc.steps.writer import Tick
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.encode import stored_bytes

_BLOCK_BYTES = 8 << 20


class StringBudget:
    """Counts the bytes of text, lists and images, for the size of a block and of an item."""

    def __init__(self, makers: Sequence[ItemMaker]) -> None:
        self._makers = makers
        self._new_bytes = 0  # since old strings were last freed
        # Items are measured only once this many more bytes have come.
        self._item_room = limits.MAX_ITEM_BYTES

    @property
    def fill_a_block(self) -> bool:
        return self._new_bytes > _BLOCK_BYTES

    @property
    def has_refused(self) -> bool:
        """Whether the newest step was refused, because its item would be too large."""
        return self._item_room < 0

    def free_old(self, ring: StagingRing, kept_rows: int, newest: Ints) -> None:
        if self.fill_a_block:
            ring.drop_strings(kept_rows, newest)
            self._new_bytes = 0

    def add(self, packed: Iterable[Any]) -> None:
        size = sum(stored_bytes(leaf) for leaf in packed if type(leaf) is not bytes)
        self._new_bytes += size
        self._item_room -= size

    def add_step(self, tick: Tick, ring: StagingRing, newest: Any, run_start: Any) -> None:
        """Raises if an item would be too large. `newest` are the step indices just written."""
        assert tick.step is not None and tick.outcome is not None
        self.add([*tick.step[len(tick.outcome) :], *tick.outcome])
        if self._item_room >= 0:
            return
        newest = np.atleast_1d(newest)
        t, earlier = ring.t[ring.rows(newest)], np.zeros_like(newest)
        for maker in self._makers:
            position = newest - run_start if maker.crosses_episodes else t
            earlier = np.maximum(earlier, np.minimum(position, maker.reach - 1))
        sizes = ring.text_bytes(newest, earlier)
        if sizes.max() > limits.MAX_ITEM_BYTES:
            rows = earlier[sizes.argmax()] + 1
            raise SpecError(
                f"with this step, {rows} rows hold {sizes.max():,} bytes of text, and the limit "
                "for an item is 1 GiB: shorten the texts or the items"
            )
        self._item_room = limits.MAX_ITEM_BYTES - int(sizes.max())
