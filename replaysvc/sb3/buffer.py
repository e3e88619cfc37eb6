"""`Buffer` behind the interface of Stable-Baselines3's `ReplayBuffer`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from replaysvc.buffer.buffer import Buffer
from replaysvc.errors import ReplayError, SpecError
from replaysvc.sb3 import fields
from replaysvc.sb3.fields import by_key, fitted, from_keys
from replaysvc.sb3.model import calling_model, image_stacks, returns_of
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import SampleInfo, Transition
from replaysvc.trajectories.returns import n_step_returns
from replaysvc.views import NStep, View, Window

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecNormalize

    from replaysvc.client import Client

_PICKLE_VERSION = 1
# SB3 goes on from an old observation if, say, a callback stopped the last `learn`.
_SKIPPED = (
    "a step was left out, as its next_obs is not its obs plus one frame: the environment has "
    "moved on since obs"
)


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """A `replay_buffer_class`. It allocates and connects at first use, so inference does neither.

    The arguments up to `handle_timeout_termination` are SB3's. `optimize_memory_usage` changes
    nothing, since observations are always stored once.

    Args:
        n_steps: The steps in each return. By default the model's, as is `gamma`.
        address: A server's address, or its client. Its step table `table` then holds the steps.
        frame_stack_axis: As for `Buffer`, as are the rest. By default, images from a
            `VecFrameStack` are stored as frames.
        seed: By default one from NumPy's global generator, which the model's seed sets.
        compress: By default, true if there are images.
    """

    buffer_size: int
    n_envs: int
    pos: int

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int | None = None,
        gamma: float | None = None,
        address: str | Sequence[str] | Client | None = None,
        table: str = "steps",
        frame_stack_axis: int | Mapping[str, int] | None = None,
        priority_exponent: float | None = None,
        seed: int | None = None,
        compress: bool | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        # The parent's own constructor would allocate SB3's arrays.
        rows = max(buffer_size // n_envs, 1)
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        if compress is None and any(map(is_image_space, by_key(observation_space).values())):
            compress = True
        self._options: dict[str, Any] = {"seed": seed, "compress": compress, "path": path}
        if address is None:
            self._options["frame_stack_axis"] = frame_stack_axis
            self._options["priority_exponent"] = priority_exponent
        elif frame_stack_axis is not None or priority_exponent is not None:
            raise SpecError("with an address, declare frame stacks and priorities in the table")
        self._address, self._table = address, table
        self._buffer: Any = None
        self._follow(model := calling_model(), n_steps, gamma)
        self._stacks = image_stacks(model) if frame_stack_axis is None else {}
        # SB3 scales actions to [-1, 1]. A table has them as the environment and other actors do.
        self._action_scale = None
        if address is not None and model and isinstance(action_space, spaces.Box):
            low, high = action_space.low, action_space.high
            self._action_scale = (high - low) / 2, (high + low) / 2
        self._skipped_last = False

    @property
    def buffer(self) -> Buffer:
        """The `Buffer` that holds the steps."""
        if self._buffer is None:
            seed = self._options["seed"]
            options = self._options | {
                "max_size": self.buffer_size * self.n_envs,
                "num_envs": self.n_envs if self.n_envs > 1 else None,
                "autoreset_mode": "disabled",
                "seed": np.random.randint(2**31 - 1) if seed is None else seed,
            }
            self._hold(self._local(options) if self._address is None else self._remote(options))
        buffer: Buffer = self._buffer
        return buffer

    def size(self) -> int:
        """The number of stored steps for each environment, as SB3 counts."""
        return -(-len(self.buffer) // self.n_envs)

    def reset(self) -> None:
        """Empties the buffer."""
        if self._address is not None:
            raise SpecError(f"others may need table {self._table!r}: empty it with Client.clear")
        super().reset()
        self._buffer = None

    def add(
        self,
        obs: Nest,
        next_obs: Nest,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        infos: Sequence[Mapping[str, Any]],
    ) -> None:
        """Records one step of each environment."""
        buffer, shape = self.buffer, self.action_space.shape
        ended: Any = np.asarray(done, bool).ravel()
        timed_out: Any = [False] * len(ended)
        if self.handle_timeout_termination:
            timed_out = [info.get("TimeLimit.truncated", False) for info in infos]
        if len(ended) == 1:  # a buffer takes one environment fastest with no leading axis
            ended, timed_out = ended[0], np.bool_(timed_out[0])
        rows, flags = ended.shape, (ended > timed_out, timed_out)
        before, after = self._stored(obs, rows), self._stored(next_obs, rows)
        action, reward = fitted(action, rows, shape, shape), fitted(reward, rows, (), ())
        if self._action_scale:
            action = action * self._action_scale[0] + self._action_scale[1]
        try:
            buffer.add(from_keys(before), action, reward, from_keys(after), *flags)
        except SpecError:
            if self._mend_final_stacks(before, after, ended):
                buffer.add(from_keys(before), action, reward, from_keys(after), *flags)
            elif self._skipped_last:
                raise
            else:
                self._skipped_last = True
                warnings.warn(_SKIPPED, stacklevel=2)
                return
        self._skipped_last, self.pos = False, (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0

    def sample(
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Samples as SB3 does, except that `discounts` is 0 where `dones` is 1."""
        return self.sample_with_info(batch_size, env)[1]

    def sample_with_info(
        self, batch_size: int, env: VecNormalize | None = None
    ) -> tuple[SampleInfo, ReplayBufferSamples | DictReplayBufferSamples]:
        """`sample`, with the info for `importance_weights` and `buffer.update_priorities`."""
        view = self._view(env is not None and env.norm_reward)
        info, data = self.buffer.sample(batch_size, view=view)
        if isinstance(view, Window):
            info, data = info._replace(key=info.key[:, 0]), self._normalized_returns(data, env)
            reward = data.reward
        else:
            reward = self._normalize_reward(data.reward, env)
        action = data.action
        if self._action_scale:
            action = (action - self._action_scale[1]) / self._action_scale[0]

        def column(array: NDArray[Any], dtype: Any = np.float32) -> torch.Tensor:
            return self._tensor(array.astype(dtype, copy=False).reshape(batch_size, -1))

        is_dict = isinstance(self.obs_shape, dict)
        return info, (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            self._delivered(data.observation, env),
            column(action, self._maybe_cast_dtype(self.action_space.dtype)),
            self._delivered(data.next_observation, env),
            column(data.discount == 0),
            column(reward),
            column(self.gamma * data.discount) if self.n_steps > 1 else None,
        )

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "_fields"}
        if self._address is not None and self._buffer is not None:  # the server keeps the steps
            self._buffer.flush()
            state["_buffer"] = None
        return {**state, "version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("version")) > _PICKLE_VERSION:
            raise ReplayError(f"the buffer was pickled in format {version}: upgrade replaysvc")
        self.__dict__.update(state)
        if self._buffer is not None:
            self._hold(self._buffer)
        if model := calling_model():
            self._follow(model, *map(model.replay_buffer_kwargs.get, ("n_steps", "gamma")))
            rows = max(self.buffer_size * self.n_envs // model.n_envs, 1)
            self.buffer_size, self.n_envs = rows, model.n_envs

    def _follow(self, model: Any, n_steps: int | None, gamma: float | None) -> None:
        returns = returns_of(model, n_steps, gamma)
        self.n_steps, self.gamma = returns.steps, returns.discount
        if model:  # or else a second `learn` would write into arrays that only SB3's buffer has
            model.optimize_memory_usage = False

    def _local(self, options: dict[str, Any]) -> Buffer:
        parts, action = by_key(self.observation_space), self.action_space
        leaves = {key: fields.leaf_for(x, self._stacks.get(key)) for key, x in parts.items()}
        environment = {
            "observation": from_keys(leaves),
            "action": Leaf(action.shape, np.dtype(self._maybe_cast_dtype(action.dtype))),
        }
        return Buffer(environment=environment, **options)

    def _remote(self, options: dict[str, Any]) -> Any:
        from replaysvc.client import Client, connect

        address = self._address
        assert address is not None
        replay: Any = address if isinstance(address, Client) else connect(address)
        buffer = replay.buffer(self._table, **options)
        row = buffer._row()
        for name, space in (("observation", self.observation_space), ("action", self.action_space)):
            theirs = nests.map_leaves(lambda leaf: list(leaf.shape), getattr(row, name))
            ours = from_keys({key: list(part.shape) for key, part in by_key(space).items()})
            if theirs != ours:
                buffer.close()
                raise SpecError(
                    f"{name} has shape {theirs} in table {self._table!r}, and {ours} in the model"
                )
        return buffer

    def _hold(self, buffer: Buffer) -> None:
        parts, leaves = by_key(self.observation_space), by_key(buffer._row().observation)
        self._fields = [(key, part.shape, leaves[key]) for key, part in parts.items()]
        self._buffer = buffer

    def _stored(self, observation: Nest, rows: fields.Shape) -> dict[Any, NDArray[Any]]:
        given = by_key(observation)
        return {
            key: fitted(given[key], rows, shape, leaf.shape)
            for key, shape, leaf in self._fields
            if key in given
        }

    def _mend_final_stacks(self, before: Any, after: Any, ended: NDArray[np.bool_]) -> bool:
        """Rebuilds final frame stacks from `before`. False if another stack does not follow.

        `VecNormalize` rounds a final observation, and after a termination CleanRL passes the next
        episode's first.
        """
        for key, _, leaf in self._fields:
            axis, shape = leaf.frame_stack_axis, (*ended.shape, *leaf.shape)
            if axis is not None and np.shape(before.get(key)) == np.shape(after.get(key)) == shape:
                stacks = fields.shifted(before[key], after[key], axis + ended.ndim)
                if stacks[~ended].tobytes() != after[key][~ended].tobytes():
                    return False
                after[key] = stacks
        return True

    def _view(self, normalizes_rewards: bool) -> View[Any] | None:
        """The view to sample. As in SB3, returns are shorter until an env has `n_steps` steps."""
        buffer: Any = self.buffer
        if self._address is not None and len(buffer) <= self.n_envs * self.n_steps:
            buffer.flush()
            buffer.sync()
        for steps in range(self.n_steps, 1, -1):
            view = Window(steps + 1) if normalizes_rewards else NStep(steps, self.gamma)
            if not 0 < len(buffer) <= self.n_envs * steps or buffer.can_sample(view=view):
                return view
        return None

    def _normalized_returns(self, rows: Any, env: VecNormalize) -> Transition:
        """Sums n-step returns from windows, as `VecNormalize` must clip each reward first."""
        is_step = (rows.extras["mask"] & ~rows.extras["is_last"])[:, :-1].T
        rewards = self._normalize_reward(rows.reward.T[:-1], env)
        reward, discount = n_step_returns(rewards, rows.discount.T, self.gamma, is_step)

        def at(index: Any) -> Nest:
            return nests.map_leaves(lambda x: x[np.arange(len(x)), index], rows.observation)

        return Transition(at(0), rows.action[:, 0].copy(), reward, discount, at(is_step.sum(0)))

    def _delivered(self, observation: Nest, env: VecNormalize | None) -> Any:
        shapes, parts = by_key(self.obs_shape), by_key(observation)
        parts = {key: array.reshape(len(array), *shapes[key]) for key, array in parts.items()}
        if env is not None:
            parts = by_key(env.normalize_obs(from_keys(parts)))
        return from_keys({key: self._tensor(array) for key, array in parts.items()})

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)
