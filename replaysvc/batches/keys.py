"""The keys and priorities that a learner hands back, from any framework."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import SpecError
from replaysvc.specs.arrays import as_array


def as_keys(keys: Any) -> NDArray[np.uint64]:
    """The keys as a uint64 copy. PyTorch holds keys as int64, and JAX as pairs of uint32."""
    if isinstance(keys, list | tuple):
        with contextlib.suppress(AttributeError, TypeError):
            # NumPy would make floats of a list with keys on both sides of 2**63.
            return np.array([key.__index__() % 2**64 for key in keys], np.uint64)
    array = as_array(keys, "keys")
    if array.dtype == np.uint32 and array.ndim > 1 and array.shape[-1] == 2:
        return array.astype("<u4", order="C").view("<u8")[..., 0]
    if array.dtype not in (np.uint64, np.int64):
        raise SpecError(
            f"keys are {array.dtype.name}, which has lost some of their 64 bits: pass "
            "`sample.info.key` as it came"
        )
    return array.astype(np.uint64)


def with_priorities(keys: Any, priorities: Any) -> tuple[NDArray[np.uint64], NDArray[Any]]:
    """Flat keys and priorities of equal length. A window's one priority goes to all its keys."""
    checked, values = as_keys(keys), as_array(priorities, "priorities")
    if checked.squeeze().ndim == 2 and values.shape == checked.shape[::-1] != checked.shape:
        raise SpecError(f"priorities has shape {values.shape}, and keys {checked.shape}: transpose")
    if values.size == checked.size:
        return checked.ravel(), values.ravel()
    if checked.ndim == 2 and values.size == len(checked):
        return checked.ravel(), values.ravel().repeat(checked.shape[1])
    raise SpecError(f"there are {checked.size} keys, but priorities has shape {values.shape}")


def is_tracing() -> bool:
    """Whether the caller is inside a `tf.function`."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and hasattr(tf, "executing_eagerly") and not tf.executing_eagerly()


def run_or_trace(update: Callable[[Any, Any], None], keys: Any, priorities: Any) -> Any:
    """Calls `update` now, or inside a `tf.function` returns an operation that will call it."""
    if not is_tracing():
        return update(keys, priorities)
    tf = sys.modules["tensorflow"]
    as_written = tf.autograph.experimental.do_not_convert(tf.numpy_function)
    return as_written(update, [keys, priorities], [], name="update_priorities")
