"""Draws indices in proportion to their weights."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from replaysvc.trajectories.windows import Ints

_FAN_OUT, _MOST_ROOTS = 16, 2048
# A row of weights times this is its running sums.
_RUNNING = np.triu(np.ones((_FAN_OUT, _FAN_OUT)))


class SumTree:
    """Sums are computed afresh and never adjusted, so a huge weight leaves no error behind."""

    def __init__(self, size: int) -> None:
        # The leaves, and then each level's sums.
        self._levels: list[NDArray[np.float64]] = []
        while size > _MOST_ROOTS:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros(size * _FAN_OUT))
        self._levels.append(np.zeros(size))
        self._running_sums = self._levels[-1].cumsum()
        self.weights, self.total = self._levels[0], 0.0

    def set(self, indices: Ints, weights: NDArray[np.float64]) -> None:
        self.weights[indices] = weights
        for level, sums in zip(self._levels, self._levels[1:], strict=False):
            groups, indices = level.reshape(-1, _FAN_OUT), indices // _FAN_OUT
            if len(indices) > len(groups):
                indices = np.arange(len(groups))
            # Not a matrix product, whose rounding depends on the rows around it.
            sums[indices] = np.einsum("ij->i", groups.take(indices, 0))
        self._running_sums = self._levels[-1].cumsum()
        self.total = self._running_sums.item(-1)

    def draw(self, count: int, random: np.random.Generator) -> Ints:
        """Draws `count` indices, with replacement. `total` must be above 0."""
        # Each level has its own random number, so small weights keep precision beside large ones.
        fractions = random.random((len(self._levels), count))
        indices: Ints = self._running_sums.searchsorted(fractions[-1] * self.total, "right")
        for level, fraction in zip(self._levels[-2::-1], fractions, strict=False):
            running = level.reshape(-1, _FAN_OUT).take(indices, 0) @ _RUNNING
            chosen = (running > (fraction * running[:, -1])[:, None]).argmax(axis=1)
            indices = indices * _FAN_OUT + chosen
        if not (weights := self.weights.take(indices)).all():  # rounding can pick a weight of 0
            indices[weights == 0] = self.draw(np.count_nonzero(weights == 0), random)
        return indices
