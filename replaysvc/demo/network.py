"""The demo's Q-network: one flat vector of weights, so that processes can share it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from replaysvc.demo.catch import ACTIONS, COLUMNS, ROWS

_LAYERS = list(itertools.pairwise((ROWS * COLUMNS, 96, 96, ACTIONS)))


def initial_weights(seed: int) -> np.ndarray[Any, Any]:
    random = np.random.default_rng(seed)
    layers = [random.normal(0, rows**-0.5, (rows + 1) * columns) for rows, columns in _LAYERS]
    return np.array(np.concatenate(layers), np.float32)


def q_values(weights: Any, boards: Any, library: Any = np) -> Any:
    """The value of each action, as [boards, actions]. `library` is NumPy or TensorFlow."""
    values, start = library.reshape(boards, (-1, ROWS * COLUMNS)), 0
    for rows, columns in _LAYERS:
        if start:
            values = library.maximum(values, 0)
        end = start + (rows + 1) * columns
        layer = library.reshape(weights[start:end], (rows + 1, columns))
        values, start = values @ layer[:-1] + layer[-1], end
    return values
