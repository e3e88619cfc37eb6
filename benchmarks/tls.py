"""What mutual TLS costs: `python -m benchmarks.tls`. Needs HAProxy and OpenSSL.

One client adds to and samples from one server, directly and through the shipped proxy by turns.
The images are noise, which nothing compresses: the most bytes that the proxy could be handed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import dm_env
import numpy as np
import psutil
import pytest

import replaysvc
from tests.deployment.tools import free_port, make_certificates, running_proxy

ROUNDS = 5
SECONDS = 0.7
BATCH_SIZE = 256
EPISODE_STEPS = 250

_random = np.random.default_rng(0)
OBSERVATIONS = {
    "small": _random.random((EPISODE_STEPS, 17), dtype=np.float32),
    "images": _random.integers(256, size=(EPISODE_STEPS, 84, 84, 4), dtype=np.uint8),
}
TABLES = {
    name: {
        "environment": {
            "observation": {"shape": list(steps.shape[1:]), "dtype": steps.dtype.name},
            "action": {"shape": [], "dtype": "int32"},
        },
        "n_step": {"steps": 5, "discount": 0.99},
        "max_size": 10_000,
    }
    for name, steps in OBSERVATIONS.items()
}


def rate(work: Callable[[], int], finish: Callable[[], None] = lambda: None) -> float:
    """Items a second, after a first call that opens the stream. `work` returns its items."""
    work()
    finish()
    items, began = 0, time.perf_counter()
    while time.perf_counter() - began < SECONDS:
        items += work()
    finish()
    return items / (time.perf_counter() - began)


def adding(replay: replaysvc.Client, table: str) -> float:
    first, *middle, last = OBSERVATIONS[table]
    reward, action = np.float32(1), np.int32(0)
    steps = [*(dm_env.transition(reward, o) for o in middle), dm_env.termination(reward, last)]

    def play(adder: replaysvc.adders.Adder) -> int:
        adder.add_first(dm_env.restart(first))
        for step in steps:
            adder.add(action, step)
        return len(steps)

    with replay.adder(table) as adder:
        return rate(functools.partial(play, adder), adder.flush)


def sampling(replay: replaysvc.Client, table: str) -> float:
    with contextlib.closing(replay.batches(table, BATCH_SIZE)) as batches:
        return rate(lambda: len(next(batches).info.key))


def compare(direct: replaysvc.Client, secure: replaysvc.Client, proxy: psutil.Process) -> None:
    print(f"{'':16}{'direct/s':>10}{'TLS/s':>10}{'ratio':>7}{'range':>11}{'proxy CPU':>11}")
    for table, measure in itertools.product(TABLES, (adding, sampling)):
        plain, through, load = [], [], []
        for _ in range(ROUNDS):
            plain.append(measure(direct, table))
            proxy.cpu_percent()
            through.append(measure(secure, table))
            load.append(proxy.cpu_percent())
        ratios = np.divide(through, plain)
        print(
            f"{f'{measure.__name__} {table}':16}{statistics.median(plain):10,.0f}"
            f"{statistics.median(through):10,.0f}{statistics.median(ratios):7.2f}"
            f"{f'{min(ratios):.2f}-{max(ratios):.2f}':>11}{statistics.median(load):10.0f}%"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, replaysvc.serve({"tables": TABLES}) as server:
        tls, address = make_certificates(Path(folder), "127.0.0.1"), f"127.0.0.1:{free_port()}"
        port = server.address.rpartition(":")[2]
        with (
            running_proxy(Path(folder), REPLAYSVC_TLS_BIND=address, REPLAYSVC_PORT=port) as proxy,
            replaysvc.connect(server.address) as direct,
            replaysvc.connect(address, **tls) as secure,
        ):
            compare(direct, secure, proxy)


if __name__ == "__main__":
    try:
        main()
    except pytest.skip.Exception as missing_tool:
        raise SystemExit(missing_tool.msg) from None
