"""Where two nests of leaves differ."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest


class Difference(NamedTuple):
    field: str
    expected: str
    found: str

    def __str__(self) -> str:
        return f"{self.field or 'the item'} is {self.found}, expected {self.expected}"


def nest_differences(expected: Nest, found: Nest, label: str = "") -> Iterator[Difference]:
    """Every difference in structure, shape, dtype or storage. Bounds are not compared."""
    wanted, got = nests.children(expected), nests.children(found)
    if wanted == got == []:
        return
    if wanted is None or got is None or _container(expected) != _container(found):
        if describe(expected) != describe(found):
            yield Difference(label, describe(expected), describe(found))
        return
    wanted_by_key, got_by_key = dict(wanted), dict(got)
    for key in {**wanted_by_key, **got_by_key}:
        child = nests.child_label(label, expected, key)
        if key not in got_by_key:
            yield Difference(child, describe(wanted_by_key[key]), "absent")
        elif key not in wanted_by_key:
            yield Difference(child, "absent", describe(got_by_key[key]))
        else:
            yield from nest_differences(wanted_by_key[key], got_by_key[key], child)
    if wanted_by_key.keys() == got_by_key.keys() and list(wanted_by_key) != list(got_by_key):
        yield Difference(label, describe(expected), describe(found))


def require_same(expected: Nest, found: Nest, context: str) -> None:
    differences = list(nest_differences(expected, found))
    if differences:
        raise SpecError(f"{context}: {'; '.join(map(str, differences))}")


def describe(nest: Nest) -> str:
    if isinstance(nest, Leaf):
        if nest.codec:
            return f"{nest} as JPEG"
        axis = nest.frame_stack_axis
        return str(nest) if axis is None else f"{nest} stacked on axis {axis}"
    keys = [key for key, _ in nests.children(nest) or ()]
    if not keys:
        return "empty"
    if _container(nest) == "tuple":
        return f"a tuple of {len(keys)}"
    return f"a {_container(nest)} of {keys}"


def _container(nest: Nest) -> str:
    if isinstance(nest, Mapping):
        return "mapping"
    return "named tuple" if nests.is_named_tuple(nest) else "tuple"
