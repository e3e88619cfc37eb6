"""Finds the images in a batch, for each framework to scale on its device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tree

from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest, Path
from replaysvc.specs.samples import Ragged, ReplaySample, untimed_parts

_OBSERVATIONS = ("observation", "next_observation")


def map_images(function: Callable[[Any], Any], sample: ReplaySample, uint8: Any) -> ReplaySample:
    """Applies `function` to the uint8 leaves of observations that have a height and a width.

    `uint8` is the framework's own name for that dtype.
    """
    starts = dict(nests.children(sample.data) or ()).get("start_of_episode")
    found = []
    # A list of bytes, padded and batched, has as many dimensions as an image.
    lists = {id(each.values) for each in _lists_in(sample.data)}

    has_time = starts is not None and "observation" not in untimed_parts(sample.data)

    def visit(path: Path, leaf: Any) -> Any:
        in_observation = bool(path) and path[0] in _OBSERVATIONS
        is_bytes = getattr(leaf, "dtype", None) == uint8 and id(leaf) not in lists
        if in_observation and is_bytes and len(leaf.shape) >= 3 + has_time:
            found.append(path)
            return function(leaf)
        return leaf

    data = tree.map_structure_with_path(visit, sample.data)
    if not found:
        raise SpecError(
            "there is no image to scale: no observation is uint8 with two or more dimensions"
        )
    return sample._replace(data=data)


def _lists_in(nest: Nest) -> list[Ragged]:
    if isinstance(nest, Ragged):
        return [nest]
    return [each for _, child in nests.children(nest) or () for each in _lists_in(child)]
