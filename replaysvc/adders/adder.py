"""The adder for one environment."""

from __future__ import annotations

from typing import Any

import numpy as np

from replaysvc.adders.base import BaseAdder
from replaysvc.adders.buffer import FIRST_PLACE, Row
from replaysvc.adders.recorder import Plan, Recorder
from replaysvc.config.model import Kind
from replaysvc.errors import SpecError
from replaysvc.lifecycle import refuse_after_fork

# dm_env.StepType
_FIRST, _LAST = 0, 2


class Adder(BaseAdder):
    """Records dm_env time steps. A refused call changes nothing."""

    def __init__(self, plan: Plan, kind: Kind | None) -> None:
        super().__init__(plan, kind)
        # The newest row's place, and its index in its episode and since the last reset.
        self._place, self._run = FIRST_PLACE - 1, -1
        self._t: int | None = None  # None between episodes

    def add_first(self, timestep: Any) -> None:
        """Starts an episode."""
        self._require_open()
        refuse_after_fork()
        if timestep.step_type != _FIRST:
            raise SpecError("add_first needs an episode's FIRST time step; others go to add")
        if self._t is not None or self._held:
            raise SpecError("add_first came in mid-episode: end it with a LAST step, or reset()")
        recorder = self._recorder or self._start_if_declared(timestep.observation)
        if recorder:
            self._begin(recorder, timestep.observation)

    def add(self, action: Any, next_timestep: Any, extras: Any = ()) -> None:
        """Records an action, the time step that followed it, and the action's extras."""
        step_type = next_timestep.step_type
        if step_type == _FIRST:
            raise SpecError("add got a FIRST time step, which belongs to add_first")
        recorder, t = self._recorder, self._t
        if recorder is None or t is None or self._is_closed:
            recorder, t = self._late_start(action, next_timestep, extras), 0
        refuse_after_fork()
        t, last = t + 1, bool(step_type == _LAST)
        history, outbox = recorder.history, recorder.outbox
        with outbox.lock:
            if t >= recorder.max_rows:
                self._abandon(recorder)
                raise recorder.too_long()
            if recorder.room <= 0:
                recorder.make_room()
            # Nothing reads these rows until the step is committed below.
            place, wrap = self._place + 1, history.capacity - 1
            row, next_row = self._place & wrap, place & wrap
            store_observation, store_action, store_reward, store_discount, store_extras = (
                recorder.stores
            )
            try:
                store_action(action, row)
                store_reward(next_timestep.reward, row)
                store_discount(next_timestep.discount, row)
                store_extras(extras, row)
                store_observation(next_timestep.observation, next_row)
                if history.has_stacks:
                    history.require_shifted_stacks(row, next_row)
            except SpecError as error:
                raise SpecError(f"{recorder.label}: {error}") from None
            history.t[next_row], history.is_last[next_row] = t, last
            count = None if last else recorder.known_counts.get(t)
            if count is None:
                count = recorder.count_one(t, self._run + 1, last)
            is_kept = count and outbox.admit()
            if last:
                history.clear_actions(next_row)
            if is_kept and outbox.is_eager:
                outbox.prioritize(np.array([place]))

            self._place = outbox.newest[0] = place
            self._t, self._run = None if last else t, self._run + 1
            recorder.room -= 1
            recorder.steps += 1
            if last:
                recorder.note_episode_ends(t)
            if is_kept:
                outbox.arrivals.append(place)
                outbox.note_items(count)
            elif count:
                outbox.note_dropped(count)

    def reset(self, timeout_ms: int | None = None) -> None:
        """Gives up the episode in progress, if any, and counts it. With a timeout, also flushes."""
        self._held = None
        self._abandon_all(warn=True)
        if timeout_ms is not None:
            self.flush(timeout_ms / 1000)

    def _late_start(self, action: Any, timestep: Any, extras: Any) -> Recorder:
        self._require_open()
        if not self._held:
            raise SpecError("add came outside an episode: call add_first with a FIRST time step")
        step = Row(timestep.observation, action, timestep.reward, timestep.discount, extras)
        recorder, observation = self._start_from_step(step)
        self._begin(recorder, observation)
        return recorder

    def _begin(self, recorder: Recorder, observation: Any) -> None:
        history, outbox = recorder.history, recorder.outbox
        with outbox.lock:
            if recorder.room <= 0:
                recorder.make_room()
            row = history.rows(self._place + 1)
            try:
                recorder.stores.observation(observation, row)
            except SpecError as error:
                raise SpecError(f"{recorder.label}: {error}") from None
            history.t[row], history.is_last[row] = 0, False
            self._place = outbox.newest[0] = self._place + 1
            self._t, self._run = 0, self._run + 1
            recorder.room -= 1

    def _abandon_all(self, warn: bool) -> None:
        if self._recorder and self._t is not None:
            refuse_after_fork()
            with self._recorder.outbox.lock:
                self._abandon(self._recorder, warn)

    def _abandon(self, recorder: Recorder, warn: bool = False) -> None:
        recorder.abandon([0], warn)
        self._t, self._run = None, -1
