"""Acme's DQN on CartPole, with Acme's replay and with ours: `python -m benchmarks.cartpole`.

The agent, its settings and the seeds are the same; only the server, the adder, the dataset and the
client differ. Reverb draws its samples from an unseeded generator, so no two runs are identical.
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from typing import NamedTuple
from unittest import mock

REPLAYS = ("Acme", "replaysvc")
TARGET_RETURN = 150
WINDOW = 10  # episodes in a mean return
CURVE_POINTS = 6
SETTINGS = {
    "batch_size": 128,
    "samples_per_insert": 32.0,
    "min_replay_size": 500,
    "n_step": 5,
    "learning_rate": 1e-3,
    "target_update_period": 25,
}


class Episode(NamedTuple):
    """The state of a run as an episode ended."""

    steps: int
    seconds: float
    mean_return: float


def train(replay, seed, steps):
    # Every run has a process of its own, and only those processes load TensorFlow.
    from tests.acme.page import on_replaysvc
    from tests.acme_setup import acme_client

    # isort: split
    import acme
    import sonnet as snt
    import tensorflow as tf
    from acme import wrappers
    from acme.agents.tf import dqn
    from acme.utils import loggers

    from replaysvc.gym.loading import load_environment

    tf.random.set_seed(seed)
    environment = wrappers.SinglePrecisionWrapper(load_environment("CartPole-v1", seed))
    spec, quiet = acme.make_environment_spec(environment), loggers.NoOpLogger()
    with on_replaysvc() if replay == "replaysvc" else mock.patch("reverb.Client", acme_client):
        # Equal values make the first policy random. Some random networks balance the pole already.
        head = snt.Linear(2, w_init=snt.initializers.Zeros())
        network = snt.Sequential([snt.nets.MLP([64, 64], activate_final=True), head])
        agent = dqn.DQN(spec, network, logger=quiet, checkpoint=False, **SETTINGS)
        loop = acme.EnvironmentLoop(environment, agent, logger=quiet)
        episodes, returns, taken, start = [], [], 0, time.perf_counter()
        while taken < steps:
            result = loop.run_episode()
            taken += result["episode_length"]
            returns.append(float(result["episode_return"]))
            mean = statistics.fmean(returns[-WINDOW:])
            episodes.append(Episode(taken, time.perf_counter() - start, mean))
    return episodes


def train_quietly(*arguments):
    """Keeps Reverb's log out of the tables. An exception still reaches the caller."""
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        return train(*arguments)


def train_in_new_process(*arguments):
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(train_quietly, *arguments).result()


def solved(episodes):
    return next((each for each in episodes if each.mean_return >= TARGET_RETURN), None)


def row(label, curve, rest):
    return f"{label:<18}{''.join(f'{x:>7}' for x in curve)}{''.join(f'{x:>10}' for x in rest)}"


def result_row(label, episodes, marks):
    curve = [next(each for each in episodes if each.steps >= mark).mean_return for mark in marks]
    first, last = solved(episodes), episodes[-1]
    reached = (first.steps, f"{first.seconds:.1f}") if first else ("never", "never")
    return row(label, map(round, curve), [*reached, round(last.steps / last.seconds)])


def summary(replay, runs):
    speed = statistics.median(run[-1].steps / run[-1].seconds for run in runs)
    firsts = [first for first in map(solved, runs) if first]
    text = f"{replay}: {speed:.0f} steps/s; {len(firsts)} of {len(runs)} reached {TARGET_RETURN}"
    with contextlib.suppress(statistics.StatisticsError):
        steps = statistics.median(first.steps for first in firsts)
        seconds = statistics.median(first.seconds for first in firsts)
        text += f", after {steps:.0f} steps and {seconds:.1f} s"
    return f"{text} (medians)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="runs with each replay")
    parser.add_argument("--steps", type=int, default=9000, help="environment steps in a run")
    options = parser.parse_args()
    if min(options.seeds, options.steps) < 1:
        parser.error("--seeds and --steps must be at least 1")
    marks = [options.steps * point // CURVE_POINTS for point in range(1, CURVE_POINTS + 1)]
    print(f"The mean return of {WINDOW} episodes by step, and when it reached {TARGET_RETURN}.")
    print("Times leave out imports and the server's start.\n")
    print(row("", marks, ["steps", "seconds", "steps/s"]))
    runs = {replay: [] for replay in REPLAYS}
    for seed in range(options.seeds):
        for replay in REPLAYS:
            runs[replay].append(train_in_new_process(replay, seed, options.steps))
            print(result_row(f"seed {seed}, {replay}", runs[replay][-1], marks), flush=True)
    print("", *(summary(replay, runs[replay]) for replay in REPLAYS), sep="\n")


if __name__ == "__main__":
    main()
