"""The adder for a vector of environments, in Gymnasium's terms."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from replaysvc import lifecycle
from replaysvc.adders import validation
from replaysvc.adders.base import BaseAdder
from replaysvc.adders.buffer import ENDED, RESTARTING, NewRows, StepBuffer
from replaysvc.adders.options import Plan
from replaysvc.adders.recording import Recording
from replaysvc.adders.ring import MAX_ENVS
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arguments import checks_keywords, require_count
from replaysvc.specs.nests import Nest
from replaysvc.trajectories.windows import Flags, Ints

# A name, or Gymnasium's own `AutoresetMode`.
AutoresetMode: TypeAlias = Literal["next_step", "same_step", "disabled"] | enum.Enum
_T_AFTER_AN_END = {"next_step": RESTARTING, "same_step": 0, "disabled": ENDED}
_MODES = tuple(_T_AFTER_AN_END)


class VectorAdder(BaseAdder):
    """Stores what one `Adder` for each environment would. Every value has one row for each.

    Refusals, interrupts and threads are as for `Adder`.
    """

    def __init__(self, plan: Plan, num_envs: int, autoreset_mode: AutoresetMode) -> None:
        require_count(num_envs, "num_envs")
        if num_envs > MAX_ENVS:
            raise SpecError(f"num_envs is {num_envs}, and the limit is {MAX_ENVS}")
        name = str(getattr(autoreset_mode, "name", autoreset_mode))
        modes = {mode.replace("_", ""): mode for mode in _MODES}
        mode = modes.get(name.lower().replace("_", "").replace("-", ""))
        if mode is None:
            raise SpecError(f"autoreset_mode is {autoreset_mode!r}, expected one of {_MODES}")
        super().__init__(plan, None, (int(num_envs),))
        self._mode = mode

    @checks_keywords()
    def add_first(self, observations: Nest, mask: ArrayLike | None = None) -> None:
        """Starts episodes.

        Args:
            observations: What the environments' `reset` gave.
            mask: Which environments start one. By default, all.
        """
        self._require_usable()
        with self._in_use:
            starting = self._mask(mask)
            recording = self._recording or self._start_if_declared(observations)
            assert recording is not None  # with no kind of its own, it writes to declared tables
            buffer = recording.buffer
            cursor = buffer.cursor
            _refuse(starting & (cursor.t >= 0), "add_first came in mid-episode: reset() it first")
            if cursor.clock >= buffer.reserved_until:
                recording.sender.make_room()
            newest = cursor.newest + starting
            rows = np.where(starting, buffer.ring.rows(newest), buffer.ring.scrap_row)
            try:
                buffer.stage_first(observations, rows)
            except SpecError as error:
                raise SpecError(f"{recording.label}: {error}") from None
            recording.commit(NewRows(newest, rows, newest, np.where(starting, 0, cursor.t)))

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
    ) -> None:
        """Records one step of every environment: `adder.add(actions, *envs.step(actions))`.

        Args:
            actions: What the agents did.
            observations: What followed, as are `rewards`, `terminated` and `truncated`.
            info: Under `same_step`, its `final_obs` holds the last observation of an episode.
            extras: Whatever else the table declares for each step.
            discounts: By default 0 where `terminated`, and 1 elsewhere.
        """
        self._require_usable()
        with self._in_use:
            recording = self._recording
            t = recording.buffer.cursor.t if recording else np.full(self._batch, ENDED)
            playing = t >= 0
            if np.count_nonzero(playing) < len(t):
                _refuse(t == ENDED, "add came outside an episode: add_first")
            assert recording is not None
            terminated = self._flags(terminated, "terminated")
            last = (terminated | self._flags(truncated, "truncated")) & playing
            if discounts is None:
                discounts = _discounts(recording.buffer.ring.spec.discount, terminated)
            if self._origin.weights:
                extras = self._origin.stamp(extras, self._batch)
            step = observations, actions, rewards, discounts, extras
            self._add(recording, step, playing, last, info)

    @checks_keywords()
    def reset(self, mask: ArrayLike | None = None) -> None:
        """Gives up the episodes in progress, and counts them.

        Args:
            mask: In which environments. By default, all.
        """
        if self._in_use.locked():
            self._refuse_second_thread()
        with self._in_use:
            chosen = self._mask(mask)
            if self._recording:
                lifecycle.refuse_after_fork()
                self._recording.abandon(chosen, warn=True)

    def _add(
        self,
        recording: Recording,
        step: tuple[Any, ...],
        playing: Flags,
        last: Flags,
        info: Mapping[str, Any] | None,
    ) -> None:
        buffer, cursor = recording.buffer, recording.buffer.cursor
        indices, t = cursor.newest + 1, (cursor.t + 1) * playing
        if np.count_nonzero(too_long := t >= recording.max_rows):
            recording.abandon(too_long)
            raise SpecError(f"environments {_listed(too_long)}: {recording.too_long()}")
        if cursor.clock >= buffer.reserved_until:
            recording.sender.make_room()
        ring, steps, has_ends = buffer.ring, np.count_nonzero(playing), np.count_nonzero(last)
        rows, next_rows = ring.rows(cursor.newest), ring.rows(indices)
        if steps < len(t):  # the step that only resets has no action or reward
            resetting = ~playing
            rows[resetting] = ring.scrap_row
        new = NewRows(indices, next_rows, indices, t, int(steps))
        try:
            buffer.stage(step, rows, next_rows, t, last)
            if has_ends and self._mode == "same_step":
                _stage_restarts(buffer, info, indices, last)
                new = new._replace(newest=indices + last, most_rows=2)
            if ring.stacks:
                ring.require_shifted_stacks(rows[playing], next_rows[playing])
        except SpecError as error:
            raise SpecError(f"{recording.label}: {error}") from None
        if has_ends:
            ring.mark_last(next_rows[last])
            new = new._replace(t=np.where(last, _T_AFTER_AN_END[self._mode], t))
        if recording.has_item_tables:
            counts = recording.count(t, indices - cursor.run_start, last) * playing
            some = counts > 0
            new = new._replace(indices=indices[some], rows=next_rows[some], items=int(counts.sum()))
        recording.commit(new)
        episodes = recording.sender.episodes
        episodes.add_vector_step(rows)
        if steps < len(t):
            episodes.give_up(resetting)
        if has_ends:
            episodes.end_in_vector(last, lengths := t[last])
            recording.note_episode_ends(lengths)

    def _mask(self, mask: ArrayLike | None) -> Flags:
        return np.ones(self._batch, bool) if mask is None else self._flags(mask, "mask")

    def _flags(self, values: ArrayLike, label: str) -> Flags:
        if type(values) is np.ndarray and values.dtype == bool and values.shape == self._batch:
            return values
        return validation.cast(values, np.dtype(bool), self._batch, label)


def _stage_restarts(
    buffer: StepBuffer, info: Mapping[str, Any] | None, indices: Ints, last: Flags
) -> None:
    """Under same_step, the observation of an environment that ended starts its next episode."""
    if not info or "final_obs" not in info:
        raise SpecError("an episode ended, so under same_step `info` must hold 'final_obs'")
    ring = buffer.ring
    rows, next_rows = ring.rows(indices[last]), ring.rows(indices[last] + 1)
    for column in ring.columns:
        column[next_rows] = column[rows]
    buffer.stage_start(next_rows)
    for env, row in zip(np.flatnonzero(last).tolist(), rows.tolist(), strict=True):
        ring.store_one.observation(info["final_obs"][env], row)


def _discounts(spec: Nest, terminated: Flags) -> Nest:
    def discount(leaf: nests.Leaf) -> Any:
        alive = (~terminated).astype(leaf.dtype)
        if not leaf.shape:
            return alive
        return np.broadcast_to(
            alive.reshape(-1, *[1] * len(leaf.shape)), (len(alive), *leaf.fixed_shape)
        )

    return discount(spec) if isinstance(spec, nests.Leaf) else nests.map_leaves(discount, spec)


def _refuse(is_wrong: Flags, message: str) -> None:
    if np.count_nonzero(is_wrong):
        raise SpecError(f"environments {_listed(is_wrong)}: {message}")


def _listed(mask: Flags) -> list[int]:
    indices: list[int] = np.flatnonzero(mask)[:10].tolist()
    return indices
