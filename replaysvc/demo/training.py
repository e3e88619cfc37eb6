"""Runs the server, the actors and the learner together."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable

from replaysvc.client import connect
from replaysvc.config.kinds import NStep
from replaysvc.config.model import Config, Environment, Table
from replaysvc.config.sampling import RateLimit
from replaysvc.demo.actors import TABLE, Actors, play
from replaysvc.demo.catch import Catch
from replaysvc.demo.learner import Learner
from replaysvc.demo.network import initial_weights
from replaysvc.server.embedded import serve

ACTORS = 2
BATCH_SIZE = 128
GAMES = 200
_DISCOUNT = 0.95
_LEARNING_RATE = 4e-3  # at first; it falls to 0
_STEPS_PER_REPORT = 100
_TIMEOUT_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Report:
    """Where training stands. `caught` is the share of GAMES test games won without exploring."""

    steps: int
    seconds: float
    items: int
    caught: float


def train(steps: int, on_report: Callable[[Report], None]) -> None:
    """Reports before the first step, and then every few steps."""
    table = Table(
        n_step=NStep(steps=2, discount=_DISCOUNT),
        max_size=1_000_000,
        rate_limit=RateLimit(min_size=1000, samples_per_insert=8, error_buffer=4000),
    )
    config = Config(environment=Environment.from_specs(Catch()), tables={TABLE: table})
    with (
        serve(config) as server,
        Actors(server.address, ACTORS, initial_weights(seed=0)) as actors,
        connect(server.address, timeout=_TIMEOUT_SECONDS) as replay,
    ):
        learner = Learner(replay.batches(TABLE, BATCH_SIZE), actors.weights, _DISCOUNT)
        start, done = time.monotonic(), 0
        while True:
            actors.check()
            env = Catch(seed=0)
            caught = sum(play(env, actors.weights) for _ in range(GAMES)) / GAMES
            on_report(Report(done, time.monotonic() - start, replay.tables()[TABLE].size, caught))
            if done == steps:
                return
            count = min(_STEPS_PER_REPORT, steps - done)
            actors.weights[:] = learner.learn(count, _LEARNING_RATE * (1 - done / steps))
            done += count
