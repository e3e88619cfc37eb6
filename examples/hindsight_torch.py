"""Q-learning flips 16 bits to match a goal, in PyTorch. With --plain replay, it does not.

Only a match is rewarded, and random play finds one in about 4,000 episodes. `views.Hindsight` swaps
the goal of most transitions for bits that their episode did reach, so every episode teaches.
"""

import argparse
import copy
from pathlib import Path

import dm_env
import numpy as np
import torch
from torch import nn

import replaysvc
from replaysvc import views

TABLE = "steps"
BITS = 16
DISCOUNT, EPSILON = 0.9, 0.2
RANDOM_EPISODES, UPDATES_AN_EPISODE, TARGET_EVERY = 50, 2, 20


def compute_reward(achieved, goal):
    """1 for a match, else 0. It serves the environment, and whole batches of new goals."""
    return (achieved == goal).all(-1).astype(np.float32)


def q_values(network, observation):
    both = [torch.as_tensor(observation[key]) for key in ("achieved_goal", "desired_goal")]
    return network(2 * torch.cat(both, -1) - 1)


@torch.no_grad()
def play(network, adder, random, epsilon):
    """Plays an episode, and says whether it reached the goal."""
    bits, goal = random.integers(2, size=(2, BITS)).astype(np.float32)
    observation = {"achieved_goal": bits, "desired_goal": goal}
    adder.add_first(dm_env.restart(observation))
    for flips in range(1, BITS + 1):
        explores = random.random() < epsilon
        action = random.integers(BITS) if explores else int(q_values(network, observation).argmax())
        bits[action] = 1 - bits[action]  # in place: the adder has copied the old ones
        if compute_reward(bits, goal):
            adder.add(action, dm_env.termination(1.0, observation))
            return True
        timestep = dm_env.truncation if flips == BITS else dm_env.transition
        adder.add(action, timestep(0.0, observation))
    return False


def loss(network, target, batch):
    taken = q_values(network, batch.observation).gather(1, batch.action[:, None])[:, 0]
    best_next = q_values(target, batch.next_observation).amax(1).clamp(0, 1)
    # A match ends an episode. The view leaves `batch.discount` as it was for the old goal, so the
    # new reward is what tells.
    returns = batch.reward + DISCOUNT * (1 - batch.reward) * best_next
    return (returns - taken).square().mean()


def train(replay, steps, seed, plain):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    random, successes = np.random.default_rng(seed), []
    network = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
    target = copy.deepcopy(network).requires_grad_(False)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    view = None if plain else views.Hindsight(compute_reward)
    samples = iter(replay.torch_dataset(TABLE, batch_size=128, view=view))
    with replay.adder(TABLE) as adder:
        for _ in range(RANDOM_EPISODES):
            play(network, adder, random, epsilon=1)
        for step in range(1, steps + 1):
            successes.append(play(network, adder, random, EPSILON))
            for _ in range(UPDATES_AN_EPISODE):
                optimizer.zero_grad()
                loss(network, target, next(samples).data).backward()
                optimizer.step()
            if step % TARGET_EVERY == 0:
                target.load_state_dict(network.state_dict())
            if step % 200 == 0 or step == steps:
                print(f"step {step}: goals reached {np.mean(successes[-200:]):.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="episodes, with updates after each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="replay the goals as they were")
    arguments = parser.parse_args()
    with (
        replaysvc.serve(Path(__file__).with_suffix(".yaml")) as server,
        replaysvc.connect(server.address) as replay,
    ):
        train(replay, **vars(arguments))
