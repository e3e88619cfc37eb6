"""Importance weights for prioritized replay."""

from __future__ import annotations

import sys

from replaysvc.specs.arrays import Array
from replaysvc.specs.samples import SampleInfo


def importance_weights(info: SampleInfo, beta: float | Array, *, normalize: bool = True) -> Array:
    """(table_size * probability) ** -beta, as float32, over the batch's largest if `normalize`.

    At beta = 1 they undo all of the bias against uniform sampling. Under a mixture or shards,
    `info` describes the whole, and so do the weights. Takes NumPy, TensorFlow, JAX and PyTorch.
    """
    probability, size = info.probability, info.table_size
    tf = sys.modules.get("tensorflow")
    if tf is not None and tf.is_tensor(probability):
        size, beta = (tf.cast(value, probability.dtype) for value in (size, beta))
        weights = (size * probability) ** -beta
        return tf.cast(weights / tf.reduce_max(weights) if normalize else weights, tf.float32)
    weights = (size * probability) ** -beta
    if normalize:
        weights = weights / weights.max()
    return weights.astype("float32") if hasattr(weights, "astype") else weights.float()
