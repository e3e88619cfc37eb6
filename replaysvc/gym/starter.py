"""The commented replay.yaml that `replaysvc init` writes."""

from __future__ import annotations

import contextlib
import dataclasses
import textwrap
from typing import Any

import numpy as np

from replaysvc.config import documents, memory, yaml_text
from replaysvc.config.model import Config, Environment
from replaysvc.gym.loading import load_environment
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf

_MAX_LISTED_BOUNDS = 32
_MEMORY_BYTES = 8 * 2**30
_SIZES = (1_000_000, 100_000, 10_000, 1_000, 100)

_TEMPLATE = """\
# Replay for {name}. `replaysvc check` tests this file, and `replaysvc serve` runs it.
version: 1

# Each field is a leaf, or a nest of leaves. A list means a tuple.
# Reward and discount are float32 scalars unless they are given here.
# Add `frame_stack_axis: N` to an observation that is a stack of frames, to store each frame once.
# Add `codec: jpeg` to a camera's image, to store it about ten times smaller, and not exactly.
environment:
{environment}
# What the actor stores with each step, besides the above.
# extras:
#   log_prob: {{shape: [], dtype: float32}}

tables:
  # Each step once. A learner chooses transitions, windows or hindsight goals as it reads.
  steps:
    steps: {{}}
    max_size: {max_size:_}
    # sampler: {{prioritized: 0.6}}
    rate_limit:
      min_size: {min_size:_}  # sampling waits for this many steps
      # samples_per_insert: 32  # keeps the actors and the learner in step

  # For transitions that the server samples, with priorities that actors can give.
  # transitions:
  #   n_step: {{steps: 3, discount: 0.99}}
  #   max_size: 100_000
  #   sampler: {{prioritized: 0.6}}

  # For recurrent learners, such as R2D2.
  # sequences:
  #   sequence: {{length: 80, period: 40, end_of_episode: zero_pad, mask: true}}
  #   max_size: 10_000

  # For on-policy learners, such as IMPALA: first in, first out, each item once.
  # rollouts:
  #   sequence: {{length: 21, period: 20, mask: true}}
  #   max_size: 64
  #   queue: true
"""


def starter_file(name: str) -> str:
    """The text of a replay.yaml for the environment that `load_environment` makes of `name`."""
    with contextlib.closing(load_environment(name)) as env:
        environment = Environment.from_specs(env)
    max_size = next((size for size in _SIZES if _fits(environment, size)), _SIZES[-1])
    return _TEMPLATE.format(
        name=ascii(name),
        environment=environment_text(environment),
        max_size=max_size,
        min_size=min(1000, max_size // 10),
    )


def environment_text(environment: Environment) -> str:
    """The environment as indented YAML, without the fields that have their default."""
    defaults = Environment.model_fields
    fields = {field: nest for field, nest in environment if nest != defaults[field].default}
    return textwrap.indent(fields_text(fields), "  ")


def fields_text(fields: dict[str, nests.Nest]) -> str:
    documents_by_field = {
        field: documents.nest_to_document(nests.map_leaves(_with_short_bounds, nest))
        for field, nest in fields.items()
    }
    return yaml_text.write(documents_by_field)


def _fits(environment: Environment, max_size: int) -> bool:
    table = {"steps": {}, "max_size": max_size}
    config = Config.model_validate({"environment": environment, "tables": {"steps": table}})
    return memory.estimate_bytes(config.tables["steps"]) <= _MEMORY_BYTES


def _with_short_bounds(leaf: Leaf) -> Leaf:
    """A long list of bounds gives way to the widest of them."""

    def short(bound: Any, widest: Any) -> Any:
        return widest(bound).item() if np.size(bound) > _MAX_LISTED_BOUNDS else bound

    return dataclasses.replace(
        leaf, minimum=short(leaf.minimum, np.min), maximum=short(leaf.maximum, np.max)
    )
