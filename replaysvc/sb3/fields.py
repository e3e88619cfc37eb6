"""Converts between SB3's arrays and a buffer's fields, which have the shapes of their spaces.

The exception is a stack of frames that have several channels each. SB3 joins those along one
axis, as in [12, 84, 84], and a buffer needs them apart: [4, 3, 84, 84].
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.specs.nests import Leaf, Nest

Shape: TypeAlias = tuple[int, ...]
# By the observation's key, the axis and the number of frames.
Stacks: TypeAlias = dict[str | None, tuple[int, int]]


def by_key(nest: Any) -> Mapping[Any, Any]:
    """A `Dict`'s parts by key, or any other value under the key None. SB3 nests no deeper."""
    return nest if type(nest) is not np.ndarray and isinstance(nest, Mapping) else {None: nest}


def from_keys(parts: Mapping[Any, Any]) -> Nest:
    return parts.get(None, parts)


def leaf_for(space: Any, stack: tuple[int, int] | None) -> Leaf:
    if stack is None:
        return Leaf(space.shape, space.dtype)
    (axis, frames), shape = stack, list(space.shape)
    if shape[axis] > frames:
        shape[axis : axis + 1] = frames, shape[axis] // frames
    return Leaf(tuple(shape), space.dtype, frame_stack_axis=axis)


def fitted(value: Any, rows: Shape, shape: Shape, stored: Shape) -> NDArray[Any]:
    """Reshapes to `rows + stored`, ignoring axes of size 1. Other misfits stay, to be refused."""
    array, wanted = np.asarray(value), rows + stored
    if array.shape in (wanted, (1, *wanted)):
        return array.reshape(wanted)
    fits = [n for n in array.shape if n != 1] == [n for n in rows + shape if n != 1]
    return array.reshape(wanted) if fits else array


def shifted(before: NDArray[Any], after: NDArray[Any], axis: int) -> NDArray[Any]:
    """The stacks that follow `before`, with the newest frames of `after`."""
    older, newest = np.split(before, [1], axis)[1], np.split(after, [-1], axis)[1]
    return np.concatenate([older, newest], axis)
