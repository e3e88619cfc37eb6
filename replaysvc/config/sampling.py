"""How a table in replay.yaml chooses its items, and how it limits their rate."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args

import pydantic
from pydantic import BeforeValidator, Field

from replaysvc.config import fields, values
from replaysvc.config.fields import Model
from replaysvc.specs.messages import FieldError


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


SelectorField = Annotated[Selector, BeforeValidator(_read_selector), fields.described("Selector")]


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
