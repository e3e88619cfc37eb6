"""Finds a step by its number.

A ring gives its steps ids, which count them in the order of arrival. Numbers come from writers, so
they run beside ids in spans: one for a buffer in one process, and one a block with many actors.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from replaysvc.trajectories.windows import Ints


class NumberIndex(NamedTuple):
    """Maps step numbers to ids. The newest span has no length, so it can grow with no update."""

    newest_number: int = 0
    newest_id: int = 0
    # The older spans, sorted by first number: each one's first number, first id and length.
    numbers: Ints = np.zeros(0, np.int64)
    ids: Ints = np.zeros(0, np.int64)
    lengths: Ints = np.zeros(0, np.int64)

    def find(self, numbers: Ints, oldest: int, count: int) -> Ints:
        """Each number's id if that is in `range(oldest, count)`, and else -1."""
        ids = numbers - (self.newest_number - self.newest_id)
        is_found = (ids >= max(oldest, self.newest_id)) & (ids < count)
        if self.newest_id > oldest and len(self.numbers):
            span = self.numbers.searchsorted(numbers, "right") - 1
            offsets = numbers - self.numbers[span]
            older = self.ids[span] + offsets
            is_older = (span >= 0) & (offsets < self.lengths[span]) & (older >= oldest)
            return np.where(is_found, ids, np.where(is_older, older, -1))
        return np.where(is_found, ids, -1)

    def extended(self, spans: Ints, oldest: int, count: int) -> NumberIndex:
        """A new index that also has a block's spans, whose steps get the ids from `count` on."""
        if len(spans) == 1 and spans[0, 0] - count == self.newest_number - self.newest_id:
            return self
        numbers = np.append(self.newest_number, spans[:, 0])
        lengths = np.append((count - self.newest_id) * bool(self.newest_number), spans[:, 1])
        ids = count - lengths[0] + lengths.cumsum() - lengths
        order = numbers[:-1].argsort()
        order = order[lengths[order] > 0]
        is_held = self.ids + self.lengths > oldest
        old = [each[is_held] for each in self[2:]]
        places = old[0].searchsorted(numbers[order])
        pairs = zip(old, (numbers, ids, lengths), strict=True)
        merged = (np.insert(each, places, new[order]) for each, new in pairs)
        return NumberIndex(int(numbers[-1]), int(ids[-1]), *merged)
