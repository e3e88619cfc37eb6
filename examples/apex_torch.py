"""Ape-X on CartPole, in PyTorch: actor processes and a learner, joined only by the replay server.

With no arguments it starts all of them. Over several machines, run each by itself:

    replaysvc serve examples/apex_torch.yaml --listen all --data-dir runs/apex
    python examples/apex_torch.py --address HOST:8000
    python examples/apex_torch.py --address HOST:8000 --actor 0    # and 1, 2...
"""

import argparse
import copy
import multiprocessing
import statistics
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import replaysvc
from replaysvc.adders import BlockPriority
from replaysvc.datasets import importance_weights
from replaysvc.gym import record

TABLE, DISCOUNT = "transitions", 0.99
EPSILONS = (0.01, 0.1, 0.3)  # each actor explores at its own rate
PUBLISH_EVERY, TARGET_EVERY, FETCH_EVERY = 25, 100, 100


def make_network():
    layers = [nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)]
    return nn.Sequential(*layers)


def loaded(weights):
    network = make_network()
    network.load_state_dict(weights)
    return network


def td_errors(network, target, batch):
    """Of double Q-learning, for a batch of NumPy arrays or of tensors."""
    observation, action, reward, discount, following = map(torch.as_tensor, batch[:5])
    with torch.no_grad():
        best = network(following).argmax(1, keepdim=True)
        returns = reward + DISCOUNT * discount * target(following).gather(1, best)[:, 0]
    return returns - network(observation).gather(1, action[:, None])[:, 0]


def act(address, number, seed):
    """Plays until it is stopped."""
    torch.set_num_threads(1)
    replay, random = replaysvc.connect(address), np.random.default_rng([seed, number])
    policy, epsilon = replay.weights("policy"), EPSILONS[number % len(EPSILONS)]
    example = make_network().state_dict()
    version, weights = policy.wait(like=example)
    network = loaded(weights)

    def surprise(items):
        torch.set_num_threads(1)  # each thread has its own setting, and the adder's runs this
        return td_errors(network, network, items).abs() + 1e-3

    env = gymnasium.make("CartPole-v1")
    env = record(env, replay, TABLE, priority=BlockPriority(surprise), name=f"actor-{number}")
    observation, _ = env.reset(seed=int(random.integers(2**31)))
    while True:
        for _ in range(FETCH_EVERY):
            action = int(network(torch.as_tensor(observation)).argmax())
            action = random.integers(2) if random.random() < epsilon else action
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                observation, _ = env.reset()
        if newer := policy.latest(newer_than=version, like=example):
            version, network = newer[0], loaded(newer[1])


def learn(address, steps, seed):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    with replaysvc.connect(address) as replay:
        policy = replay.weights("policy")
        network = make_network()
        if earlier := policy.latest(like=network.state_dict()):  # a restarted learner goes on
            network.load_state_dict(earlier[1])
        target = copy.deepcopy(network)
        optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
        version = policy.publish(network.state_dict())
        batches = replay.torch_dataset(TABLE, batch_size=128)
        for step, (info, batch) in zip(range(1, steps + 1), batches, strict=False):
            errors = td_errors(network, target, batch)
            losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
            optimizer.zero_grad()
            (importance_weights(info, beta=0.4) * losses).mean().backward()
            optimizer.step()
            replay.update_priorities(TABLE, info.key, errors.abs() + 1e-3)
            if step % TARGET_EVERY == 0:
                target.load_state_dict(network.state_dict())
            if step % PUBLISH_EVERY == 0:
                version = policy.publish(network.state_dict())
            if step % 500 == 0 or step == steps:
                report(replay, step, version - batch.extras["policy_version"].float().mean())


def report(replay, step, lag):
    actors = [each for each in replay.actors().values() if each.state in ("adding", "waiting")]
    returns = [each.mean_return for each in actors if each.mean_return is not None]
    mean = statistics.fmean(returns or [0])
    print(f"step {step}: {len(actors)} actors, lag {lag:.0f}, return {mean:.0f}", flush=True)


def run_all(actors, steps, seed):
    with replaysvc.serve(Path(__file__).with_suffix(".yaml")) as server:
        print(f"watch it at http://{server.admin_address}", flush=True)
        spawn = multiprocessing.get_context("spawn").Process
        processes = [spawn(target=act, args=(server.address, n, seed)) for n in range(actors)]
        for process in processes:
            process.start()
        try:
            learn(server.address, steps, seed)
        finally:
            for process in processes:
                process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=8000, help="of the learner")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--actors", type=int, default=3, help="how many to start, with no --address"
    )
    parser.add_argument("--address", help="of a server: run only the learner, or one actor")
    parser.add_argument("--actor", type=int, metavar="NUMBER", help="run this actor")
    arguments = parser.parse_args()
    if arguments.address and arguments.actor is not None:
        act(arguments.address, arguments.actor, arguments.seed)
    elif arguments.address:
        learn(arguments.address, arguments.steps, arguments.seed)
    elif arguments.actor is not None:
        parser.error("--actor needs --address")
    else:
        run_all(arguments.actors, arguments.steps, arguments.seed)
