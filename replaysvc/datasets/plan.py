"""What to read and how, checked against the server before any item is drawn."""

from __future__ import annotations

import functools
import math
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaysvc.adders.options import require_name
from replaysvc.batches import joining
from replaysvc.batches.iterator import DirectReader, Reader
from replaysvc.batches.options import ReadOptions, check_options
from replaysvc.buffer.selectors import Needs
from replaysvc.buffer.viewers import viewer_for
from replaysvc.config.kinds import Episode, Sequence
from replaysvc.config.model import Config, Table
from replaysvc.datasets.item_tables.episodes import EpisodeSampler
from replaysvc.datasets.item_tables.sources import open_source
from replaysvc.datasets.policy_lag import FreshSampler, stores_no_versions
from replaysvc.datasets.read_ahead import Prefetcher
from replaysvc.datasets.sample_format import SampleFormat
from replaysvc.datasets.samplers import (
    BatchSampler,
    CopySampler,
    ItemSampler,
    MixedTable,
    MixtureSampler,
)
from replaysvc.datasets.step_tables.copy_reader import CopyReader
from replaysvc.datasets.step_tables.table_copy import TableCopy, copy_of
from replaysvc.errors import SpecError, log
from replaysvc.specs import nests
from replaysvc.specs.differences import require_same
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import ReplaySample
from replaysvc.views import View
from replaysvc.wire import limiter
from replaysvc.wire.peers import peers_of
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo

# A table's name, or names with their shares of each batch.
Tables: TypeAlias = str | Mapping[str, float]

_BATCHES_AHEAD, _MOST_BATCHES_AHEAD = 2, 24
# A fast learner's small batches are read further ahead, since each request has a fixed cost.
_ITEMS_AHEAD, _BYTES_AHEAD = 1536, 16 << 20


class Part(NamedTuple):
    """One of the tables that a reader draws from, with its share of each batch."""

    table: TableInfo
    share: float
    samples: SampleFormat
    max_lag: int | None
    copy: TableCopy | None  # the client's copy, if this is a step table


class TablePlan(NamedTuple):
    shards: Shards
    parts: list[Part]
    batch_size: int
    read_ahead: tuple[int, int]  # in batches: for a slow learner, and for a fast one
    options: ReadOptions

    @property
    def spec(self) -> ReplaySample:
        key_shape = max(part.samples.key_shape if part.copy else () for part in self.parts)
        return self.parts[0].samples.spec(self.batch_size, key_shape)

    @property
    def label(self) -> str:
        return f"{', '.join(repr(part.table.name) for part in self.parts)} at {self.shards.name}"

    @property
    def reads_ahead(self) -> bool:
        return self.read_ahead[0] > 0

    @property
    def consumes(self) -> bool:
        return any(part.table.max_times_sampled for part in self.parts)

    @property
    def is_rate_limited(self) -> bool:
        return any(part.table.is_rate_limited for part in self.parts)

    @property
    def can_group(self) -> bool:
        """Whether several batches may be handled as one and then split, which costs less."""
        is_plain = len(self.parts) == len(self.shards.connections) == 1
        first = self.parts[0]
        is_plain &= first.max_lag is None and not first.samples.viewer
        return is_plain and not (self.is_rate_limited or first.samples.batcher.is_open)

    def open(self) -> Reader:
        """Opens a reader. A lone step table is sampled on the caller's thread, like a buffer."""
        (_, _, samples, max_lag, copy), *others = self.parts
        if others or max_lag is not None or not (copy and samples.viewer):
            return Prefetcher(self)
        reader = CopyReader(self.shards, copy, self.options.get("name"))
        random = np.random.default_rng(self.options.get("seed"))
        draw = functools.partial(reader.draw, samples.viewer, self.batch_size, random)
        return DirectReader(lambda is_closed: samples.choose_extras(draw(is_closed)), reader.close)

    @property
    def group_size(self) -> int:
        return self.read_ahead[1] // 2 if self.can_group else 1

    def for_worker(self, number: int) -> TablePlan:
        if any(part.copy for part in self.parts):
            warnings.warn(
                "each DataLoader worker keeps its own copy of a step table, with priorities that "
                "no update reaches. num_workers=0 keeps one, and is faster",
                stacklevel=3,
            )
        if self.consumes:
            warnings.warn(
                "DataLoader workers read ahead, and sampling consumes this table's items: "
                "what they hold is lost when the loader stops. num_workers=0 loses nothing",
                stacklevel=3,
            )
        if (seed := self.options.get("seed")) is None:
            return self
        # With one seed, all workers would draw the same batches.
        return self._replace(options={**self.options, "seed": int(seed) + (number << 32)})

    def open_sampler(self) -> BatchSampler:
        samplers: list[MixedTable] = []
        seed, reuse = self.options.get("seed"), self.options.get("reuse")
        for table, share, samples, max_lag, copy in self.parts:
            sampler: BatchSampler
            viewer, open_table = samples.viewer, functools.partial(open_source, self.shards, table)
            width = math.ceil(self.batch_size * share) if viewer else 0
            if viewer and copy:
                sampler = CopySampler(copy, viewer, None if seed is None else seed + len(samplers))
            elif viewer and table.declaration:
                sampler = EpisodeSampler(open_table, table.declaration, viewer, reuse, width)
            else:
                sampler = ItemSampler(open_table, samples.batcher, self.can_group)
            if max_lag is not None:
                sampler = FreshSampler(sampler, self.shards, table, max_lag, width)
            samplers.append(MixedTable(table, share, sampler, samples.choose_extras))
        return samplers[0].sampler if len(samplers) == 1 else MixtureSampler(samplers)

    def finish(self, sample: ReplaySample) -> ReplaySample:
        """A batch as it is delivered. A mixture has chosen each table's extras itself."""
        return self.parts[0].samples.choose_extras(sample) if len(self.parts) == 1 else sample


