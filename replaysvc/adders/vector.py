"""The adder for a vector of environments, in Gymnasium's terms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc.adders import validation
from replaysvc.adders.base import BaseAdder
from replaysvc.adders.buffer import MAX_ENVS, Row
from replaysvc.adders.recorder import Plan, Recorder
from replaysvc.errors import SpecError
from replaysvc.lifecycle import refuse_after_fork
from replaysvc.specs import nests
from replaysvc.specs.arguments import require_count
from replaysvc.trajectories.windows import Flags, Ints

_MODES = ("next_step", "same_step", "disabled")


class VectorAdder(BaseAdder):
    """Stores what one adder for each environment would. A refused call changes nothing."""

    def __init__(self, plan: Plan, num_envs: int, autoreset_mode: Any) -> None:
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
        self._t = np.zeros(num_envs, np.int64)
        self._is_playing = np.zeros(num_envs, bool)
        # Under next_step: the next observation is the start of an episode.
        self._is_restarting = np.zeros(num_envs, bool)

    def add_first(self, observations: Any, mask: Any = None) -> None:
        """Starts an episode in every environment, or in those of a boolean mask."""
        self._require_open()
        refuse_after_fork()
        starting = self._mask(mask)
        _refuse(starting & self._is_playing, "add_first came in mid-episode: reset() it first")
        recorder = self._recorder or self._start_if_declared(observations)
        assert recorder is not None  # without a kind of its own, it writes to declared tables
        history, outbox = recorder.history, recorder.outbox
        with outbox.lock:
            if recorder.room <= 0:
                recorder.make_room()
            rows = np.where(starting, history.rows(outbox.newest + 1), history.scrap_row)
            try:
                recorder.stores.observation(observations, rows)
            except SpecError as error:
                raise SpecError(f"{recorder.label}: {error}") from None
            self._begin(recorder, starting)

    def add(
        self,
        actions: Any,
        observations: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] | None = None,
        *,
        extras: Any = (),
        discounts: Any = None,
    ) -> None:
        """Records one step of every environment: `adder.add(actions, *envs.step(actions))`.

        Unless `discounts` are given, they are 0 where `terminated` and 1 elsewhere.
        """
        self._require_open()
        refuse_after_fork()
        playing, recorder = self._is_playing, self._recorder
        all_playing = bool(playing.all())
        if not all_playing:
            _refuse(~(playing | self._is_restarting), "add came outside an episode: add_first")
        assert recorder is not None
        terminated = self._flags(terminated, "terminated")
        last = (terminated | self._flags(truncated, "truncated")) & playing
        any_last = bool(last.any())
        history, outbox = recorder.history, recorder.outbox
        if discounts is None:
            discounts = _discounts(history.spec.discount, terminated)
        t = self._t + 1
        with outbox.lock:
            if (
                t.max() >= recorder.max_rows
                and (too_long := playing & (t >= recorder.max_rows)).any()
            ):
                self._abandon(recorder, too_long)
                raise SpecError(f"environments {_listed(too_long)}: {recorder.too_long()}")
            if recorder.room <= 1:
                recorder.make_room()
            # Nothing reads these rows until the step is committed below.
            places = outbox.newest + 1
            rows, next_rows = history.rows(outbox.newest), history.rows(places)
            if not all_playing:
                rows[~playing] = history.scrap_row
            step = Row(observations, actions, rewards, discounts, extras)
            restarts = any_last and self._mode == "same_step"
            try:
                for store, values in zip(recorder.stores[1:], step[1:], strict=True):
                    store(values, rows)
                if restarts:
                    _store_across_reset(recorder, observations, info, places, last)
                else:
                    recorder.stores.observation(observations, next_rows)
                if history.has_stacks:
                    history.require_shifted_stacks(rows[playing], next_rows[playing])
            except SpecError as error:
                raise SpecError(f"{recorder.label}: {error}") from None
            t *= playing
            history.t[next_rows], history.is_last[next_rows] = t, last
            counts = recorder.count(t, places - outbox.run_starts, last) * playing
            count, arrivals = int(counts.sum()), places[counts > 0]
            is_kept = count and outbox.admit()
            if any_last:
                history.clear_actions(next_rows[last])
            if is_kept and outbox.is_eager:
                outbox.prioritize(arrivals)

            outbox.newest, self._t, self._is_playing = places, t, ~last
            self._is_restarting = last & (self._mode == "next_step")
            recorder.room -= 1
            recorder.steps += len(t) if all_playing else int(playing.sum())
            if any_last:
                recorder.note_episode_ends(t[last])
            if restarts:
                self._begin(recorder, last)
            if is_kept:
                outbox.arrivals.frombytes(arrivals.tobytes())
                outbox.note_items(count)
            elif count:
                outbox.note_dropped(count)

    def reset(self, mask: Any = None) -> None:
        """Gives up the episodes in progress, in every environment or a mask's, and counts them."""
        self._give_up(self._mask(mask), warn=True)

    def _give_up(self, chosen: Flags, warn: bool) -> None:
        if self._recorder:
            refuse_after_fork()
            with self._recorder.outbox.lock:
                self._abandon(self._recorder, chosen, warn)

    def _begin(self, recorder: Recorder, starting: Flags) -> None:
        """Commits first rows, whose observations are stored."""
        history, outbox = recorder.history, recorder.outbox
        outbox.newest = outbox.newest + starting
        rows = history.rows(outbox.newest[starting])
        history.t[rows], history.is_last[rows] = 0, False
        self._t[starting], self._is_playing[starting], self._is_restarting[starting] = (
            0,
            True,
            False,
        )
        recorder.room -= 1

    def _abandon_all(self, warn: bool) -> None:
        self._give_up(self._mask(None), warn)

    def _abandon(self, recorder: Recorder, chosen: Flags, warn: bool = False) -> None:
        recorder.abandon(chosen & self._is_playing, warn)
        self._is_playing[chosen] = self._is_restarting[chosen] = False

    def _mask(self, mask: Any) -> Flags:
        return np.ones(self._batch, bool) if mask is None else self._flags(mask, "mask")

    def _flags(self, values: Any, label: str) -> Flags:
        return validation.cast(values, np.dtype(bool), self._batch, label)


def _store_across_reset(
    recorder: Recorder, observations: Any, info: Mapping[str, Any] | None, places: Ints, last: Flags
) -> None:
    """Under same_step, an ended environment brings two rows: its last, and the next first."""
    history = recorder.history
    if not info or "final_obs" not in info:
        raise SpecError("an episode ended, so under same_step `info` must hold 'final_obs'")
    recorder.stores.observation(observations, history.rows(places + last))
    for env in np.flatnonzero(last).tolist():
        recorder.single_stores.observation(info["final_obs"][env], history.rows(places[env]))


def _discounts(spec: Any, terminated: Flags) -> Any:
    def discount(leaf: nests.Leaf) -> Any:
        alive = (~terminated).astype(leaf.dtype)
        if not leaf.shape:
            return alive
        return np.broadcast_to(
            alive.reshape(-1, *[1] * len(leaf.shape)), (len(alive), *leaf.fixed_shape)
        )

    return discount(spec) if isinstance(spec, nests.Leaf) else nests.map_leaves(discount, spec)


def _refuse(is_wrong: Flags, message: str) -> None:
    if is_wrong.any():
        raise SpecError(f"environments {_listed(is_wrong)}: {message}")


def _listed(mask: Flags) -> list[int]:
    indices: list[int] = np.flatnonzero(mask)[:10].tolist()
    return indices
