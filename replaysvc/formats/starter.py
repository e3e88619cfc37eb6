"""The commented replay.yaml that `replaysvc init --dataset` writes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import textwrap
from collections.abc import Callable

import numpy as np

from replaysvc.config import memory
from replaysvc.config.items import Row
from replaysvc.config.model import Config
from replaysvc.errors import SpecError
from replaysvc.formats.common import Source, explained
from replaysvc.formats.padding import padded_spec
from replaysvc.formats.sources import open_source
from replaysvc.gym.starter import environment_text, fields_text
from replaysvc.progress import Progress
from replaysvc.specs import nests
from replaysvc.specs.messages import counted

# `max_size` is rounded up with this much to spare, so a few more steps evict no demonstration.
_SPARE_STEPS = 1000

_TEMPLATE = """\
# Replay for {name}: {episodes}, {steps}.
# Run it with `replaysvc serve`, and fill it with `replaysvc import`.
version: 1

# The types are the dataset's own. An import rounds to narrower ones, such as a float32 reward,
# and leaves out the extras and the parts of an observation that are not declared.
# Add `codec: jpeg` to a camera's image, to store it about ten times smaller, and not exactly.
environment:
{environment}
tables:
  # Each step once, in up to {gigabytes:.1f} GB. A learner chooses its samples as it reads.
  demos:
    steps: {{}}
    max_size: {max_size:_}
{extras}
  # For the agent's own experience. A reader can mix it with `demos`.
  # online:
  #   steps: {{}}
  #   max_size: 1_000_000
"""


def starter_file(
    dataset: str, *, split: str | None = None, progress: Progress | None = None
) -> str:
    """The text of a replay.yaml whose table `demos` has room for a dataset.

    Args:
        dataset: As for `import_dataset`, as are `split` and `progress`.
    """
    progress = progress or (lambda subject, done: None)
    source = open_source(dataset, split, "auto", progress)
    with explained(dataset, "read"):
        fields = measured_spec(source, functools.partial(progress, dataset))._asdict()
    extras, steps = fields.pop("extras"), sum(source.lengths.values())
    max_size = (math.ceil(steps / _SPARE_STEPS) + 1) * _SPARE_STEPS
    try:
        demos = {"steps": {}, "max_size": max_size, "extras": extras}
        config = Config.model_validate({"environment": fields, "tables": {"demos": demos}})
    except SpecError as error:
        raise SpecError(f"no table can hold {dataset}: {error}") from None
    assert config.environment
    return _TEMPLATE.format(
        name=ascii(dataset),
        episodes=counted(sum(map(bool, source.lengths.values())), "episode"),
        steps=counted(steps, "step"),
        environment=environment_text(config.environment),
        gigabytes=max(0.1, memory.estimate_bytes(config.tables["demos"]) / 1e9),
        max_size=max_size,
        extras=textwrap.indent(fields_text({"extras": extras}), "    ") if extras else "",
    )


def measured_spec(source: Source, progress: Callable[[float], None]) -> Row:
    """The source's spec, with any open sizes measured by reading the whole dataset."""
    leaves = nests.leaves(source.spec)
    shapes: dict[int, set[tuple[int, ...]]] = {
        column: set() for column, leaf in enumerate(leaves) if None in leaf.shape
    }
    for done, (_, blocks) in enumerate(source.episodes() if shapes else (), 1):
        with contextlib.suppress(SpecError):  # an import will name the bad episodes
            for columns in map(nests.leaves, blocks):
                for column, seen in shapes.items():
                    seen.update(np.shape(row) for row in columns[column])
        progress(done / len(source.lengths))
    for column, seen in shapes.items():
        sizes = [set(each) for each in zip(*seen, strict=True)]
        varying = [max(each) for each in sizes if len(each) > 1]
        if len(varying) > 1:
            leaves[column] = padded_spec(leaves[column], tuple(map(max, sizes)))
        else:
            shape = tuple(max(each) if len(each) == 1 else None for each in sizes)
            longest = max(varying, default=None)
            leaves[column] = dataclasses.replace(leaves[column], shape=shape, max_length=longest)
    measured: Row = nests.builder(source.spec)(leaves)
    return measured