def plan_reading(
    shards: Shards,
    tables: Tables,
    batch_size: int,
    view: View[Any] | None,
    options: ReadOptions,
    with_lengths: bool = False,
) -> TablePlan:
    check_options(batch_size, options)
    if options.get("name") is not None:
        require_name(options["name"], "name")
    shares = {name: (shards.table(name), share) for name, share in shares_of(tables).items()}
    # In a mixture, the view is for the tables that can take one. The others give their own items.
    viewed = [name for name, (table, _) in shares.items() if _takes_views(table)] or list(shares)
    if options.get("seed") is not None and not all(table.has_steps for table, _ in shares.values()):
        raise SpecError(
            "seed is for step tables and buffers. The server draws an item table's samples, and "
            "takes none"
        )
    parts: list[Part] = []
    for name, (table, share) in shares.items():
        own_view, reuse = (view, options.get("reuse")) if name in viewed else (None, None)
        samples = _checked_format(table, own_view, {**options, "reuse": reuse}, with_lengths)
        if not samples.viewer:
            _check_table(table, batch_size * share, options.get("pad_to"))
        has_origin = table.declaration and table.declaration.origin
        max_lag = options.get("max_policy_lag") if has_origin else None
        parts.append(Part(table, share, samples, max_lag, None))
        context = f"table {name!r} cannot be mixed with {parts[0].table.name!r}"
        delivered = parts[0].samples.choose_extras.item, samples.choose_extras.item
        joining.require_mixable(*delivered, context)
    if options.get("max_policy_lag") is not None and all(part.max_lag is None for part in parts):
        raise stores_no_versions(shares)
    for index, (table, _, samples, _, _) in enumerate(parts):
        if samples.viewer and table.has_steps:
            parts[index] = parts[index]._replace(copy=(copy := copy_of(shards, table)))
            copy.viewers.add(samples.viewer)
    ahead = min(_default_read_ahead(part, batch_size) for part in parts)
    if (read_ahead := options.get("read_ahead")) is not None:
        ahead = (int(read_ahead),) * 2
    return TablePlan(shards, parts, int(batch_size), ahead, options)


