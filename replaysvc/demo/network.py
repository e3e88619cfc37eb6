"""The demo's Q-network: one flat vector of weights, so that processes can share it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from replaysvc.demo.catch import ACTIONS, COLUMNS, ROWS

Array = np.ndarray[Any, Any]
_LAYERS = list(itertools.pairwise((ROWS * COLUMNS, 96, 96, ACTIONS)))


def initial_weights(seed: int) -> Array:
    random = np.random.default_rng(seed)
    layers = [random.normal(0, rows**-0.5, (rows + 1) * columns) for rows, columns in _LAYERS]
    return np.array(np.concatenate(layers), np.float32)


def q_values(weights: Array, boards: Array) -> Array:
    """The value of each action, as [boards, actions]."""
    return _activations(_layers(weights), boards)[-1]


def loss_gradient(weights: Array, boards: Array, actions: Array, targets: Array) -> Array:
    """The gradient of mean((Q(board, action) - target) ** 2), by backpropagation."""
    layers, gradient = _layers(weights), np.empty_like(weights)
    *inputs, values = _activations(layers, boards)
    taken = np.arange(len(actions)), actions
    delta = np.zeros_like(values)
    delta[taken] = 2 * (values[taken] - targets) / len(actions)
    for layer, result, below in list(zip(layers, _layers(gradient), inputs, strict=True))[::-1]:
        result[:-1], result[-1] = below.T @ delta, delta.sum(axis=0)
        delta = (delta @ layer[:-1].T) * (below > 0)
    return gradient


def _layers(weights: Array) -> list[Array]:
    """Views of the vector, one matrix for each layer. A matrix's last row is the bias."""
    layers, start = [], 0
    for rows, columns in _LAYERS:
        end = start + (rows + 1) * columns
        layers.append(weights[start:end].reshape(rows + 1, columns))
        start = end
    return layers


def _activations(layers: list[Array], boards: Array) -> list[Array]:
    """Each layer's input, and then the network's output."""
    activations = [boards.reshape(-1, ROWS * COLUMNS)]
    for layer in layers:
        output = activations[-1] @ layer[:-1] + layer[-1]
        activations.append(output if layer is layers[-1] else np.maximum(output, 0))
    return activations
