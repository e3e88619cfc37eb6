"""Nests of leaves to and from the plain data that replay.yaml holds."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc.config import limits, values
from replaysvc.specs import nests
from replaysvc.specs.messages import Faults, FieldError, closest, shown, unknown_key
from replaysvc.specs.nests import Jpeg, Leaf, Nest
from replaysvc.specs.samples import named_tuple_class

LEAF_KEYS = ("shape", "dtype", "minimum", "maximum", "frame_stack_axis", "max_length", "codec")
JPEG_QUALITY = 90
_LIBRARY_PREFIX = re.compile(r"^(np|numpy|tf|jnp|torch)\.")
_VAGUE_DTYPES = {"float": "float32 or float64", "int": "int32 or int64", "double": "float64"}


def nest_from_document(document: Any, *, open_sizes: bool = False, stacks: bool = False) -> Nest:
    """Reads a nest. Leaves, dm_env specs and named tuples may stand anywhere in it.

    `open_sizes` admits open dimensions with no `max_length`. `stacks` admits `frame_stack_axis`.
    """
    leaves_read = 0

    def read(node: Any, depth: int) -> Nest:
        nonlocal leaves_read
        if depth > limits.MAX_NEST_DEPTH:
            raise FieldError(f"nested more than {limits.MAX_NEST_DEPTH} levels deep: flatten it")
        if _is_spec(node):
            node = nest_to_document(nests.leaves_from(node))
        if nests.is_named_tuple(node):
            return read_named_tuple(type(node).__name__, node._asdict(), depth)
        if isinstance(node, list | tuple):
            return tuple(read_children(dict(enumerate(node)), depth).values())
        if not isinstance(node, Mapping):
            example = "{shape: [3], dtype: float32}"
            raise FieldError(f"must be a leaf such as {example} or a nest, not {shown(node)}")
        if _is_leaf_document(node):
            leaves_read += 1
            return _read_leaf(node, open_sizes, stacks)
        if _is_named_tuple_document(node):
            _check_named_tuple_keys(node)
            return read_named_tuple(node["namedtuple"], node["fields"], depth, "fields")
        return dict(sorted(read_children(node, depth, named=True).items()))

    def read_named_tuple(name: str, fields: Mapping[str, Any], depth: int, *path: str) -> Nest:
        parts = read_children(fields, depth, *path, named=True)
        return named_tuple_class(name, tuple(parts))(*parts.values())

    def read_children(
        nodes: Mapping[Any, Any], depth: int, *path: str, named: bool = False
    ) -> dict[Any, Nest]:
        faults, parts = Faults(), {}
        for key, node in nodes.items():
            if leaves_read > limits.MAX_LEAVES:
                break
            with faults.under(*path, key):
                parts[values.name(key) if named else key] = read(node, depth + 1)
        faults.raise_any()
        return parts

    nest = read(document, 0)
    if leaves_read > limits.MAX_LEAVES:
        raise FieldError(f"more than {limits.MAX_LEAVES} leaves: join some into one array")
    return nest


def _is_spec(value: Any) -> bool:
    is_array_like = hasattr(value, "shape") and hasattr(value, "dtype")
    return is_array_like and not isinstance(value, type | tuple | Mapping)


def _is_leaf_document(node: Mapping[Any, Any]) -> bool:
    """Tells a leaf, even a misspelt one, from a nest with a field called `shape` or `dtype`."""

    def is_setting(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return bool(value) and all(isinstance(size, int | float) for size in value)
        return not (isinstance(value, Mapping) or _is_spec(value))

    if list(node) == ["shape"] and isinstance(node["shape"], list) and not node["shape"]:
        return True
    return any(is_setting(value) and closest(key, LEAF_KEYS) for key, value in node.items())


def _is_named_tuple_document(node: Mapping[Any, Any]) -> bool:
    named = (key for key, name in node.items() if name is None or isinstance(name, str))
    return any(closest(key, ["namedtuple"]) for key in named)


def _check_named_tuple_keys(node: Mapping[Any, Any]) -> None:
    faults, keys = Faults(), ("namedtuple", "fields")
    for key in node:
        if key not in keys:
            fix = unknown_key(key, keys) if closest(key, keys) else "move this under 'fields'"
            faults.add(fix, key)
    faults.raise_any()
    if not node.get("namedtuple"):
        raise FieldError("give the name of the class, such as LSTMState", ("namedtuple",))
    if not isinstance(node.get("fields"), Mapping):
        raise FieldError("a named tuple needs 'fields', a mapping of names to nests", ("fields",))


def _read_leaf(document: Mapping[str, Any], open_sizes: bool, stacks: bool) -> Leaf:
    faults = Faults()
    unknown = [key for key in document if key not in LEAF_KEYS]
    for key in unknown:
        faults.add(unknown_key(key, LEAF_KEYS), key)
    with faults.under("shape"):
        shape = _read_shape(document.get("shape", ()), open_sizes or "max_length" in document)
    if "dtype" in document:
        with faults.under("dtype"):
            dtype = _read_dtype(document["dtype"])
    elif not unknown:
        faults.add("needs a dtype, such as float32")
    faults.raise_any()

    leaf = Leaf(shape, dtype)
    with faults.under("max_length"):
        if "max_length" in document:
            leaf = _with_max_length(document["max_length"], leaf)
    with faults.under("codec"):
        leaf = dataclasses.replace(leaf, codec=_read_codec(document.get("codec"), leaf))
    faults.raise_any()
    elements = math.prod(size or 1 for size in shape) * (leaf.max_length or 1)
    if elements * dtype.itemsize > limits.MAX_ITEM_BYTES:
        raise FieldError(f"{leaf} is over the limit of 1 GiB an item", ("shape",))
    # Each entry of a list has the same bounds.
    bounded = Leaf(shape[shape.index(None) + 1 :], dtype) if leaf.max_length else leaf
    with faults.under("minimum"):
        minimum = _read_bound(document.get("minimum"), bounded, -math.inf)
    with faults.under("maximum"):
        maximum = _read_bound(document.get("maximum"), bounded, math.inf)
    with faults.under("frame_stack_axis"):
        axis = _read_axis(document.get("frame_stack_axis"), leaf, stacks)
    faults.raise_any()
    if None not in (minimum, maximum) and np.any(np.array(minimum) > np.array(maximum)):
        raise FieldError("is above the maximum: swap the two", ("minimum",))
    return dataclasses.replace(leaf, minimum=minimum, maximum=maximum, frame_stack_axis=axis)


def _with_max_length(value: Any, leaf: Leaf) -> Leaf:
    if leaf.shape.count(None) != 1:
        raise FieldError("is for a shape with exactly one null, such as [8, null]")
    if 0 in leaf.shape:
        raise FieldError("is for lists that can hold something, but the shape has a size of 0")
    return dataclasses.replace(leaf, max_length=values.whole(value, 1, limits.MAX_INT32))


def _read_codec(value: Any, leaf: Leaf) -> Jpeg | None:
    if value is None:
        return None
    quality = JPEG_QUALITY
    if isinstance(value, Mapping) and len(value) == 1:
        ((value, quality),) = value.items()
    elif isinstance(value, Mapping):
        raise FieldError("write jpeg, or a quality from 1 to 100 as in {jpeg: 90}")
    values.choice(value, ["jpeg"])
    quality = values.whole(quality, 1, 100)
    if leaf.dtype != np.uint8 or leaf.max_length:
        raise FieldError(f"jpeg is for uint8 images of one size, not {leaf}")
    shape, channels = leaf.shape, (1, 3)
    if len(shape) >= 3 and shape[-1] in channels:
        codec, sides = Jpeg(quality, "hwc"), shape[-3:-1]
    elif len(shape) >= 3 and shape[-3] in channels:
        codec, sides = Jpeg(quality, "chw"), shape[-2:]
    elif len(shape) == 2 or (len(shape) > 2 and shape[-1] not in (2, 4)):
        codec, sides = Jpeg(quality, "hw"), shape[-2:]
    else:
        raise FieldError(f"jpeg is for [H, W], [H, W, C] or [C, H, W] with C 1 or 3, not {leaf}")
    if not all(side and side <= limits.MAX_IMAGE_SIDE for side in sides):
        raise FieldError(f"jpeg needs a height and a width from 1 to {limits.MAX_IMAGE_SIDE:,}")
    return codec


def _read_shape(sizes: Any, open_sizes: bool) -> tuple[int | None, ...]:
    if isinstance(sizes, str) and re.search(r"[(,x ]", sizes):
        raise FieldError("write a shape in square brackets, such as [84, 84, 4]")
    if sizes is None:
        raise FieldError("is empty: write [] for a scalar")
    sizes = sizes if isinstance(sizes, list | tuple) else [sizes]
    if len(sizes) > limits.MAX_DIMENSIONS:
        raise FieldError(f"has more than {limits.MAX_DIMENSIONS} dimensions")
    if any(isinstance(size, str) and size in ("None", "?") for size in sizes):
        raise FieldError("write null for a size that varies")
    if not open_sizes and any(size is None for size in sizes):
        raise FieldError("give every size, or add a `max_length` for lists of any length")
    return tuple(None if x is None else values.whole(x, 0, limits.MAX_INT32) for x in sizes)


def _read_dtype(value: Any) -> np.dtype[Any]:
    if isinstance(value, type | np.dtype):
        with contextlib.suppress(TypeError):
            value = nests.dtype_name(np.dtype(value))
    if isinstance(value, str):
        value = _LIBRARY_PREFIX.sub("", value.lower()).replace("boolean", "bool")
        if value in _VAGUE_DTYPES:
            raise FieldError(f"give the width: {_VAGUE_DTYPES[value]}")
        value = "string" if value in ("str", "bytes", "text") else value
    return nests.dtype_named(values.choice(value, (*nests.DTYPE_NAMES, "string")))


def _read_bound(value: Any, leaf: Leaf, unbounded: float) -> Any:
    """Reads a minimum or maximum: one number if all elements agree, and None if unbounded."""
    if value is None:
        return None
    if leaf.dtype.kind in "cO":
        raise FieldError(f"{nests.dtype_name(leaf.dtype)} has no order: remove this bound")
    try:
        cells = np.array(value, object)
        np.broadcast_to(cells, leaf.fixed_shape)
    except ValueError:
        message = f"must be one number, or numbers that broadcast to {list(leaf.shape)}"
        raise FieldError(message) from None
    is_flag = leaf.dtype.kind == "b"
    numbers = [int(x) if is_flag and isinstance(x, bool) else values.number(x) for x in cells.flat]
    distinct = set(numbers)
    if distinct <= {unbounded}:
        return None
    for number in distinct - {unbounded}:
        if math.isinf(number) or not _is_in_range(number, leaf.dtype):
            raise FieldError(f"{shown(number)} is outside the range of {leaf.dtype.name}")
    if len(distinct) == 1:
        return numbers[0]
    return nests.frozen_numbers(np.array(numbers, object).reshape(cells.shape))


def _is_in_range(number: float, dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iu" or np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def _read_axis(value: Any, leaf: Leaf, stacks: bool) -> int | None:
    if value is None:
        return None
    if not stacks:
        raise FieldError("only an observation can be a frame stack: remove this")
    if leaf.encoded.dtype.hasobject:
        raise FieldError("text, lists and JPEG cannot be a frame stack: read a Window of them")
    rank, axis = len(leaf.shape), values.number(value)
    if axis not in range(-rank, rank) or not leaf.shape[int(axis)]:
        raise FieldError(f"{shown(axis)} is not an axis of {list(leaf.shape)}: the last is -1")
    return int(axis) % rank


def nest_to_document(nest: Nest) -> Any:
    if isinstance(nest, Leaf):
        settings = {
            "shape": list(nest.shape),
            "dtype": nests.dtype_name(np.dtype(nest.dtype)),
            "minimum": plain_numbers(nest.minimum),
            "maximum": plain_numbers(nest.maximum),
            "frame_stack_axis": nest.frame_stack_axis,
            "max_length": nest.max_length,
            "codec": nest.codec and {"jpeg": nest.codec.quality},
        }
        return {key: value for key, value in settings.items() if value is not None}
    documents = {key: nest_to_document(child) for key, child in nests.children(nest) or ()}
    if nests.is_named_tuple(nest):
        return {"namedtuple": type(nest).__name__, "fields": documents}
    return documents if isinstance(nest, Mapping) else list(documents.values())


def plain_numbers(numbers: Any) -> Any:
    """Nested tuples and mappings of numbers as the lists and dicts of a document."""
    if isinstance(numbers, Mapping):
        return {key: plain_numbers(value) for key, value in numbers.items()}
    return [plain_numbers(value) for value in numbers] if isinstance(numbers, tuple) else numbers
