"""Recurrent Q-learning on a memory task, in PyTorch, with a stored state and a burn-in."""

import argparse
from pathlib import Path

import dm_env
import numpy as np
import torch

import replaysvc
from replaysvc.datasets import split_burn_in, valid_transitions

TABLE = "sequences"
DISCOUNT = 0.95
CUES = 4
STATE_SIZE = 32
BURN_IN = 2  # the table's pad_start


def observations_of_an_episode(cue, random):
    """A cue, a wait of random length, a prompt to repeat the cue, and a final blank."""
    observations = np.zeros((random.integers(4, 11), CUES + 1), np.float32)
    observations[0, cue] = observations[-2, CUES] = 1
    return observations


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.core = torch.nn.GRUCell(CUES + 1, STATE_SIZE)
        self.head = torch.nn.Linear(STATE_SIZE, CUES)

    def forward(self, observation, state):
        state = self.core(observation, state)
        return self.head(state), state

    def unroll(self, rows, state):
        values = []
        for t in range(rows.reward.shape[1]):
            # An episode starts afresh, whatever the padding before it has done to the state.
            value, state = self(rows.observation[:, t], state * ~rows.start_of_episode[:, t, None])
            values.append(value)
        return torch.stack(values, 1), state


@torch.no_grad()
def play(network, adder, random):
    """Plays an episode, and says whether the best-valued answer was right. Chance is 1 in 4."""
    cue, state = random.integers(CUES), torch.zeros(STATE_SIZE)
    observation, *rest = observations_of_an_episode(cue, random)
    adder.add_first(dm_env.restart(observation))
    for next_observation in rest:
        extras = {"core_state": state}
        values, state = network(torch.from_numpy(observation), state)
        best = int(values.argmax())
        action = random.integers(CUES) if random.random() < 0.3 else best
        if observation[CUES]:
            adder.add(action, dm_env.termination(float(action == cue), next_observation), extras)
        else:
            adder.add(action, dm_env.transition(0.0, next_observation), extras)
        observation = next_observation
    return best == cue


def loss(network, sequences):
    state, burn_in, batch = split_burn_in(sequences, BURN_IN, "core_state")
    with torch.no_grad():
        _, state = network.unroll(burn_in, state)
    values, _ = network.unroll(batch, state)
    taken = values.gather(2, batch.action[..., None])[:, :-1, 0]
    best_next = values[:, 1:].detach().amax(2)
    returns = batch.reward[:, :-1] + DISCOUNT * batch.discount[:, :-1] * best_next
    return (returns - taken)[valid_transitions(batch)].square().mean()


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
