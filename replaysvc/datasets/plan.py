"""What to read and how, checked against the server before any item is drawn."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from replaysvc.adders.options import require_name
from replaysvc.batches import joining
from replaysvc.batches.extras import ExtrasChoice
from replaysvc.batches.iterator import Source
from replaysvc.batches.options import ReadOptions, check_options
from replaysvc.buffer.readers import BufferReading, Choice
from replaysvc.buffer.selectors import Needs
from replaysvc.buffer.transitions import Transitions
from replaysvc.buffer.viewers import Viewer
from replaysvc.config import items
from replaysvc.config.model import Config, Episode, Sequence, Table
from replaysvc.datasets.item_tables.batching import Batcher
from replaysvc.datasets.item_tables.episodes import EpisodeStage, table_viewer
from replaysvc.datasets.item_tables.sources import open_source
from replaysvc.datasets.policy_lag import FreshStage, stores_no_versions
from replaysvc.datasets.read_ahead import Reader
from replaysvc.datasets.stages import CopyStage, ItemStage, MixedTable, Mixture, Stage
from replaysvc.datasets.step_tables.local_store import CopyOptions
from replaysvc.datasets.step_tables.table_buffer import TableBuffer
from replaysvc.datasets.step_tables.table_copy import TableCopy, copy_of
from replaysvc.errors import SpecError, log
from replaysvc.specs import nests
from replaysvc.specs.differences import require_same
from replaysvc.specs.nests import Leaf, Nest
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
    """One table of a reading."""

    table: TableInfo
    share: float
    batcher: Batcher
    viewer: Viewer | None
    choose_extras: ExtrasChoice
    max_lag: int | None
    copy: TableCopy | None  # of a step table


class Reading(NamedTuple):
    shards: Shards
    parts: list[Part]
    batch_size: int
    read_ahead: tuple[int, int]  # in batches: for a slow learner, and for a fast one
    view: View[Any] | None
    options: ReadOptions

    @property
    def spec(self) -> ReplaySample:
        first = self.parts[0]
        info, data = first.choose_extras(first.batcher.spec(self.batch_size))
        rows = max(
            part.viewer.key_shape if part.viewer and part.copy else () for part in self.parts
        )
        return ReplaySample(info._replace(key=Leaf((self.batch_size, *rows), info.key.dtype)), data)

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
        is_plain &= first.max_lag is None and not first.viewer
        return is_plain and not (self.is_rate_limited or first.batcher.is_open)

    def open(self) -> Source:
        """A step table alone is sampled on the caller's thread, as any buffer is."""
        (first, *others), options = self.parts, self.options
        if others or not first.copy or first.max_lag is not None:
            return Reader(self)
        buffer = TableBuffer(
            self.shards,
            first.table,
            None,
            Transitions(None, "next_step"),
            CopyOptions(),
            options.get("name"),
        )
        buffer._copy = first.copy  # even if the client has been closed since
        choice = Choice.of(self.view, options.get("pad_lists", False), options.get("extras"))
        seed, close = options.get("seed"), functools.partial(buffer._meter.shut_down, 0.0)
        return BufferReading(buffer, self.batch_size, choice, seed, False, on_close=close).open()

    @property
    def group_size(self) -> int:
        return self.read_ahead[1] // 2 if self.can_group else 1

    def for_worker(self, number: int) -> Reading:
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

    def open_stage(self) -> Stage:
        stages: list[MixedTable] = []
        seed, reuse = self.options.get("seed"), self.options.get("reuse")
        for table, share, batcher, viewer, choose_extras, max_lag, copy in self.parts:
            stage: Stage
            width = math.ceil(self.batch_size * share) if viewer else 0
            if viewer and copy:
                stage = CopyStage(copy, viewer, None if seed is None else seed + len(stages))
            elif viewer and table.declaration:
                source = functools.partial(
                    open_source, self.shards, table, items.stored_signature(table.declaration)
                )
                stage = EpisodeStage(source, table.declaration, viewer, reuse, width)
            else:
                source = functools.partial(open_source, self.shards, table, batcher.signature)
                stage = ItemStage(source, batcher, self.can_group)
            if max_lag is not None:
                stage = FreshStage(stage, self.shards, table, max_lag, width)
            stages.append(MixedTable(table, share, stage, choose_extras))
        return stages[0].stage if len(stages) == 1 else Mixture(stages)

    def finish(self, sample: ReplaySample) -> ReplaySample:
        """A stage's batch, as it is delivered. A mixture has chosen each table's extras itself."""
        return self.parts[0].choose_extras(sample) if len(self.parts) == 1 else sample


