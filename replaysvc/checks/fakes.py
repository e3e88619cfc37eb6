"""Batches made up from a table's declaration."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from replaysvc.checks.random_values import random_array
from replaysvc.config.kinds import Episode
from replaysvc.config.model import Table
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Ragged, ReplaySample, SampleInfo, Step

# An open dimension is no longer than this, so that a table of long episodes gives small batches.
_LONGEST_OPEN = 32


def fake_sample(spec: ReplaySample, table: Table, generator: np.random.Generator) -> ReplaySample:
    """One batch of the type `spec`, which is a batch's spec for `table`."""
    batch_size = spec.info.key.shape[0]
    data_spec, lengths = spec.data, _lengths(spec.data, table, batch_size, generator)
    if table.environment:
        data_spec = data_spec._replace(discount=nests.map_leaves(_as_discount, data_spec.discount))
    data = _random_data(data_spec, int(lengths.max()), generator)
    if table.environment and isinstance(data, Step):
        data = _with_episodes(data, table, lengths, generator)
    info = SampleInfo(
        key=generator.integers(2**64, size=spec.info.key.shape, dtype=np.uint64),
        probability=np.full(batch_size, 1 / table.max_size),
        table_size=np.full(batch_size, table.max_size, np.int64),
        priority=np.ones(batch_size),
        times_sampled=np.ones(batch_size, np.int32),
    )
    return ReplaySample(info, data)


def _lengths(spec: Nest, table: Table, count: int, generator: np.random.Generator) -> Any:
    """Each item's number of rows, less the padding at its end."""
    kind = table.sequence or table.episode
    if kind is None:
        return generator.integers(1, _LONGEST_OPEN, count, endpoint=True)
    padded = spec.start_of_episode.shape[1]
    if isinstance(kind, Episode):
        longest = min(kind.max_length, padded or _LONGEST_OPEN)
        return generator.integers(min(2, longest), longest, count, endpoint=True)
    longest = min(kind.length, padded or kind.length)
    is_short = generator.random(count) < 0.5 * (kind.end_of_episode in ("zero_pad", "truncate"))
    fewest = min(kind.pad_start + 2 if kind.pad_start else 1, longest)
    return np.where(is_short, generator.integers(fewest, longest, count, endpoint=True), longest)


def _as_discount(leaf: Leaf) -> Leaf:
    minimum, maximum = leaf.minimum, leaf.maximum
    return dataclasses.replace(
        leaf, minimum=0 if minimum is None else minimum, maximum=1 if maximum is None else maximum
    )


def _random_data(spec: Nest, rows: int, generator: np.random.Generator) -> Nest:
    """Random values for `spec`. A dimension of open length gets `rows` entries."""

    def random(node: Nest) -> Any:
        if isinstance(node, Ragged):
            return _random_lists(node, rows, generator)
        return random_array(_closed(node, rows), generator) if isinstance(node, Leaf) else None

    return tree.traverse(random, spec)


def _random_lists(spec: Ragged, rows: int, generator: np.random.Generator) -> Ragged:
    outer = _closed(spec.lengths, rows).fixed_shape
    width, *entry = spec.values.shape[len(outer) :]
    longest = width or min(spec.lengths.maximum, _LONGEST_OPEN)
    lengths = generator.integers(1, longest, outer, spec.lengths.dtype, endpoint=True)
    width = width or int(lengths.max())
    values = random_array(
        dataclasses.replace(spec.values, shape=(*outer, width, *entry)), generator
    )
    values[np.arange(width) >= lengths[..., None]] = nests.zero_of(values.dtype)
    return Ragged(values, lengths)


def _closed(leaf: Leaf, rows: int) -> Leaf:
    shape = tuple(rows if size is None else size for size in leaf.shape)
    return dataclasses.replace(leaf, shape=shape)


def _with_episodes(data: Step, table: Table, lengths: Any, generator: np.random.Generator) -> Step:
    """Sets consistent episode flags: padding comes only before an episode, or after its end."""
    rows, lengths = np.arange(data.start_of_episode.shape[1]), lengths[:, None]
    is_whole = table.sequence is None
    starts = is_whole | (generator.random(lengths.shape) < 0.5)
    lead = np.minimum(starts * (table.sequence.pad_start if table.sequence else 0), lengths - 1)
    ends = table.sequence is None or lengths < table.sequence.length
    extras = data.extras
    if isinstance(extras, Mapping):
        flags = {"mask": (rows >= lead) & (rows < lengths), "is_last": ends & (rows == lengths - 1)}
        declared = table.row.extras
        own = declared if isinstance(declared, Mapping) else ()
        extras = {key: extras[key] if key in own else flags[key] for key in extras}
    return data._replace(start_of_episode=starts & (rows == lead), extras=extras)
