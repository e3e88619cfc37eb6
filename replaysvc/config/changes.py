"""What differs between two configurations, and whom each difference breaks."""

from __future__ import annotations

import enum
import json
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaysvc.config.kinds import Episode
from replaysvc.config.model import Config, Table
from replaysvc.config.sampling import Limiter, Prioritized, RateLimit, Selector
from replaysvc.specs import nests
from replaysvc.specs.differences import nest_differences
from replaysvc.specs.nests import Leaf, Nest


class Party(enum.Enum):
    """Whom a change can break."""

    ACTORS = "actors"
    LEARNERS = "learners"
    STORED_DATA = "stored data"


_NOBODY: tuple[Party, ...] = ()
_ACTORS = (Party.ACTORS,)
_LEARNERS = (Party.LEARNERS,)
_CLIENTS = (Party.ACTORS, Party.LEARNERS)
_EVERYONE = tuple(Party)

# The `field` of a change that removes weights. Its `table` is then the name of the weights.
_WEIGHTS = "(weights)"
_BROKEN_BY_SETTING = {
    "steps": (Party.ACTORS, Party.STORED_DATA),
    "discount": _EVERYONE,
    "short_starts": _ACTORS,
    "length": _EVERYONE,
    "period": _ACTORS,
    "end_of_episode": _CLIENTS,
    "pad_start": _CLIENTS,
    "mask": _EVERYONE,
    "first_row_only": _EVERYONE,
    "max_length": _ACTORS,
}


class Change(NamedTuple):
    """One difference. `field` is empty where a whole table came or went."""

    table: str
    field: str
    old: str
    new: str
    breaks: tuple[Party, ...]

    @property
    def breaks_stored_data(self) -> bool:
        return Party.STORED_DATA in self.breaks

    @property
    def verdict(self) -> str:
        return (
            f"breaks {', '.join(party.value for party in self.breaks)}" if self.breaks else "safe"
        )

    @property
    def drops_weights(self) -> bool:
        return self.field == _WEIGHTS

    def __str__(self) -> str:
        if self.drops_weights:
            return f"the weights {self.table!r} are gone, with any stored values ({self.verdict})"
        subject = f"table {self.table!r}: {self.field}" if self.field else f"table {self.table!r}"
        return f"{subject} was {self.old}, is now {self.new} ({self.verdict})"


class Settings(Protocol):
    """What Reverb itself reports of a table."""

    @property
    def max_size(self) -> int: ...
    @property
    def sampler(self) -> Selector: ...
    @property
    def remover(self) -> Selector: ...
    @property
    def max_times_sampled(self) -> int: ...
    @property
    def limiter(self) -> Limiter: ...


# A change without its table.
_Finding = tuple[str, str, str, tuple[Party, ...]]


def compare(old: Config, new: Config) -> list[Change]:
    """Every change from `old` to `new`."""
    changes = []
    for name in {**old.tables, **new.tables}:
        if name not in new.tables:
            changes.append(table_removed(name))
        elif name not in old.tables:
            changes.append(table_added(name))
        else:
            changes += compare_tables(name, old.tables[name], new.tables[name])
    gone = (name for name in old.weights if name not in new.weights)
    return changes + [Change(name, _WEIGHTS, "present", "absent", _CLIENTS) for name in gone]


def table_removed(name: str) -> Change:
    return Change(name, "", "present", "absent", _EVERYONE)


def table_added(name: str) -> Change:
    return Change(name, "", "absent", "present", _NOBODY)


def compare_tables(name: str, old: Table, new: Table) -> list[Change]:
    return [
        Change(name, *found) for found in (*_item_changes(old, new), *_policy_changes(old, new))
    ]


def compare_signature(name: str, signature: Nest | None, table: Table) -> list[Change]:
    """How `table` differs from the bare signature of a stock server or checkpoint.

    Nothing can be said where either side has no signature.
    """
    if table.steps:
        return [Change(name, "kind", "a table of items", "steps", _EVERYONE)]
    spec = table.stored_signature
    if signature is None or spec is None:
        return []
    return [
        Change(name, field or "the item", was, now, _EVERYONE)
        for field, was, now in nest_differences(signature, spec)
    ]


def compare_settings(name: str, settings: Settings, table: Table) -> list[Change]:
    """How `table` differs from the bare settings of a stock server. Each such change is safe."""
    pairs = {
        "max_size": (settings.max_size, table.max_size),
        "sampler": (settings.sampler, table.effective_sampler),
        "remover": (settings.remover, table.remover),
        "max_times_sampled": (settings.max_times_sampled, table.effective_max_times_sampled),
        "rate_limit": (settings.limiter, table.limiter),
    }
    shown = {key: (_show(was), _show(now)) for key, (was, now) in pairs.items()}
    return [Change(name, key, was, now, _NOBODY) for key, (was, now) in shown.items() if was != now]


