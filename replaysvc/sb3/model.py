"""What a buffer needs to know of its model. SB3 tells a custom class none of it."""

from __future__ import annotations

import inspect
from typing import Any

from stable_baselines3.common import vec_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from replaysvc.errors import SpecError
from replaysvc.sb3.fields import Stacks, by_key
from replaysvc.views import NStep

# Wrappers known to keep frame stacks intact. Any other may change the observations.
_KEEP_STACKS = (
    vec_env.VecCheckNan,
    vec_env.VecMonitor,
    vec_env.VecNormalize,
    vec_env.VecTransposeImage,
    vec_env.VecVideoRecorder,
)


def calling_model() -> Any:
    """The model that is making or loading a buffer on this thread, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("_setup_model", "load_replay_buffer"):
            model = frame.f_locals.get("self")
            if isinstance(model, OffPolicyAlgorithm):
                return model
    return None


def returns_of(model: Any, n_steps: int | None, gamma: float | None) -> NStep:
    """The n-step view from the buffer's arguments, or else the model's, or else SB3's defaults."""
    own_steps, own_gamma = (model.n_steps, model.gamma) if model else (1, 0.99)
    if own_steps > 1 and n_steps not in (None, own_steps):
        raise SpecError(
            f"n_steps is {own_steps} on the model, and {n_steps} in replay_buffer_kwargs: give one"
        )
    return NStep(own_steps if n_steps is None else n_steps, own_gamma if gamma is None else gamma)


def image_stacks(model: Any) -> Stacks:
    """The images that a `VecFrameStack` makes."""
    env, transposed = model and model.env, set()
    while type(env) in _KEEP_STACKS:
        if type(env) is vec_env.VecTransposeImage and not env.skip:
            transposed = set(getattr(env, "image_space_keys", [None]))
        env = env.venv
    if type(env) is not vec_env.VecFrameStack:
        return {}
    stackers = by_key(getattr(env.stacked_obs, "sub_stacked_observations", env.stacked_obs))
    stacks = {}
    for key, space in by_key(model.observation_space).items():
        if is_image_space(space):
            axis = 0 if stackers[key].channels_first else 2
            stacks[key] = (axis + (key in transposed)) % 3, stackers[key].n_stack
    return stacks
