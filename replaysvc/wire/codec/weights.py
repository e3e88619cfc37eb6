"""A nest of arrays as bytes, and back. Nothing is pickled.

Format 1: the length of a JSON header in 8 bytes, little-endian; the header; and the arrays, each
at a multiple of 64 bytes. In the header's `nest`, a node is null or a list of a kind and its parts.
Its `keys` gives the generator of each array that holds JAX's random keys, by the array's position.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.conversion import as_random_keys, exact_array, random_generator
from replaysvc.specs.nests import Nest

FORMAT_VERSION = 1
MAX_BYTES, MAX_NODES, MAX_DEPTH = 1 << 30, 100_000, 32
_MAX_HEADER_BYTES = 32 << 20
_ALIGNMENT = 64
MAX_ENCODED_BYTES = MAX_BYTES + _MAX_HEADER_BYTES + _ALIGNMENT * (MAX_NODES + 1)


def encode(values: Nest) -> list[NDArray[np.uint8]]:
    """The bytes, in parts that may share the values' memory."""
    flattener = _Flattener()
    nest = flattener.node(values, "weights", 0)
    if not flattener.arrays:
        raise SpecError("weights holds no array")
    header = json.dumps({"format": FORMAT_VERSION, "nest": nest, "keys": flattener.keys}).encode()
    if len(header) > _MAX_HEADER_BYTES:
        raise SpecError("the names in weights take over 32 MiB")
    parts = []
    for array in (np.frombuffer(len(header).to_bytes(8, "little") + header, "u1"), *flattener):
        parts += [array, np.zeros(-len(array) % _ALIGNMENT, np.uint8)]
    return parts


def decode(content: NDArray[np.uint8]) -> Nest:
    """The arrays are views of `content`."""
    try:
        size = 8 + int.from_bytes(content[:8].data, "little")
        header = json.loads(content[8:size].tobytes())
        if header["format"] == FORMAT_VERSION:
            return _Builder(content, size, dict(header.get("keys", ()))).node(header["nest"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ReplayError(f"the stored weights are damaged: {error}") from None
    raise ReplayError("the weights are in a newer format: upgrade replaysvc")


class _Builder:
    """Rebuilds the nest. A recursive closure would keep `content` alive until a collection."""

    def __init__(self, content: NDArray[np.uint8], end: int, keys: dict[int, str]) -> None:
        self._content, self._end, self._keys = content, end, keys
        self._positions = itertools.count()

    def node(self, node: Any) -> Nest:
        match node:
            case None:
                return None
            case ["array", str(name), shape] if name in nests.DTYPE_NAMES:
                dtype, start = nests.dtype_named(name), self._end + -self._end % _ALIGNMENT
                self._end = start + math.prod(shape) * dtype.itemsize
                array = self._content[start : self._end].view(dtype).reshape(shape)
                generator = self._keys.get(next(self._positions))
                return as_random_keys(array, generator) if generator else array
            case ["dict", keys, parts]:
                return dict(zip(keys, map(self.node, parts), strict=True))
            case ["named_tuple", name, fields, parts]:
                return nests.named_tuple(name, tuple(fields))(*map(self.node, parts))
            case ["list" | "tuple" as kind, parts]:
                return (list if kind == "list" else tuple)(map(self.node, parts))
        raise ValueError("an unknown part")


class _Flattener:
    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []
        self.keys: list[tuple[int, str]] = []
        self._nodes = self._bytes = 0

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        for array in self.arrays:
            native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
            yield native.reshape(-1).view(np.uint8)

    def node(self, value: Any, label: str, depth: int) -> Any:
        self._nodes += 1
        if depth > MAX_DEPTH:
            raise SpecError(f"weights is nested more than {MAX_DEPTH} levels deep")
        if self._nodes > MAX_NODES:
            raise SpecError(f"weights has more than {MAX_NODES:,} parts: join some into one array")

        def parts(keys: Any, children: Any) -> list[Any]:
            labels = (nests.child_label(label, value, key) for key in keys)
            return [self.node(x, own, depth + 1) for x, own in zip(children, labels, strict=True)]

        if dataclasses.is_dataclass(value) and not hasattr(value, "shape"):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            keys = list(value.keys())
            if odd := [key for key in keys if not isinstance(key, str | int)]:
                raise SpecError(f"{label} has the key {odd[0]!r}, expected strings or integers")
            return ["dict", keys, parts(keys, (value[key] for key in keys))]
        if nests.is_named_tuple(value):
            fields = value._fields
            nests.named_tuple(type(value).__name__, fields)  # refuses what a reader would
            return ["named_tuple", type(value).__name__, fields, parts(fields, value)]
        if isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", parts(range(len(value)), value)]
        return None if value is None else self._leaf(value, label)

    def _leaf(self, value: Any, label: str) -> Any:
        if hasattr(value, "state_dict"):
            raise SpecError(f"{label} is a {type(value).__name__}: publish its state_dict()")
        array = exact_array(value, label)
        if generator := random_generator(value):
            self.keys.append((len(self.arrays), generator))
        self._bytes += array.nbytes
        if self._bytes > MAX_BYTES:
            raise SpecError(
                f"weights is over the limit of 1 GiB, at {self._bytes:,} bytes up to {label}: "
                "publish it in half precision, or only the part that is trained"
            )
        self.arrays.append(array)
        return ["array", array.dtype.name, array.shape]
