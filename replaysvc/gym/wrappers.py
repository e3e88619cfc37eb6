"""The wrappers that `record` returns. Importing this file imports Gymnasium."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, SupportsFloat, TypeVar

import dm_env
import gymnasium
import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import SpecError
from replaysvc.gym.copies import copied
from replaysvc.gym.native import NativeSteps
from replaysvc.gym.pending import cancel_autoresets
from replaysvc.gym.timesteps import timestep_from
from replaysvc.specs.arrays import as_array
from replaysvc.specs.nests import Nest

if TYPE_CHECKING:
    from replaysvc.adders import Adder, VectorAdder

Observation = TypeVar("Observation")
Action = TypeVar("Action")
_Adder = TypeVar("_Adder", "Adder", "VectorAdder")

_RESET_FIRST = "call reset() first: no episode has started, or the last step was not recorded"
# Gymnasium's wrappers that take several steps for one. By name, since not every version has all.
_REPEATING_WRAPPERS = ("AtariPreprocessing", "MaxAndSkipObservation", "RepeatAction")


class _Recording(Generic[_Adder]):
    """What recording one environment and recording many have in common."""

    env: Any
    adder: _Adder
    """The adder that the steps go to, for `flush()` and `stats()`."""

    def __init__(self, adder: _Adder) -> None:
        self.adder = adder
        self._extras: Nest = ()
        # Whether the adder has the observation that the environment is at. It is false during
        # every call, so that after an error no transition can span the step that was missed.
        self._is_following = False

    def set_extras(self, extras: Nest) -> None:
        """Stores a copy of `extras` with the next step, and only that one.

        Args:
            extras: What the table declares as `extras`, such as a log-probability. For a vector
                environment, each array starts with a dimension of `num_envs`.
        """
        self._extras = copied(extras, "extras")

    def close(self, **kwargs: object) -> None:
        """Flushes and closes the adder, then passes `kwargs` to the environment's `close`."""
        try:
            self.adder.close()
        finally:
            self.env.close(**kwargs)

    def _begin_step(self, action: Nest) -> tuple[Nest, Nest]:
        """The action and extras to store. The environment may change its action in place."""
        action = copied(action, "action")
        extras, self._extras, self._is_following = self._extras, (), False
        return action, extras


