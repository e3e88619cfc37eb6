"""Gymnasium's spaces as dm_env specs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from dm_env import specs

from replaysvc.errors import SpecError

if TYPE_CHECKING:
    from gymnasium import Space

Specs: TypeAlias = "specs.Array | dict[str, Specs] | tuple[Specs, ...]"


def spec_from_space(space: Space[Any], name: str = "space") -> Specs:
    """The nest of dm_env specs for a Gymnasium space.

    Args:
        space: A Box, Discrete, MultiDiscrete, MultiBinary or Text, or a Dict or Tuple of those.
        name: What errors call the space, such as "observation".

    Raises:
        SpecError: For any other space, since its values have no fixed shape and dtype.
    """
    from gymnasium import spaces

    if not isinstance(space, spaces.Space):
        kind = f"{type(space).__module__}.{type(space).__name__}"
        raise SpecError(f"{name} is a {kind}, not one of Gymnasium's spaces")
    if isinstance(space, spaces.Dict):
        return {key: spec_from_space(part, f"{name}[{key!r}]") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(spec_from_space(part, f"{name}[{i}]") for i, part in enumerate(space))
    # Text, and any other space of `str`, such as MiniGrid's missions.
    if space.dtype is not None and np.dtype(space.dtype).kind == "U":
        return specs.StringArray(space.shape or ())
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return specs.DiscreteArray(int(space.n), space.dtype)
    if isinstance(space, spaces.Discrete):
        low, high = space.start, space.start + (space.n - 1)
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start + (space.nvec - 1)
    elif isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    elif isinstance(space, spaces.Box):
        low, high = space.low, space.high
        if np.all(low == -np.inf) and np.all(high == np.inf):
            return specs.Array(space.shape, space.dtype)
    else:
        raise SpecError(
            f"{name} is a {type(space).__name__} space, which has no fixed shape and dtype: "
            "use Box, Discrete, MultiDiscrete, MultiBinary or Text, or a Dict or Tuple of those"
        )
    return specs.BoundedArray(space.shape, space.dtype, _compact(low), _compact(high))


def autoreset_mode_of(envs: Any) -> Any:
    """The autoreset mode of a vector environment.

    In Gymnasium 1.1 to 1.3, instances share their metadata, which then names the mode of whichever
    was made last. So the metadata is used only if the environment has no attribute for its mode.
    """
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    if mode is None:
        raise SpecError(
            f"{type(envs.unwrapped).__name__} does not say how it resets: use Gymnasium 1.1 or "
            "later, or set its metadata['autoreset_mode']"
        )
    return mode


def _compact(bound: Any) -> Any:
    """One number where all are the same, as for an image."""
    values = np.unique(bound)
    return values[0] if len(values) == 1 else bound
