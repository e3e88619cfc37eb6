"""Records a Gymnasium environment into replay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from replaysvc.errors import SpecError
from replaysvc.specs.spaces import autoreset_mode_of

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.vector import AutoresetMode, VectorEnv
    from typing_extensions import Unpack

    from replaysvc.adders.options import AdderOptions
    from replaysvc.adders.priorities import Priority
    from replaysvc.client import Client
    from replaysvc.gym.wrappers import Action, Observation, Recorder, VectorRecorder


@overload
def record(
    env: Env[Observation, Action],
    replay: Client,
    table: str | Sequence[str],
    *,
    priority: Priority | Mapping[str, Priority] = None,
    **options: Unpack[AdderOptions],
) -> Recorder[Observation, Action]: ...


@overload
def record(  # type: ignore[overload-cannot-match]  # Our mypy reads Gymnasium's types as Any.
    env: VectorEnv,
    replay: Client,
    table: str | Sequence[str],
    *,
    priority: Priority | Mapping[str, Priority] = None,
    **options: Unpack[AdderOptions],
) -> VectorRecorder: ...


def record(
    env: Env[Any, Any] | VectorEnv,
    replay: Client,
    table: str | Sequence[str],
    *,
    priority: Priority | Mapping[str, Priority] = None,
    **options: Unpack[AdderOptions],
) -> Recorder[Any, Any] | VectorRecorder:
    """Wraps an environment, so that every step is added to `table`.

    Args:
        env: A single or a vector environment of Gymnasium 1.1 or later.
        replay: The client to write through.
        table: A name, or several whose tables share an environment.
        priority: Of new items, as for `Client.adder`.
        options: See `AdderOptions`.

    Returns:
        A wrapper with three additions: `set_extras(extras)`, for the next step; `adder`; and a
        `close()` that also flushes and closes that adder.

    Raises:
        SpecError: For an unknown option, or an environment that cannot be recorded correctly.
    """
    import gymnasium

    if not hasattr(gymnasium.vector, "VectorWrapper"):
        raise SpecError(f"record needs Gymnasium 1.1 or later, not {gymnasium.__version__}")
    from replaysvc.gym.wrappers import Recorder, VectorRecorder, require_recordable

    if isinstance(env, gymnasium.vector.VectorEnv):
        mode = autoreset_mode(env)
        require_recordable(env, mode)
        adder = replay.vector_adder(
            table, env.num_envs, autoreset_mode=mode, priority=priority, **options
        )
        return VectorRecorder(env, adder)
    if isinstance(env, gymnasium.Env):
        return Recorder(env, replay.adder(table, priority=priority, **options))
    raise SpecError(f"expected a Gymnasium environment, got a {type(env).__name__}")


def autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    """How a vector environment resets its members, to pass to `Client.vector_adder`.

    Args:
        envs: A vector environment, with or without wrappers.

    Raises:
        SpecError: If the environment does not say.
    """
    return autoreset_mode_of(envs)
