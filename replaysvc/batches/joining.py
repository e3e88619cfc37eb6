"""Parts of batches, and batches made of parts."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from replaysvc.batches.extras import extras_of
from replaysvc.config.items import MASK_KEYS
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.differences import require_same
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import ReplaySample

_Source = TypeVar("_Source", bound=Hashable)


def normalized(shares: Mapping[_Source, float], expected: str) -> dict[_Source, float]:
    """Shares that make 1. A source with a share of zero is left out."""
    is_sound = isinstance(shares, Mapping) and all(
        isinstance(share, int | float | np.number) and 0 <= share < np.inf
        for share in shares.values()
    )
    if not is_sound or not any(shares.values()):
        raise SpecError(f"expected {expected} with positive shares, got {shares!r}")
    return {name: float(share / sum(shares.values())) for name, share in shares.items() if share}


def require_mixable(first: Nest, other: Nest, context: str) -> None:
    """Raises SpecError unless two sources' item types can share a batch."""
    ours, theirs = (nests.map_leaves(lambda leaf: leaf.unstacked, x) for x in (first, other))
    names = set(extras_of(ours)), set(extras_of(theirs))
    if (names[0] ^ names[1]) - {*MASK_KEYS}:
        context += f" (extras={sorted(names[0] & names[1])} chooses the extras that they share)"
    require_same(ours, theirs, context)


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


class Refill:
    """Holds rows that passed a filter until they fill a batch. A batch is any nest of arrays."""

    def __init__(self) -> None:
        self.held: Nest = None

    def __len__(self) -> int:
        return 0 if self.held is None else _rows_in(self.held)

    def add(self, rows: Nest) -> None:
        self.held = rows if self.held is None else _joined([self.held, rows], None)

    def keep(self, is_kept: NDArray[np.bool_]) -> None:
        if not is_kept.all():
            self.held = select(self.held, is_kept) if is_kept.any() else None

    def take(self, size: int) -> Nest:
        """Removes and returns the oldest `size` rows."""
        batch = select(self.held, slice(size))
        self.keep(np.arange(len(self)) >= size)
        return batch


def refilled(batches: Iterable[Nest], size: int) -> Iterator[Nest]:
    """Regroups the rows of `batches` into batches of `size`. The last may be short."""
    refill = Refill()
    for batch in filter(_rows_in, batches):
        refill.add(batch)
        while len(refill) >= size:
            yield refill.take(size)
    if refill:
        yield refill.take(size)


def select(batch: Nest, rows: object) -> Nest:
    return nests.map_leaves(lambda array: array[rows], batch)


def mixed(parts: Sequence[ReplaySample], shares: Sequence[float], size: int) -> ReplaySample:
    """Interleaves the parts into one batch, so that any slice of it has its share of every part.

    Its `info` treats the sources as one table of `size` items. Where only some parts have a key for
    each row of a window, the others' keys are in the first row.
    """
    rank = max(part.info.key.ndim for part in parts)
    infos = (
        x.info._replace(
            key=x.info.key[(..., *[None] * (rank - x.info.key.ndim))],
            probability=x.info.probability * share,
            table_size=np.full_like(x.info.table_size, size),
        )
        for x, share in zip(parts, shares, strict=True)
    )
    parts = [ReplaySample(info, part.data) for info, part in zip(infos, parts, strict=True)]
    ranks = np.concatenate([(np.arange(n) + 0.5) / n for n in (len(p.info.key) for p in parts)])
    whole: ReplaySample = _joined(parts, np.argsort(np.argsort(ranks, kind="stable")))
    return whole


def _rows_in(batch: Nest) -> int:
    return len(nests.leaves(batch)[0])


def _joined(parts: Sequence[Nest], positions: NDArray[Any] | None) -> Nest:
    """Joins batches, with their rows at `positions`. Pads arrays of open length to the longest."""
    ends = np.cumsum(list(map(_rows_in, parts))).tolist()
    rows: list[Any] = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
    rows = rows if positions is None else [positions[each] for each in rows]

    def join(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        shapes = {array.shape[1:] for array in arrays}
        whole = np.empty((ends[-1], *map(max, zip(*shapes, strict=True))), arrays[0].dtype)
        if len(shapes) > 1:
            whole[...] = nests.zero_of(whole.dtype)
        for own, array in zip(rows, arrays, strict=True):
            whole[(own, *map(slice, array.shape[1:]))] = array
        return whole

    leaves = zip(*map(nests.leaves, parts), strict=True)
    return nests.builder(parts[0])([join(arrays) for arrays in leaves])