def can_sample(shards: Shards, name: str, count: int, view: View[Any] | None) -> bool:
    """Whether `count` samples are ready. Only a `view` makes it fetch a copy of a step table."""
    copy = shards.copies.get(name)
    if view is not None:
        table = copy.table if copy else shards.table(name)
        if table.declaration and table.has_steps:
            viewer = viewer_for(table.declaration.row, view)
            return copy_of(shards, table).can_draw([viewer.needs], count)
    if copy:
        return bool(copy.can_draw([viewer.needs for viewer in copy.viewers] or [Needs()], count))
    peers_of(name).note_sampling(shards)
    return limiter.can_sample(shards, name, count)


def shares_of(tables: Tables) -> dict[str, float]:
    """The tables to draw from, with shares that make 1. One with a share of zero is left out."""
    shares = {tables: 1.0} if isinstance(tables, str) else tables
    return joining.normalized(shares, "a table's name, or names")


def _takes_views(table: TableInfo) -> bool:
    return bool(table.declaration and (table.declaration.steps or table.declaration.episode))


def _checked_format(
    table: TableInfo, view: View[Any] | None, options: Mapping[str, Any], with_lengths: bool
) -> SampleFormat:
    """The samples' format, checked against `expect`, which also replaces a missing signature."""
    expect, context = options.get("expect"), f"table {table.name!r} is not as expected"
    if isinstance(expect, str | os.PathLike):
        from replaysvc.config.loading import load

        expect = load(expect)
    if isinstance(expect, Config):
        if table.name not in expect.tables:
            raise SpecError(f"the expected configuration has no table {table.name!r}")
        expect = expect.tables[table.name]
    if isinstance(expect, Table):
        declared = table.declaration and table.declaration.kind
        expected = expect.item_spec
        if expected is not None and table.spec is not None:
            require_same(expected, table.spec, context)
        if declared and expect.kind and declared != expect.kind:
            raise SpecError(f"{context}: its items are {declared!r}, expected {expect.kind!r}")
    else:
        expected = None if expect is None else nests.leaves_from(expect)
    if (item := expected if table.spec is None else table.spec) is None:
        raise SpecError(f"table {table.name!r} has no signature: give its items' spec as `expect`")
    try:
        samples = SampleFormat(table.declaration, item, view, options, with_lengths)
        is_uniform = table.sampler == "uniform" and not table.max_times_sampled
        if samples.viewer and not (table.has_steps or is_uniform):
            raise SpecError("a view needs a uniform sampler, and no queue or max_times_sampled")
    except SpecError as error:
        raise SpecError(f"table {table.name!r}: {error}") from None
    if expected is not None and not isinstance(expect, Table):
        require_same(_unstacked(expected), _unstacked(samples.item), context)
    return samples


def _unstacked(spec: Nest) -> Nest:
    return nests.map_leaves(lambda leaf: leaf.unstacked, spec)


def _check_table(table: TableInfo, batch_size: float, pad_to: int | None) -> None:
    slack = table.limiter.max_diff - table.limiter.min_diff
    if slack < batch_size:
        log.warning(
            "table %r lets at most %g samples through between two inserts, fewer than a batch of "
            "%g: one thread that both adds and samples would wait for ever",
            *(table.name, slack, batch_size),
        )
    kind = table.declaration and table.declaration.kind
    if table.max_times_sampled and pad_to and isinstance(kind, Sequence | Episode):
        longest = kind.length if isinstance(kind, Sequence) else kind.max_length
        if pad_to < longest:
            raise SpecError(
                f"pad_to is {pad_to}, but {table.name!r} may hold items of {longest} rows, and "
                "sampling one that does not fit would lose it"
            )


def _default_read_ahead(part: Part, batch_size: int) -> tuple[int, int]:
    if part.table.max_times_sampled or part.max_lag is not None or part.copy:
        return 0, 0
    if part.table.limiter.has_ratio:
        return 1, 1
    if part.samples.batcher.is_open:
        return _BATCHES_AHEAD, _BATCHES_AHEAD
    item_bytes = sum(leaf.nbytes for leaf in nests.leaves(part.samples.item))
    count = min(_ITEMS_AHEAD, _BYTES_AHEAD // max(1, item_bytes))
    return _BATCHES_AHEAD, max(_BATCHES_AHEAD, min(_MOST_BATCHES_AHEAD, count // batch_size))
