"""Where the values of a timestep depart from a declared environment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from replaysvc.columns import column_for
from replaysvc.columns.checking import leaf_check
from replaysvc.config.model import Environment
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.differences import describe
from replaysvc.specs.nests import Leaf, Nest


class Flaw(NamedTuple):
    field: str
    aspect: Literal["form", "dtype", "finite", "minimum", "maximum"]
    expected: str
    found: str


def timestep_flaws(declared: Environment, timestep: Any) -> Iterator[Flaw]:
    yield from _nest_flaws(declared.observation, timestep.observation, "observation")
    if not timestep.first():
        yield from _nest_flaws(declared.reward, timestep.reward, "reward")
        yield from _nest_flaws(declared.discount, timestep.discount, "discount")


def _nest_flaws(spec: Nest, value: Any, label: str) -> Iterator[Flaw]:
    if isinstance(spec, Leaf):
        yield from leaf_flaws(spec, value, label)
        return
    wanted, got = dict(nests.children(spec) or ()), nests.children(value)
    if got is None and (wanted or value is not None):
        yield Flaw(label, "form", describe(spec), f"a {type(value).__name__}")
        return
    is_by_position = isinstance(spec, tuple) and not nests.is_named_tuple(spec)
    parts = dict(enumerate(value) if is_by_position and isinstance(value, tuple) else got or ())
    for key in {**wanted, **parts}:
        child = nests.child_label(label, spec, key)
        if key not in parts:
            yield Flaw(child, "form", describe(wanted[key]), "absent")
        elif key not in wanted:
            yield Flaw(child, "form", "absent", "present")
        else:
            yield from _nest_flaws(wanted[key], parts[key], child)


def leaf_flaws(leaf: Leaf, value: Any, label: str) -> Iterator[Flaw]:
    if leaf.max_length or leaf.dtype == nests.STRING:
        yield from _text_or_list_flaws(leaf, value, label)
        return
    array = _as_numbers(value)
    if array is None:
        yield Flaw(
            label, "form", str(leaf), "None" if value is None else f"a {type(value).__name__}"
        )
        return
    found = str(Leaf(array.shape, array.dtype))
    if array.shape != leaf.shape:
        yield Flaw(label, "form", str(leaf), found)
        return
    # Only an observation's array must have the exact dtype. Other values may differ in width.
    is_weak = not (hasattr(value, "dtype") and label.startswith("observation"))
    if array.dtype != leaf.dtype and not (is_weak and holds_kind(leaf.dtype, array.dtype)):
        yield Flaw(label, "dtype", str(leaf), found)
    if not np.all(finite := np.isfinite(array)):
        yield Flaw(label, "finite", "a finite number", _first(array, ~finite))
    if array.dtype.kind != "c":
        yield from _bound_flaws(leaf, array, finite, label)


def _text_or_list_flaws(leaf: Leaf, value: Any, label: str) -> Iterator[Flaw]:
    """Lists and text have no dtype or shape to compare, so a strict adder's check is used."""
    try:
        column_for(leaf, "it").encode(value, (), leaf_check(leaf, needs_finite=True, strict=True))
    except SpecError as error:
        yield Flaw(label, "form", str(leaf), f"refused ({error})")


def holds_kind(declared: np.dtype[Any], given: np.dtype[Any]) -> bool:
    """Whether `declared` holds numbers of the kind of `given`, whatever their width."""

    def rank(dtype: np.dtype[Any]) -> int:
        return 2 if nests.is_floating(dtype) else {"b": 0, "i": 1, "u": 1}.get(dtype.kind, 3)

    return rank(given) <= rank(declared)


def _bound_flaws(leaf: Leaf, array: Any, finite: Any, label: str) -> Iterator[Flaw]:
    low, high = stored_bounds(leaf)
    if label.startswith("discount"):
        low, high = np.maximum(low, 0), np.minimum(high, 1)
    if nests.is_floating(leaf.dtype):
        array = _rounded(array, leaf.dtype)
    if np.any(below := finite & (array < low)):
        yield Flaw(label, "minimum", f"at least {_at(low, below)}", _first(array, below))
    if np.any(above := finite & (array > high)):
        yield Flaw(label, "maximum", f"at most {_at(high, above)}", _first(array, above))


def stored_bounds(leaf: Leaf) -> tuple[Any, Any]:
    """The bounds as the leaf's dtype rounds them, so that float32's 0.1 is within 0.1."""
    low = np.asarray(-np.inf if leaf.minimum is None else leaf.minimum, float)
    high = np.asarray(np.inf if leaf.maximum is None else leaf.maximum, float)
    if nests.is_floating(leaf.dtype):
        return _rounded(low, leaf.dtype), _rounded(high, leaf.dtype)
    return low, high


def _rounded(array: Any, dtype: np.dtype[Any]) -> Any:
    with np.errstate(over="ignore"):
        return array.astype(dtype).astype(float)


def _as_numbers(value: Any) -> np.ndarray[Any, Any] | None:
    if isinstance(value, Mapping):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.name in (*nests.DTYPE_NAMES, "float128") else None


def _at(array: Any, wrong: Any) -> str:
    return f"{np.broadcast_to(array, np.shape(wrong))[wrong][0].item():.8g}"


def _first(array: Any, wrong: Any) -> str:
    index = f" at {np.argwhere(wrong)[0].tolist()}" if np.ndim(wrong) else ""
    return _at(array, wrong) + index
