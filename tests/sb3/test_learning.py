"""Stable-Baselines3's algorithms learn from our buffer."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.sb3.test_buffer import ReplayBuffer, sb3, vec_env

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`n_steps=")]


class Recall(gymnasium.Env):
    """The second action earns 10 if its sign is that of the first observation's cue."""

    observation_space = spaces.Dict(cue=spaces.Box(0, 99, (1,)), time=spaces.Box(0, 2, (1,)))

    def __init__(self, is_discrete):
        self.action_space = spaces.Discrete(2) if is_discrete else spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._time = self.np_random.integers(2), 0
        return {"cue": np.float32([50 + 40 * self._cue]), "time": np.float32([0])}, {}

    def step(self, action):
        self._time += 1
        is_last = self._time == 2
        reward = 10.0 * (is_last and (np.sum(action) > 0) == self._cue)
        return (
            {"cue": np.float32([0]), "time": np.float32([self._time])},
            reward,
            is_last,
            False,
            {},
        )


@pytest.mark.parametrize("kind", [sb3.SAC, sb3.TD3, sb3.DQN])
def test_with_dicts_stacks_normalization_returns_and_several_environments(kind):
    import torch
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.noise import NormalActionNoise

    torch.set_num_threads(1)
    env = vec_env.DummyVecEnv([lambda: Recall(kind is sb3.DQN)] * 2)
    env = vec_env.VecNormalize(vec_env.VecFrameStack(vec_env.VecMonitor(env), 2))
    options = {"learning_rate": 1e-3, "batch_size": 64, "policy_kwargs": {"net_arch": [64]}}
    options |= {"learning_starts": 300, "n_steps": 2, "train_freq": 1, "seed": 0}
    if kind is sb3.TD3:  # it explores by nothing else
        options["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, 0.5))
    model = kind("MultiInputPolicy", env, replay_buffer_class=ReplayBuffer, **options).learn(1400)
    mean, _ = evaluate_policy(model, env, 40)
    assert mean > 9  # chance gives 5
