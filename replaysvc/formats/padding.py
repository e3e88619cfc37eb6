"""Fields whose size varies, where the dataset or the table keeps them padded.

An export writes a list as `values` and `lengths`. A table has no field that varies in several
dimensions, as images of different sizes do, so it keeps one as `values` and `shape`.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from replaysvc.columns import column_for
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.formats.common import FieldPath, by_path, label, with_named_extras
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf

Shapes: TypeAlias = dict[FieldPath, tuple[int, ...]]


def with_padded_lists(declared: Row, dataset: Row) -> Row:
    """The declared row, with a `Ragged` for each list that the dataset keeps padded."""
    found = by_path(dataset)
    leaves = [
        column_for(leaf, label(path)).spec(False) if (*path, "lengths") in found else leaf
        for path, leaf in by_path(with_named_extras(declared)).items()
    ]
    row: Row = nests.builder(declared)(leaves)
    return row


def padded_spec(leaf: Leaf, shape: tuple[int, ...]) -> dict[str, Leaf]:
    return {"values": Leaf(shape, leaf.dtype), "shape": Leaf((len(shape),), np.dtype("int32"))}


def padded_shapes(declared: Row, dataset: Row) -> Shapes:
    """The dataset's fields that the table keeps padded, and to what shape."""
    wanted = by_path(with_named_extras(declared))
    return {
        path: wanted[(*path, "values")].fixed_shape
        for path, leaf in by_path(dataset).items()
        if None in leaf.shape and {(*path, "values"), (*path, "shape")} <= wanted.keys()
    }


def with_padded_specs(dataset: Row, shapes: Shapes) -> Row:
    leaves = by_path(dataset)
    leaves |= {path: padded_spec(leaves[path], shape) for path, shape in shapes.items()}
    row: Row = nests.builder(dataset)(list(leaves.values()))
    return row


def padded_columns(columns: dict[FieldPath, Any], shapes: Shapes) -> dict[FieldPath, Any]:
    padded: dict[FieldPath, Any] = {}
    for path, shape in shapes.items():
        count, *own = columns[path].shape
        if len(own) != len(shape) or np.greater(own, shape).any():
            raise SpecError(f"{label(path)} has shape {tuple(own)}, expected at most {shape}")
        values = nests.zeros((count, *shape), columns[path].dtype)
        values[tuple(map(slice, (count, *own)))] = columns[path]
        padded |= {(*path, "values"): values, (*path, "shape"): np.tile(own, (count, 1))}
    return padded
