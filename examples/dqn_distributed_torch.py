"""dqn_torch.py with actors in other processes. Its `act` and `learn` are used as they are.

The buffer is now a step table's, and the weights go through the server too.
"""

import argparse
import contextlib
import multiprocessing
from pathlib import Path

import gymnasium
import numpy as np
import torch
from dqn_torch import act, learn, make_network

import replaysvc

SHARE_EVERY = 50


def run_actor(address, seed):
    torch.set_num_threads(1)
    replay, network, version = replaysvc.connect(address), make_network(), None
    for step, _ in enumerate(
        act(gymnasium.make("CartPole-v1"), replay.buffer("steps"), network, seed)
    ):
        if step % SHARE_EVERY == 0 and (
            newer := replay.weights("policy").latest(version, like=network.state_dict())
        ):
            version = newer[0]
            network.load_state_dict(newer[1])


def train(steps, seed, actors):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    with (
        replaysvc.serve(Path(__file__).with_suffix(".yaml")) as server,
        replaysvc.connect(server, timeout=120) as replay,
    ):
        buffer, network = replay.buffer("steps", seed=seed), make_network()
        spawn = multiprocessing.get_context("spawn").Process
        with contextlib.ExitStack() as running:
            for number in range(actors):
                actor = spawn(target=run_actor, args=(server.address, 100 * seed + number))
                actor.start()
                running.callback(actor.terminate)
            for step, _ in zip(range(1, steps + 1), learn(buffer, network), strict=False):
                if step % SHARE_EVERY == 0:
                    replay.weights("policy").publish(network.state_dict())
                if step % 1000 == 0 or step == steps:
                    returns = [x.total_reward for x in buffer.episodes() if x.ending != "open"]
                    print(f"step {step}: mean return {np.mean(returns[-20:]):.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="of the learner")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--actors", type=int, default=2)
    train(**vars(parser.parse_args()))
