"""The demo's game."""

from __future__ import annotations

from typing import Any

import dm_env
import numpy as np

ROWS, COLUMNS = 10, 9
ACTIONS = 3  # left, stay, right


class Catch(dm_env.Environment):  # type: ignore[misc]
    """A ball falls at an angle and bounces off the walls. Catching it pays 1, missing it -1.

    The observation shows the paddle, the ball, and more faintly where the ball has just been.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._random = np.random.default_rng(seed)
        self._row = ROWS - 1
        self._column = self._drift = self._paddle = 0

    def reset(self) -> Any:
        self._row, self._paddle = 0, COLUMNS // 2
        self._column = int(self._random.integers(COLUMNS))
        self._drift = int(self._random.integers(-1, 2))
        return dm_env.restart(self._drop_ball())

    def step(self, action: Any) -> Any:
        if self._row == ROWS - 1:
            return self.reset()
        self._paddle = min(max(self._paddle + int(action) - 1, 0), COLUMNS - 1)
        state = self._drop_ball()
        if self._row < ROWS - 1:
            return dm_env.transition(0.0, state)
        return dm_env.termination(1.0 if self._paddle == self._column else -1.0, state)

    def _drop_ball(self) -> np.ndarray[Any, Any]:
        state = np.zeros((ROWS, COLUMNS), np.float32)
        state[self._row, self._column] = 0.5
        if not 0 <= self._column + self._drift < COLUMNS:
            self._drift = -self._drift
        self._row += 1
        self._column += self._drift
        state[self._row, self._column] = state[-1, self._paddle] = 1.0
        return state

    def observation_spec(self) -> Any:
        return dm_env.specs.BoundedArray((ROWS, COLUMNS), np.float32, 0, 1)

    def action_spec(self) -> Any:
        return dm_env.specs.DiscreteArray(ACTIONS)

    def reward_spec(self) -> Any:
        return dm_env.specs.Array((), np.float32)

    def discount_spec(self) -> Any:
        return dm_env.specs.BoundedArray((), np.float32, 0, 1)
