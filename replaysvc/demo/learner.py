"""The demo's learner: Q-learning in TensorFlow. Importing this file imports TensorFlow."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from replaysvc.demo.network import q_values
from replaysvc.errors import ReplayError


class Learner:
    def __init__(self, dataset: Any, weights: np.ndarray[Any, Any], discount: float) -> None:
        self._samples = iter(dataset)
        self._weights = tf.Variable(weights)
        self._target = tf.Variable(weights)
        self._discount = discount
        self._optimizer = tf.keras.optimizers.Adam(2e-3)
        self._step = tf.function(self._update, autograph=False)

    def learn(self, steps: int) -> np.ndarray[Any, Any]:
        """Takes some steps towards a fixed target network, and returns the new weights."""
        self._target.assign(self._weights)
        try:
            for _ in range(steps):
                self._step()
        except tf.errors.OpError as error:
            raise ReplayError(f"the learner stopped: {error.message}") from None
        return np.asarray(self._weights.numpy())

    def _update(self) -> None:
        batch = next(self._samples).data
        best_next = tf.reduce_max(q_values(self._target, batch.next_observation, tf), axis=1)
        target = batch.reward + self._discount * batch.discount * best_next
        with tf.GradientTape() as tape:
            values = q_values(self._weights, batch.observation, tf)
            loss = tf.reduce_mean(tf.square(target - tf.gather(values, batch.action, batch_dims=1)))
        self._optimizer.apply_gradients([(tape.gradient(loss, self._weights), self._weights)])
