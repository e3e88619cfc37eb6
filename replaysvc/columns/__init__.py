"""The kinds of column, behind one interface: dense, frame stack, text, ragged and JPEG.

    a writer's value --encode--> rows --inline--> Reverb --stack--> rows --decode--> a batch's leaf

Rows have the type `Leaf.encoded`, in which each list and each image is one string. Rings, builders,
chunks and views move only rows, so they treat all kinds alike, and nothing is decoded that a batch
does not deliver. An empty string is padding, and decodes to an empty list or a black image.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from replaysvc.columns.dense import Assembly, Check, Column, DamagedRow
from replaysvc.columns.jpeg import JpegColumn
from replaysvc.columns.ragged import RaggedColumn, RaggedTextColumn
from replaysvc.columns.stacks import FrameStackColumn
from replaysvc.columns.text import TextColumn
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest

__all__ = ["Assembly", "Check", "Column", "DamagedRow", "ItemError", "NestDecoder", "column_for"]


class ItemError(SpecError):
    def __init__(self, key: int, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key

    def __str__(self) -> str:
        return f"item {self.key} is left out: {self.args[1]}"


def column_for(leaf: Leaf, label: str) -> Column:
    if leaf.codec:
        return JpegColumn(leaf, label)
    if leaf.max_length:
        return (RaggedTextColumn if leaf.dtype.hasobject else RaggedColumn)(leaf, label)
    if leaf.dtype.hasobject:
        return TextColumn(leaf, label)
    return (Column if leaf.frame_stack_axis is None else FrameStackColumn)(leaf, label)


class NestDecoder:
    """Decodes a nest of rows, of one item or of a batch. `spec` is the type of one result."""

    def __init__(self, item: Nest, pad_lists: bool = False) -> None:
        self._columns = [column_for(leaf, label) for label, leaf in nests.labelled_leaves(item)]
        self._pad_lists, self._build = pad_lists, nests.builder(item)
        self._has_encoded = any(x.leaf.encoded is not x.leaf for x in self._columns)
        self.has_open_lists = not pad_lists and any(x.leaf.max_length for x in self._columns)
        self.spec: Nest = self._build([column.spec(pad_lists) for column in self._columns])
        self.build = nests.builder(self.spec)

    def __call__(self, rows: Nest, keys: ArrayLike | None = None) -> Nest:
        """Raises DamagedRow, or ItemError if `keys` names what each row of a batch is from."""
        if not self._has_encoded:
            return rows
        pairs = zip(self._columns, nests.leaves(rows), strict=True)
        try:
            return self._build([column.decode(each, self._pad_lists) for column, each in pairs])
        except DamagedRow as error:
            if keys is None:
                raise
            key = np.ravel(np.asarray(keys, np.uint64)[error.row])[0]
            raise ItemError(int(key), f"it is damaged: {error}") from None
