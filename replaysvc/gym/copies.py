"""Copies of what an actor or an environment may go on to change in place."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Nest


def copied(value: Nest, label: str) -> Nest:
    """The same nest, with any framework's arrays as NumPy arrays of their own.

    `copy.deepcopy` is slower, and refuses a PyTorch tensor that has a gradient.
    """
    if value is None or isinstance(value, int | float | str | bytes | np.generic):
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: copied(part, f"{label}[{key!r}]") for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [copied(part, f"{label}[{index}]") for index, part in enumerate(value)]
        if nests.is_named_tuple(value):
            return value._make(parts)  # type: ignore[union-attr]
        return tuple(parts) if isinstance(value, tuple) else parts
    if getattr(getattr(value, "dtype", None), "name", None) == "string":  # TensorFlow's
        return np.asarray(value)
    return as_array(value, label).copy()
