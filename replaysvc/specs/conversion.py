"""A model's parameters to NumPy and back, bit for bit. It imports no framework."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Nest

# What JAX 0.4 calls the generators that `wrap_key_data` knows by these names.
_GENERATORS = {"fry": "threefry2x32", "urbg": "unsafe_rbg"}


def exact_array(value: Any, label: str) -> NDArray[Any]:
    """The value in NumPy, in its own dtype; for JAX's keys, their data. May share memory."""
    value = _unboxed(value)
    dtype = getattr(value, "dtype", None)
    try:
        if random_generator(value):
            return np.asarray(sys.modules["jax"].random.key_data(value))
        if str(dtype) == "torch.bfloat16":  # which NumPy cannot read
            bits = value.detach().view(sys.modules["torch"].int16)
            return as_array(bits, label).view(nests.dtype_named("bfloat16"))
        array = as_array(value, label)
    except (SpecError, ValueError, TypeError, RuntimeError) as error:
        if dtype is None:
            raise
        cause = str(error).removeprefix(f"{label} is not an array: ")[:200]
    else:
        if array.dtype.name in nests.DTYPE_NAMES:
            return array
        cause = "replaysvc does not store that type"
    raise SpecError(f"{label}, a {type(value).__name__} of {dtype}, cannot be published: {cause}")


def random_generator(value: Any) -> str | None:
    """The generator's name, if the value is an array of JAX's typed random keys."""
    value = _unboxed(value)
    if not str(getattr(value, "dtype", "")).startswith("key<"):
        return None
    name = str(sys.modules["jax"].random.key_impl(value))
    return _GENERATORS.get(name, name)


def as_random_keys(data: NDArray[Any], generator: str) -> Any:
    """Wraps the data as JAX's random keys, or returns it as it is if JAX is not imported."""
    jax = sys.modules.get("jax")
    return jax.random.wrap_key_data(data, impl=generator) if jax else data


def converted_like(example: Nest, values: Nest, label: str) -> Nest:
    """Plain nests of arrays, in the containers and types of the example, which stays as it is."""
    wanted, found = _parts(example), _parts(values)
    if wanted is None and found is None and (example is None) == (values is None):
        return None if example is None else _leaf_like(example, values, label)
    if wanted is None or found is None:
        kinds = type(values).__name__, type(example).__name__
        raise SpecError(f"{label} is a {kinds[0]}, but `like` has a {kinds[1]} there")
    for key in (*wanted, *found):
        if key not in wanted or key not in found:
            where = "`like`, but was not published" if key in wanted else "the weights, not `like`"
            raise SpecError(f"{nests.child_label(label, example, key)} is in {where}")
    parts = {
        key: converted_like(part, found[key], nests.child_label(label, example, key))
        for key, part in wanted.items()
    }
    container = type(example)
    if isinstance(example, list | tuple):
        return getattr(container, "_make", container)(parts.values())
    if isinstance(example, Mapping) and not isinstance(example, dict):
        return container(parts)
    result = copy.copy(example)  # which keeps a `state_dict`'s metadata
    for key, part in parts.items():
        if isinstance(result, dict):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # the dataclass may be frozen
    return result


def _parts(nest: Nest) -> dict[Any, Nest] | None:
    if dataclasses.is_dataclass(nest) and not hasattr(nest, "shape"):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    if isinstance(nest, Mapping):
        return dict(nest.items())
    children = nests.children(nest)
    return None if children is None else dict(children)


def _leaf_like(example: Any, array: Any, label: str) -> Any:
    jax, torch, tf = map(sys.modules.get, ("jax", "torch", "tensorflow"))
    if jax and (inner := _unboxed(example)) is not example:
        return jax.tree_util.tree_map(lambda _: _leaf_like(inner, array, label), example)
    if not hasattr(example, "dtype"):
        return _cast_like(as_array(example, f"`like` for {label}"), array, label).item()
    array = _cast_like(example, array, label)
    if torch and isinstance(example, torch.Tensor):
        bits = array.view(np.int16) if example.dtype == torch.bfloat16 else array
        tensor = torch.from_numpy(bits).view(example.dtype)
        return tensor if example.is_meta else tensor.to(example.device)
    if jax and isinstance(example, jax.Array | jax.ShapeDtypeStruct):
        # Pinning an array to a device where the example is not pinned would make `jit` recompile.
        is_pinned = getattr(example, "committed", True)
        return jax.device_put(array, example.sharding if is_pinned else None)
    if tf and tf.is_tensor(example):
        with tf.device(getattr(example, "device", None)):  # Keras 3's variables have none
            return tf.convert_to_tensor(array)
    return array[()] if isinstance(example, np.generic) else array


def _cast_like(example: Any, array: Any, label: str) -> Any:
    """Casts to the example's dtype. Only floating-point values may change, by rounding."""
    name = str(getattr(example.dtype, "name", example.dtype)).removeprefix("torch.")
    try:
        shape = tuple(example.shape)
    except RuntimeError:  # a lazy module of PyTorch's, which takes its shapes from the weights
        shape = array.shape
    if shape == array.shape:
        if name == array.dtype.name:
            return array
        if name in nests.DTYPE_NAMES and isinstance(array, np.ndarray):
            cast = array.astype(nests.dtype_named(name))
            is_rounded = nests.is_floating(cast.dtype) and nests.is_floating(array.dtype)
            if is_rounded or np.array_equal(cast, array):
                return cast
    found = f"{array.dtype.name}{list(array.shape)}"
    raise SpecError(f"{label} is {found}, which does not fit the {name}{list(shape)} in `like`")


def _unboxed(value: Any) -> Any:
    """The array in a variable of Flax NNX."""
    jax = sys.modules.get("jax")
    leaves = jax.tree_util.tree_leaves(value) if jax and hasattr(value, "dtype") else []
    return leaves[0] if len(leaves) == 1 else value
