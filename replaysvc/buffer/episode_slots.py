"""What a ring knows of each episode that it holds a step of. Each has a slot in these arrays."""

from __future__ import annotations

import numpy as np

from replaysvc.buffer.column_storage import Storage
from replaysvc.steps.block import Layout

# An episode's state. A closed one has ended, and its environment will start no other.
ENDED, OPEN, CLOSED = 0, 1, 2

_COPIED_BYTES = 16 << 20


class EpisodeSlots:
    """Slot 0 is no episode: that of padding, and of deleted steps.

    Attributes:
        length: The position of its last row, which is its number of steps.
        newest: The ring's row of its newest step.
        last_rows: A column for each of `Layout.last_columns`.
        free: The slots that are not in use.
    """

    def __init__(self, layout: Layout, storage: Storage, size: int) -> None:
        self._layout, self._storage = layout, storage
        self.length = np.zeros(size, np.int32)
        self.newest = np.zeros(size, np.int64)
        self.state = np.zeros(size, np.int8)
        self.last_rows = [storage.rows(leaf, size) for leaf in layout.last_leaves]
        self.free = list(range(size - 1, 0, -1))

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self.length) - 1 - len(self.free)

    def grown(self, size: int) -> EpisodeSlots:
        """A copy with this many slots."""
        new, old_size = EpisodeSlots(self._layout, self._storage, size), len(self.length)
        new.length[:old_size], new.newest[:old_size] = self.length, self.newest
        new.state[:old_size] = self.state
        new.free[size - old_size :] = self.free
        columns = zip(self.last_rows, new.last_rows, self._layout.last_leaves, strict=True)
        for source, target, leaf in columns:
            step = 1 + _COPIED_BYTES // max(1, leaf.nbytes)
            for start in range(1, old_size, step):
                slots = np.arange(start, min(start + step, old_size))
                target.put(slots, source.take(slots))
        return new
