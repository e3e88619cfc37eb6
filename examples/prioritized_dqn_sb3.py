"""Stable-Baselines3's DQN on CartPole, with prioritized replay and 3-step returns."""

import argparse

import numpy as np
import torch
from stable_baselines3 import DQN

from replaysvc.datasets import importance_weights
from replaysvc.sb3 import ReplayBuffer


class PrioritizedDQN(DQN):
    """Weighs each loss, and makes each error its step's priority."""

    def train(self, gradient_steps, batch_size=100):
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        beta = 1 - 0.6 * self._current_progress_remaining  # from 0.4 to 1
        for _ in range(gradient_steps):
            info, batch = self.replay_buffer.sample_with_info(batch_size, self._vec_normalize_env)
            discounts = self.gamma if batch.discounts is None else batch.discounts
            with torch.no_grad():
                value = self.q_net_target(batch.next_observations).amax(1, keepdim=True)
                returns = (batch.rewards + (1 - batch.dones) * discounts * value)[:, 0]
            taken = self.q_net(batch.observations).gather(1, batch.actions.long())[:, 0]
            losses = torch.nn.functional.huber_loss(taken, returns, reduction="none")
            weights = torch.as_tensor(importance_weights(info, beta), device=self.device)
            self.policy.optimizer.zero_grad()
            (weights * losses).mean().backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()
            self.replay_buffer.buffer.update_priorities(info.key, (returns - taken).abs() + 1e-3)
        self._n_updates += gradient_steps


def train(steps, seed):
    torch.set_num_threads(1)
    model = PrioritizedDQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"priority_exponent": 0.6, "n_steps": 3},
        learning_rate=1e-3,
        learning_starts=1000,
        batch_size=128,
        train_freq=2,
        target_update_interval=200,
        policy_kwargs={"net_arch": [128, 128]},
        stats_window_size=20,
        seed=seed,
    )
    model.learn(steps)
    returns = [episode["r"] for episode in model.ep_info_buffer]
    print(f"step {steps}: mean return {np.mean(returns or np.nan):.1f}")
    return model.policy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16_000, help="of the environment")
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
