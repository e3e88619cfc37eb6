"""Who made a step, and with which weights."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from replaysvc.config.items import ACTOR, POLICY_VERSION
from replaysvc.config.limits import MAX_INT32
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import Step
from replaysvc.watching.reports import default_name
from replaysvc.wire.rpc.shards import Shards


def actor_id(name: str) -> int:
    """A hash of the name, so that it is the same on every shard and after any restart."""
    return zlib.crc32(name.encode(errors="replace")) & MAX_INT32 or 1  # 0 is padding


class Origin:
    """The actor and the policy version that one writer stamps on its steps."""

    def __init__(self, servers: Shards, name: str | None = None) -> None:
        self.weights: str | None = None  # the name that its tables give as their `origin`
        self.fixed_version: int | None = None
        self.is_given = False  # True if steps bring their own origin, as from a dataset
        self._servers, self._name = servers, name
        self._stamped: int | None = None

    @functools.cached_property
    def name(self) -> str:
        """Computed on first use, since the adder may first be pickled to another process."""
        return self._name or default_name()

    @functools.cached_property
    def id(self) -> int:
        return actor_id(self.name)

    @property
    def version(self) -> int:
        """The policy version for a step that the calling thread adds."""
        if self.fixed_version is not None:
            return self.fixed_version
        held = self._servers.held_weights
        if self.weights:
            return held.in_use(self.weights).version
        return max((held.in_use(name).version for name in held.names), default=0)

    @property
    def reported_version(self) -> int:
        """The version last stamped, for the reporting thread, which holds no weights itself."""
        return self.version if self._stamped is None else self._stamped

    def stamp(self, extras: Nest, shape: tuple[int, ...] = ()) -> dict[str, Any]:
        """The user's extras, with the actor and the policy version added."""
        if type(extras) is not dict:
            extras = _as_dict(extras)
        if ACTOR in extras or POLICY_VERSION in extras:
            if self.is_given:
                return dict(extras)
            raise SpecError(
                f"the adder fills in extras[{ACTOR!r}] and extras[{POLICY_VERSION!r}]: leave them "
                "out. To choose the version, set adder.policy_version"
            )
        actor, version = self.id, self._take_version()
        if shape:
            ids, versions = (np.full(shape, each, np.int32) for each in (actor, version))
            return {**extras, ACTOR: ids, POLICY_VERSION: versions}
        return {**extras, ACTOR: actor, POLICY_VERSION: version}

    def stamp_items(self, items: Nest, spec: Nest) -> Nest:
        """Adds the actor and the policy version to a batch of ready-made items that lacks them."""
        if not (isinstance(items, Mapping) or hasattr(items, "extras")):
            return items  # the later check of the batch reports what is wrong
        parts, types = _as_dict(items), _as_dict(spec)
        extras, declared = _as_dict(parts.get("extras")), types["extras"]
        # The batch's size, and in sequences their length, show in any column.
        is_timed = isinstance(spec, Step) and "start_of_episode" in parts
        shape = np.shape(parts["start_of_episode"]) if is_timed else (len(_first_column(parts)),)
        for key, value in ((ACTOR, self.id), (POLICY_VERSION, self._take_version())):
            if key not in extras:
                extras[key] = np.full(shape[: 1 + len(declared[key].shape)], value, np.int32)
        if isinstance(items, Mapping):
            return {**parts, "extras": extras}
        return items._replace(extras=extras)

    def _take_version(self) -> int:
        self._servers.held_weights.note_step()
        self._stamped = version = self.version
        return version


def _first_column(nest: Nest) -> Sized:
    """The first column of a batch. A list counts as a column, with a value for each item."""
    while isinstance(nest, Mapping | tuple) and len(nest):
        parts = (part for _, part in nests.children(nest) or ())
        nest = next((part for part in parts if nests.leaves(part)), ())
    if not hasattr(nest, "__len__") or getattr(nest, "ndim", 1) == 0:
        raise SpecError("the batch needs a first dimension, with an entry for each item")
    column: Sized = nest
    return column


def _as_dict(extras: Nest) -> dict[str, Any]:
    if nests.is_named_tuple(extras):
        return dict(extras._asdict())
    if isinstance(extras, Mapping):
        return dict(extras.items())
    if extras is None or nests.children(extras) == []:
        return {}
    raise SpecError(f"extras is a {type(extras).__name__}, expected named fields")
