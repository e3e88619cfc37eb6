"""The adder for a vector of environments, in Gymnasium's terms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replaysvc.adders.base import BaseAdder
from replaysvc.adders.recording import Destination
from replaysvc.columns.checking import cast
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Nest
from replaysvc.steps import calls
from replaysvc.steps.calls import AutoresetMode
from replaysvc.trajectories.windows import Flags


class VectorAdder(BaseAdder):
    """Stores what one `Adder` for each environment would. Every value has one row for each.

    Refusals, interrupts and threads are as for `Adder`.
    """

    def __init__(self, destination: Destination, num_envs: int, autoreset_mode: AutoresetMode):
        super().__init__(destination, calls.read_batch(num_envs), calls.read_mode(autoreset_mode))

    def add_first(self, observations: Nest, mask: ArrayLike | None = None) -> None:
        """Starts episodes.

        Args:
            observations: What the environments' `reset` gave.
            mask: Which environments start one. By default, all.
        """
        self._require_usable()
        with self._in_use:
            starting = self._mask(mask)
            if self._recording:
                is_playing = starting & (self._recording.phase >= 0)
                calls.refuse(is_playing, "add_first came in mid-episode: reset() it first")
            self._begin(observations, starting)

    def add(
        self,
        actions: Nest,
        observations: Nest,
        rewards: Nest,
        terminated: ArrayLike,
        truncated: ArrayLike,
        info: Mapping[str, Any] | None = None,
        *,
        extras: Nest = (),
        discounts: Nest | None = None,
        mask: ArrayLike | None = None,
    ) -> None:
        """Records one step of every environment: `adder.add(actions, *envs.step(actions))`.

        Args:
            actions: What the agents did.
            observations: What followed, as are `rewards`, `terminated` and `truncated`.
            info: Under `same_step`, its `final_obs` holds the last observation of an episode.
            extras: Whatever else the table declares for each step.
            discounts: By default 0 where `terminated`, and 1 elsewhere.
            mask: Which environments or agents stepped. The values of the others may be anything.
        """
        self._require_usable()
        with self._in_use:
            if self._origin and self._origin.weights:
                extras = self._origin.stamp(extras, self._batch)
            step = observations, actions, rewards, discounts, extras
            recording = self._recording
            if self._first_observations:
                recording = self._start_from_step(Row(*step), self._mask(mask))
            if recording is None:
                raise SpecError(calls.OUTSIDE_AN_EPISODE)
            recording.add_vector(step, (terminated, truncated), info, mask)

    def reset(self, mask: ArrayLike | None = None) -> None:
        """Gives up the episodes in progress, and counts them.

        Args:
            mask: In which environments. By default, all.
        """
        self._abandon(self._mask(mask))

    def _mask(self, mask: ArrayLike | None) -> Flags:
        return cast(
            np.ones(self._batch) if mask is None else mask, np.dtype(bool), self._batch, "mask"
        )
