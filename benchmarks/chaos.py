"""Sends numbered items through random faults, and accounts for each: `python -m benchmarks.chaos`.

An item may be missing only if it was acknowledged within a loss that the server reported, and only
as many as its adder reported. None may be there twice, or out of order. Clients reach the server
through a relay, which some faults slow down or cut.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import logging
import math
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import dm_env
import grpc
import numpy as np

import replaysvc
from replaysvc.checkpoints.reading import generations
from replaysvc.wire.generated.control_pb2 import Request
from tests.harness import PATIENCE, ServerProcess, eventually
from tests.relay import Relay

BLOCK = 25  # items between two flushes
NUMBERS_AN_ACTOR = 10**9
STEPS = {
    "n_step": {"steps": 1, "discount": 1},
    "environment": {
        "observation": {"shape": [], "dtype": "int64"},
        "action": {"shape": [], "dtype": "int32"},
    },
}
TABLES = {
    # Sampled only at the end, to count what it holds.
    "numbered": {**STEPS, "max_size": 10_000_000, "queue": True},
    "replay": {**STEPS, "max_size": 2_000, "sampler": {"prioritized": 0.6}},
}
FLAGS = ("--checkpoint-every", 2)


def act(address, index, heartbeats, done, results):
    """One endless episode, so that every fault comes in mid-episode."""
    logging.disable()
    replay = replaysvc.connect(address, PATIENCE)
    numbered, other = replay.adder("numbered", max_in_flight_items=BLOCK), replay.adder("replay")
    numbers, blocks = itertools.count(index * NUMBERS_AN_ACTOR), []
    first = dm_env.restart(next(numbers))
    for adder in (numbered, other):
        adder.add_first(first)
    while not done.is_set():
        began = time.time()
        for number in itertools.islice(numbers, BLOCK):
            for adder in (numbered, other):
                adder.add(0, dm_env.transition(0.0, number))
        numbered.flush()
        heartbeats[index] = time.time()
        blocks.append((began, heartbeats[index]))
        time.sleep(0.05)
    other.flush()
    results.put((index, blocks, numbered.stats().items_maybe_lost))


def learn(address, heartbeats, done):
    logging.disable()
    with replaysvc.connect(address, PATIENCE) as replay:
        for sample in replay.batches("replay", 32, read_ahead=0):
            replay.update_priorities("replay", sample.info.key, np.random.uniform(0.1, 2, 32))
            heartbeats[-1] = time.time()
            if done.wait(0.05):
                return


class Faults:
    """Each returns once the server is serving again."""

    def __init__(self, server, relay):
        self.server, self.relay = server, relay
        self.earlier_losses = []

    @property
    def losses(self):
        return self.earlier_losses + self.server.events("data_lost")

    def all(self):
        return [
            *(self.graceful_restart, self.kill_server, self.kill_engine, self.kill_during_save),
            *(self.freeze, self.nan_priority, self.damaged_checkpoint),
            *(self.slow_link, self.cut_link),
        ]

    def graceful_restart(self):
        self.server.stop()
        self._start()

    def kill_server(self):
        self.server.kill()
        self._start()

    def kill_engine(self):
        self.server.crash_engine()

    def kill_during_save(self):
        scratch, deadline = self.server.data / ".replaysvc/scratch", time.monotonic() + PATIENCE
        self.server.request(Request(id=1, checkpoint={}))
        stage = random.choice(["unpublished/*/items.tfrecord", "written/DONE"])
        while time.monotonic() < deadline:
            with contextlib.suppress(FileNotFoundError):
                if any(scratch.glob(stage)):
                    return self.kill_server()
        raise TimeoutError("no save began")

    def freeze(self):
        os.killpg(self.server.process.pid, signal.SIGSTOP)
        time.sleep(random.uniform(0.5, 3))
        os.killpg(self.server.process.pid, signal.SIGCONT)

    def slow_link(self):
        self.relay.rate = random.uniform(5_000, 50_000)
        time.sleep(random.uniform(2, 5))
        self.relay.rate = None

    def cut_link(self):
        self.relay.cut()
        time.sleep(random.uniform(0.5, 3))
        self.relay.mend()

    def nan_priority(self):
        starts = len(self.server.events("serving"))
        with contextlib.suppress(grpc.RpcError):
            self.server.insert_copy("replay", math.nan)
        self.server.wait_for_event("serving", starts + 1)

    def damaged_checkpoint(self):
        self.server.checkpoint()
        self.server.stop()
        os.truncate(generations(self.server.data)[0] / "chunks.tfrecord", 20)
        self._start()

    def _start(self):
        self.earlier_losses = self.losses
        self.server.start(None, *FLAGS)


def drain(address):
    with replaysvc.connect(address, PATIENCE) as replay:
        size = replay.tables()["numbered"].size
        with contextlib.closing(replay.batches("numbered", size)) as batches:
            return next(batches).data.observation


def account(index, blocks, reported, stored, losses):
    """Prints one actor's line, and returns whether every item is accounted for."""
    own = stored[stored // NUMBERS_AN_ACTOR == index] % NUMBERS_AN_ACTOR
    missing = np.setdiff1d(np.arange(len(blocks) * BLOCK), own)
    unexplained = sum(
        not any(loss["after"] < acknowledged and began < loss["until"] for loss in losses)
        for began, acknowledged in (blocks[number // BLOCK] for number in missing)
    )
    disordered = int(np.sum(np.diff(own) <= 0))
    print(
        f"actor {index}: {len(blocks) * BLOCK:,} acknowledged, {len(own):,} stored, "
        f"{len(missing):,} lost (it reported up to {reported:,}), "
        f"{unexplained} outside a reported loss, {disordered} repeated or out of order"
    )
    return not unexplained and not disordered and len(missing) <= reported


def run(server, relay, fault_count, actor_count):
    spawn = multiprocessing.get_context("spawn")
    heartbeats, done, results = spawn.Array("d", actor_count + 1), spawn.Event(), spawn.Queue()
    jobs = [(act, (relay.address, i, heartbeats, done, results)) for i in range(actor_count)]
    for target, arguments in [*jobs, (learn, (relay.address, heartbeats, done))]:
        spawn.Process(target=target, args=arguments, daemon=True).start()

    def seconds_until_all_move():
        since = time.time()
        eventually(lambda: min(heartbeats) > since, "every client to go on")
        return time.time() - since

    seconds_until_all_move()
    faults, deck, resumptions = Faults(server, relay), [], collections.defaultdict(list)
    for _ in range(fault_count):
        time.sleep(random.uniform(0.2, 1.5))
        deck = deck or random.sample(faults.all(), len(faults.all()))
        fault = deck.pop()
        fault()
        resumptions[fault.__name__].append(seconds_until_all_move())
    done.set()
    reports = sorted(results.get(timeout=PATIENCE) for _ in range(actor_count))
    faults.graceful_restart()
    stored = drain(server.address)
    for name, seconds in sorted(resumptions.items()):
        print(
            f"{len(seconds)} {name}: all clients were moving {statistics.median(seconds):.2f} s "
            f"after its end (median), {max(seconds):.2f} s at worst"
        )
    verdicts = [account(*report, stored, faults.losses) for report in reports]
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=45)
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        server = ServerProcess(Path(folder))
        try:
            with Relay(server.start(TABLES, *FLAGS).port) as relay:
                passed = run(server, relay, arguments.faults, arguments.actors)
        finally:
            server.kill()
    print("every item is accounted for" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
