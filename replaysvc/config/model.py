"""replay.yaml as a typed model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field

from replaysvc.config import fields, items, limits, values
from replaysvc.config.fields import Model
from replaysvc.config.kinds import Episode, Kind, NStep, Sequence, Steps
from replaysvc.config.sampling import Limiter, Prioritized, RateLimit, Selector, SelectorField
from replaysvc.specs import nests
from replaysvc.specs.messages import Faults, FieldError, shown
from replaysvc.specs.nests import Leaf, Nest

FORMAT_VERSION = 1
RESERVED_PREFIX = "__replaysvc"
_FLOAT_SCALAR = Leaf((), np.dtype("float32"))
KIND_KEYS = ("steps", "n_step", "sequence", "episode", "signature")
_ENVIRONMENT_KEYS = ("observation", "action", "reward", "discount")


class Environment(Model):
    """The types of what an environment gives and takes."""

    observation: fields.Observation
    action: fields.Arrays
    reward: fields.Numbers = _FLOAT_SCALAR
    discount: fields.Numbers = _FLOAT_SCALAR

    @classmethod
    def from_specs(cls, source: Any) -> Environment:
        """From a dm_env or Gymnasium environment, or from Acme's `EnvironmentSpec`."""
        if hasattr(source, "observation_space") and not hasattr(source, "observation_spec"):
            from replaysvc.specs.spaces import spec_from_space

            one = "single_" if hasattr(source, "single_observation_space") else ""
            spaces = {key: getattr(source, f"{one}{key}_space") for key in _ENVIRONMENT_KEYS[:2]}
            return cls(**{key: spec_from_space(space, key) for key, space in spaces.items()})
        if hasattr(source, "observation_spec"):
            return cls(**{key: getattr(source, f"{key}_spec")() for key in _ENVIRONMENT_KEYS})
        if hasattr(source, "observations"):
            return cls(**{key: getattr(source, f"{key}s") for key in _ENVIRONMENT_KEYS})
        raise FieldError(
            f"expected an environment or an EnvironmentSpec, not a {type(source).__name__}"
        )


def has_specs(source: Any) -> bool:
    return any(
        hasattr(source, x) for x in ("observation_spec", "observation_space", "observations")
    )


def _read_environment(source: Any) -> Any:
    return Environment.from_specs(source) if has_specs(source) else source


_EnvironmentField = Annotated[Environment | None, BeforeValidator(_read_environment)]


class Table(Model):
    """One table. It takes `environment` and `extras` from the top level unless it has its own."""

    steps: Steps | None = None
    n_step: NStep | None = None
    sequence: Sequence | None = None
    episode: Episode | None = None
    signature: fields.Signature | None = Field(
        default=None, description="For items that other writers shape: their nest, or `unchecked`."
    )
    max_size: fields.Count = Field(description="The most items that it holds; for `steps`, steps.")
    sampler: SelectorField = "uniform"
    remover: SelectorField = "fifo"
    rate_limit: RateLimit | None = None
    queue: fields.Flag = Field(
        default=False, description="First in, first out, each item once. Adders wait when full."
    )
    max_times_sampled: fields.Uses = Field(
        default=0, description="Remove an item after this many samples. 0 means never."
    )
    environment: _EnvironmentField = None
    extras: fields.Arrays | None = None
    origin: fields.Name | None = Field(
        default=None, description="One of `weights`. Adds `actor` and `policy_version` to extras."
    )

    @property
    def kind(self) -> Kind | None:
        return self.steps or self.n_step or self.sequence or self.episode

    @property
    def kind_key(self) -> str:
        """Which of `KIND_KEYS` the table has."""
        return next(key for key in KIND_KEYS if getattr(self, key) is not None)

    @property
    def row(self) -> items.Row:
        """What adders record for each step. The table must have a `kind`."""
        assert self.environment is not None
        extras = () if self.extras is None else self.extras
        extras = items.with_origin(extras) if self.origin else extras
        return items.Row(**dict(self.environment), extras=extras)

    @property
    def item_spec(self) -> Nest | None:
        """One item as a learner gets it, or None for an unchecked table."""
        if self.kind:
            return items.spec_of(self.kind, self.row)
        if not self.origin:
            return None if self.signature == "unchecked" else self.signature
        if not isinstance(self.signature, Mapping):
            raise FieldError("is kept under the key `extras`, so the signature must be a mapping")
        return {**self.signature, "extras": items.with_origin(self.signature.get("extras", ()))}

    @property
    def stored_signature(self) -> Nest | None:
        """One item as Reverb holds it, or None for an unchecked table."""
        spec = self.item_spec
        return None if spec is None else items.stored_spec(spec)

    @property
    def effective_sampler(self) -> Selector:
        return "fifo" if self.queue else self.sampler

    @property
    def effective_max_times_sampled(self) -> int:
        return 1 if self.queue else self.max_times_sampled

    @property
    def limiter(self) -> Limiter:
        if self.queue:
            return Limiter(1, 1.0, 0.0, float(self.max_size))
        return (self.rate_limit or RateLimit()).limiter

    @pydantic.model_validator(mode="after")
    def _is_consistent(self) -> Table:
        faults = Faults()
        kinds = [key for key in KIND_KEYS if getattr(self, key) is not None]
        if not kinds and "steps" in self.model_fields_set:
            faults.add("is empty: write {} for the defaults", "steps")
        elif not kinds:
            faults.add("needs one of steps, n_step, sequence, episode and signature")
        for key in kinds[1:]:
            faults.add(f"the table has {kinds[0]} already: remove one, or use two tables", key)
        if kinds == ["signature"]:
            for key in ("environment", "extras"):
                if getattr(self, key) is not None:
                    faults.add("does nothing beside `signature`: remove it", key)
        if self.steps:
            for key in ("remover", "queue", "max_times_sampled", "sampler"):
                value = getattr(self, key)
                is_prioritized = key == "sampler" and isinstance(value, Prioritized)
                if value != Table.model_fields[key].default and not is_prioritized:
                    message = "a step table is sampled uniformly or by priority, and evicts its "
                    fix = "oldest steps: for this, use an n_step, sequence or episode table"
                    faults.add(message + fix, key)
        elif self.queue:
            own = {"sampler": "fifo", "remover": "fifo", "rate_limit": None, "max_times_sampled": 1}
            for key, value in own.items():
                if key in self.model_fields_set and getattr(self, key) != value:
                    faults.add("a queue sets this itself: remove one of the two", key)
        if self.limiter.min_size > self.max_size:
            fix = f"lower it to max_size ({self.max_size}) or less"
            faults.add(f"no sample could ever be drawn: {fix}", "rate_limit", "min_size")
        faults.raise_any()
        return self