def _item_changes(old: Table, new: Table) -> Iterator[_Finding]:
    old_spec, new_spec = old.item_spec, new.item_spec
    # A step table stores what it is given, and not the items that it gives.
    same_items = not (
        old.steps or new.steps or any(nest_differences(old_spec or (), new_spec or ()))
    )
    breaks: tuple[Party, ...]
    if _form(old) != _form(new):
        if new_spec is None:
            breaks = _CLIENTS if old.kind else _LEARNERS
        elif same_items and not (old.kind and new.kind):
            breaks = _ACTORS if old.kind else _NOBODY
        else:
            breaks = _EVERYONE
        yield "kind", _form(old), _form(new), breaks
    elif old.kind and new.kind and not old.steps:
        for (key, was), (_, now) in zip(old.kind, new.kind, strict=True):
            if was != now:
                breaks = _BROKEN_BY_SETTING[key]
                if key == "end_of_episode" and "truncate" in (was, now):
                    breaks = _EVERYONE  # the time dimension opens or closes
                elif isinstance(old.kind, Episode) and key == "max_length" and now > was:
                    breaks = _NOBODY
                yield f"{_form(new)}.{key}", _show(was), _show(now), breaks
    if old.origin and new.origin and old.origin != new.origin:
        yield "origin", old.origin, new.origin, _CLIENTS
    old_inputs, new_inputs = _inputs(old), _inputs(new)
    for label in filter(new_inputs.__contains__, old_inputs):
        was, now = old_inputs[label], new_inputs[label]
        longer = set(_with_longer_lists(was, now, label))
        for difference in nest_differences(was, now, label):
            breaks = _CLIENTS if difference.field in longer else _EVERYONE
            yield *difference, _ACTORS if same_items else breaks
        yield from _bound_changes(was, now, label)
        for field, before, after in _common_leaves(was, now, label):
            if before.codec and after.codec and before.codec.quality != after.codec.quality:
                qualities = f"jpeg {before.codec.quality}", f"jpeg {after.codec.quality}"
                yield f"{field}.codec", *qualities, _NOBODY


def _form(table: Table) -> str:
    return "unchecked" if table.signature == "unchecked" else table.kind_key


def _inputs(table: Table) -> dict[str, Nest]:
    """What writers give the table, by name."""
    if table.kind and table.environment:
        return table.row._asdict()
    return {} if table.signature == "unchecked" else {"signature": table.item_spec}


def _common_leaves(old: Nest, new: Nest, label: str) -> Iterator[tuple[str, Leaf, Leaf]]:
    """The leaves that both nests have, in the same shape."""
    old_leaves = dict(nests.labelled_leaves(old, label))
    for field, now in nests.labelled_leaves(new, label):
        if field in old_leaves and old_leaves[field].shape == now.shape:
            yield field, old_leaves[field], now


def _with_longer_lists(old: Nest, new: Nest, label: str) -> Iterator[str]:
    """The fields whose `max_length` grew. Lists are stored unpadded, so stored ones still fit."""
    for field, was, now in _common_leaves(old, new, label):
        if was.dtype == now.dtype and 0 < (was.max_length or 0) < (now.max_length or 0):
            yield field


def _bound_changes(old: Nest, new: Nest, label: str) -> Iterator[_Finding]:
    """Wider bounds bring learners new values. Narrower ones refuse values that actors gave."""
    for field, was, now in _common_leaves(old, new, label):
        for key, outwards in (("minimum", -1), ("maximum", 1)):
            before, after = _reach(was, key, outwards), _reach(now, key, outwards)
            narrower, wider = bool(np.any(after < before)), bool(np.any(after > before))
            if narrower or wider:
                breaks = _ACTORS * narrower + _LEARNERS * wider
                yield f"{field}.{key}", _show(getattr(was, key)), _show(getattr(now, key)), breaks


def _reach(leaf: Leaf, key: str, outwards: int) -> Any:
    bound = getattr(leaf, key)
    return np.inf if bound is None else outwards * np.asarray(bound, float)


def _policy_changes(old: Table, new: Table) -> Iterator[_Finding]:
    before, after = _policy(old), _policy(new)
    for key, was in before.items():
        if was != after[key]:
            yield key, _show(was), _show(after[key]), _CLIENTS if key == "queue" else _NOBODY


def _policy(table: Table) -> dict[str, Any]:
    keys = ("max_size", "sampler", "remover", "queue", "max_times_sampled")
    limit = {f"rate_limit.{key}": value for key, value in table.rate_limit or RateLimit()}
    return {key: getattr(table, key) for key in keys} | limit


def _show(value: Any) -> str:
    if isinstance(value, Prioritized):
        return f"prioritized {value.prioritized:g}"
    if isinstance(value, Limiter):
        ratio = (
            f", ratio {value.samples_per_insert:g} within [{value.min_diff:g}, {value.max_diff:g}]"
        )
        return f"min_size {value.min_size}{ratio if value.has_ratio else ''}"
    if value is None:
        return "unset"
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
