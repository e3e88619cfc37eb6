"""Q-learning flips 16 bits to match a goal, in PyTorch. With --plain replay, it does not.

Only a match is rewarded, and random play finds one in about 4,000 episodes. `views.Hindsight` swaps
the goal of most transitions for bits that their episode did reach, so every episode teaches.
"""

import argparse
import copy

import numpy as np
import torch
from torch import nn

import replaysvc
from replaysvc import views

BITS = 16
DISCOUNT, EPSILON = 0.9, 0.2
RANDOM_EPISODES, UPDATES_AN_EPISODE, TARGET_EVERY = 50, 2, 20


def is_match(achieved, goal):
    """Both the reward and the end. It serves the environment, and whole batches of new goals."""
    return (achieved == goal).all(-1)


def q_values(network, observation):
    both = [torch.as_tensor(observation[key]) for key in ("achieved_goal", "desired_goal")]
    return network(2 * torch.cat(both, -1) - 1)


@torch.no_grad()
def play(network, buffer, random, epsilon):
    """Plays an episode, and says whether it reached the goal."""
    bits, goal = random.integers(2, size=(2, BITS)).astype(np.float32)
    observation = {"achieved_goal": bits, "desired_goal": goal}
    for flips in range(1, BITS + 1):
        explores = random.random() < epsilon
        action = random.integers(BITS) if explores else int(q_values(network, observation).argmax())
        bits = np.where(np.arange(BITS) == action, 1 - bits, bits)
        next_observation = {"achieved_goal": bits, "desired_goal": goal}
        reached = is_match(bits, goal)
        buffer.add(observation, action, float(reached), next_observation, reached, flips == BITS)
        if reached:
            return True
        observation = next_observation
    return False


def loss(network, target, batch):
    taken = q_values(network, batch.observation).gather(1, batch.action[:, None])[:, 0]
    best_next = q_values(target, batch.next_observation).amax(1).clamp(0, 1)
    returns = batch.reward + DISCOUNT * batch.discount * best_next
    return (returns - taken).square().mean()


def train(steps, seed, plain=False):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    random, successes = np.random.default_rng(seed), []
    network = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
    target = copy.deepcopy(network).requires_grad_(False)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    buffer = replaysvc.Buffer(200_000, seed=seed)
    view = None if plain else views.Hindsight(is_match, compute_terminated=is_match)
    samples = iter(buffer.torch_dataset(128, view=view))
    for _ in range(RANDOM_EPISODES):
        play(network, buffer, random, epsilon=1)
    for step in range(1, steps + 1):
        successes.append(play(network, buffer, random, EPSILON))
        for _ in range(UPDATES_AN_EPISODE):
            optimizer.zero_grad()
            loss(network, target, next(samples).data).backward()
            optimizer.step()
        if step % TARGET_EVERY == 0:
            target.load_state_dict(network.state_dict())
        if step % 200 == 0 or step == steps:
            print(f"step {step}: goals reached {np.mean(successes[-200:]):.2f}", flush=True)
    return network


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="episodes, with updates after each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="replay the goals as they were")
    train(**vars(parser.parse_args()))