def plan_reading(
    shards: Shards,
    tables: Tables,
    batch_size: int,
    view: View[Any] | None,
    options: ReadOptions,
    with_lengths: bool = False,
) -> Reading:
    read_ahead, pad_to = options.get("read_ahead"), options.get("pad_to")
    pad_lists = options.get("pad_lists", False)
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
        with _naming(name):
            viewer = _viewer(table, view, options) if name in viewed else None
        spec = _item_spec(table, viewer, options.get("expect"))
        if not viewer:
            _check_table(table, batch_size * share, pad_to)
        with _naming(name):
            batcher = Batcher(spec, pad_to, options.get("mask", False), with_lengths, pad_lists)
            choice = ExtrasChoice(spec, options.get("extras"), batcher.with_lengths)
        has_origin = table.declaration and table.declaration.origin
        max_lag = options.get("max_policy_lag") if has_origin else None
        parts.append(Part(table, share, batcher, viewer, choice, max_lag, None))
        context = f"table {name!r} cannot be mixed with {parts[0].table.name!r}"
        joining.require_mixable(parts[0].choose_extras.item, choice.item, context)
    if options.get("max_policy_lag") is not None and all(part.max_lag is None for part in parts):
        raise stores_no_versions(shares)
    for index, (table, _, _, viewer, *_) in enumerate(parts):
        if viewer and table.has_steps:
            parts[index] = parts[index]._replace(copy=(copy := copy_of(shards, table)))
            copy.viewers.add(viewer)
    ahead = min(_default_read_ahead(part, batch_size) for part in parts)
    if read_ahead is not None:
        ahead = (int(read_ahead),) * 2
    return Reading(shards, parts, int(batch_size), ahead, view, options)


def can_sample(shards: Shards, name: str, count: int, view: View[Any] | None) -> bool:
    """An actor that asks is not made to fetch a copy of a step table, unless it gives a view."""
    copy = shards.copies.get(name)
    if view is not None:
        table = copy.table if copy else shards.table(name)
        if table.has_steps and (viewer := table_viewer(table.declaration, view)):
            return copy_of(shards, table).can_draw([viewer.needs], count)
    if copy:
        return bool(copy.can_draw([viewer.needs for viewer in copy.viewers] or [Needs()], count))
    peers_of(name).note_sampling(shards)
    return limiter.can_sample(shards, name, count)


def shares_of(tables: Tables) -> dict[str, float]:
    """The tables to draw from, with shares that make 1. One with a share of zero is left out."""
    shares = {tables: 1.0} if isinstance(tables, str) else tables
    return joining.normalized(shares, "a table's name, or names")


@contextlib.contextmanager
def _naming(table: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"table {table!r}: {error}") from None


def _takes_views(table: TableInfo) -> bool:
    return bool(table.declaration and (table.declaration.steps or table.declaration.episode))


def _viewer(table: TableInfo, view: View[Any] | None, options: ReadOptions) -> Viewer | None:
    viewer = table_viewer(
        table.declaration, view, options.get("reuse"), options.get("pad_lists", False)
    )
    if viewer and not table.has_steps and (table.sampler != "uniform" or table.max_times_sampled):
        raise SpecError("a view needs a uniform sampler, and no queue or max_times_sampled")
    return viewer


def _item_spec(table: TableInfo, viewer: Viewer | None, expect: Any) -> Nest:
    given = viewer.item if viewer else table.spec
    if isinstance(expect, str | os.PathLike):
        from replaysvc.config.loading import load

        expect = load(expect)
    if isinstance(expect, Config):
        if table.name not in expect.tables:
            raise SpecError(f"the expected configuration has no table {table.name!r}")
        expect = expect.tables[table.name]
    context = f"table {table.name!r} is not as expected"
    if isinstance(expect, Table):
        declared = table.declaration and table.declaration.kind
        expected = items.item_spec(expect)
        if expected is not None and table.spec is not None:
            require_same(expected, table.spec, context)
        if declared and expect.kind and declared != expect.kind:
            raise SpecError(f"{context}: its items are {declared!r}, expected {expect.kind!r}")
    else:
        expected = None if expect is None else nests.leaves_from(expect)
        if expected is not None and given is not None:
            require_same(_unstacked(expected), _unstacked(given), context)
    if table.spec is None and expected is None:
        raise SpecError(f"table {table.name!r} has no signature: give its items' spec as `expect`")
    return expected if given is None else given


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
    if part.batcher.is_open:
        return _BATCHES_AHEAD, _BATCHES_AHEAD
    item_bytes = sum(leaf.nbytes for leaf in nests.leaves(part.batcher.item))
    count = min(_ITEMS_AHEAD, _BYTES_AHEAD // max(1, item_bytes))
    return _BATCHES_AHEAD, max(_BATCHES_AHEAD, min(_MOST_BATCHES_AHEAD, count // batch_size))
