"""Nests of leaves: the types of observations, actions, extras and whole items."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import tree

from replaysvc.errors import SpecError

# A leaf, or a mapping, tuple or named tuple of nests.
Nest: TypeAlias = Any
Path: TypeAlias = tuple[str | int, ...]

DTYPE_NAMES = (
    "bool",
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
# Strings are held as arrays of bytes objects.
STRING = np.dtype(object)
# For estimates only: a string's size, and how many times smaller JPEG makes a photograph.
_USUAL_TEXT_BYTES, _USUAL_JPEG_RATIO = 64, 10


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return STRING if name == "string" else np.dtype(name)


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype == STRING else dtype.name


def is_floating(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def zero_of(dtype: np.dtype[Any]) -> Any:
    """What padding holds."""
    return b"" if dtype.hasobject else 0


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    return np.full(shape, b"", dtype) if dtype.hasobject else np.zeros(shape, dtype)


class Jpeg(NamedTuple):
    quality: int
    # The last dimensions of the leaf, which make one image: height, width and channels.
    layout: Literal["hw", "hwc", "chw"]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """The type of one array. `None` in its shape is a dimension of open length."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    # A number, or nested tuples of numbers that broadcast to the shape.
    minimum: Any = None
    maximum: Any = None
    # The array holds the last few frames along this axis, oldest first. Never negative.
    frame_stack_axis: int | None = None
    # If set, the last open dimension is that of lists, each with a length of its own up to this.
    max_length: int | None = None
    codec: Jpeg | None = None
    # For estimates only: the size of one element, if those are strings.
    string_bytes: int = dataclasses.field(default=_USUAL_TEXT_BYTES, compare=False, repr=False)

    @functools.cached_property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape, with 1 for each open dimension."""
        return tuple(1 if size is None else size for size in self.shape)

    @functools.cached_property
    def nbytes(self) -> int:
        """The array's size, with lists at their longest. For strings, an estimate."""
        element = self.string_bytes if self.dtype.hasobject else self.dtype.itemsize
        return math.prod(self.fixed_shape) * (self.max_length or 1) * element

    @property
    def raw_size(self) -> int:
        """The `len` of one decoded column of this type: its bytes, or its number of strings."""
        return math.prod(self.fixed_shape) if self.dtype.hasobject else self.nbytes

    @functools.cached_property
    def encoded(self) -> Leaf:
        """The type between writer and reader, in which each list and each image is one string."""
        if self.codec:
            axis, ratio = len(self.shape) - len(self.codec.layout), _USUAL_JPEG_RATIO
        elif self.max_length:
            axis, ratio = len(self.shape) - 1 - self.shape[::-1].index(None), 1
        else:
            return self
        one = dataclasses.replace(self, shape=self.shape[axis:])
        return Leaf(self.shape[:axis], STRING, string_bytes=one.nbytes // ratio)

    @property
    def is_open(self) -> bool:
        """Whether items differ in their number of rows."""
        return self.encoded.shape[:1] == (None,)

    @property
    def older_frames(self) -> int:
        """How many frames of a stack come before its newest. 0 if it is no stack."""
        return 0 if self.frame_stack_axis is None else self.fixed_shape[self.frame_stack_axis] - 1

    @property
    def unstacked(self) -> Leaf:
        """The type that a learner sees, which says nothing of how frames are stored."""
        return dataclasses.replace(self, frame_stack_axis=None, codec=None)

    @property
    def frame(self) -> Leaf:
        """The type of what one more step adds to storage: of a frame stack, one frame."""
        if self.frame_stack_axis is None:
            return self.encoded
        sizes = (size for axis, size in enumerate(self.shape) if axis != self.frame_stack_axis)
        return Leaf(tuple(sizes), self.dtype)

    def with_leading(self, size: int | None) -> Leaf:
        """This type under a new first dimension, of time or of a batch."""
        axis = None if self.frame_stack_axis is None else self.frame_stack_axis + 1
        return dataclasses.replace(self, shape=(size, *self.shape), frame_stack_axis=axis)

    def without_leading(self) -> Leaf:
        axis = None if self.frame_stack_axis is None else self.frame_stack_axis - 1
        return dataclasses.replace(self, shape=self.shape[1:], frame_stack_axis=axis)

    def __str__(self) -> str:
        sizes = ["?" if size is None else str(size) for size in self.shape]
        if self.max_length:
            sizes[len(self.encoded.shape)] = f"up to {self.max_length}"
        return f"{dtype_name(self.dtype)}[{', '.join(sizes)}]"


_make_named_tuple: Callable[..., Any] = collections.namedtuple


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """The one class for this name and these fields. Its instances pickle."""
    try:
        cls = _make_named_tuple(name, fields)
    except ValueError as error:
        raise SpecError(f"named tuple {name!r}: {error}") from None
    cls.__reduce__ = lambda self: (_unpickle_named_tuple, (name, fields, tuple(self)))
    return cls


def _unpickle_named_tuple(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return named_tuple(name, fields)(*values)


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def children(nest: Nest) -> list[tuple[str | int, Nest]] | None:
    """A nest's keys and children in flattening order, or None for a leaf."""
    if isinstance(nest, Mapping):
        return [(key, nest[key]) for key in sorted(nest.keys(), key=str)]
    if is_named_tuple(nest):
        return list(zip(nest._fields, nest, strict=True))
    if isinstance(nest, tuple | list):
        return list(enumerate(nest))
    return None


def leaves(nest: Nest) -> list[Any]:
    flat: list[Any] = tree.flatten(nest)
    return flat


def parts_at_leaves(spec: Nest, values: Nest) -> list[Any]:
    """What `values` holds in the place of each leaf of `spec`, which may be a nest itself."""
    parts: list[Any] = tree.flatten_up_to(spec, values, check_types=False)
    return parts


def labelled_leaves(nest: Nest, label: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with the expression that reaches it, such as `observation['pixels']`."""
    entries = children(nest)
    if entries is None:
        yield label, nest
        return
    for key, child in entries:
        yield from labelled_leaves(child, child_label(label, nest, key))


def child_label(label: str, parent: Nest, key: str | int) -> str:
    if is_named_tuple(parent):
        return f"{label}.{key}" if label else str(key)
    return f"{label}[{key!r}]"


def map_leaves(function: Callable[..., Any], *nests: Nest) -> Nest:
    return tree.map_structure(function, *nests, check_types=False)


def builder(nest: Nest) -> Callable[[Sequence[Any]], Nest]:
    """A function that arranges flat values like `nest`; faster than walking it for each call."""

    def compile_node(node: Nest) -> Callable[[Iterator[Any]], Nest]:
        entries = children(node)
        if entries is None:
            return next
        parts = {key: compile_node(child) for key, child in entries}
        if isinstance(node, Mapping):
            return lambda flat: {key: part(flat) for key, part in parts.items()}
        make = node._make if is_named_tuple(node) else type(node)
        return lambda flat: make([part(flat) for part in parts.values()])

    build = compile_node(nest)
    return lambda flat: build(iter(flat))


def leaves_from(specs: Nest) -> Nest:
    """Converts a nest of dm_env or TensorFlow specs. Lists become tuples."""
    entries = children(specs)
    if entries is None:
        return () if specs is None else _leaf_from(specs)
    converted = {key: leaves_from(child) for key, child in entries}
    if isinstance(specs, Mapping):
        return converted
    if is_named_tuple(specs):
        return named_tuple(type(specs).__name__, tuple(specs._fields))(*converted.values())
    return tuple(converted.values())


def _leaf_from(spec: Any) -> Leaf:
    if isinstance(spec, Leaf):
        return spec
    if not (hasattr(spec, "shape") and hasattr(spec, "dtype")):
        raise SpecError(f"expected a spec with a shape and a dtype, got a {type(spec).__name__}")
    shape = tuple(None if size is None else int(size) for size in spec.shape)
    if str(spec.dtype).startswith("torch."):
        return Leaf(shape, dtype_named(str(spec.dtype).removeprefix("torch.")))
    bounds = (frozen_numbers(getattr(spec, name, None)) for name in ("minimum", "maximum"))
    dtype = np.dtype(getattr(spec.dtype, "as_numpy_dtype", spec.dtype))
    return Leaf(shape, STRING if dtype.kind in "SUT" else dtype, *bounds)


def frozen_numbers(values: Any) -> Any:
    """Numbers as a Python scalar or nested tuples, so that they hash and compare."""
    if isinstance(values, np.ndarray | np.generic):
        values = values.tolist()
    return tuple(map(frozen_numbers, values)) if isinstance(values, list | tuple) else values


def broadcast_structures(nests: Mapping[str, Nest]) -> list[Nest]:
    """Gives named nests one structure, by repeating a leaf wherever another has a subtree."""
    nested = {label: nest for label, nest in nests.items() if children(nest) is not None}
    if not nested:
        return list(nests.values())
    model_label, model = next(iter(nested.items()))
    keys = [key for key, _ in children(model) or ()]
    parts = {label: dict(children(nest) or ()) for label, nest in nested.items()}
    for label, part in parts.items():
        if set(part) != set(keys):
            raise SpecError(f"{label} has the keys {list(part)}, but {model_label} has {keys}")
    by_key = [
        broadcast_structures(
            {
                child_label(label, model, key): parts[label][key] if label in parts else nest
                for label, nest in nests.items()
            }
        )
        for key in keys
    ]
    results = [[row[index] for row in by_key] for index in range(len(nests))]
    if isinstance(model, Mapping):
        return [dict(zip(keys, values, strict=True)) for values in results]
    return [model._make(values) if is_named_tuple(model) else tuple(values) for values in results]
