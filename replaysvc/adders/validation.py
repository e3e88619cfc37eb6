"""Checks values against their spec, casts them, and copies them into columns.

The spec is walked once, into a tree of closures, since this runs for every step.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns import Check, column_for
from replaysvc.columns.text import encode_chosen
from replaysvc.config import chunk_sizes
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.wire.codec.encode import stored_bytes

# Takes a value and the row, or the rows, that it goes to.
Store: TypeAlias = Callable[[Any, Any], None]


class Rules(NamedTuple):
    batch: tuple[int, ...] = ()  # the leading dimension of a vector of environments
    strict: bool = False
    scrap_row: int = -1  # values bound for this row are ignored, and may be anything
    # Is told the size of the strings that each call stores, which no spec says.
    on_strings: Callable[[int], None] | None = None


def row_stores(spec: Row, columns: Sequence[NDArray[Any]], rules: Rules) -> Row:
    """A store for each part of a row. There is one of `columns` for each leaf."""
    remaining = iter(columns)

    def store_leaf(leaf: Leaf, label: str) -> Store:
        return _leaf_store(leaf, label, next(remaining), rules)

    return Row(*(nest_store(part, name, store_leaf) for name, part in spec._asdict().items()))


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
                # Acme's recurrent actor gives its state unnamed. One field cannot be swapped.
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
    """Fields match by name. By position, two of one shape could swap in silence."""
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
    """How many plain tuples of one enclose a nest."""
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

    def checked(value: Any, shape: tuple[int | None, ...], label: str) -> NDArray[Any]:
        array = cast(value, dtype, shape, label)
        if needs_finite:
            require_finite(array, label)
        if strict:
            require_within_bounds(array, leaf, label)
        return array

    return checked


def _string_store(leaf: Leaf, label: str, column: NDArray[Any], rules: Rules) -> Store:
    """For text, lists and images, which are encoded as they come, and so only once."""
    kind, check = column_for(leaf, label), leaf_check(leaf, False, rules.strict)

    def store(value: Any, row: Any) -> None:
        is_kept = row != rules.scrap_row
        if np.all(is_kept):
            strings = kind.encode(value, rules.batch, check)
        else:
            strings = encode_chosen(kind, value, is_kept, check)
        column[row] = strings[()]
        if rules.on_strings:
            rules.on_strings(stored_bytes(strings))

    return store


def _leaf_store(leaf: Leaf, label: str, column: NDArray[Any], rules: Rules) -> Store:
    if column.dtype.hasobject:
        return _string_store(leaf, label, column, rules)
    dtype, shape = leaf.dtype, (*rules.batch, *leaf.shape)
    needs_finite = must_be_finite(label) and dtype.kind not in "biu"
    checked = leaf_check(leaf, needs_finite, rules.strict)

    def store_anything(value: Any, row: Any) -> None:
        try:
            column[row] = checked(value, shape, label)
        except SpecError:
            is_ignored = row == rules.scrap_row
            if not np.any(is_ignored) or (array := as_array(value, label)).shape != shape:
                raise
            array = array.copy()
            low, high = leaf.minimum, leaf.maximum
            array[is_ignored] = np.clip(0, -np.inf if low is None else low, high)
            column[row] = checked(array, shape, label)

    def store_array(value: Any, row: Any) -> None:
        if type(value) is np.ndarray and value.dtype == dtype and value.shape == shape:
            column[row] = value
        else:
            store_anything(value, row)

    def store_small_array(value: Any, row: Any) -> None:
        # Half the cost of NumPy's assignment.
        if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
            raw[row * size : (row + 1) * size] = value.tobytes()
        else:
            store_array(value, row)

    def store_reals(value: Any, row: Any) -> None:
        # NaN fails the comparison too, and is judged by the general rule.
        is_plain = type(value) is np.ndarray and value.dtype.kind == "f" and value.shape == shape
        if is_plain and np.count_nonzero(np.abs(value) <= largest) == value.size:
            column[row] = value
        else:
            store_anything(value, row)

    if rules.strict or dtype.kind not in "biuf":
        return store_anything
    if shape and needs_finite:
        largest = np.finfo(dtype).max
        return store_reals
    if shape:
        raw, size = column.reshape(-1).view(np.uint8).data, leaf.nbytes
        return (
            store_array if rules.batch or size >= chunk_sizes.LARGE_ROW_BYTES else store_small_array
        )
    low, high, plain_types = _scalar_rule(dtype)

    def store_scalar(value: Any, row: Any) -> None:
        if type(value) is np.ndarray and not value.shape:
            value = value[()]
        as_python = plain_types.get(type(value))
        # NaN fails the comparison too, and is judged by the general rule.
        if as_python and low <= as_python(value) <= high:
            column[row] = value
        else:
            store_anything(value, row)

    return store_scalar


def _scalar_rule(dtype: np.dtype[Any]) -> tuple[float, float, dict[type, Callable[[Any], Any]]]:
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
