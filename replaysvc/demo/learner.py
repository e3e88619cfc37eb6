"""The demo's learner: Q-learning with Adam, in NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaysvc.demo.network import Array, loss_gradient, q_values

_MEAN_DECAY, _SQUARE_DECAY = 0.9, 0.999


class Learner:
    def __init__(self, batches: Iterator[Any], weights: Array, discount: float) -> None:
        self._batches = batches
        self._weights = weights.copy()
        self._discount = discount
        # Adam's running averages of the gradient and of its square.
        self._mean, self._square = np.zeros_like(weights), np.zeros_like(weights)
        self._steps = 0

    def learn(self, steps: int, learning_rate: float) -> Array:
        """Takes some steps towards a fixed target network, and returns the new weights."""
        target_weights = self._weights.copy()
        for _ in range(steps):
            batch = next(self._batches).data
            best_next = q_values(target_weights, batch.next_observation).max(axis=1)
            targets = batch.reward + self._discount * batch.discount * best_next
            gradient = loss_gradient(self._weights, batch.observation, batch.action, targets)
            self._adam_step(gradient, learning_rate)
        return self._weights

    def _adam_step(self, gradient: Array, learning_rate: float) -> None:
        self._steps += 1
        self._mean += (1 - _MEAN_DECAY) * (gradient - self._mean)
        self._square += (1 - _SQUARE_DECAY) * (gradient**2 - self._square)
        mean = self._mean / (1 - _MEAN_DECAY**self._steps)
        square = self._square / (1 - _SQUARE_DECAY**self._steps)
        self._weights -= learning_rate * mean / (np.sqrt(square) + 1e-7)
