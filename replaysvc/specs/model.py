"""replay.yaml as a typed model."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pydantic
from pydantic import Field, PlainSerializer, PlainValidator

from replaysvc.specs import documents, nests
from replaysvc.specs.documents import FieldError
from replaysvc.specs.nests import Leaf, Nest

FORMAT_VERSION = 1
RESERVED_PREFIX = "__replaysvc"
_FLOAT_SCALAR = Leaf((), np.dtype("float32"))


def _read_signature(document: Any) -> Nest:
    if document == "unchecked":
        return document
    return documents.nest_from_document(document, open_sizes=True)


def _write_signature(nest: Nest) -> Any:
    return nest if nest == "unchecked" else documents.nest_to_document(nest)


def _read_discount(value: Any) -> Any:
    """The agent's discount: a number, a list of them or a mapping of those."""
    if nests.is_named_tuple(value):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _read_discount(child) for key, child in value.items()}
    if isinstance(value, list | tuple) or np.ndim(value):
        return tuple(map(_read_discount, value))
    if isinstance(value, bool | str) or value is None or not 0 <= float(value) <= 1:
        raise FieldError(f"must be a number from 0 to 1, not {value!r}")
    return float(value)


_NestField = Annotated[
    Any,
    PlainValidator(lambda document: documents.nest_from_document(document)),
    PlainSerializer(documents.nest_to_document),
]
_SignatureField = Annotated[Any, PlainValidator(_read_signature), PlainSerializer(_write_signature)]
_DiscountField = Annotated[
    Any, PlainValidator(_read_discount), PlainSerializer(documents.plain_numbers)
]


class _Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Environment(_Model):
    """The types of what an environment gives and takes."""

    observation: _NestField
    action: _NestField
    reward: _NestField = _FLOAT_SCALAR
    discount: _NestField = _FLOAT_SCALAR

    @classmethod
    def from_specs(cls, source: Any) -> Environment:
        """From a dm_env environment, or from Acme's `EnvironmentSpec`."""
        names = ("observation", "action", "reward", "discount")
        if hasattr(source, "observation_spec"):
            specs = {name: getattr(source, f"{name}_spec")() for name in names}
        else:
            specs = {name: getattr(source, f"{name}s") for name in names}
        return cls(**{name: nests.leaves_from(spec) for name, spec in specs.items()})


class NStep(_Model):
    """Transitions over up to `steps` steps."""

    steps: int = Field(ge=1)
    discount: _DiscountField
    short_starts: bool = True


class Sequence(_Model):
    """Windows of `length` rows that start every `period` rows."""

    length: int = Field(ge=1)
    period: int = Field(ge=1)
    end_of_episode: Literal["zero_pad", "truncate", "write", "continue"] = "zero_pad"
    mask: bool = False
    first_row_only: tuple[str, ...] = ()


class Episode(_Model):
    """Whole episodes of up to `max_length` rows."""

    max_length: int = Field(ge=2)
    mask: bool = False


Kind: TypeAlias = NStep | Sequence | Episode


class Prioritized(_Model):
    """Chooses items in proportion to priority ** exponent."""

    prioritized: float = Field(ge=0, allow_inf_nan=False)


Selector: TypeAlias = Literal["uniform", "fifo", "lifo", "max_heap", "min_heap"] | Prioritized


class Limiter(NamedTuple):
    """Reverb's limiter: it keeps `inserts * samples_per_insert - samples` between two bounds."""

    min_size: int = 1
    samples_per_insert: float = 1.0
    min_diff: float = -sys.float_info.max
    max_diff: float = sys.float_info.max

    @property
    def has_ratio(self) -> bool:
        return self.max_diff < sys.float_info.max or self.min_diff > -sys.float_info.max


class RateLimit(_Model):
    """When sampling may start, and how it keeps pace with inserting."""

    min_size: int = Field(default=1, ge=1)
    samples_per_insert: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    # Samples either side of the ratio, or the two bounds themselves.
    error_buffer: float | tuple[float, float] | None = None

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
        if self.samples_per_insert is None:
            if self.error_buffer is not None:
                raise FieldError("needs samples_per_insert", ("error_buffer",))
            return self
        min_size, ratio, low, high = self.limiter
        least = max(1.0, ratio)
        if math.isnan(high - low) or high - low < 2 * least or low > ratio * min_size:
            raise FieldError(
                f"would block both inserts and samples: use at least {least:g}", ("error_buffer",)
            )
        return self


class Table(_Model):
    """One table. In a `Config`, `environment` and `extras` are filled in from the top level."""

    n_step: NStep | None = None
    sequence: Sequence | None = None
    episode: Episode | None = None
    # For items that other writers shape: their nest, or "unchecked".
    signature: _SignatureField | None = None
    max_size: int = Field(ge=1)
    sampler: Selector = "uniform"
    remover: Selector = "fifo"
    rate_limit: RateLimit | None = None
    queue: bool = False
    max_times_sampled: int = Field(default=0, ge=0)
    environment: Environment | None = None
    extras: _NestField | None = None

    @property
    def kind(self) -> Kind | None:
        return self.n_step or self.sequence or self.episode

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
        kinds = (self.n_step, self.sequence, self.episode, self.signature)
        if sum(kind is not None for kind in kinds) != 1:
            raise FieldError("needs exactly one of n_step, sequence, episode and signature")
        if self.queue:
            for key in ("sampler", "remover", "rate_limit", "max_times_sampled"):
                if getattr(self, key) != Table.model_fields[key].default:
                    raise FieldError("a queue sets this itself: remove one of the two", (key,))
        if self.limiter.min_size > self.max_size:
            raise FieldError(
                f"no sample could ever be drawn: lower it to max_size ({self.max_size}) or less",
                ("rate_limit", "min_size"),
            )
        return self


class Config(_Model):
    """A whole replay.yaml."""

    version: Literal[1] = 1
    environment: Environment | None = None
    extras: _NestField = ()
    tables: dict[str, Table] = Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _complete_tables(self) -> Config:
        for name, table in self.tables.items():
            if not name or name.startswith(RESERVED_PREFIX):
                raise FieldError("this name is reserved", ("tables", name))
            if table.kind is None:
                continue
            environment = table.environment or self.environment
            if environment is None:
                raise FieldError("needs an environment, here or at the top", ("tables", name))
            extras = self.extras if table.extras is None else table.extras
            self.tables[name] = table.model_copy(
                update={"environment": environment, "extras": extras}
            )
        return self

    def to_document(self) -> dict[str, Any]:
        """Plain data that `Config.model_validate` reads back as an equal model."""
        return {"version": FORMAT_VERSION, **self.model_dump(exclude_defaults=True)}
