"""Double DQN on CartPole, with prioritized replay and 3-step returns, in PyTorch.

`act` and `learn` share only the buffer and the network, and `train` has them take turns.
"""

import argparse
import copy
import itertools

import gymnasium
import numpy as np
import torch
from torch import nn

import replaysvc
from replaysvc import views
from replaysvc.datasets import importance_weights

DISCOUNT, EPSILON = 0.99, 0.05
RANDOM_STEPS, STEPS_AN_UPDATE, TARGET_EVERY = 1000, 2, 100


def make_network():
    layers = [nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)]
    return nn.Sequential(*layers)


def act(env, buffer, network, seed):
    """Takes one step for each `next`."""
    random = np.random.default_rng(seed)
    observation, _ = env.reset(seed=seed)
    for step in itertools.count():
        if step < RANDOM_STEPS or random.random() < EPSILON:
            action = random.integers(env.action_space.n)
        else:
            action = int(network(torch.as_tensor(observation)).argmax())
        next_observation, reward, terminated, truncated, _ = env.step(action)
        buffer.add(observation, action, reward, next_observation, terminated, truncated)
        observation = env.reset()[0] if terminated or truncated else next_observation
        yield


def learn(buffer, network):
    """Makes one update for each `next`."""
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    batches = buffer.torch_dataset(128, view=views.NStep(3, DISCOUNT))
    for update, (info, batch) in enumerate(batches, 1):
        with torch.no_grad():
            best = network(batch.next_observation).argmax(1, keepdim=True)
            value = target(batch.next_observation).gather(1, best)[:, 0]
            # `batch.discount` is DISCOUNT ** 2 after three steps, and 0 after a termination.
            returns = batch.reward + DISCOUNT * batch.discount * value
        taken = network(batch.observation).gather(1, batch.action[:, None])[:, 0]
        losses = nn.functional.huber_loss(taken, returns, reduction="none")
        optimizer.zero_grad()
        (importance_weights(info, beta=0.4) * losses).mean().backward()
        optimizer.step()
        buffer.update_priorities(info.key, (returns - taken).abs() + 1e-3)
        if update % TARGET_EVERY == 0:
            target.load_state_dict(network.state_dict())
        yield


def train(steps, seed):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    env = gymnasium.make("CartPole-v1")
    env = gymnasium.wrappers.RecordEpisodeStatistics(env, buffer_length=20)
    buffer, network = replaysvc.Buffer(100_000, priority_exponent=0.6, seed=seed), make_network()
    actor, learner = act(env, buffer, network, seed), learn(buffer, network)
    for step in range(1, steps + 1):
        next(actor)
        if step > RANDOM_STEPS and step % STEPS_AN_UPDATE == 0:
            next(learner)
        if step % 2000 == 0 or step == steps:
            print(f"step {step}: mean return {np.mean(env.return_queue or np.nan):.1f}", flush=True)
    return network


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16_000, help="of the environment")
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
