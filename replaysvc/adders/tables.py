"""What each table expects of an adder: its kind of item, and the type of a row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tree

from replaysvc.columns.checking import spec_of_values
from replaysvc.config import items
from replaysvc.config.items import Row
from replaysvc.config.kinds import Episode, Kind, NStep, Sequence
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.differences import describe, require_same
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Step, Transition
from replaysvc.wire.tables import TableInfo


class Target(NamedTuple):
    table: TableInfo
    kind: Kind


def target_for(table: TableInfo, wanted: Kind | None) -> Target:
    """The table's own kind, which must agree with every setting that the adder was given."""
    declared = table.declaration and table.declaration.kind
    if not declared:
        if wanted is None:
            raise SpecError(
                f"table {table.name!r} does not declare how its items are made: build an "
                "NStepTransitionAdder, a SequenceAdder or an EpisodeAdder for it"
            )
        return Target(table, wanted)
    if wanted is not None:
        if type(wanted) is not type(declared):
            raise SpecError(f"table {table.name!r} holds {declared!r}, not {wanted!r}")
        for name in sorted(wanted.model_fields_set):
            ours, theirs = getattr(wanted, name), getattr(declared, name)
            if not _same_setting(ours, theirs):
                raise SpecError(
                    f"table {table.name!r} declares {name} as {theirs!r}, but this adder has "
                    f"{ours!r}: their items would mean different things"
                )
    return Target(table, declared)


def _same_setting(ours: Any, theirs: Any) -> bool:
    def by_path(setting: Any) -> dict[Any, Any]:
        # A discount may have passed through float32.
        pairs = tree.flatten_with_path(setting)
        return {path: np.float32(x) if isinstance(x, float) else x for path, x in pairs}

    return by_path(ours) == by_path(theirs)


def declared_row(targets: list[Target]) -> Row | None:
    for table, _ in targets:
        if table.declaration and table.declaration.kind:
            return table.declaration.row
    return None


def origin_of(targets: list[Target]) -> str | None:
    """The weights whose version the tables store with each step."""
    origins = {t.name: t.declaration.origin if t.declaration else None for t, _ in targets}
    first, *others = origins.values()
    if any(other != first for other in others):
        raise SpecError(f"one adder's tables need the same `origin`, but they have {origins}")
    return first


def observation_spec(targets: list[Target], observation: Any) -> Nest:
    """The observation's type for undeclared tables: from a signature, or else from its value."""
    for target in targets:
        if target.table.signature is not None:
            return _signature_row(target).observation
    return spec_of_values(observation, "observation")


def inferred_row(targets: list[Target], observation: Nest, step: Row) -> Row:
    """Where no table is declared: the row type from a signature and from the first step."""
    target = next((t for t in targets if t.table.signature is not None), None)
    if target is None:
        rest = [spec_of_values(getattr(step, name), name) for name in Row._fields[1:]]
        return Row(observation, *rest)
    row = _signature_row(target)
    if not isinstance(target.kind, NStep):
        return row
    # A transition's signature shows rewards and discounts only after they were broadcast.
    return row._replace(
        reward=_before_broadcast(row.reward, step.reward, "reward"),
        discount=_before_broadcast(row.discount, step.discount, "discount"),
    )


def require_fit(target: Target, row: Row, is_padded: bool) -> None:
    """Raises SpecError unless items made of such rows are what the table holds."""
    expected, kind = target.table.spec, target.kind
    if table := target.table.has_steps and target.table.declaration:
        require_same(table.row, row, f"table {target.table.name!r} holds other steps")
    if expected is None or table:
        return
    if not isinstance(kind, NStep) and hasattr(expected, "start_of_episode"):
        # A signature may leave time open, and may fix it for episodes that are padded.
        padded = kind.max_length if isinstance(kind, Episode) and is_padded else None
        if expected.start_of_episode.shape in ((None,), (padded,)):
            expected = items.spec_of(kind, _signature_row(target))
    context = f"table {target.table.name!r} holds other items than this adder makes"
    require_same(expected, items.spec_of(kind, row), context)


def _signature_row(target: Target) -> Row:
    signature, kind = target.table.spec, target.kind
    needed = Transition if isinstance(kind, NStep) else Step
    if getattr(signature, "_fields", None) != needed._fields:
        raise SpecError(
            f"table {target.table.name!r} holds {describe(signature)}, but this adder writes a "
            f"{needed.__name__}"
        )
    row = Row(*(getattr(signature, name) for name in Row._fields))
    if not isinstance(kind, Sequence | Episode):
        return row
    extras, untimed = row.extras, {}
    if isinstance(extras, Mapping):
        names = kind.first_row_only if isinstance(kind, Sequence) else ()
        untimed = {name: extras[name] for name in names if name in extras}
        skipped = (*untimed, *(items.MASK_KEYS if kind.mask else ()))
        extras = {key: value for key, value in extras.items() if key not in skipped}
    row = Row(*nests.map_leaves(Leaf.without_leading, row._replace(extras=extras)))
    return row._replace(extras={**row.extras, **untimed}) if untimed else row


def _before_broadcast(spec: Nest, values: Any, label: str) -> Nest:
    entries, given = nests.children(spec), dict(nests.children(values) or ())
    if entries is not None and given.keys() == dict(entries).keys():
        parts = [_before_broadcast(child, given[key], label) for key, child in entries]
        if isinstance(spec, Mapping):
            return dict(zip(dict(entries), parts, strict=True))
        return spec._make(parts) if nests.is_named_tuple(spec) else tuple(parts)
    if entries is not None and given:
        return spec  # the structures differ, which is reported when the step is stored
    return Leaf(as_array(values, label).shape, nests.leaves(spec)[0].dtype)
