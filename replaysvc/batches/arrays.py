"""The few array operations that NumPy, JAX, TensorFlow and PyTorch spell differently."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from replaysvc.errors import SpecError
from replaysvc.specs.arrays import as_array

_Result = TypeVar("_Result")


class Arrays:
    """Operations on arrays of [batch, time, ...], by NumPy or by `jax.numpy`."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.where = module.where
        self.zeros_like = module.zeros_like

    def run(self, function: Callable[[], _Result]) -> _Result:
        return function()

    def cast(self, array: Any, dtype: Any) -> Any:
        return self._module.asarray(array, dtype)

    def join(self, earlier: Any, later: Any) -> Any:
        return self._module.concatenate([earlier, later], axis=1)

    def is_zero(self, array: Any) -> Any:
        """Whether each row is all zeros, as [batch, time]."""
        return ~self._module.any(array, axis=tuple(range(2, array.ndim)))

    def first_true(self, flags: Any) -> Any:
        """The index of each item's first true row, as [batch, 1]."""
        return self._module.argmax(self.cast(flags, "int32"), 1)[:, None]

    def row_numbers(self, like: Any) -> Any:
        return self._module.broadcast_to(self._module.arange(like.shape[1]), like.shape)

    def take_rows(self, array: Any, rows: Any) -> Any:
        return array[self._module.arange(len(array))[:, None], rows]


class _HostStrings(Arrays):
    """The strings of a batch, which are NumPy's even where its numbers are on a device."""

    def is_zero(self, array: Any) -> Any:
        return super().is_zero(array != b"")

    def take_rows(self, array: Any, rows: Any) -> Any:
        return super().take_rows(array, as_array(rows, "rows"))


class _JaxArrays(Arrays):
    def cast(self, array: Any, dtype: Any) -> Any:
        # Without x64, JAX answers float64 with float32, and would warn of it.
        return super().cast(array, sys.modules["jax"].dtypes.canonicalize_dtype(dtype))


class _TensorFlowArrays(Arrays):
    def run(self, function: Callable[[], _Result]) -> _Result:
        # Nothing branches on a tensor, so AutoGraph would only spend time and print warnings.
        result: _Result = self._module.autograph.experimental.do_not_convert(function)()
        return result

    def cast(self, array: Any, dtype: Any) -> Any:
        return self._module.cast(array, dtype)

    def join(self, earlier: Any, later: Any) -> Any:
        return self._module.concat([earlier, later], axis=1)

    def is_zero(self, array: Any) -> Any:
        zero = array == self.zeros_like(array)
        return self._module.reduce_all(zero, axis=tuple(range(2, len(array.shape))))

    def row_numbers(self, like: Any) -> Any:
        return self._module.cumsum(self._module.ones_like(like, "int32"), axis=1, exclusive=True)

    def take_rows(self, array: Any, rows: Any) -> Any:
        return self._module.gather(array, rows, batch_dims=1)


class _TorchArrays(Arrays):
    def __init__(self, module: Any, device: Any) -> None:
        super().__init__(module)
        self._device = device

    def cast(self, array: Any, dtype: Any) -> Any:
        dtype = getattr(self._module, np.dtype(dtype).name)
        return self._module.as_tensor(array, dtype=dtype, device=self._device)

    def is_zero(self, array: Any) -> Any:
        return (array == 0).reshape(*array.shape[:2], -1).all(dim=2)

    def row_numbers(self, like: Any) -> Any:
        return self._module.arange(like.shape[1], device=self._device).expand(like.shape)

    def take_rows(self, array: Any, rows: Any) -> Any:
        return array[self._module.arange(len(array), device=self._device)[:, None], rows]


def arrays_for(array: Any) -> Arrays:
    """The operations of the library that made `array`, which is therefore imported already."""
    if isinstance(array, np.ndarray):
        return _HostStrings(np) if array.dtype.hasobject else Arrays(np)
    tf, jax, torch = map(sys.modules.get, ("tensorflow", "jax", "torch"))
    if tf is not None and tf.is_tensor(array):
        return _TensorFlowArrays(tf)
    if jax is not None and isinstance(array, jax.Array):
        return _JaxArrays(jax.numpy)
    if torch is not None and torch.is_tensor(array):
        return _TorchArrays(torch, array.device)
    kind = f"{type(array).__module__}.{type(array).__name__}"
    raise SpecError(f"expected NumPy, TensorFlow, JAX or PyTorch arrays, got a {kind}")
