"""Runs the server, the actors and the learner together."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator

from replaysvc.client import connect
from replaysvc.config.model import Config, Environment, NStep, RateLimit, Table
from replaysvc.demo.actors import TABLE, Actors, play
from replaysvc.demo.catch import Catch
from replaysvc.demo.network import initial_weights
from replaysvc.server.embedded import serve

ACTORS = 2
BATCH_SIZE = 128
GAMES = 200
_DISCOUNT = 0.95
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
        with _quiet_start():
            from replaysvc.demo.learner import Learner

            learner = Learner(replay.dataset(TABLE, BATCH_SIZE), actors.weights, _DISCOUNT)
        start, done = time.monotonic(), 0
        while True:
            actors.check()
            env = Catch(seed=0)
            caught = sum(play(env, actors.weights) for _ in range(GAMES)) / GAMES
            on_report(Report(done, time.monotonic() - start, replay.tables()[TABLE].size, caught))
            if done == steps:
                return
            count = min(_STEPS_PER_REPORT, steps - done)
            actors.weights[:] = learner.learn(count)
            done += count


@contextlib.contextmanager
def _quiet_start() -> Iterator[None]:
    """Silences TensorFlow, some of whose start-up lines heed no log level."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The network is too small to gain from threads, and the actors want the cores.
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    sys.stderr.flush()
    terminal = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
