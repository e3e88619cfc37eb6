"""Sends numbered items through random faults, and accounts for each: `python -m benchmarks.chaos`.

An item may be missing only if it was acknowledged within a loss that the server reported, and only
as many as its adder reported. None may be there twice, or out of order. Clients reach the server
through a relay, which some faults slow down or cut. With `--journal` the promise is stronger, and
`chaos_journal` has the clients. With `--steps`, `chaos_steps` has them.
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
import yaml

import replaysvc
from benchmarks import chaos_journal, chaos_steps
from replaysvc.checkpoints.reading import generations
from replaysvc.wire.generated.control_pb2 import Request
from tests.disk import Disk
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
FLAGS = ("--no-journal", "--checkpoint-every", 2)
SPAWN = multiprocessing.get_context("spawn")
JOURNAL_FLAGS = ("--checkpoint-every", 10)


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

    def __init__(self, server, relay, flags=FLAGS):
        self.server, self.relay, self.flags = server, relay, flags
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
        self.server.start(None, *self.flags)


class JournalFaults(Faults):
    def __init__(self, server, relay, disk):
        super().__init__(server, relay, JOURNAL_FLAGS)
        self.disk = disk

    def all(self):
        return [*super().all(), self.power_cut, self.full_disk, self.kill_during_recovery]

    def power_cut(self):
        self.disk.set("stuck")  # so that there is something written and not synced
        time.sleep(random.uniform(0, 0.3))
        self.disk.cut_power()
        self.disk.set("stuck", False)
        self._start()

    def full_disk(self):
        self.disk.set("full")
        time.sleep(random.uniform(0.5, 2))
        self.disk.set("full", False)

    def kill_during_recovery(self):
        self.server.kill()
        self.earlier_losses = self.losses
        self.server.launch(None, *self.flags)
        eventually(lambda: self.server.events("restoring") or self.server.events("serving"))
        time.sleep(random.uniform(0, 0.3))
        self.kill_server()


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


def deal(faults, count, heartbeats):
    """Deals faults from a shuffled deck. After each, every client must be moving again."""

    def seconds_until_all_move():
        since = time.time()
        eventually(lambda: min(heartbeats) > since, "every client to go on")
        return time.time() - since

    seconds_until_all_move()
    deck, resumptions = [], collections.defaultdict(list)
    for _ in range(count):
        time.sleep(random.uniform(0.2, 1.5))
        deck = deck or random.sample(faults, len(faults))
        fault = deck.pop()
        fault()
        resumptions[fault.__name__].append(seconds_until_all_move())
    for name, seconds in sorted(resumptions.items()):
        print(
            f"{len(seconds)} {name}: all clients were moving {statistics.median(seconds):.2f} s "
            f"after its end (median), {max(seconds):.2f} s at worst"
        )


def new_server(stack):
    server = ServerProcess(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    stack.callback(server.kill)
    return server


def run(stack, fault_count, actor_count):
    server = new_server(stack).start(TABLES, *FLAGS)
    relay = stack.enter_context(Relay(server.port))
    heartbeats, done, results = SPAWN.Array("d", actor_count + 1), SPAWN.Event(), SPAWN.Queue()
    jobs = [(act, (relay.address, i, heartbeats, done, results)) for i in range(actor_count)]
    for target, arguments in [*jobs, (learn, (relay.address, heartbeats, done))]:
        SPAWN.Process(target=target, args=arguments, daemon=True).start()
    faults = Faults(server, relay)
    deal(faults.all(), fault_count, heartbeats)
    done.set()
    reports = sorted(results.get(timeout=PATIENCE) for _ in range(actor_count))
    faults.graceful_restart()
    stored = drain(server.address)
    verdicts = [account(*report, stored, faults.losses) for report in reports]
    return all(verdicts)


def two_shards(stack, config):
    shards = []
    for server in (new_server(stack), new_server(stack)):
        disk = Disk(server)
        server.file.write_text(yaml.safe_dump(config))
        relay = stack.enter_context(Relay(server.start(None, *JOURNAL_FLAGS).port))
        shards.append(JournalFaults(server, relay, disk))
    return shards


def run_with_followers(stack, fault_count):
    shards, folder = (
        two_shards(stack, chaos_steps.CONFIG),
        stack.enter_context(tempfile.TemporaryDirectory()),
    )
    clients = chaos_steps.Clients([shard.relay.address for shard in shards], folder)
    faults = [x for shard in shards for x in shard.all() if x != shard.nan_priority]
    deal(faults + 2 * clients.faults(), fault_count, clients.heartbeats)
    verdicts = [clients.finish()]
    for shard in shards:
        shard.power_cut()
    with replaysvc.connect([shard.server.address for shard in shards], PATIENCE) as replay:
        verdicts.append(clients.account("new", replay.buffer("steps")))
    return all(verdicts) and not any(shard.losses for shard in shards)


def run_with_journal(stack, fault_count):
    shards = two_shards(stack, chaos_journal.CONFIG)
    addresses, results = [shard.relay.address for shard in shards], SPAWN.Queue()
    # The readers go on until the writers have closed, which may have to wait for them.
    groups = [(jobs, SPAWN.Event()) for jobs in (chaos_journal.WRITERS, chaos_journal.READERS)]
    clients = [(job, done) for jobs, done in groups for job in jobs]
    heartbeats, reports = SPAWN.Array("d", len(clients)), {}
    for slot, (job, done) in enumerate(clients):
        arguments = (*job, addresses, heartbeats, slot, done, results)
        SPAWN.Process(target=chaos_journal.run_client, args=arguments, daemon=True).start()
    deal([fault for shard in shards for fault in shard.all()], fault_count, heartbeats)
    for jobs, done in groups:
        done.set()
        reports.update(results.get(timeout=PATIENCE) for _ in jobs)
    for shard in shards:
        shard.power_cut()
    losses = sum(len(shard.losses) for shard in shards)
    print(f"the servers reported {losses} losses")
    servers = [shard.server for shard in shards]
    return (
        chaos_journal.account(servers, [reports[slot] for slot in sorted(reports)]) and not losses
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--journal", action="store_true", help="on two shards, with every table")
    parser.add_argument("--steps", action="store_true", help="on two shards, with followers")
    parser.add_argument("--faults", type=int, help="45, or 300 on two shards")
    parser.add_argument("--actors", type=int, default=3, help="without --journal")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    with contextlib.ExitStack() as stack:
        if arguments.steps:
            passed = run_with_followers(stack, arguments.faults or 300)
        elif arguments.journal:
            passed = run_with_journal(stack, arguments.faults or 300)
        else:
            passed = run(stack, arguments.faults or 45, arguments.actors)
    print("every item is accounted for" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
