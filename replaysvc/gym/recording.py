"""Records a Gymnasium environment into replay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from replaysvc.errors import SpecError


def record(env: Any, replay: Any, table: str | Sequence[str], **adder_options: Any) -> Any:
    """Wraps a single or a vector environment, so that every step is added to `table`.

    The wrapper has three additions: `set_extras(extras)`, for the next step; `adder`, made with
    `adder_options`; and a `close()` that also flushes and closes that adder.
    """
    import gymnasium

    if not hasattr(gymnasium.vector, "VectorWrapper"):
        raise SpecError(f"record needs Gymnasium 1.1 or later, not {gymnasium.__version__}")
    from replaysvc.gym.wrappers import Recorder, VectorRecorder, require_recordable

    if isinstance(env, gymnasium.vector.VectorEnv):
        mode = autoreset_mode(env)
        require_recordable(env, mode)
        adder = replay.vector_adder(table, env.num_envs, autoreset_mode=mode, **adder_options)
        return VectorRecorder(env, adder)
    if isinstance(env, gymnasium.Env):
        return Recorder(env, replay.adder(table, **adder_options))
    raise SpecError(f"expected a Gymnasium environment, got a {type(env).__name__}")


def autoreset_mode(envs: Any) -> Any:
    """A vector environment's `AutoresetMode`.

    In Gymnasium 1.1 to 1.3, instances share their metadata, which then names the mode of whichever
    was made last. So it counts only where the environment has no attribute for its mode.
    """
    mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
    if mode is None:
        raise SpecError(
            f"{type(envs.unwrapped).__name__} does not say how it resets: use Gymnasium 1.1 or "
            "later, or set its metadata['autoreset_mode']"
        )
    return mode
