"""Checks a writer's values against their spec, and casts them.

A spec is walked once, into a tree of closures, since they run for every step.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns import Check, column_for
from replaysvc.columns.text import encode_chosen
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Leaf, Nest

# Checks and stores a value. Its second argument is the destination, such as a row.
Store: TypeAlias = Callable[[Any, Any], None]


def encoder(
    leaf: Leaf, label: str, batch: tuple[int, ...], strict: bool
) -> Callable[[Any, Any], NDArray[Any]]:
    """A function that checks one leaf of a step, and gives it as it is stored.

    Its second argument is true for those environments of `batch` whose values do not count. These
    may be anything, such as NaN.
    """
    column = column_for(leaf, label)
    check = leaf_check(leaf, must_be_finite(label), strict)

    def encode_strings(value: Any, is_ignored: Any) -> NDArray[Any]:
        if np.any(is_ignored):
            return encode_chosen(column, value, ~is_ignored, check)
        return column.encode(value, batch, check)

    def encode_numbers(value: Any, is_ignored: Any) -> NDArray[Any]:
        try:
            return column.encode(value, batch, check)
        except SpecError:
            if not np.any(is_ignored):
                raise
            array = as_array(value, label).copy()
            if array.shape != (*batch, *leaf.shape):
                raise
            low, high = leaf.minimum, leaf.maximum
            array[is_ignored] = np.clip(0, -np.inf if low is None else low, high)
            return column.encode(array, batch, check)

    return encode_strings if leaf.encoded.dtype.hasobject else encode_numbers


def must_be_finite(label: str) -> bool:
    """A NaN or infinite reward or discount would spread to every return that it is part of."""
    return re.match(r"(reward|discount)\b", label) is not None


def nest_store(spec: Nest, label: str, store_leaf: Callable[[Leaf, str], Store]) -> Store:
    """Matches a value's structure with the spec's, and gives each leaf to its own store."""
    entries = nests.children(spec)
    if entries is None:
        return store_leaf(spec, label)
    keys = [key for key, _ in entries]
    stores = [
        nest_store(child, nests.child_label(label, spec, key), store_leaf) for key, child in entries
    ]
    label = label or "the batch"
    by_name = isinstance(spec, Mapping) or nests.is_named_tuple(spec)
    keyed_stores, size = list(zip(keys, stores, strict=True)), len(keys)
    key_set, fields = set(keys), tuple(keys)

    def store_named(value: Any, row: Any) -> None:
        if type(value) is not dict or value.keys() != key_set:
            if getattr(value, "_fields", None) == fields:
                return store_positional(value, row)
            if size == 1 and (surplus := _wrappings(value) - _wrappings(entries[0][1])) > 0:
                # Acme's recurrent actor gives its state unnamed. With one field, that is safe.
                for _ in range(surplus):
                    (value,) = value
                return stores[0](value, row)
            value = _named_parts(value, keys, label)
        for key, store in keyed_stores:
            store(value[key], row)

    def store_positional(value: Any, row: Any) -> None:
        if not isinstance(value, tuple | list) or len(value) != size:
            raise SpecError(f"{label} is {_describe(value)}, expected a tuple of {size}")
        for store, part in zip(stores, value):  # noqa: B905 (checked above, and strict is slow)
            store(part, row)

    def store_nothing(value: Any, row: Any) -> None:
        if (
            value is not None
            and (type(value) is not tuple or value)
            and nests.children(value) != []
        ):
            raise SpecError(f"{label} is {_describe(value)}, but none is declared")

    return store_nothing if not keys else store_named if by_name else store_positional


def _named_parts(value: Any, keys: list[str | int], label: str) -> Mapping[Any, Any]:
    """The value's fields by name. Matched by position, two of one shape could swap unnoticed."""
    parts = value._asdict() if nests.is_named_tuple(value) else value
    if not isinstance(parts, Mapping):
        raise SpecError(f"{label} is {_describe(value)}, expected the named fields {keys}")
    given = list(parts.keys())  # iterating over a TensorDict would give its rows
    problems = [f"lacks {key!r}" for key in keys if key not in given]
    problems += [f"has the undeclared key {key!r}" for key in given if key not in keys]
    if problems:
        raise SpecError(f"{label} {' and '.join(problems[:10])}")
    return parts


def _wrappings(nest: Any) -> int:
    """How many plain one-element tuples enclose a nest."""
    return 1 + _wrappings(nest[0]) if type(nest) is tuple and len(nest) == 1 else 0


def _describe(value: Any) -> str:
    entries = nests.children(value)
    if entries is None:
        return "None" if value is None else f"a {type(value).__name__}"
    if isinstance(value, Mapping) or nests.is_named_tuple(value):
        return f"a nest with the keys {[key for key, _ in entries[:10]]}"
    return f"a {type(value).__name__} of {len(entries)}" if entries else "empty"


def leaf_check(leaf: Leaf, needs_finite: bool, strict: bool) -> Check:
    dtype = leaf.dtype
    needs_finite &= dtype.kind not in "biu"

    def checked(value: Any, shape: tuple[int | None, ...], label: str) -> NDArray[Any]:
        array = cast(value, dtype, shape, label)
        if needs_finite:
            require_finite(array, label)
        if strict:
            require_within_bounds(array, leaf, label)
        return array

    return checked


def scalar_rule(dtype: np.dtype[Any]) -> tuple[float, float, dict[type, Callable[[Any], Any]]]:
    """The range of a dtype, and the types whose values it holds whenever they are in range."""
    if dtype.kind == "b":
        return 0, 1, {bool: bool, np.bool_: bool}
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        return -largest, largest, {float: float, np.float64: float, dtype.type: float, int: int}
    integers: list[type] = [int, np.int64, np.int32, dtype.type]
    return np.iinfo(dtype).min, np.iinfo(dtype).max, dict.fromkeys(integers, int)


def cast(value: Any, dtype: np.dtype[Any], shape: tuple[Any, ...], label: str) -> NDArray[Any]:
    """Casts where no meaning is lost. Only rounding to a narrower float changes a value.

    None in `shape` stands for any size.
    """
    array = as_array(value, label)
    if array.shape != shape and None in shape:
        sizes = zip(shape, (*array.shape, *shape), strict=False)
        shape = tuple(found if size is None else size for size, found in sizes)
    if array.shape != shape:
        raise SpecError(f"{label} has shape {array.shape}, expected {shape}")
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "V":  # bfloat16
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


def spec_of_values(values: Any, name: str) -> Nest:
    """The types of an example of one part of a step, such as "observation"."""
    if values is None and name == "extras":
        return ()
    leaves = []
    for label, value in nests.labelled_leaves(values, name):
        if isinstance(value, str | bytes):
            leaves.append(Leaf((), nests.STRING))
            continue
        # A first reward of 0 must not make the column an integer one.
        is_plain = name in ("reward", "discount") and type(value) is int
        array = as_array(float(value) if is_plain else value, label)
        leaves.append(Leaf(array.shape, array.dtype))
    return nests.builder(values)(leaves)
