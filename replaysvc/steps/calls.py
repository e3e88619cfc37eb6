"""Turns each call of an adder, or of `Buffer.add`, into a `Tick`: a checked copy of its values.

The methods only return the tick. The caller commits it by appending it to `ticks`.
"""

from __future__ import annotations

import enum
from typing import Any, Literal, TypeAlias

import numpy as np

from replaysvc.columns import checking
from replaysvc.errors import SpecError
from replaysvc.specs.arguments import require_count
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Nest
from replaysvc.steps.block import Layout
from replaysvc.steps.packing import Packed
from replaysvc.steps.writer import Events, StepWriter, Tick, make_tick
from replaysvc.trajectories.windows import Flags

# A name, or Gymnasium's own `AutoresetMode`.
AutoresetMode: TypeAlias = Literal["next_step", "same_step", "disabled"] | enum.Enum

MAX_ENVS = 1 << 16

# An environment's phase: in an episode; between episodes; or its next step only resets it.
PLAYING, ENDED, RESETTING = 0, -1, -2
# Phases of `Buffer.add` only: perhaps reset while a mask left it out; just reset by same_step.
MAY_RESET, WAS_RESET = -3, -4

PHASE_AFTER_AN_END = {"next_step": RESETTING, "same_step": PLAYING, "disabled": ENDED}

_FLAGS = (bool, np.bool_)
# Stands for `info` when the caller's `next_observation` already holds the final observations.
_FINALS_GIVEN: dict[str, Any] = {}

OUTSIDE_AN_EPISODE = "add came outside an episode: call add_first"
_ONLY_RESETS = (
    "under autoreset_mode='next_step' the call after an episode's end only resets, so its "
    "observation is the final one and its reward 0, but here {}. Give the environments' own "
    "autoreset_mode; 'disabled' takes every row as it is given. After your own reset, call reset()"
)
_NOT_FINAL = (
    "under autoreset_mode='same_step' an episode's last `next_observation` must be its final one, "
    "but it was the next episode's first. Pass `info`, which holds 'final_obs'. If the two can be "
    "equal, use autoreset_mode='disabled'"
)


def read_mode(autoreset_mode: AutoresetMode) -> str:
    name = str(getattr(autoreset_mode, "name", autoreset_mode))
    modes = {mode.replace("_", ""): mode for mode in PHASE_AFTER_AN_END}
    mode = modes.get(name.lower().replace("_", "").replace("-", ""))
    if mode is None:
        known = tuple(PHASE_AFTER_AN_END)
        raise SpecError(f"autoreset_mode is {autoreset_mode!r}, expected one of {known}")
    return mode


def read_batch(num_envs: int) -> tuple[int]:
    require_count(num_envs, "num_envs")
    if num_envs > MAX_ENVS:
        raise SpecError(f"num_envs is {num_envs}, and the limit is {MAX_ENVS}")
    return (int(num_envs),)


def refuse(is_wrong: Flags, message: str) -> None:
    if np.count_nonzero(is_wrong):
        raise SpecError(f"environments {np.flatnonzero(is_wrong)[:10].tolist()}: {message}")


class SingleEnvWriter(StepWriter):
    def __init__(self, layout: Layout, strict: bool = False) -> None:
        super().__init__(layout, (), ENDED, strict)
        self._terminated = self.packer.discounts(np.array(True))

    def first(self, observation: Nest, chosen: Any = True) -> Tick:
        self.packer.pack.observation(observation, packed := list[Any]())
        return Tick(None, None, None, packed, PLAYING, self.ticks[-1].steps)

    def abandon(self, chosen: Any = True) -> Tick:
        return self.cut(True, ENDED)

    def step(self, values: tuple[Any, ...], is_last: bool) -> Tick:
        """`values` are the parts of a `Row`, with the observation that followed."""
        _, _, _, before, phase, steps = self.ticks[-1]
        if before is None or phase == ENDED:
            raise SpecError(OUTSIDE_AN_EPISODE)
        observation, action, reward, discount, extras = values
        pack_observation, pack_action, pack_reward, pack_discount, pack_extras = self.packer.pack
        step = [*before]
        outcome: list[Any] = []
        pack_action(action, step)
        pack_reward(reward, step)
        pack_discount(discount, step)
        pack_extras(extras, step)
        pack_observation(observation, outcome)
        if self.packer.stacks:
            self.packer.require_shifted(before, outcome)
        if is_last:
            return Tick(step, outcome, Events(ends=True), outcome, ENDED, steps + 1)
        # The garbage collector skips tuples of bytes. With lists, it takes a quarter of an `add`.
        after = tuple(outcome)
        return make_tick((tuple(step), after, None, after, PLAYING, steps + 1))

    def transition(
        self,
        observation: Nest,
        action: Nest,
        reward: Nest,
        next_observation: Nest,
        terminated: Any,
        truncated: Any,
        info: Any,
        extras: Nest,
        mask: Any,
    ) -> Tick:
        packer, (_, _, _, expected, phase, steps) = self.packer, self.ticks[-1]
        if mask is not None and not packer.flags(mask, "mask"):
            return Tick(None, None, None, expected, phase, steps)
        if type(terminated) not in _FLAGS or type(truncated) not in _FLAGS:
            terminated = bool(packer.flags(terminated, "terminated"))
            truncated = bool(packer.flags(truncated, "truncated"))
        pack_observation, pack_action, pack_reward, _, pack_extras = packer.pack
        step: list[Any] = []
        outcome: list[Any] = []
        pack_observation(observation, step)
        is_cut = phase == PLAYING and (self.has_strings or tuple(step) != expected)
        is_cut = is_cut and bool(packer.differs(step, expected))  # type: ignore[arg-type]
        pack_action(action, step)
        pack_reward(reward, step)
        step += self._terminated if terminated else packer.alive
        pack_extras(extras, step)
        packer.pack_next(next_observation, outcome)
        if packer.stacks:
            packer.require_shifted(step, outcome)
        if not (is_cut or terminated or truncated):
            after = tuple(outcome)
            return make_tick((tuple(step), after, None, after, PLAYING, steps + 1))
        self.cuts += is_cut
        ends = bool(terminated or truncated)
        events = Events(True, ends, is_cut)
        return Tick(step, outcome, events, outcome, ENDED if ends else PLAYING, steps + 1)


