"""A table's settings and counts, as a server reports them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from replaysvc.config.model import Table
from replaysvc.config.sampling import Limiter, Prioritized, Selector
from replaysvc.specs.nests import Nest
from replaysvc.wire.codec import schema
from replaysvc.wire.generated import reverb_pb2
from replaysvc.wire.generated.steps_pb2 import LogCounts
from replaysvc.wire.generated.tensors_pb2 import Structure


@dataclasses.dataclass(frozen=True)
class TableInfo:
    """A snapshot of one table.

    Attributes:
        name: As in replay.yaml.
        size: The items that it holds. For a step table, this and the next three are in steps.
        max_size: The most that it can hold.
        inserts: Items inserted since it was made or cleared.
        samples: Items sampled since then.
        episodes: Roughly how many episodes its items come from.
        sampler: How it chooses an item to sample.
        remover: How it chooses an item to evict.
        max_times_sampled: An item is removed after this many samples. 0 means never.
        limiter: Reverb's rate limiter.
        declaration: Its entry in replay.yaml. A stock Reverb server publishes none.
    """

    name: str
    size: int
    max_size: int
    inserts: int
    samples: int
    episodes: int
    sampler: Selector
    remover: Selector
    max_times_sampled: int
    limiter: Limiter
    declaration: Table | None = dataclasses.field(repr=False)
    _signature: Structure | None = dataclasses.field(repr=False)

    @functools.cached_property
    def signature(self) -> Nest | None:
        """One item as Reverb holds it."""
        return None if self._signature is None else schema.decode_signature(self._signature)

    @functools.cached_property
    def spec(self) -> Nest | None:
        """One item as a learner gets it."""
        return self.signature if self.declaration is None else self.declaration.item_spec

    @property
    def has_steps(self) -> bool:
        """Whether it is a step table."""
        return bool(self.declaration and self.declaration.steps)

    @property
    def is_rate_limited(self) -> bool:
        """Whether a sample uses something up: an item, or a ratio limiter's credit."""
        return self.max_times_sampled > 0 or self.limiter.has_ratio

    @property
    def samples_allowed(self) -> float:
        """How many samples the table would give before it needs another insert."""
        min_size, ratio, min_diff, _ = self.limiter
        if self.size < min_size:
            return 0
        allowed = _whole(self.inserts * ratio - self.samples - min_diff)
        if uses := self.max_times_sampled:
            # Exact for one use. For more, an upper bound: no call reports each item's count.
            left = min(self.size * uses, self.inserts * uses - self.samples)
            allowed = min(allowed, max(left - (min_size - 1) * uses, self.size - min_size + 1))
        return allowed

    @property
    def inserts_allowed(self) -> float:
        """How many items the table would take before it needs another sample."""
        min_size, ratio, _, max_diff = self.limiter
        return max(min_size - self.size, _whole((max_diff + self.samples) / ratio - self.inserts))


def with_counts(table: TableInfo, counts: LogCounts) -> TableInfo:
    """A step table's info with the supervisor's counts, since Reverb does not hold that table."""
    names = "size", "inserts", "samples", "episodes"
    return dataclasses.replace(table, **{name: getattr(counts, name) for name in names})


def combined(shards: Sequence[TableInfo]) -> TableInfo:
    """One table's shards as a whole."""
    counts = ("size", "max_size", "inserts", "samples", "episodes")
    totals: dict[str, Any] = {key: sum(getattr(shard, key) for shard in shards) for key in counts}
    return dataclasses.replace(shards[0], **totals)


def _whole(count: float) -> float:
    return math.inf if count > 2.0**62 else max(0, math.floor(count))


def decode_table(info: reverb_pb2.TableInfo, declaration: Table | None = None) -> TableInfo:
    limiter = info.rate_limiter_info
    return TableInfo(
        name=info.name,
        size=info.current_size,
        max_size=info.max_size,
        inserts=limiter.insert_stats.completed,
        samples=limiter.sample_stats.completed,
        episodes=info.num_episodes,
        sampler=decode_selector(info.sampler_options),
        remover=decode_selector(info.remover_options),
        max_times_sampled=max(0, info.max_times_sampled),
        limiter=Limiter(
            limiter.min_size_to_sample,
            limiter.samples_per_insert,
            limiter.min_diff,
            limiter.max_diff,
        ),
        declaration=declaration,
        _signature=info.signature if info.HasField("signature") else None,
    )


def declared_table(name: str, table: Table) -> TableInfo:
    """The table as a server would report it while it is empty."""
    selectors = table.effective_sampler, table.remover
    limits = table.effective_max_times_sampled, table.limiter
    return TableInfo(name, 0, table.max_size, 0, 0, 0, *selectors, *limits, table, None)


def decode_selector(selector: reverb_pb2.Selector) -> Selector:
    match selector.WhichOneof("distribution"):
        case "prioritized":
            return Prioritized(prioritized=selector.prioritized.priority_exponent)
        case "heap":
            return "min_heap" if selector.heap.min_heap else "max_heap"
        case "fifo":
            return "fifo"
        case "lifo":
            return "lifo"
    return "uniform"