class Recorder(
    _Recording["Adder"],
    gymnasium.Wrapper[Observation, Action, Observation, Action],  # type: ignore[misc]
    Generic[Observation, Action],
):
    """An environment that adds each of its steps to replay. `record` makes one."""

    def __init__(self, env: gymnasium.Env[Observation, Action], adder: Adder) -> None:
        gymnasium.Wrapper.__init__(self, env)
        _Recording.__init__(self, adder)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Resets the environment, and gives up any episode in progress."""
        self._is_following = False
        self.adder.reset()
        observation, info = self.env.reset(seed=seed, options=options)
        self._begin_episode(observation)
        return observation, info

    def step(self, action: Action) -> tuple[Observation, SupportsFloat, bool, bool, dict[str, Any]]:
        """Steps the environment, and adds the step unless it only reset, under `Autoreset`."""
        only_resets = not self._is_following
        if only_resets:
            _require_autoreset_is_due(self.env)
        stored_action, extras = self._begin_step(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        timestep = timestep_from(observation, reward, terminated, truncated)
        if not only_resets:
            self.adder.add(stored_action, timestep, extras)
            self._is_following = not timestep.last()
        elif not timestep.last():  # A time limit around `Autoreset` ends even the step that resets.
            self.adder.reset()
            self._begin_episode(observation)
        return observation, reward, terminated, truncated, info

    def _begin_episode(self, observation: Observation) -> None:
        self.adder.add_first(dm_env.restart(observation))
        self._is_following = True


def _require_autoreset_is_due(env: gymnasium.Env[Any, Any]) -> None:
    """Raises unless the next step will reset the environment, and do nothing more."""
    repeating = None
    for wrapper in _wrappers(env):
        if isinstance(wrapper, gymnasium.wrappers.Autoreset) and wrapper.autoreset:
            if repeating:
                raise SpecError(
                    f"{repeating} would reset and play in one step: put Autoreset outside it, or "
                    "call reset()"
                )
            return
        if type(wrapper).__name__ in _REPEATING_WRAPPERS:
            repeating = type(wrapper).__name__
    raise SpecError(_RESET_FIRST)


class VectorRecorder(_Recording["VectorAdder"], gymnasium.vector.VectorWrapper):  # type: ignore[misc]
    """A vector environment that adds each step of each member to replay. `record` makes one."""

    def __init__(self, env: gymnasium.vector.VectorEnv, adder: VectorAdder) -> None:
        gymnasium.vector.VectorWrapper.__init__(self, env)
        _Recording.__init__(self, adder)
        standard = gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv
        is_standard = isinstance(env.unwrapped, standard)
        self._native = None if is_standard else NativeSteps(adder, env.num_envs)
        self._has_ended = np.zeros(env.num_envs, bool)  # in the last step

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets every member, or those of `options["reset_mask"]`, and gives up their episodes."""
        mask = self._reset_mask(options or {})
        others_are_followed, self._is_following = self._is_following or bool(mask.all()), False
        due, self._has_ended = self._has_ended & mask, self._has_ended & ~mask
        cancel_autoresets(self.env.unwrapped, due)
        # A copy, since Gymnasium takes the mask out of the options that it is given.
        observations, info = self.env.reset(seed=seed, options=options and dict(options))
        if self._native:
            self._native.check_reset(observations, _by_key(info), mask)
        self.adder.reset(mask)
        self.adder.add_first(observations, mask)
        self._is_following = others_are_followed
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Steps every member, and adds the steps that did more than reset."""
        if not self._is_following:
            raise SpecError(_RESET_FIRST)
        stored_actions, extras = self._begin_step(actions)
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self._has_ended = np.logical_or(
            as_array(terminated, "terminated"), as_array(truncated, "truncated")
        )
        outcome = observations, rewards, terminated, truncated, _by_key(info)
        (self._native or self.adder).add(stored_actions, *outcome, extras=extras)
        self._is_following = True
        return observations, rewards, terminated, truncated, info

    def _reset_mask(self, options: Mapping[str, Any]) -> NDArray[np.bool_]:
        if options.get("reset_mask") is None:
            return np.ones(self.num_envs, bool)
        mask = as_array(options["reset_mask"], "reset_mask")
        if mask.shape != (self.num_envs,):
            raise SpecError(f"reset_mask has shape {mask.shape}, expected ({self.num_envs},)")
        return mask.astype(bool)  # a copy, as the mask may be an array that `reset` clears


def require_recordable(envs: gymnasium.vector.VectorEnv, mode: object) -> None:
    """Raises for a vector environment whose steps cannot be stored correctly."""
    inner = envs.unwrapped
    # ALE's can return whichever members are ready first.
    if hasattr(inner, "recv") and getattr(inner, "batch_size", envs.num_envs) != envs.num_envs:
        raise SpecError("record needs every member in every step: make it without batch_size")
    if getattr(mode, "name", None) != "SAME_STEP":
        return
    # Gymnasium refuses this too, but 1.1 to 1.3 can miss it, as instances share their metadata.
    for wrapper in _wrappers(envs):
        if isinstance(wrapper, gymnasium.vector.VectorObservationWrapper):
            raise SpecError(
                f"under SAME_STEP, {type(wrapper).__name__} would leave final observations as they "
                "were: wrap each member instead, or use NEXT_STEP"
            )


def _wrappers(env: Any) -> Iterator[Any]:
    """The environment's wrappers, from the outside in."""
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        yield env
        env = env.env


def _by_key(info: Mapping[str, Any] | list[dict[str, Any]] | None) -> Mapping[str, Any]:
    """Undoes `DictInfoToList`."""
    if not isinstance(info, list):
        return info or {}
    return {key: [member.get(key) for member in info] for key in set().union(*info)}
