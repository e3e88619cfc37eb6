"""Any framework's array as a NumPy array."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import SpecError
from replaysvc.specs import nests

# An array of the framework that the caller's arrays came from.
Array: TypeAlias = Any


def as_array(value: Any, label: str) -> NDArray[Any]:
    """Numbers from Python, NumPy, JAX, TensorFlow or PyTorch. May share the value's memory."""
    if hasattr(value, "detach"):  # PyTorch, where NumPy can read neither gradients nor bfloat16
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            value = value.float()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError, NotImplementedError) as error:
        raise SpecError(f"{label} is not an array: {str(error)[:200]}") from None
    if array.dtype.kind in "biufc" or nests.is_floating(array.dtype):
        return array
    if isinstance(value, int):
        raise SpecError(f"{label} overflows 64 bits")
    found = "None" if value is None else f"a {type(value).__name__}"
    if isinstance(value, np.ndarray):
        found = f"an array of {array.dtype.name}"
    raise SpecError(f"{label} is {found}, expected numbers")
