"""Copies checked values into the columns of a ring."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns.checking import Store, encoder, must_be_finite, nest_store, scalar_rule
from replaysvc.config import chunk_sizes
from replaysvc.config.items import Row
from replaysvc.specs.nests import Leaf
from replaysvc.wire.codec.encode import stored_bytes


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


def _leaf_store(leaf: Leaf, label: str, column: NDArray[Any], rules: Rules) -> Store:
    dtype, shape = leaf.dtype, (*rules.batch, *leaf.shape)
    needs_finite = must_be_finite(label) and dtype.kind not in "biu"
    encode = encoder(leaf, label, rules.batch, rules.strict)

    def store_strings(value: Any, row: Any) -> None:
        strings = encode(value, row == rules.scrap_row)
        column[row] = strings[()]
        if rules.on_strings:
            rules.on_strings(stored_bytes(strings))

    def store_anything(value: Any, row: Any) -> None:
        column[row] = encode(value, row == rules.scrap_row)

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

    if column.dtype.hasobject:
        return store_strings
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
    low, high, plain_types = scalar_rule(dtype)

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
