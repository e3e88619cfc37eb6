"""Turns what environments and agents give into arrays of a declared type, or says why not."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Leaf


def cast(value: Any, dtype: np.dtype[Any], shape: tuple[Any, ...], label: str) -> NDArray[Any]:
    """Casts where no meaning is lost. Only rounding to a narrower float changes a value."""
    array = as_array(value, label)
    if array.shape != shape:
        raise SpecError(f"{label} has shape {array.shape}, expected {shape}")
    if array.dtype == dtype:
        return array
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise SpecError(f"{label} is complex, expected {dtype.name}")
    with np.errstate(all="ignore"):
        if dtype.kind in "biu":
            _require_whole(array, dtype, label)
            return array.astype(dtype)
        result = array.astype(dtype)
        is_finite = np.isfinite(result)
        if not is_finite.all():
            _refuse(array, ~is_finite & np.isfinite(array), label, f"overflows {dtype.name}")
    return result


def require_finite(array: NDArray[Any], label: str) -> None:
    is_finite = np.isfinite(array)
    if not is_finite.all():
        _refuse(array, ~is_finite, label, "is not finite")


def require_within_bounds(array: NDArray[Any], leaf: Leaf, label: str) -> None:
    """Strict mode: no NaN, and nothing outside the declared bounds."""
    if array.dtype.kind not in "biu":
        _refuse(array, np.isnan(array), label, "is not a number")
    for bound, is_past, word in (
        (leaf.minimum, np.less, "below the minimum"),
        (leaf.maximum, np.greater, "above the maximum"),
    ):
        if bound is not None:
            # Rounded as the values were, or 0.1 would exceed a maximum of 0.1.
            with np.errstate(over="ignore"):
                limit = np.asarray(bound, array.dtype if nests.is_floating(array.dtype) else None)
            _refuse(array, is_past(array, limit), label, f"is {word} {str(bound)[:60]}")


def _require_whole(array: NDArray[Any], dtype: np.dtype[Any], label: str) -> None:
    if array.dtype.kind == "f":
        fractional = ~np.isfinite(array) | (array != np.rint(array))
        _refuse(array, fractional, label, f"is not a whole number, as {dtype.name} needs")
    if array.size:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # Python's integers compare exactly, where NumPy would round through float64.
        for extreme in (array.min(), array.max()):
            if not low <= int(extreme) <= high:
                _refuse(array, array == extreme, label, f"overflows {dtype.name}")


def _refuse(array: NDArray[Any], is_bad: NDArray[np.bool_], label: str, problem: str) -> None:
    if is_bad.any():
        index = np.unravel_index(np.argmax(is_bad), array.shape)
        place = f" at {[int(i) for i in index]}" if index else ""
        raise SpecError(f"{label} holds {array[index]}{place}, which {problem}")
