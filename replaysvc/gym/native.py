"""Native vector environments: those with their own code, not made of single environments.

Gymnasium's `SyncVectorEnv` and `AsyncVectorEnv` keep to the vector API, and some native ones do
not. Gymnasium's CartPole ignores `reset_mask`. With `life_loss_info`, ALE reports a lost life as a
termination and does not reset. Neither says so in advance, so each call is compared with the last.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import SpecError
from replaysvc.gym.copies import copied
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Nest

if TYPE_CHECKING:
    from replaysvc.adders import VectorAdder


class NativeSteps:
    """Adds a native environment's steps, going by which members really did reset."""

    def __init__(self, adder: VectorAdder, num_envs: int) -> None:
        self._adder = adder
        self._observations: Nest = None
        self._game_starts: NDArray[Any] | None = None
        # Members whose episode ended on the last step, which the next step should reset.
        self._due_to_reset = np.zeros(num_envs, bool)

    def check_reset(
        self, observations: Nest, info: Mapping[str, Any], mask: NDArray[np.bool_]
    ) -> None:
        """Raises if a member outside the mask has changed."""
        before, self._observations = self._observations, copied(observations, "observation")
        self._game_starts = _game_starts(info)
        self._due_to_reset &= ~mask
        if before is None or mask.all():
            return
        for old, new in zip(nests.leaves(before), nests.leaves(self._observations), strict=True):
            if old[~mask].tobytes() != new[~mask].tobytes():
                raise SpecError(
                    "this environment ignores reset_mask, since members outside it changed: call "
                    "reset() without one, or use make_vec(..., vectorization_mode='sync')"
                )

    def add(
        self,
        actions: Nest,
        observations: Nest,
        rewards: Nest,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any],
        *,
        extras: Nest,
    ) -> None:
        """As `VectorAdder.add`. After a lost life, the next episode starts where the last ended."""
        observations = copied(observations, "observation")
        if (starts := _game_starts(info)) is not None:
            same_game, self._game_starts = starts == self._game_starts, starts
            if (played_on := self._due_to_reset & same_game).any():
                self._adder.reset(played_on)
                self._adder.add_first(self._observations, played_on)
            if "final_obs" in info:  # ALE fills this in only for the members that it resets.
                members = zip(same_game, observations, info["final_obs"], strict=True)
                info = {"final_obs": [now if same else final for same, now, final in members]}
            else:
                ended = as_array(terminated, "terminated"), as_array(truncated, "truncated")
                self._due_to_reset = np.logical_or(*ended)
        self._observations = observations
        self._adder.add(actions, observations, rewards, terminated, truncated, info, extras=extras)


def _game_starts(info: Mapping[str, Any]) -> NDArray[Any] | None:
    """The emulator frame at which each of ALE's games began. None for other environments."""
    if "frame_number" not in info or "episode_frame_number" not in info:
        return None
    starts: NDArray[Any] = np.subtract(
        as_array(info["frame_number"], "info"), as_array(info["episode_frame_number"], "info")
    )
    return starts
