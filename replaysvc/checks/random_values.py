"""Random arrays that fit their specs."""

from __future__ import annotations

from typing import Any

import numpy as np

from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest

# How far values go where no bound stops them.
_INTEGER_SPAN = 9
_REAL_SPAN = 2.0


def random_nest(spec: Nest, generator: np.random.Generator) -> Nest:
    return nests.map_leaves(lambda leaf: random_array(leaf, generator), spec)


def random_array(leaf: Leaf, generator: np.random.Generator) -> np.ndarray[Any, Any]:
    """Uniform within the leaf's bounds. An open dimension gets a length of 1."""
    shape, dtype = leaf.fixed_shape, leaf.dtype
    if dtype == nests.STRING:
        letters = generator.integers(ord("a"), ord("z") + 1, (*shape, 4), np.uint8)
        return letters.view("S4").reshape(shape).astype(object)
    if dtype.kind in "biu":
        return np.asarray(generator.integers(*_integer_range(leaf), shape, dtype, endpoint=True))
    if dtype.kind == "c":
        real, imaginary = generator.uniform(-1, 1, (2, *shape))
        return np.asarray(real + 1j * imaginary, dtype)
    low, high = _real_range(leaf)
    share = generator.random(shape)
    # In this form the widest bounds do not overflow.
    return np.asarray(np.clip(low * (1 - share) + high * share, low, high)).astype(dtype)


def _integer_range(leaf: Leaf) -> tuple[Any, Any]:
    dtype = leaf.dtype
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # Python's integers, since floats cannot hold the ends of a 64-bit range.
    low, high = np.array(leaf.minimum, object), np.array(leaf.maximum, object)
    span = 255 if dtype == np.uint8 else _INTEGER_SPAN

    def ends(low: Any, high: Any) -> tuple[int, int]:
        low, high = (None if end in (np.inf, -np.inf) else end for end in (low, high))
        if low is None:
            low = 0 if high is None or high > 0 else high - span
        high = low + span if high is None else high
        return int(max(-(-low // 1), least)), int(min(high // 1, most))

    lows, highs = np.frompyfunc(ends, 2, 2)(low, high)
    return np.asarray(lows, dtype), np.asarray(highs, dtype)


def _real_range(leaf: Leaf) -> tuple[Any, Any]:
    low = np.asarray(-np.inf if leaf.minimum is None else leaf.minimum, float)
    high = np.asarray(np.inf if leaf.maximum is None else leaf.maximum, float)
    # Gymnasium writes "unbounded" as the dtype's largest number, which would overflow a learner.
    no_low, no_high = low < -1e30, high > 1e30
    low = np.where(no_low, np.where(no_high, _REAL_SPAN / 2, high) - _REAL_SPAN, low)
    return low, np.where(no_high, low + _REAL_SPAN, high)
