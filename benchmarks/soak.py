"""Turns a full table over many times, and watches memory: `python -m benchmarks.soak`.

An actor adds, a learner samples and updates priorities, and the server saves on a timer. It fails
if any process is more than a tenth larger in the last quarter than it was in the second.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import dm_env
import numpy as np

import replaysvc
from replaysvc.server.resources import resident_bytes
from tests.harness import PATIENCE, ServerProcess

ALLOWED_GROWTH = 1.1
TABLE = {
    "n_step": {"steps": 5, "discount": 0.99},
    "environment": {
        "observation": {"shape": [17], "dtype": "float32"},
        "action": {"shape": [6], "dtype": "float32"},
    },
    "sampler": {"prioritized": 0.6},
    "rate_limit": {"min_size": 1000, "samples_per_insert": 0.5, "error_buffer": 5000},
}


def act(address):
    random = np.random.default_rng(0)
    adder, action = replaysvc.connect(address, PATIENCE).adder("replay"), np.zeros(6, np.float32)
    while True:
        first, *middle, last = random.random((random.integers(50, 1000), 17), np.float32)
        adder.add_first(dm_env.restart(first))
        for observation in middle:
            adder.add(action, dm_env.transition(1.0, observation))
        adder.add(action, dm_env.termination(1.0, last))


def learn(address):
    replay, random = replaysvc.connect(address, PATIENCE), np.random.default_rng(1)
    for sample in replay.batches("replay", 256):
        replay.update_priorities("replay", sample.info.key, random.uniform(0.1, 2, 256))


def run(server, size, turnovers):
    spawn = multiprocessing.get_context("spawn")
    pids = {"engine": server.engine_pid, "supervisor": server.process.pid}
    clients = []
    for name, target in (("actor", act), ("learner", learn)):
        clients.append(spawn.Process(target=target, args=(server.address,), daemon=True))
        clients[-1].start()
        pids[name] = clients[-1].pid
    print("turnover", *(f"{name:>11}" for name in pids), "(MB)")
    readings = {name: [] for name in pids}
    for turnover in range(turnovers + 1):  # the first round only fills the table
        seen = []
        while not seen or server.view().tables["replay"].inserts < (turnover + 1) * size:
            if not all(client.is_alive() for client in clients):
                sys.exit("a client died")
            time.sleep(0.25)
            seen.append([resident_bytes(pid) / 1e6 for pid in pids.values()])
        # The least of each round: a save raises memory for a while, and a leak raises its floor.
        for name, least in zip(pids, np.min(seen, axis=0), strict=True):
            readings[name].append(least)
        print(f"{turnover:8}", *(f"{each[-1]:11.0f}" for each in readings.values()), flush=True)
    for client in clients:
        client.kill()
    quarter, growths = max(1, turnovers // 4), []
    for name, values in readings.items():
        early = statistics.median(values[quarter : 2 * quarter])
        late = statistics.median(values[-quarter:])
        print(f"{name}: {early:.0f} MB, then {late:.0f} MB ({late / early - 1:+.1%})")
        growths.append(late / early)
    print(f"{len(server.events('checkpoint'))} checkpoints")
    return max(growths) <= ALLOWED_GROWTH and len(server.events("serving")) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=50_000)
    parser.add_argument("--turnovers", type=int, default=60)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = ServerProcess(Path(folder))
        try:
            server.start(
                {"replay": {**TABLE, "max_size": arguments.size}}, "--checkpoint-every", 15
            )
            passed = run(server, arguments.size, arguments.turnovers)
        finally:
            server.kill()
    print("memory is flat" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
