"""Statistics of stored fields, gathered a block at a time."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaysvc.config.kinds import Episode, Sequence
from replaysvc.config.model import Table
from replaysvc.errors import SpecError
from replaysvc.specs import arrays, nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Step

Array: TypeAlias = np.ndarray[Any, Any]

# Blocks are worked on as float64, so a long episode of images is taken in parts.
_BLOCK_ELEMENTS = 1 << 19
_BATCH_ITEMS, _BATCH_ELEMENTS = 1024, 1 << 21


class Summary(NamedTuple):
    """A field's statistics over all its elements. None where it has no finite value."""

    minimum: float | None
    maximum: float | None
    mean: float | None
    deviation: float | None
    nans: int
    infinities: int


@dataclasses.dataclass(frozen=True, eq=False)
class FieldStatistics:
    """Statistics for each element of a field, as arrays with the shape of one step.

    `count` is the number of finite values, and only those enter the minimum, maximum, mean and
    deviation. These are NaN where there is none.
    """

    count: Array
    minimum: Array
    maximum: Array
    mean: Array
    deviation: Array
    nans: Array
    infinities: Array

    def normalize(self, values: arrays.Array) -> arrays.Array:
        """`(values - mean) / deviation`, over any leading dimensions.

        Takes NumPy, TensorFlow, JAX or PyTorch arrays, and returns float32 of the same library.
        An element that never varied is only centred.
        """
        values = values if hasattr(values, "shape") else np.asarray(values)
        given, step = tuple(values.shape), self.mean.shape
        if given[max(0, len(given) - len(step)) :] != step:
            raise SpecError(f"cannot normalize values of shape {given}: it must end in {step}")
        mean = np.nan_to_num(self.mean).astype(np.float32)
        varies = self.deviation > 1e-7 * np.abs(self.mean) + 1e-30
        deviation = np.where(varies, self.deviation, 1).astype(np.float32)
        library = type(values).__module__.partition(".")[0]
        if library == "tensorflow":
            import tensorflow as tf

            return (tf.cast(values, tf.float32) - mean) / deviation
        if library == "torch":
            values = values.float()
            return (values - values.new_tensor(mean)) / values.new_tensor(deviation)
        return (values.astype(np.float32) - mean) / deviation

    def summary(self) -> Summary:
        seen = self.count > 0
        unusable = int(self.nans.sum()), int(self.infinities.sum())
        if not seen.any():
            return Summary(None, None, None, None, *unusable)
        weights, means = self.count[seen] / self.count.sum(), self.mean[seen]
        mean = weights @ means
        with np.errstate(over="ignore", invalid="ignore"):
            variance = weights @ (self.deviation[seen] ** 2 + (means - mean) ** 2)
        extremes = float(self.minimum[seen].min()), float(self.maximum[seen].max())
        return Summary(*extremes, float(mean), float(np.sqrt(variance)), *unusable)


