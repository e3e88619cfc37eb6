"""Records a Gymnasium environment into replay."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from replaysvc.buffer.buffer import Buffer
from replaysvc.errors import SpecError
from replaysvc.specs.arguments import require_known
from replaysvc.specs.spaces import autoreset_mode_of

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.vector import AutoresetMode, VectorEnv
    from typing_extensions import Unpack

    from replaysvc.adders.options import AdderOptions
    from replaysvc.adders.staging.priorities import Priority
    from replaysvc.client import Client
    from replaysvc.gym.wrappers import Action, Observation, Recorder, VectorRecorder


@overload
def record(
    env: Env[Observation, Action],
    replay: Client | Buffer,
    table: str | Sequence[str] | None = None,
    *,
    priority: Priority | Mapping[str, Priority] = None,
    **options: Unpack[AdderOptions],
) -> Recorder[Observation, Action]: ...


@overload
def record(  # type: ignore[overload-cannot-match]  # Our mypy reads Gymnasium's types as Any.
    env: VectorEnv,
    replay: Client | Buffer,
    table: str | Sequence[str] | None = None,
    *,
    priority: Priority | Mapping[str, Priority] = None,
    **options: Unpack[AdderOptions],
) -> VectorRecorder: ...


def record(
    env: Env[Any, Any] | VectorEnv,
    replay: Client | Buffer,
    table: str | Sequence[str] | None = None,
    *,
    priority: Priority | Mapping[str, Priority] = None,
    **options: Unpack[AdderOptions],
) -> Recorder[Any, Any] | VectorRecorder:
    """Wraps an environment, so that every step is added to a buffer or a table.

    Args:
        env: A single or a vector environment of Gymnasium 1.1 or later.
        replay: A `Buffer`, or the client to write through.
        table: For a client: a name, or several whose tables share an environment.
        priority: For a client: that of new items, as for `Client.adder`.
        options: See `AdderOptions`. A buffer takes only `strict`.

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

    single, vector = _adder_makers(replay, table, priority, options)
    if isinstance(env, gymnasium.vector.VectorEnv):
        mode = autoreset_mode(env)
        require_recordable(env, mode)
        return VectorRecorder(env, vector(env.num_envs, autoreset_mode=mode, **options))
    if isinstance(env, gymnasium.Env):
        return Recorder(env, single(**options))
    raise SpecError(f"expected a Gymnasium environment, got a {type(env).__name__}")


def _adder_makers(replay: Any, table: Any, priority: Any, options: AdderOptions) -> list[Any]:
    """`adder` and `vector_adder`, with the arguments that only a client's take filled in."""
    makers = [replay.adder, replay.vector_adder]
    if not isinstance(replay, Buffer):
        if table is None:
            raise SpecError("record needs a table's name after a client, or a Buffer in its place")
        return [functools.partial(make, table, priority=priority) for make in makers]
    if table is not None or priority is not None:
        raise SpecError("a buffer takes no table or priority: call record(env, buffer)")
    require_known(options, ["strict"])
    return makers


def autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    """How a vector environment resets its members, to pass to `Client.vector_adder`.

    Args:
        envs: A vector environment, with or without wrappers.

    Raises:
        SpecError: If the environment does not say.
    """
    return autoreset_mode_of(envs)
