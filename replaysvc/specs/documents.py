"""Nests of leaves to and from the plain data that replay.yaml holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest, Path
from replaysvc.specs.samples import named_tuple_class

LEAF_KEYS = ("shape", "dtype", "minimum", "maximum", "frame_stack_axis")


class FieldError(SpecError):
    """A mistake at `path`, counted from the value that was being read."""

    def __init__(self, message: str, path: Path = ()) -> None:
        super().__init__(message)
        self.path = path


def nest_from_document(document: Any, path: Path = (), *, open_sizes: bool = False) -> Nest:
    """Reads a nest. Leaves and named tuples that are already built pass through."""

    def read(child: Any, *keys: str | int) -> Nest:
        return nest_from_document(child, (*path, *keys), open_sizes=open_sizes)

    if isinstance(document, Leaf):
        return _read_leaf(nest_to_document(document), path, open_sizes)
    if nests.is_named_tuple(document):
        cls = named_tuple_class(type(document).__name__, tuple(document._fields))
        return cls(*(read(child, key) for key, child in document._asdict().items()))
    if isinstance(document, list | tuple):
        return tuple(read(child, index) for index, child in enumerate(document))
    if not isinstance(document, Mapping):
        raise FieldError("expected a leaf such as {shape: [3], dtype: float32}, or a nest", path)
    if isinstance(document.get("namedtuple"), str):
        fields = document.get("fields")
        if set(document) != {"namedtuple", "fields"} or not isinstance(fields, Mapping):
            raise FieldError("a named tuple has the keys 'namedtuple' and 'fields'", path)
        cls = named_tuple_class(document["namedtuple"], tuple(fields))
        return cls(*(read(child, "fields", key) for key, child in fields.items()))
    if any(_is_setting(document[key]) for key in ("shape", "dtype") if key in document):
        return _read_leaf(document, path, open_sizes)
    for key in document:
        if not isinstance(key, str):
            raise FieldError(f"the key {key!r} must be a string: quote it", (*path, key))
    return {key: read(document[key], key) for key in sorted(document)}


def _is_setting(value: Any) -> bool:
    """Tells a leaf's `shape` from a field of a nest that happens to be called `shape`."""
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return not isinstance(value, Mapping | Leaf)


def _read_leaf(document: Mapping[str, Any], path: Path, open_sizes: bool) -> Leaf:
    for key in document:
        if key not in LEAF_KEYS:
            raise FieldError(f"unknown key {key!r}", (*path, key))
    name = document.get("dtype")
    if name not in (*nests.DTYPE_NAMES, *(["string"] if open_sizes else [])):
        raise FieldError(f"dtype must be one of {', '.join(nests.DTYPE_NAMES)}", (*path, "dtype"))
    sizes = document.get("shape", ())
    shape = tuple(sizes) if isinstance(sizes, list | tuple) else (sizes,)
    for size in shape:
        if not (type(size) is int and size >= 0) and not (size is None and open_sizes):
            raise FieldError(f"{size!r} is not the size of a dimension", (*path, "shape"))
    axis = document.get("frame_stack_axis")
    if axis is not None:
        if type(axis) is not int or not -len(shape) <= axis < len(shape) or not shape[axis]:
            raise FieldError(f"{axis!r} is no axis of {list(shape)}", (*path, "frame_stack_axis"))
        axis %= len(shape)
    minimum, maximum = (nests.frozen_numbers(document.get(key)) for key in ("minimum", "maximum"))
    leaf = Leaf(shape, nests.dtype_named(name), minimum, maximum, axis)
    for key, bound in (("minimum", minimum), ("maximum", maximum)):
        try:
            np.broadcast_to(np.asarray(0 if bound is None else bound, float), leaf.fixed_shape)
        except (TypeError, ValueError):
            message = f"must be a number, or numbers that broadcast to {list(shape)}"
            raise FieldError(message, (*path, key)) from None
    return leaf


def nest_to_document(nest: Nest) -> Any:
    if isinstance(nest, Leaf):
        settings = {
            "shape": list(nest.shape),
            "dtype": nests.dtype_name(nest.dtype),
            "minimum": plain_numbers(nest.minimum),
            "maximum": plain_numbers(nest.maximum),
            "frame_stack_axis": nest.frame_stack_axis,
        }
        return {key: value for key, value in settings.items() if value is not None}
    documents = {key: nest_to_document(child) for key, child in nests.children(nest) or ()}
    if nests.is_named_tuple(nest):
        return {"namedtuple": type(nest).__name__, "fields": documents}
    return documents if isinstance(nest, Mapping) else list(documents.values())


def plain_numbers(values: Any) -> Any:
    """Nested tuples and mappings of numbers as the lists and dicts of a document."""
    if isinstance(values, Mapping):
        return {key: plain_numbers(value) for key, value in values.items()}
    return [plain_numbers(value) for value in values] if isinstance(values, tuple) else values