class VectorEnvWriter(StepWriter):
    """A tick's phase is an array by environment: `_all_playing` itself while all are playing."""

    def __init__(
        self, layout: Layout, batch: tuple[int, ...], mode: str, strict: bool = False
    ) -> None:
        super().__init__(layout, batch, np.full(batch, ENDED, np.int8), strict)
        self._mode, self._all_playing = mode, np.zeros(batch, np.int8)
        self._all, self._no_flags = np.ones(batch, bool), bytes(self.num_envs)
        self._has_seen_finals = False
        self._rewards = checking.nest_store(layout.row.reward, "reward", lambda *_: _append)

    def first(self, observations: Nest, chosen: Flags) -> Tick:
        newest, packer = self.ticks[-1], self.packer
        packer.ignore(~chosen)
        packer.pack.observation(observations, packed := list[Any]())
        seen = packer.merged(chosen, packed, newest.observation)
        return Tick(None, None, None, seen, self._with(newest.phase, chosen, PLAYING), newest.steps)

    def abandon(self, chosen: Flags | bool = True) -> Tick:
        chosen = self._all & chosen
        return self.cut(chosen, self._with(self.phase, chosen, ENDED))

    def step(self, values: tuple[Any, ...], flags: tuple[Any, Any], info: Any, mask: Any) -> Tick:
        """`values` are as for one environment, and `flags` are `terminated` and `truncated`."""
        _, _, _, before, phase, _ = self.ticks[-1]
        if phase is self._all_playing and mask is None:
            return self._tick(before, values, flags, info, self.packer.pack.observation)
        moved = self._all if mask is None else self.packer.flags(mask, "mask")
        refuse(moved & (phase == ENDED), OUTSIDE_AN_EPISODE)
        if before is None:
            return self.ticks[-1]._replace(step=None, events=None)
        stepped = moved & (phase == PLAYING)
        tick = self._tick(before, values, flags, info, self.packer.pack.observation, moved, stepped)
        return tick._replace(phase=self._after(tick, phase, moved, PLAYING, None))

    def transition(
        self,
        observation: Nest,
        action: Nest,
        reward: Nest,
        next_observation: Nest,
        terminated: Any,
        truncated: Any,
        info: Any,
        extras: Nest,
        mask: Any,
    ) -> Tick:
        packer, (_, _, _, expected, phase, _) = self.packer, self.ticks[-1]
        moved = self._all if mask is None else packer.flags(mask, "mask")
        packer.ignore(mask is not None and ~moved)
        is_same = expected is not None and packer.is_plainly(observation, expected)
        if not is_same:
            before: Any = []
            packer.pack.observation(observation, before)
            is_same = not self.has_strings and before == expected
        if is_same:
            assert expected is not None
            before, differs = expected, None
        else:
            differs = self._all if expected is None else packer.differs(before, expected)
        stepped, is_cut = moved, False
        if phase is not self._all_playing:
            stepped = self._without_resets(phase, moved, differs, reward)
        if differs is not None:
            is_cut = moved & differs & (phase == PLAYING)
        values = next_observation, action, reward, None, extras
        if info is None and self._mode == "same_step":
            info = _FINALS_GIVEN
        arguments = before, values, (terminated, truncated), info, packer.pack_next
        if stepped is self._all and is_cut is False and phase is self._all_playing:
            tick = self._tick(*arguments)
            if info is not _FINALS_GIVEN or not tick.events:
                return tick
        else:
            tick = self._tick(*arguments, moved, stepped, is_cut)
            self.cuts += np.count_nonzero(is_cut)
        if mask is not None:
            phase = np.where(~moved & (phase == RESETTING), MAY_RESET, phase)
        after_an_end = WAS_RESET if info is _FINALS_GIVEN else None
        return tick._replace(phase=self._after(tick, phase, moved, ENDED, after_an_end))

    def _without_resets(
        self, phase: Any, moved: Flags, differs: Flags | None, reward: Nest
    ) -> Flags:
        """Which environments took a real step, not an autoreset. Raises if the mode is violated."""
        same = moved if differs is None else moved & ~differs
        if self._mode == "same_step" and not self._has_seen_finals:
            self._has_seen_finals = bool(np.any(moved & ~same & (phase == WAS_RESET)))
            refuse(same & (phase == WAS_RESET) & (not self._has_seen_finals), _NOT_FINAL)
        if self._mode != "next_step":
            return moved
        if differs is not None:
            refuse(moved & differs & (phase == RESETTING), _ONLY_RESETS.format("it is another"))
        resets = same & (phase <= RESETTING)
        rewards: list[Any] = []
        self._rewards(reward, rewards)
        for array in rewards:
            if array.shape[:1] == resets.shape and np.count_nonzero(array[resets]):
                is_earned = (np.nan_to_num(array) != 0).reshape(len(resets), -1).any(axis=1)
                refuse(resets & is_earned, _ONLY_RESETS.format("the reward is not 0"))
        stepped: Flags = moved & ~resets
        return stepped

    def _tick(
        self,
        before: Any,
        values: tuple[Any, ...],
        flags: tuple[Any, Any],
        info: Any,
        pack_observation: checking.Store,
        moved: Flags | None = None,
        stepped: Any = True,
        is_cut: Flags | bool = False,
    ) -> Tick:
        """`moved` flags the environments that stepped or were reset. None means all stepped."""
        packer, newest = self.packer, self.ticks[-1]
        observation, action, reward, discount, extras = values
        _, pack_action, pack_reward, pack_discount, pack_extras = packer.pack
        terminated = packer.flags(flags[0], "terminated")
        truncated = packer.flags(flags[1], "truncated")
        has_terminated = terminated.tobytes() != self._no_flags
        step = [*before]
        packer.ignore(stepped is not True and ~stepped)
        pack_action(action, step)
        pack_reward(reward, step)
        if discount is None:
            step += packer.discounts(terminated) if has_terminated else packer.alive
        else:
            pack_discount(discount, step)
        pack_extras(extras, step)
        packer.ignore(moved is not None and ~moved)
        outcome: Any = []
        pack_observation(observation, outcome)
        current, events, phase, count = outcome, None, self._all_playing, self.num_envs
        if moved is not None:
            current = (
                outcome if moved is self._all else packer.merged(moved, outcome, newest.observation)
            )
            events, count = Events(stepped, False, is_cut), int(np.count_nonzero(stepped))
        if has_terminated or truncated.tobytes() != self._no_flags:
            ends = terminated | truncated if stepped is True else (terminated | truncated) & stepped
            outcome = self._with_finals(outcome, ends, info)
            events = Events(stepped, ends, is_cut)
            phase = self._with(phase, ends, PHASE_AFTER_AN_END[self._mode])
        if packer.stacks:
            packer.require_shifted(before, outcome, stepped)
        if events and stepped is not True:  # the caller may use its mask again
            events = events._replace(stepped=events.stepped.copy())
        return make_tick((step, outcome, events, current, phase, newest.steps + count))

    def _with_finals(self, outcome: Packed, ends: Flags, info: Any) -> Packed:
        if self._mode != "same_step":
            if info and (finals := info.get("final_obs")) is not None:
                has_final = ends & [each is not None for each in finals]
                final = self.packer.with_final_observations(outcome, has_final, info)
                if any(np.any(a != b) for a, b in zip(final, outcome, strict=True)):
                    refuse(
                        has_final,
                        f"`info` has 'final_obs', so autoreset_mode is not {self._mode!r}",
                    )
        elif info is not _FINALS_GIVEN and ends.any():
            return self.packer.with_final_observations(outcome, ends, info)
        return outcome

    def _after(
        self, tick: Tick, phase: Any, moved: Flags, after_reset: int, after_end: int | None
    ) -> Any:
        """Each environment's phase after a tick in which some were masked, reset or ended."""
        assert tick.events
        stepped, ends, _ = tick.events
        after = tick.phase.copy()
        if stepped is not True:
            np.copyto(after, after_reset, where=~stepped)
        if moved is not self._all:
            np.copyto(after, phase, where=~moved, casting="unsafe")
        if after_end is not None:
            np.copyto(after, after_end, where=ends)
        return after if after.tobytes() != self._no_flags else self._all_playing

    def _with(self, phase: Any, chosen: Flags, value: int) -> Any:
        after = phase.copy()
        np.copyto(after, value, where=chosen)
        return after if after.tobytes() != self._no_flags else self._all_playing


def _append(reward: Any, rewards: list[Any]) -> None:
    rewards.append(as_array(reward, "reward"))
