"""Where a batch's items come from: one table, a mixture of tables, or one table's shards."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs.nests import Nest
from replaysvc.wire.codec.decode import Record
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import WaitReason
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.sampler import POLL_SECONDS, Sampler
from replaysvc.wire.tables import TableInfo

_WATCH_SECONDS = 0.2


class Source(Protocol):
    """`Sampler` is the simplest, and documents the methods."""

    wait_reason: WaitReason

    @property
    def maybe_lost(self) -> int: ...

    def poll(self, count: int, ahead: int = 0) -> bool: ...

    def take(self, count: int) -> list[Record]: ...

    def close(self) -> int: ...


def open_source(
    shards: Shards, shares: Sequence[tuple[TableInfo, float]], signature: Nest
) -> Source:
    def of_table(table: TableInfo) -> Source:
        if len(shards.connections) == 1:
            return Sampler(shards.connections[0], table, signature)
        return Sharded(shards, table, signature)

    if len(shares) == 1:
        return of_table(shares[0][0])
    return Mixture([(table, share, of_table(table)) for table, share in shares])


class Apportioner:
    """Splits counts by shares. What rounding owes a part is carried on to the next split."""

    def __init__(self, parts: int) -> None:
        self._owed = np.zeros(parts)

    def split(self, count: int, shares: NDArray[np.float64]) -> list[int]:
        exact = shares * count
        counts = np.floor(exact + 1e-9).astype(int)
        self._owed += exact - counts
        claims = np.where(exact - counts > 1e-9, self._owed, -np.inf)
        rounded_up = np.argsort(-claims, kind="stable")[: count - counts.sum()]
        counts[rounded_up] += 1
        self._owed[rounded_up] -= 1
        return [int(part) for part in counts]


def _as_part_of_whole(records: list[Record], share: float, size: int) -> list[Record]:
    return [(key, chance * share, size, *rest) for key, chance, _, *rest in records]  # type: ignore[misc]


class Mixture:
    """Fixed shares of several tables in every batch."""

    def __init__(self, parts: Sequence[tuple[TableInfo, float, Source]]) -> None:
        # Items that sampling consumes are taken last, when the rest of the batch is at hand.
        parts = sorted(parts, key=lambda part: part[0].max_times_sampled > 0)
        self.wait_reason = retry.NO_ANSWER_YET
        self._names = [table.name for table, _, _ in parts]
        self._sizes = [table.size for table, _, _ in parts]
        self._sources = [source for _, _, source in parts]
        weights = np.array([share for _, share, _ in parts], float)
        self._shares = weights / weights.sum()
        self._apportioner = Apportioner(len(parts))
        self._counts: list[int] | None = None

    def poll(self, count: int, ahead: int = 0) -> bool:
        self._counts = self._counts or self._apportioner.split(count, self._shares)
        for index, (source, part) in enumerate(zip(self._sources, self._counts, strict=True)):
            if part and not source.poll(part, int(ahead * self._shares[index])):
                reason, healthy = source.wait_reason
                self.wait_reason = WaitReason(f"of {self._names[index]!r}, {reason}", healthy)
                return False
        self.wait_reason = retry.NO_ANSWER_YET
        return True

    def take(self, count: int) -> list[Record]:
        counts, self._counts = self._counts or [], None
        parts = [source.take(part) for source, part in zip(self._sources, counts, strict=True)]
        self._sizes = [p[-1][2] if p else size for p, size in zip(parts, self._sizes, strict=True)]
        records = []
        for part, share in zip(parts, self._shares.tolist(), strict=True):
            records += _as_part_of_whole(part, share, sum(self._sizes))
        # Spread evenly, so that each slice of a batch, on each device, has the shares too.
        ranks = np.concatenate([(np.arange(part) + 0.5) / max(1, part) for part in counts])
        return [records[index] for index in np.argsort(ranks, kind="stable").tolist()]

    @property
    def maybe_lost(self) -> int:
        return sum(source.maybe_lost for source in self._sources)

    def close(self) -> int:
        return sum(source.close() for source in self._sources)


class Sharded:
    """Draws from the shards that can give samples, in proportion to what they hold."""

    def __init__(self, shards: Shards, table: TableInfo, signature: Nest) -> None:
        self.wait_reason = retry.NO_ANSWER_YET
        self._shards, self._table = shards, table
        self._samplers = [Sampler(c, table, signature) for c in shards.connections]
        # What each shard last showed; None while it is unreachable.
        self._seen: dict[Connection, TableInfo | None] = {}
        for connection in shards.connections:
            latest = connection.latest
            self._seen[connection] = latest.tables.get(table.name) if latest else None
        self._records: list[Record] = []
        self._apportioner = Apportioner(len(self._samplers))
        # The draw in progress: what each shard still owes, the shares, and the whole's size.
        self._owed = [0] * len(self._samplers)
        self._shares, self._size = np.zeros(len(self._samplers)), 0
        self._closed = threading.Event()
        # A thread for each shard, so that a silent one delays nobody.
        for connection in shards.connections:
            threading.Thread(target=self._watch, args=(connection,), daemon=True).start()

    def poll(self, count: int, ahead: int = 0) -> bool:
        if len(self._records) < count and not any(self._owed) and not self._plan(count):
            time.sleep(POLL_SECONDS / 5)
            return False
        ahead = 0 if self._table.is_rate_limited else ahead
        for patience in (0.0, POLL_SECONDS):  # ask every shard, then wait for each
            for index, connection in enumerate(self._shards.connections):
                sampler, owed, share = self._samplers[index], self._owed[index], self._shares[index]
                if not owed:
                    continue
                is_up = self._seen[connection] is not None
                is_whole = is_up and sampler.poll(owed, int(ahead * share), patience)
                if is_whole or (patience and (not is_up or sampler.wait_reason.healthy)):
                    # The next plan gives the others whatever this shard cannot.
                    self._records += _as_part_of_whole(sampler.take(owed), share, self._size)
                    self._owed[index] = 0
                self.wait_reason = sampler.wait_reason
        return len(self._records) >= count

    def take(self, count: int) -> list[Record]:
        taken = self._records[:count]
        del self._records[:count]
        return taken

    @property
    def maybe_lost(self) -> int:
        return sum(sampler.maybe_lost for sampler in self._samplers)

    def close(self) -> int:
        self._closed.set()
        return len(self.take(len(self._records))) + sum(
            sampler.close() for sampler in self._samplers
        )

    def _plan(self, count: int) -> bool:
        missing = count - len(self._records)
        if self._table.is_rate_limited or self.wait_reason.healthy:
            for connection, table in list(self._seen.items()):
                if table:
                    self._look(connection)
        tables = list(self._seen.values())
        live = [table for table in tables if table]
        if not live:
            self.wait_reason = WaitReason("every shard is unreachable")
            return False
        allowed = np.array([table.samples_allowed if table else 0 for table in tables], float)
        is_stuck = any(table.samples_allowed and not table.inserts_allowed for table in live)
        if not allowed.any() or (allowed.sum() < missing and not is_stuck):
            reason, healthy = retry.why_no_samples(max(live, key=lambda t: t.size), missing)
            self.wait_reason = WaitReason(f"on the fullest shard, {reason}", healthy)
            return False
        sizes = np.array([table.size if table else 0 for table in tables]) * (allowed > 0)
        self._size, self._shares = int(sizes.sum()), sizes / sizes.sum()
        counts = np.minimum(self._apportioner.split(missing, self._shares), allowed)
        self._owed = [int(part) for part in counts]
        return True

    def _watch(self, connection: Connection) -> None:
        while True:
            self._look(connection)
            if self._closed.wait(_WATCH_SECONDS):
                return

    def _look(self, connection: Connection) -> None:
        error = None
        try:
            view = connection.fetch_info(retry.ATTEMPT_SECONDS)
            self._seen[connection] = view.table(self._table.name)
        except ReplayError as failure:
            self._seen[connection], error = None, failure
        if not self._closed.is_set():
            self._shards.note_missing(connection.address, error)


def shares_of(tables: str | Mapping[str, float]) -> dict[str, float]:
    """The tables to draw from. One with a share of zero is left out."""
    shares = {tables: 1.0} if isinstance(tables, str) else tables
    is_sound = isinstance(shares, Mapping) and all(
        isinstance(share, int | float | np.number) and 0 <= share < np.inf
        for share in shares.values()
    )
    if not is_sound or not any(shares.values()):
        raise SpecError(f"expected a table's name, or names with positive shares, got {tables!r}")
    return {name: float(share) for name, share in shares.items() if share}
