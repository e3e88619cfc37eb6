"""Makes the environment that `--env NAME` names."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import operator
import os
import sys
from typing import Any, NoReturn

import dm_env

from replaysvc.errors import SpecError
from replaysvc.gym.timesteps import DmEnvironment, DmParallelEnvironment

_IS_VECTOR = "this is a vector environment: name a factory for one of its members"


def load_environment(name: str, seed: int | None = None) -> dm_env.Environment:
    """Makes an environment from a Gymnasium id or from `module:factory`.

    A factory returns an environment of dm_env, Gymnasium, TF-Agents or PettingZoo's parallel API.
    `seed` goes to a factory that has a parameter of that name, and to the first reset where that
    takes one. Modules are also looked for in the current folder. Every failure is a `SpecError`.
    """
    try:
        return _as_dm_env(_make(name, seed), seed)
    except SpecError as error:
        raise SpecError(f"environment {name!r}: {error}") from None
    except Exception as error:  # The user's code may raise anything.
        raise SpecError(f"environment {name!r}: {type(error).__name__}: {error}") from error


def import_named(module: str, path: str = "") -> Any:
    """A module, which may be in the current folder, or what a dotted path names in it."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    found = importlib.import_module(module)
    return operator.attrgetter(path)(found) if path else found


def _make(name: str, seed: int | None) -> Any:
    module_name, _, path = name.rpartition(":")
    if not module_name:
        return _make_registered(name)
    if not path.replace(".", "_").isidentifier():  # Gymnasium's own `module:Id-v0`
        import_named(module_name)
        return _make_registered(path)
    factory = import_named(module_name, path)
    if not callable(factory):
        raise SpecError(f"{path} is a {type(factory).__name__}: name a function or a class")
    if seed is not None and "seed" in inspect.signature(factory).parameters:
        return factory(seed=seed)
    return factory()


def _make_registered(name: str) -> Any:
    try:
        import gymnasium
    except ImportError:
        raise SpecError(
            "a Gymnasium id needs `pip install gymnasium`; name others as module:factory"
        ) from None
    for package in ("ale_py", "mo_gymnasium", "minigrid"):  # an import registers its ids
        if name not in gymnasium.registry:
            with contextlib.suppress(ImportError):
                importlib.import_module(package)
    # Gymnasium's checker would only warn of what `replaysvc check` reports.
    return gymnasium.make(name, disable_env_checker=True)


def _as_dm_env(env: Any, seed: int | None) -> Any:
    if hasattr(env, "observation_spec"):
        if getattr(env, "batched", False) is True:  # TF-Agents
            _refuse(env, _IS_VECTOR)
        return env
    if hasattr(env, "single_observation_space"):
        _refuse(env, _IS_VECTOR)
    if not hasattr(env, "observation_space"):
        raise SpecError(f"expected a dm_env or Gymnasium environment, got a {type(env).__name__}")
    if not callable(env.observation_space):
        return DmEnvironment(env, seed)
    # PettingZoo has a space for each agent.
    if hasattr(env, "agent_iter"):
        _refuse(env, "its agents take turns: name PettingZoo's `parallel_env` in place of `env`")
    return DmParallelEnvironment(env, seed)


def _refuse(env: Any, reason: str) -> NoReturn:
    env.close()
    raise SpecError(reason)
