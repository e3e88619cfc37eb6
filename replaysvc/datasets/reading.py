"""What to read and how, checked against the server before any item is drawn."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from replaysvc.config import items
from replaysvc.config.model import Config, Episode, Sequence, Table
from replaysvc.datasets.batching import Batcher
from replaysvc.datasets.sources import shares_of
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arguments import require_count
from replaysvc.specs.differences import require_same
from replaysvc.specs.nests import Nest
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo

_BATCHES_AHEAD, _MOST_BATCHES_AHEAD = 2, 24
# Small batches are read further ahead, since a request costs the same whatever its size.
_ITEMS_AHEAD, _BYTES_AHEAD = 1536, 16 << 20


@dataclasses.dataclass(frozen=True)
class Reading:
    shards: Shards
    shares: list[tuple[TableInfo, float]]
    batcher: Batcher
    batch_size: int
    read_ahead: int  # in batches

    @property
    def can_group(self) -> bool:
        """Whether several batches may be drawn as one and then split, which costs less."""
        (table, _), *others = self.shares
        is_plain = not others and len(self.shards.connections) == 1
        return is_plain and not table.is_rate_limited and not self.batcher.is_open

    @property
    def consumes(self) -> bool:
        return any(table.max_times_sampled for table, _ in self.shares)


def plan_reading(
    shards: Shards,
    tables: str | Mapping[str, float],
    batch_size: int,
    *,
    read_ahead: int | None = None,
    pad_to: int | None = None,
    mask: bool = False,
    expect: Any = None,
    with_lengths: bool = False,
) -> Reading:
    require_count(batch_size, "batch_size")
    for value, name, least in ((read_ahead, "read_ahead", 0), (pad_to, "pad_to", 1)):
        if value is not None:
            require_count(value, name, least)
    shares = [(shards.table(name), share) for name, share in shares_of(tables).items()]
    first = shares[0][0]
    spec = _item_spec(first, expect)
    for table, share in shares:
        context = f"table {table.name!r} cannot be mixed with {first.name!r}"
        require_same(spec, _item_spec(table, expect), context)
        _check_table(table, batch_size * share / sum(part for _, part in shares), pad_to)
    if read_ahead is None:
        read_ahead = min(_default_read_ahead(table, spec, batch_size) for table, _ in shares)
    try:
        batcher = Batcher(spec, pad_to, mask, with_lengths)
    except SpecError as error:
        raise SpecError(f"table {first.name!r}: {error}") from None
    return Reading(shards, shares, batcher, int(batch_size), int(read_ahead))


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


def _default_read_ahead(table: TableInfo, spec: Nest, batch_size: int) -> int:
    if table.max_times_sampled:
        return 0
    if table.limiter.has_ratio:
        return 1
    leaves = nests.leaves(spec)
    if any(None in leaf.shape for leaf in leaves):
        return _BATCHES_AHEAD
    count = min(_ITEMS_AHEAD, _BYTES_AHEAD // max(1, sum(leaf.nbytes for leaf in leaves)))
    return max(_BATCHES_AHEAD, min(_MOST_BATCHES_AHEAD, count // batch_size))