class Config(Model):
    """A whole replay.yaml."""

    version: fields.Count = Field(default=FORMAT_VERSION, description="The file format's version.")
    environment: _EnvironmentField = None
    extras: fields.Extras = Field(default=(), description="What actors add to each step.")
    weights: fields.Names = Field(
        default=(), description="The names under which learners publish weights to actors."
    )
    tables: dict[str, Table]

    @pydantic.model_validator(mode="before")
    @classmethod
    def _is_readable(cls, document: Any) -> Any:
        # Comes first: a newer format's keys would only give misleading mistakes.
        if isinstance(document, Mapping):
            version, tables = document.get("version"), document.get("tables")
            if isinstance(version, int | float | str) and version not in (1, "1"):
                fix = "upgrade replaysvc" if isinstance(version, int) and version > 1 else "write 1"
                message = f"this replaysvc reads version {FORMAT_VERSION}, not {shown(version)}"
                raise FieldError(f"{message}: {fix}", ("version",))
            if isinstance(tables, Mapping) and not 1 <= len(tables) <= limits.MAX_TABLES:
                raise FieldError(f"must hold 1 to {limits.MAX_TABLES} tables", ("tables",))
        return document

    @pydantic.model_validator(mode="after")
    def _complete_tables(self) -> Config:
        faults, leaves_left = Faults(), limits.MAX_LEAVES_OF_ALL_TABLES
        if len(self.weights) > limits.MAX_WEIGHTS:
            faults.add(f"may have at most {limits.MAX_WEIGHTS} names", "weights")
        for name, table in self.tables.items():
            if table.origin and table.origin not in self.weights:
                fix = f"add `weights: [{', '.join((*self.weights, table.origin))}]` at the top"
                faults.add(f"is not one of the file's weights: {fix}", "tables", name, "origin")
            with faults.under("tables", name):
                if values.name(name).startswith(RESERVED_PREFIX):
                    raise FieldError(f"names that start with {RESERVED_PREFIX} are reserved")
                self.tables[name] = self._completed(table)
                leaves_left -= _checked_leaf_count(self.tables[name])
            if leaves_left < 0:
                most = f"{limits.MAX_LEAVES_OF_ALL_TABLES:,} leaves"
                faults.add(f"have more than {most} in all: join some into one array", "tables")
                break
        faults.raise_any()
        return self

    def _completed(self, table: Table) -> Table:
        if table.kind is None:
            return table
        environment = table.environment or self.environment
        if environment is None:
            raise FieldError("needs an `environment`, here or at the top of the file")
        extras = self.extras if table.extras is None else table.extras
        return table.model_copy(update={"environment": environment, "extras": extras})

    def without_retired_keys(self) -> Config:
        """Drops the retired keys of `steps`, so a stored `segment` marks data of release 0.2."""
        tables = {
            name: table.model_copy(update={"steps": Steps()}) if table.steps else table
            for name, table in self.tables.items()
        }
        return self.model_copy(update={"tables": tables})

    def to_document(self) -> dict[str, Any]:
        """Plain data that `Config.model_validate` reads back as an equal model."""
        return {"version": FORMAT_VERSION, **self.model_dump(exclude_defaults=True)}


def _checked_leaf_count(table: Table) -> int:
    """Raises FieldError unless the table's parts make an item that is within the limits."""
    faults = Faults()
    with faults.under("origin"):
        stored = table.row if table.kind else table.item_spec
    faults.raise_any()
    with faults.under(table.kind_key):
        spec = table.item_spec
    faults.raise_any()
    if spec is None:
        return 0
    leaves = nests.leaves(spec)
    if not leaves:
        faults.add("holds no leaf: declare one, or write `signature: unchecked`", "signature")
    if len(leaves) > limits.MAX_LEAVES:
        faults.add(f"an item has more than {limits.MAX_LEAVES} leaves: join some into one array")
    rows = table.sequence.length if table.sequence else 1
    size = sum(leaf.nbytes * (rows if leaf.is_open else 1) for leaf in leaves)
    if table.steps:
        size = 2 * sum(leaf.nbytes for leaf in nests.leaves(stored))
    if size > limits.MAX_ITEM_BYTES:
        faults.add(f"an item of {size:,} bytes is over the limit of 1 GiB", table.kind_key)
    faults.raise_any()
    return len(leaves)
