"""Whether a dataset fits a table. Each check raises SpecError, or returns notes."""

from __future__ import annotations

from collections.abc import Sequence, Set

import numpy as np

from replaysvc.config import kinds
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.formats.common import FieldPath, by_path, label, with_named_extras
from replaysvc.specs import nests
from replaysvc.specs.messages import counted
from replaysvc.specs.nests import Leaf
from replaysvc.trajectories.windows import Ints, windowing_of
from replaysvc.wire.tables import TableInfo

_MOST_NAMED = 10


def check_fields(declared: Row, dataset: Row) -> list[str]:
    """Compares the fields. A table may leave out parts of the observation, and extras."""
    wanted, found = by_path(with_named_extras(declared)), by_path(dataset)
    problems, notes, left_out = [], [], []
    for path, leaf in wanted.items():
        if path not in found:
            fix = " (give this table `extras` of its own)" if path[0] == "extras" else ""
            problems.append(f"it lacks {label(path)}{fix}")
        elif not _can_hold(leaf, found[path]):
            problems.append(f"its {label(path)} is {found[path]}, expected {leaf}")
        elif nests.is_floating(leaf.dtype) and not np.can_cast(found[path].dtype, leaf.dtype):
            notes.append(f"{label(path)} is rounded from {found[path]} to {leaf}")
    for path, leaf in found.items():
        if path not in wanted and path[0] in ("observation", "extras"):
            left_out.append(label(path))
        elif path not in wanted:
            problems.append(f"its {label(path)}, which is {leaf}, is not declared")
    if problems:
        raise SpecError(f"{_listed(problems, '; ')}. `replaysvc init --dataset` shows its fields")
    return notes + [f"not declared, and so left out: {_listed(left_out, ', ')}"] * bool(left_out)


def check_later_fields(first: Row, seen: Set[FieldPath]) -> list[str]:
    later = sorted(map(label, seen - by_path(first).keys()))
    return [f"left out, as the first episode lacks them: {_listed(later, ', ')}"] * bool(later)


def _can_hold(declared: Leaf, found: Leaf) -> bool:
    """Compares types only. What depends on the values, such as an overflow, the adder checks."""
    if len(declared.shape) != len(found.shape):
        return False
    sizes = zip(declared.shape, found.shape, strict=True)
    if any(ours != theirs and None not in (ours, theirs) for ours, theirs in sizes):
        return False
    if nests.STRING in (declared.dtype, found.dtype):
        return declared.dtype == found.dtype
    return found.dtype.kind in "biu" or declared.dtype.kind not in "biu"


def _listed(entries: list[str], separator: str) -> str:
    more = [f"and {len(entries) - _MOST_NAMED} more"] * (len(entries) > _MOST_NAMED)
    return separator.join(entries[:_MOST_NAMED] + more)


def check_lengths(kind: kinds.Kind, lengths: Ints) -> list[str]:
    if isinstance(kind, kinds.Episode) and lengths.max() >= kind.max_length:
        raise SpecError(
            f"its longest episode has {lengths.max():,} steps, so max_length must be at least "
            f"{lengths.max() + 1:,}, and it is {kind.max_length:,}"
        )
    if not isinstance(kind, kinds.Sequence):
        return []
    notes = []
    if kind.period > kind.length:
        notes.append("the steps between the table's windows are left out, with their rewards")
    if kind.end_of_episode == "continue":
        notes.append("any steps after the last whole window are left out, with their rewards")
    rows = kind.pad_start + lengths + 1
    if kind.end_of_episode == "write" and (short := int(np.sum(rows < kind.length))):
        notes.append(f"{counted(short, 'episode')} left out, shorter than the table's windows")
    return notes


def check_room(
    shards: Sequence[TableInfo], kind: kinds.Kind, lengths: Ints, force: bool
) -> list[str]:
    """Checks that no shard's table would evict or block. The shards get the episodes in turn."""
    noun = "step" if isinstance(kind, kinds.Steps) else "item"
    needs = [_item_count(kind, lengths[i :: len(shards)]) for i in range(len(shards))]
    each = " on a shard" if len(shards) > 1 else ""
    problems = []
    table, items = max(zip(shards, needs, strict=True), key=lambda x: x[0].size + x[1])
    if table.size + items > table.max_size and table.inserts_allowed > table.max_size - table.size:
        held = f", and {table.size:,} are there" if table.size else ""
        problems.append(
            f"it needs room for {counted(items, noun)}{each}{held}, so some would be "
            f"evicted unless max_size is at least {table.size + items:,}"
        )
    table, items = max(zip(shards, needs, strict=True), key=lambda x: x[1] - x[0].inserts_allowed)
    if items > table.inserts_allowed:
        problems.append(
            f"the table's limiter would block after {int(table.inserts_allowed):,} of "
            f"{counted(items, noun)}{each}, until a learner samples"
        )
    if problems and not force:
        raise SpecError(f"{'; '.join(problems)}. Change the table, or go on with --force")
    if held_before := sum(table.size for table in shards):
        problems.append(f"the table already holds {counted(held_before, noun)}, and this adds more")
    return problems


def _item_count(kind: kinds.Kind, lengths: Ints) -> int:
    if isinstance(kind, kinds.Steps):
        return int(lengths.sum())
    windowing = windowing_of(kind)
    if isinstance(kind, kinds.Sequence) and windowing.crosses_episodes:
        rows = kind.pad_start + int(np.sum(lengths + 1))
        return max(0, (rows - kind.length) // kind.period + 1)
    total = 0
    for length, episodes in zip(*np.unique(lengths, return_counts=True), strict=True):
        t = np.arange(1, length + 1)
        total += int(episodes * np.sum(windowing.count(t, t == length)))
    return total
