"""How many items an adder keeps in flight and sends in one block, by its tables and the load."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from replaysvc.adders.options import Options, WritePlan
from replaysvc.adders.staging.item_makers import ItemMaker
from replaysvc.specs.nests import Leaf
from replaysvc.wire.inflight import InFlight

# Items in flight to a queue. Few, since on-policy actors must not run ahead of their learner.
_QUEUE_ITEMS = 4
# The least time between two blocks for a queue: about one round trip.
_BURST_SECONDS = 0.002
# Steps in flight to a table with a ratio.
_RATIO_STEPS = 256
# Upper limit on items in flight. Flow control lowers it to 1/16 when the server is busy.
_UNLIMITED_ITEMS = 4096
_MOST_SHRINKING = 16
# A block of this many rows or bytes is large enough to make its fixed cost negligible.
_BLOCK_ROWS, _BLOCK_BYTES = 1024, 4 << 20
# A shared chunk ends with its block, so each environment should have several rows in one.
_FEWEST_BLOCK_ROWS = 8
# A server is busy if other adders insert this much, about a tenth of what Reverb can take.
_OVERLOAD_ITEMS_A_SECOND = 10_000
# Reverb makes a learner's request wait for every insert that is queued. An adder that waits longer
# than this for room keeps fewer items in flight, and then slowly more again.
_BACKLOG_SECONDS = 0.03
# With many adders on one server, also sleep 10x the queueing delay (0.25 s at most), so that
# learners get served.
_PAUSES, _LONGEST_PAUSE_SECONDS = 10, 0.25


class Flow(NamedTuple):
    # `add` waits while this many complete items are unacknowledged.
    most_items: int
    # A block is sent once it holds this many.
    block_items: int
    # If set, items leave at once, unless a block left less than this long ago.
    burst_seconds: float | None = None
    # If set, `most_items` follows the server's load, within these bounds.
    bounds: tuple[int, int] | None = None

    def scaled(self, factor: float) -> Flow:
        if self.bounds is None:
            return self
        items = min(max(round(self.most_items * factor), self.bounds[0]), self.bounds[1])
        return self._replace(most_items=items, block_items=items // 2)


def flow_for(options: Options, makers: Sequence[ItemMaker], num_envs: int) -> Flow:
    """The strictest flow that any of the tables needs, unless the user has set a limit."""
    items = options.max_in_flight_items
    if items is None:
        items = min(_default_items(maker, num_envs) for maker in makers) * len(makers)
    if options.max_delay == 0:
        return Flow(items, 1)
    if any(maker.table.max_times_sampled for maker in makers):
        return Flow(items, max(1, items), min(_BURST_SECONDS, options.max_delay))
    is_free = options.max_in_flight_items is None and items >= _UNLIMITED_ITEMS
    bounds = (items // _MOST_SHRINKING, items) if is_free else None
    return Flow(items, max(1, items // 2), None, bounds)


def block_rows(options: Options, leaves: Sequence[Leaf], num_envs: int) -> int:
    """The most rows that an environment adds before complete items are sent, however few."""
    step_bytes = max(1, sum(leaf.nbytes for leaf in leaves)) * num_envs
    rows = max(min(_BLOCK_ROWS // num_envs, _BLOCK_BYTES // step_bytes), _FEWEST_BLOCK_ROWS)
    return max(2, min(rows, options.max_in_flight_bytes // 4 // step_bytes))


def _default_items(maker: ItemMaker, num_envs: int) -> int:
    if maker.table.max_times_sampled:
        return max(_QUEUE_ITEMS, num_envs)
    if maker.table.limiter.has_ratio:
        return max(_RATIO_STEPS // maker.period, 2 * num_envs)
    return max(_UNLIMITED_ITEMS, 4 * num_envs)


class _Counts(NamedTuple):
    """The server's counts at one time, summed over an adder's tables."""

    time: float
    inserts: int
    samples: int
    own_inserts: int  # a lower bound on this adder's share of `inserts`


class ServerLoad:
    """Slows an adder down while other adders keep a server too busy to serve its learners.

    A long wait alone does not show that: the adder's own large block or a slow link causes one too.
    """

    def __init__(self, plan: WritePlan, tables: Sequence[str], own: InFlight) -> None:
        self._shards, self._shard = plan.shards, plan.shard
        self._tables, self._own = tables, own
        self._counts: _Counts | None = None
        self._taken_at_last_look = 0
        self._was_overloaded = False

    def after_waiting(self, flow: Flow, seconds: float) -> tuple[Flow, float]:
        """The flow from now on, and how long to sleep, after `add` has waited so long for room."""
        delays = (each.round_trip for each in self._shards.connections if each.latest)
        queued = seconds - 2 * max(delays, default=0)
        should_sleep = queued > 0 and flow.bounds and self._is_overloaded()
        pause = min(_PAUSES * queued, _LONGEST_PAUSE_SECONDS) if should_sleep else 0
        return flow.scaled(0.5) if queued > _BACKLOG_SECONDS else flow, pause

    def _is_overloaded(self) -> bool:
        """Whether other adders overload the server, by its last two counts. It never waits."""
        server = self._shards.watchers[self._shards.connections[self._shard]].recent()
        old, taken = self._counts, self._own.taken
        if server and (not old or server.status_asked_at > old.time):
            tables = [server.tables[name] for name in self._tables if name in server.tables]
            inserts, samples = sum(x.inserts for x in tables), sum(x.samples for x in tables)
            new = _Counts(server.status_asked_at, inserts, samples, self._taken_at_last_look)
            self._counts, self._was_overloaded = new, False
            if old and new.samples > old.samples:
                others = new.inserts - old.inserts - (taken - old.own_inserts)
                self._was_overloaded = others / (new.time - old.time) > _OVERLOAD_ITEMS_A_SECOND
        self._taken_at_last_look = taken
        return self._was_overloaded
