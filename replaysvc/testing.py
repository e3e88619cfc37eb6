"""For your own tests: an assertion on types, and fake data that needs no server.

Each function takes the path of a replay.yaml or a `Config`, a table's name and a batch size.
`view`, `reuse`, `pad_to`, `mask` and `pad_lists` are those of `replay.batches`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from replaysvc.batches.options import ReadOptions, check_options
from replaysvc.checks.fakes import fake_sample
from replaysvc.config import loading
from replaysvc.config.kinds import EndOfEpisode, Sequence
from replaysvc.config.loading import ConfigSource
from replaysvc.config.model import Table
from replaysvc.datasets.sample_format import SampleFormat
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.differences import nest_differences
from replaysvc.specs.messages import likely_fix
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import ReplaySample
from replaysvc.views import View, Window

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["assert_matches", "fake_batches", "fake_dataset"]


def assert_matches(
    data: object,
    config: ConfigSource,
    table: str,
    batch_size: int,
    *,
    view: View[object] | None = None,
    reuse: int | None = None,
    pad_to: int | None = None,
    mask: bool = False,
    pad_lists: bool = False,
) -> None:
    """Asserts that a tf.data dataset or a batch has the table's structure, shapes and dtypes.

    Takes whole samples or only their `data`. Nothing is read from a dataset.
    """
    __tracebackhide__ = True
    _, spec = _batch_spec(config, table, batch_size, view, reuse, pad_to, mask, pad_lists)
    found = getattr(data, "element_spec", data)
    is_whole = getattr(found, "_fields", None) == ReplaySample._fields
    expected = spec if is_whole else spec.data
    comparable = _comparable(found, dict(nests.labelled_leaves(expected)))
    if differences := [f"\n  {x}" for x in nest_differences(expected, comparable)]:
        subject = "the batch" if found is data else "the dataset"
        raise AssertionError(
            f"{subject} does not match table {table!r} in batches of {batch_size}:"
            + "".join(differences)
        )


def fake_batches(
    config: ConfigSource,
    table: str,
    batch_size: int,
    *,
    seed: int = 0,
    view: View[object] | None = None,
    reuse: int | None = None,
    pad_to: int | None = None,
    mask: bool = False,
    pad_lists: bool = False,
) -> Iterator[ReplaySample]:
    """Endless random batches, within bounds, of the types that `replay.batches` gives."""
    declared, spec = _batch_spec(config, table, batch_size, view, reuse, pad_to, mask, pad_lists)
    return _fakes(declared, spec, seed)


def fake_dataset(
    config: ConfigSource,
    table: str,
    batch_size: int,
    *,
    seed: int = 0,
    view: View[object] | None = None,
    reuse: int | None = None,
    pad_to: int | None = None,
    mask: bool = False,
    pad_lists: bool = False,
) -> tf.data.Dataset:
    """`fake_batches` as a tf.data.Dataset with the `element_spec` of `replay.dataset`."""
    from replaysvc.batches.tf.dataset import to_dataset

    declared, spec = _batch_spec(config, table, batch_size, view, reuse, pad_to, mask, pad_lists)
    return to_dataset(functools.partial(_fakes, declared, spec, seed), spec)


def _fakes(table: Table, spec: ReplaySample, seed: int) -> Iterator[ReplaySample]:
    generator = np.random.default_rng(seed)
    return (fake_sample(spec, table, generator) for _ in itertools.count())


def _batch_spec(
    config: ConfigSource,
    table: str,
    batch_size: int,
    view: View[object] | None,
    reuse: int | None,
    pad_to: int | None,
    mask: bool,
    pad_lists: bool,
) -> tuple[Table, ReplaySample]:
    tables = loading.config_from(config).tables
    if table not in tables:
        raise SpecError(f"there is no table {table!r}: {likely_fix(table, tables)}")
    spec = tables[table].item_spec
    if spec is None:
        raise SpecError(f"the table {table!r} is unchecked, so its items have no known type")
    options = ReadOptions(reuse=reuse, pad_to=pad_to, mask=mask, pad_lists=pad_lists)
    check_options(batch_size, options)
    declared = tables[table]
    samples = SampleFormat(declared, spec, view, options)
    if samples.viewer:
        windows = None
        if isinstance(view, Window):  # its fakes are those of a table of such sequences
            ending: EndOfEpisode = "zero_pad" if view.end_of_episode == "zero_pad" else "write"
            windows = Sequence(length=view.length, period=1, end_of_episode=ending)
        declared = declared.model_copy(update={"sequence": windows, "episode": None})
    return declared, samples.spec(batch_size, samples.key_shape if declared.steps else ())


def _comparable(found: Nest, expected: dict[str, Leaf]) -> Nest:
    """The types of arrays or tensor specs, with a size left open wherever `expected` has it so."""

    def leaf_of(label: str, value: Any) -> Leaf:
        is_typed = hasattr(value, "shape") and hasattr(value, "dtype")
        leaf: Leaf = nests.leaves_from(value if is_typed else np.asarray(value))
        wanted = expected.get(label)
        if wanted is None or len(wanted.shape) != len(leaf.shape):
            return leaf
        sizes = zip(wanted.shape, leaf.shape, strict=True)
        shape = tuple(None if own is None else size for own, size in sizes)
        return dataclasses.replace(wanted, shape=shape, dtype=leaf.dtype)

    return nests.builder(found)([leaf_of(*entry) for entry in nests.labelled_leaves(found)])
