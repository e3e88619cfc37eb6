"""Chooses which of an item's extras a reader delivers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from replaysvc.config.items import MASK_KEYS
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.messages import likely_fix
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import ReplaySample


def extras_of(data: Nest) -> dict[Any, Nest]:
    """By name. Empty if the item has none, or if they have no names."""
    extras = data.get("extras") if isinstance(data, Mapping) else getattr(data, "extras", None)
    is_named = isinstance(extras, Mapping) or nests.is_named_tuple(extras)
    return dict(nests.children(extras) or ()) if is_named else {}


class ExtrasChoice:
    """Keeps the extras in `names`, or all if it is None. `mask` and `is_last` are always kept."""

    def __init__(self, item: Nest, names: Iterable[str] | None, with_lengths: bool = False) -> None:
        self._names = None if names is None else _checked(names, list(extras_of(item)))
        self.item = self._of_data(item)
        # With lengths, a sample's data is a pair: the items, and the lengths of each open column.
        self._lengths: list[int] | None = None
        if with_lengths:
            kept = _open_columns(self.item)
            self._lengths = [i for i, label in enumerate(_open_columns(item)) if label in kept]

    def __call__(self, sample: ReplaySample) -> ReplaySample:
        """The sample, or a sample's spec, with only the chosen extras."""
        if self._names is None:
            return sample
        if self._lengths is None:
            return ReplaySample(sample.info, self._of_data(sample.data))
        data, lengths = sample.data
        kept = tuple(lengths[index] for index in self._lengths)
        return ReplaySample(sample.info, (self._of_data(data), kept))

    def _of_data(self, data: Nest) -> Nest:
        if self._names is None:
            return data
        extras = {key: value for key, value in extras_of(data).items() if key in self._names}
        if isinstance(data, Mapping):
            rest = {key: value for key, value in data.items() if key != "extras"}
            return {**rest, "extras": extras} if extras else rest
        return data._replace(extras=extras or ()) if hasattr(data, "extras") else data


def _checked(names: Iterable[str], known: list[str]) -> set[str]:
    if not isinstance(names, Iterable):
        raise SpecError(f"extras is {names!r}, expected a list of names")
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in (*known, *MASK_KEYS):
            fix = likely_fix(name, known) if known else "its items have no named extras"
            raise SpecError(f"extras names {name!r}: {fix}")
    return {*names, *MASK_KEYS}


def _open_columns(item: Nest) -> list[str]:
    return [label for label, leaf in nests.labelled_leaves(item) if leaf.is_open]