class Accumulator:
    """Merges each block's mean and squared deviations, which loses no digits to a large mean."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._count, self._nans, self._infinities = (np.zeros(shape, np.int64) for _ in range(3))
        self._mean, self._squares = np.zeros(shape), np.zeros(shape)
        self._minimum, self._maximum = np.full(shape, np.inf), np.full(shape, -np.inf)

    def add(self, rows: Array) -> None:
        """Takes steps stacked along the first dimension. Complex numbers count by their size."""
        step = max(1, _BLOCK_ELEMENTS // max(1, self._mean.size))
        for start in range(0, len(rows), step):
            self._add_block(rows[start : start + step])

    def result(self) -> FieldStatistics:
        def where_seen(values: Array) -> Array:
            return np.where(self._count > 0, values, np.nan)

        return FieldStatistics(
            count=self._count,
            minimum=where_seen(self._minimum),
            maximum=where_seen(self._maximum),
            mean=where_seen(self._mean),
            deviation=where_seen(np.sqrt(self._squares / np.maximum(self._count, 1))),
            nans=self._nans,
            infinities=self._infinities,
        )

    def _add_block(self, rows: Array) -> None:
        values = (np.abs(rows) if rows.dtype.kind == "c" else rows).astype(np.float64)
        finite: Any = True if rows.dtype.kind in "biu" else np.isfinite(values)
        count: Any = len(values)
        if np.all(finite):
            finite = True  # NumPy is much faster without a mask
        else:
            count, nans = finite.sum(0), np.isnan(values).sum(0)
            self._nans += nans
            self._infinities += len(values) - count - nans
        self._minimum = np.minimum(self._minimum, values.min(0, where=finite, initial=np.inf))
        self._maximum = np.maximum(self._maximum, values.max(0, where=finite, initial=-np.inf))
        with np.errstate(over="ignore", invalid="ignore"):
            mean = values.sum(0, where=finite) / np.maximum(count, 1)
            values -= mean
            squares = np.square(values, out=values).sum(0, where=finite)
            share, shift = count / np.maximum(self._count + count, 1), mean - self._mean
            self._squares += squares + shift**2 * self._count * share
            self._mean += shift * share
        self._count += count


def hides_padding(table: Table | None) -> bool:
    """Whether items may hold rows of padding that nothing tells from steps."""
    kind = table.sequence if table else None
    return kind is not None and kind.end_of_episode == "zero_pad" and not kind.mask


class FieldSurvey:
    """The statistics of every field of a table's items. Time counts as more steps.

    Padding and the filler of an episode's last row are left out, unless `hides_padding`. Each entry
    of a list counts as a step, and its padding does not.
    """

    def __init__(self, spec: Nest, declaration: Table | None) -> None:
        self._spec = spec
        self._kind = declaration.kind if declaration else None
        self._fields = [
            (label, leaf, self._is_timed(label, leaf))
            for label, leaf in nests.labelled_leaves(spec)
        ]
        self._accumulators = [
            None if leaf.dtype == nests.STRING else Accumulator(_step_shape(leaf, is_timed))
            for _, leaf, is_timed in self._fields
        ]

    @property
    def batch_size(self) -> int:
        """For `add`. Items of open length go one at a time, so that no padding is counted."""
        leaves = nests.leaves(self._spec)
        if any(leaf.is_open for leaf in leaves):
            return 1
        elements = sum(math.prod(leaf.fixed_shape) * (leaf.max_length or 1) for leaf in leaves)
        return min(_BATCH_ITEMS, 1 + _BATCH_ELEMENTS // (1 + elements))

    def add(self, batch: Nest) -> None:
        real, acted = self._real_rows(batch)
        parts = nests.parts_at_leaves(self._spec, batch)
        columns = zip(self._fields, self._accumulators, parts, strict=True)
        for (label, leaf, is_timed), accumulator, column in columns:
            if accumulator is None:
                continue
            rows = acted if _has_filler(label) else real
            if leaf.max_length:  # padding and filler are empty lists
                values, lengths = column
                column = values[np.arange(values.shape[lengths.ndim]) < lengths[..., None]]
            elif is_timed and rows is not None:
                column = column[rows]
            elif is_timed:
                column = column.reshape(column.shape[0] * column.shape[1], *column.shape[2:])
            elif acted is not None:  # a `first_row_only` field
                column = column[acted[np.arange(len(acted)), 0 if real is None else real.argmax(1)]]
            accumulator.add(column)

    def result(self) -> Nest:
        return nests.builder(self._spec)([x and x.result() for x in self._accumulators])

    def _is_timed(self, label: str, leaf: Leaf) -> bool:
        if isinstance(self._kind, Sequence):
            return not label.startswith(tuple(f"extras[{x!r}]" for x in self._kind.first_row_only))
        if isinstance(self._spec, Step) and isinstance(self._spec.start_of_episode, Leaf):
            time = self._spec.start_of_episode.shape
            return bool(time) and (leaf.is_open or leaf.encoded.shape[:1] == time)
        return leaf.is_open

    def _real_rows(self, batch: Nest) -> tuple[Array | None, Array | None]:
        """The rows that hold an observation, and those that also hold an action. None is all."""
        if isinstance(self._kind, Sequence | Episode) and self._kind.mask:
            return batch.extras["mask"], batch.extras["mask"] & ~batch.extras["is_last"]
        if not isinstance(self._kind, Sequence | Episode):
            return None, None
        # A window's last row may end an episode, so it counts only if it is not all zero filler.
        is_used = np.zeros(len(batch.start_of_episode), bool)
        for values in nests.leaves((batch.action, batch.reward, batch.discount)):
            is_set = values[:, -1] != nests.zero_of(values.dtype)
            is_used |= is_set.any(axis=tuple(range(1, is_set.ndim)))
        return None, np.column_stack([~batch.start_of_episode[:, 1:], is_used])


def _step_shape(leaf: Leaf, is_timed: bool) -> tuple[int, ...]:
    return leaf.fixed_shape[len(leaf.encoded.shape) + 1 if leaf.max_length else is_timed :]


def _has_filler(label: str) -> bool:
    """Whether the field is zeros in the row of a final observation."""
    of_every_row = ("observation", "start_of_episode", "extras['is_last']", "extras['mask']")
    return not label.startswith(of_every_row)
