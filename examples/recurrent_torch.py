"""Recurrent Q-learning on a memory task, in PyTorch, from padded and masked sequences."""

import argparse
from pathlib import Path

import dm_env
import numpy as np
import torch

import replaysvc

TABLE = "sequences"
DISCOUNT = 0.95
CUES = 4


def observations_of_an_episode(cue, random):
    """A cue, a wait of random length, a prompt to repeat the cue, and a final blank."""
    observations = np.zeros((random.integers(4, 11), CUES + 1), np.float32)
    observations[0, cue] = observations[-2, CUES] = 1
    return observations


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.core = torch.nn.GRU(CUES + 1, 32, batch_first=True)
        self.head = torch.nn.Linear(32, CUES)

    def forward(self, observations, state=None):
        features, state = self.core(observations, state)
        return self.head(features), state


@torch.no_grad()
def play(network, adder, random):
    """Plays an episode, and says whether the best-valued answer was right. Chance is 1 in 4."""
    cue, state = random.integers(CUES), None
    observation, *rest = observations_of_an_episode(cue, random)
    adder.add_first(dm_env.restart(observation))
    for next_observation in rest:
        values, state = network(torch.from_numpy(observation)[None, None], state)
        best = int(values.argmax())
        action = random.integers(CUES) if random.random() < 0.3 else best
        if observation[CUES]:
            adder.add(action, dm_env.termination(float(action == cue), next_observation))
        else:
            adder.add(action, dm_env.transition(0.0, next_observation))
        observation = next_observation
    return best == cue


def loss(network, batch):
    values, _ = network(batch.observation)
    taken = values.gather(2, batch.action[..., None])[:, :-1, 0]
    best_next = values[:, 1:].detach().amax(2)
    returns = batch.reward[:, :-1] + DISCOUNT * batch.discount[:, :-1] * best_next
    # Neither padding nor the row of a final observation holds a real action.
    valid = (batch.extras["mask"] & ~batch.extras["is_last"])[:, :-1]
    return (returns - taken)[valid].square().mean()


def train(replay, steps, seed):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    random, network, answers = np.random.default_rng(seed), Network(), []
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    samples = iter(replay.torch_dataset(TABLE, batch_size=32))
    with replay.adder(TABLE) as adder:
        for step in range(1, steps + 1):
            answers.append(play(network, adder, random))
            optimizer.zero_grad()
            loss(network, next(samples).data).backward()
            optimizer.step()
            if step % 100 == 0 or step == steps:
                print(f"step {step}: right answers {np.mean(answers[-100:]):.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--seed", type=int, default=0)
    with (
        replaysvc.serve(Path(__file__).with_suffix(".yaml")) as server,
        replaysvc.connect(server.address) as replay,
    ):
        train(replay, **vars(parser.parse_args()))
