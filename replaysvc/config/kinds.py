"""The kinds of table in replay.yaml, each with its settings."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias, get_args

import pydantic
from pydantic import BeforeValidator, Field, WithJsonSchema

from replaysvc.config import fields, values
from replaysvc.config.fields import Model
from replaysvc.specs.messages import FieldError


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
