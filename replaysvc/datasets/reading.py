"""What to read and how, checked against the server before any item is drawn."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from replaysvc.config import items
from replaysvc.config.model import Config, Episode, Sequence, Table
from replaysvc.datasets.batching import Batcher
from replaysvc.datasets.sources import open_source
from replaysvc.datasets.stages import Ingredient, ItemStage, Mixture, Stage
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arguments import require_count
from replaysvc.specs.differences import require_same
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import ReplaySample
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo

# A table's name, or names with their shares of each batch.
Tables: TypeAlias = str | Mapping[str, float]

_BATCHES_AHEAD, _MOST_BATCHES_AHEAD = 2, 24
# A fast learner's small batches are read further ahead, since each request has a fixed cost.
_ITEMS_AHEAD, _BYTES_AHEAD = 1536, 16 << 20


class ReadOptions(TypedDict, total=False):
    """The keyword arguments that every reader of a live table takes.

    Attributes:
        read_ahead: How many batches are drawn before they are asked for. By default 0 from a
            queue, 1 under a ratio limiter, and else 2, or more for a fast learner.
        pad_to: The length that items of open length are padded to. By default, the batch's longest.
        mask: Adds `extras["mask"]` to items of open length that store none.
        expect: Raises `SpecError` at once unless the table has this spec. It takes a nest of specs,
            a `Config`, one of its tables or the path of a replay.yaml.
    """

    read_ahead: int | None
    pad_to: int | None
    mask: bool
    expect: Config | Table | str | os.PathLike[str] | Nest


class Part(NamedTuple):
    """One table of a reading."""

    table: TableInfo
    share: float
    batcher: Batcher


class Reading(NamedTuple):
    shards: Shards
    parts: list[Part]
    batch_size: int
    read_ahead: tuple[int, int]  # in batches: for a slow learner, and for a fast one

    @property
    def spec(self) -> ReplaySample:
        return self.parts[0].batcher.spec(self.batch_size)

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
        """Whether several batches may be drawn as one and then split, which costs less."""
        is_plain = len(self.parts) == len(self.shards.connections) == 1
        return is_plain and not self.is_rate_limited and not self.parts[0].batcher.is_open

    def open_stage(self) -> Stage:
        stages = []
        for table, share, batcher in self.parts:
            source = open_source(self.shards, table, batcher.signature)
            stages.append(Ingredient(table, share, ItemStage(source, batcher, self.can_group)))
        return stages[0].stage if len(stages) == 1 else Mixture(stages)


def plan_reading(
    shards: Shards,
    tables: Tables,
    batch_size: int,
    options: ReadOptions,
    with_lengths: bool = False,
) -> Reading:
    read_ahead, pad_to = options.get("read_ahead"), options.get("pad_to")
    require_count(batch_size, "batch_size")
    for value, name, least in ((read_ahead, "read_ahead", 0), (pad_to, "pad_to", 1)):
        if value is not None:
            require_count(value, name, least)
    parts: list[Part] = []
    for name, share in shares_of(tables).items():
        table = shards.table(name)
        spec = _item_spec(table, options.get("expect"))
        _check_table(table, batch_size * share, pad_to)
        try:
            batcher = Batcher(spec, pad_to, options.get("mask", False), with_lengths)
        except SpecError as error:
            raise SpecError(f"table {name!r}: {error}") from None
        parts.append(Part(table, share, batcher))
        context = f"table {name!r} cannot be mixed with {parts[0].table.name!r}"
        require_same(_unstacked(parts[0].batcher.item), _unstacked(batcher.item), context)
    ahead = min(_default_read_ahead(part, batch_size) for part in parts)
    if read_ahead is not None:
        ahead = int(read_ahead), int(read_ahead)
    return Reading(shards, parts, int(batch_size), ahead)


def shares_of(tables: Tables) -> dict[str, float]:
    """The tables to draw from, with shares that make 1. One with a share of zero is left out."""
    shares = {tables: 1.0} if isinstance(tables, str) else tables
    is_sound = isinstance(shares, Mapping) and all(
        isinstance(share, int | float | np.number) and 0 <= share < np.inf
        for share in shares.values()
    )
    if not is_sound or not any(shares.values()):
        raise SpecError(f"expected a table's name, or names with positive shares, got {tables!r}")
    return {name: float(share / sum(shares.values())) for name, share in shares.items() if share}


def _item_spec(table: TableInfo, expect: Any) -> Nest:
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
        if expected is not None and table.spec is not None:
            require_same(_unstacked(expected), _unstacked(table.spec), context)
    if table.spec is None and expected is None:
        raise SpecError(f"table {table.name!r} has no signature: give its items' spec as `expect`")
    return expected if table.spec is None else table.spec


def _unstacked(spec: Nest) -> Nest:
    """How frames are stored is no part of the type that a learner sees."""
    return nests.map_leaves(lambda leaf: nests.Leaf(leaf.shape, leaf.dtype), spec)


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
    if part.table.max_times_sampled:
        return 0, 0
    if part.table.limiter.has_ratio:
        return 1, 1
    if part.batcher.is_open:
        return _BATCHES_AHEAD, _BATCHES_AHEAD
    item_bytes = sum(leaf.nbytes for leaf in nests.leaves(part.batcher.item))
    count = min(_ITEMS_AHEAD, _BYTES_AHEAD // max(1, item_bytes))
    return _BATCHES_AHEAD, max(_BATCHES_AHEAD, min(_MOST_BATCHES_AHEAD, count // batch_size))
