"""image-test's client: `client.py add ADDRESS`, and after a restart `client.py find ADDRESS`."""

import sys

import dm_env
import numpy as np

import replaysvc

EPISODES = 20


def add(replay: replaysvc.Client) -> None:
    with replay.adder("rollouts") as adder:
        for episode in range(EPISODES):
            observation = np.full(17, episode, np.float32)
            adder.add_first(dm_env.restart(observation))
            adder.add(np.zeros(6, np.float32), dm_env.termination(1.0, observation))


def find(replay: replaysvc.Client) -> None:
    found = next(replay.batches("rollouts", EPISODES)).data.observation[:, 0, 0].tolist()
    if found != list(range(EPISODES)):
        sys.exit(f"added episodes 0 to {EPISODES - 1}, and found {found}")


if __name__ == "__main__":
    action, address = sys.argv[1:]
    with replaysvc.connect(address, timeout=30) as client:
        {"add": add, "find": find}[action](client)
