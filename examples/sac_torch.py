"""Soft actor-critic in PyTorch. Stop it at any time: with the same --folder, it goes on."""

import argparse
import copy
import signal
import threading
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import replaysvc
from replaysvc import views

DISCOUNT, LEARNING_RATE, TARGET_RATE = 0.98, 1e-3, 0.01
BATCH_SIZE, WIDTH = 128, 64
RANDOM_STEPS = SAVE_EVERY = 1000


def mlp(inputs, outputs):
    hidden = [nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def q_values(critics, observation, action):
    inputs = torch.cat([observation, action], -1)
    return torch.stack([critic(inputs)[:, 0] for critic in critics])


class Agent(nn.Module):
    def __init__(self, observation_size, action_size):
        super().__init__()
        self.actor = mlp(observation_size, 2 * action_size)
        self.critics = nn.ModuleList(mlp(observation_size + action_size, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.zeros(()))
        self.target_entropy = -action_size

    def policy(self, observation):
        """An action from -1 to 1, and its log-probability."""
        mean, log_std = self.actor(observation).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        sample = normal.rsample()
        action = sample.tanh()
        return action, (normal.log_prob(sample) - torch.log(1 - action**2 + 1e-6)).sum(-1)

    def learn(self, batch, optimizer):
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            action, log_prob = self.policy(batch.next_observation)
            value = q_values(self.targets, batch.next_observation, action).amin(0)
            returns = batch.reward + DISCOUNT * batch.discount * (value - temperature * log_prob)
        errors = q_values(self.critics, batch.observation, batch.action) - returns

        action, log_prob = self.policy(batch.observation)
        value = q_values(self.critics, batch.observation, action).amin(0)
        actor_loss = (temperature * log_prob - value).mean()
        temperature_loss = -self.log_temperature * (log_prob.detach().mean() + self.target_entropy)

        optimizer.zero_grad()
        actor_loss.backward(inputs=list(self.actor.parameters()))  # it must not train the critics
        (errors.square().mean() + temperature_loss).backward()
        optimizer.step()
        for target, source in zip(
            self.targets.parameters(), self.critics.parameters(), strict=True
        ):
            target.lerp_(source.detach(), TARGET_RATE)


def save(path, **state):
    """Replaces the file in one step, so that a crash leaves the last one whole."""
    torch.save(state, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def train(steps, seed, env_id="Pendulum-v1", folder=Path("runs/sac"), should_stop=lambda: False):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    env = gymnasium.wrappers.RescaleAction(gymnasium.make(env_id), np.float32(-1), np.float32(1))
    env = gymnasium.wrappers.DtypeObservation(env, np.float32)
    env = gymnasium.wrappers.RecordEpisodeStatistics(env, buffer_length=20)
    agent = Agent(*env.observation_space.shape, *env.action_space.shape)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE, fused=True)
    if (path := folder / "agent.pt").exists():
        saved = torch.load(path)
        agent.load_state_dict(saved["agent"])
        optimizer.load_state_dict(saved["optimizer"])
        buffer, step = replaysvc.Buffer.load(folder / "replay"), saved["step"]
        print(f"resuming at step {step}, with {len(buffer)} steps stored")
    else:
        buffer, step = replaysvc.Buffer(1_000_000, seed=seed), 0

    samples = iter(buffer.torch_dataset(BATCH_SIZE, view=views.NStep(3, DISCOUNT)))
    env.action_space.seed(seed + step)
    observation, _ = env.reset(seed=seed + step)
    while step < steps:
        if step < RANDOM_STEPS:
            action = env.action_space.sample()
        else:
            agent.learn(next(samples).data, optimizer)
            with torch.no_grad():
                action = agent.policy(torch.as_tensor(observation))[0].numpy()
        next_observation, reward, terminated, truncated, _ = env.step(action)
        buffer.add(observation, action, reward, next_observation, terminated, truncated)
        observation = env.reset()[0] if terminated or truncated else next_observation
        step += 1
        if should_stop():
            steps = step
        if step % SAVE_EVERY == 0 or step == steps:
            buffer.save(folder / "replay")  # it writes only the new steps
            save(path, agent=agent.state_dict(), optimizer=optimizer.state_dict(), step=step)
            print(f"step {step}: mean return {np.mean(env.return_queue or np.nan):.1f}", flush=True)
    return agent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env-id", default="Pendulum-v1")
    parser.add_argument("--folder", type=Path, default="runs/sac", help="keeps replay and networks")
    parser.add_argument("--steps", type=int, default=10_000, help="in all, earlier runs included")
    parser.add_argument("--seed", type=int, default=0)
    # Ctrl-C and kill let the step finish, so that no half-made update is saved.
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    train(**vars(parser.parse_args()), should_stop=stop.is_set)
