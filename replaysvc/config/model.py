"""replay.yaml as a typed model."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
import pydantic
from pydantic import BeforeValidator, Field, WithJsonSchema

from replaysvc.config import fields, limits, values
from replaysvc.config.fields import Model
from replaysvc.specs.messages import Faults, FieldError, shown
from replaysvc.specs.nests import Leaf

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


class NStep(Model):
    """Transitions over up to `steps` steps."""

    steps: fields.Count
    discount: fields.Discount = Field(description="The agent's discount, from 0 to 1.")
    short_starts: fields.Flag = Field(
        default=True, description="Also write the shorter items at an episode's start."
    )


EndOfEpisode: TypeAlias = Literal["zero_pad", "truncate", "write", "continue"]
_END_BEHAVIOURS = get_args(EndOfEpisode)
_RETIRED = "Has no effect, and can go."
_MASK = "Add the columns `mask` and `is_last` to extras."


class Sequence(Model):
    """Windows of `length` rows that start every `period` rows."""

    length: fields.Count
    period: fields.Count
    end_of_episode: Annotated[
        EndOfEpisode,
        BeforeValidator(lambda value: values.choice(value, _END_BEHAVIOURS)),
        WithJsonSchema(fields.choice_schema(_END_BEHAVIOURS)),
    ] = "zero_pad"
    mask: fields.Flag = Field(default=False, description=_MASK)
    first_row_only: fields.Names = Field(
        default=(), description="Keys of extras that are kept for a window's first row only."
    )
    pad_start: fields.Uses = Field(
        default=0,
        description="Rows of padding before each episode, for a burn-in. Turns on `mask`.",
    )

    @pydantic.model_validator(mode="after")
    def _masks_a_padded_start(self) -> Sequence:
        if self.pad_start >= self.length:
            raise FieldError(
                f"leaves no row for a step: keep it below {self.length}", ("pad_start",)
            )
        if self.pad_start and not self.mask:
            if "mask" in self.model_fields_set:
                raise FieldError("must be true beside pad_start, to show the padding", ("mask",))
            object.__setattr__(self, "mask", True)  # the model is frozen
        return self


class Episode(Model):
    """Whole episodes of up to `max_length` rows."""

    max_length: fields.EpisodeRows
    mask: fields.Flag = Field(default=False, description=_MASK)


class Steps(Model):
    """Each step once. Readers make transitions and windows of them."""

    # Files and checkpoints of release 0.2 have these.
    max_window: fields.EpisodeRows | None = Field(default=None, description=_RETIRED)
    segment: fields.Count | None = Field(default=None, description=_RETIRED)


Kind: TypeAlias = Steps | NStep | Sequence | Episode


class Prioritized(Model):
    """Chooses items in proportion to priority ** exponent."""

    prioritized: fields.Exponent


_NamedSelector: TypeAlias = Literal["uniform", "fifo", "lifo", "max_heap", "min_heap"]
Selector: TypeAlias = _NamedSelector | Prioritized
SELECTOR_NAMES: tuple[str, ...] = get_args(_NamedSelector)


def _read_selector(value: Any) -> Any:
    if isinstance(value, Prioritized):
        return value
    if isinstance(value, Mapping):
        return Prioritized(**{str(key).lower(): part for key, part in value.items()})
    name = values.choice(value, (*SELECTOR_NAMES, "prioritized"))
    if name == "prioritized":
        raise FieldError("needs its exponent: write {prioritized: 0.6}")
    return name


_SelectorField = Annotated[Selector, BeforeValidator(_read_selector), fields.described("Selector")]


class Limiter(NamedTuple):
    """Reverb's limiter: it keeps `inserts * samples_per_insert - samples` between two bounds."""

    min_size: int = 1
    samples_per_insert: float = 1.0
    min_diff: float = -sys.float_info.max
    max_diff: float = sys.float_info.max

    @property
    def has_ratio(self) -> bool:
        return self.max_diff < sys.float_info.max or self.min_diff > -sys.float_info.max


class RateLimit(Model):
    """When sampling may start, and how it keeps pace with inserting."""

    min_size: fields.Count = Field(default=1, description="Samples start at this many items.")
    samples_per_insert: fields.Ratio | None = None
    error_buffer: fields.Slack | None = Field(
        default=None, description="Samples either side of the ratio, or the two bounds themselves."
    )

    @property
    def limiter(self) -> Limiter:
        ratio, buffer = self.samples_per_insert, self.error_buffer
        if ratio is None:
            return Limiter(self.min_size)
        if isinstance(buffer, tuple):
            return Limiter(self.min_size, ratio, *buffer)
        centre = ratio * self.min_size
        if buffer is None:
            # At least a usual batch either way, so one thread can both add and sample.
            buffer = max(centre / 10, 2 * ratio, 256)
        return Limiter(self.min_size, ratio, centre - buffer, centre + buffer)

    @pydantic.model_validator(mode="after")
    def _lets_samples_through(self) -> RateLimit:
        where = ("error_buffer",)
        if self.samples_per_insert is None:
            if self.error_buffer is not None:
                raise FieldError("does nothing alone: add samples_per_insert, or remove it", where)
            return self
        min_size, ratio, low, high = self.limiter
        least = max(1.0, ratio)
        if math.isinf(ratio * min_size):
            raise FieldError("is too large for min_size: lower it", ("samples_per_insert",))
        # The tolerance lets the least buffer pass, whichever way its bounds were rounded.
        if not high - low >= 2 * least * (1 - 1e-9):
            is_pair = isinstance(self.error_buffer, tuple)
            fix = f"set the bounds {2 * least:g} apart" if is_pair else f"use at least {least:g}"
            raise FieldError(f"would block both inserts and samples: {fix}", where)
        if low > ratio * min_size:
            fix = f"lower the first bound to {ratio * min_size:g} or less"
            raise FieldError(f"would block samples beyond min_size: {fix}", where)
        return self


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
    sampler: _SelectorField = "uniform"
    remover: _SelectorField = "fifo"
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
        from replaysvc.config.items import checked_leaf_count  # which builds on this module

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
                leaves_left -= checked_leaf_count(self.tables[name])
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
