"""Step tables, beside a local `Buffer` and its peers. The server shares the same cores.

The `trial_` functions run in a contender's own process, and the `_for_ever` ones beside them.
"""

import contextlib
import functools
import itertools
import os
import resource
import statistics
import sys
import tempfile
import time

import numpy as np
import psutil

import replaysvc
from benchmarks import buffer, harness, peers, workloads
from benchmarks.buffer import repeat
from benchmarks.harness import Bench, heading, row, times
from benchmarks.sections import crowd_rates
from benchmarks.workloads import Stopwatch, Work

MILLION = 1_000_000
_STACKS = {**workloads.ENVIRONMENTS["atari_first"]["observation"], "frame_stack_axis": 0}
ENVIRONMENTS = {
    "small": workloads.ENVIRONMENTS["small"],
    "atari_first": {**workloads.ENVIRONMENTS["atari_first"], "observation": _STACKS},
}


class Table(peers.Ours):
    """A step table, through the calls of a local buffer."""

    def __init__(self, address, data="small", kind="1-step", envs=1, **options):
        self.replay, self.options = replaysvc.connect(address), options
        super().__init__(data, kind, envs, None)

    def open(self):
        num_envs = self.envs if self.envs > 1 else None
        self.buffer = self.replay.buffer("steps", num_envs=num_envs, **self.options)
        self.add = self.buffer.add

    def finish(self):
        self.buffer.flush()


@contextlib.contextmanager
def serving(data="small", max_size=MILLION, on_disk=False, shards=1, **settings):
    table = {"steps": {}, "environment": ENVIRONMENTS[data], "max_size": max_size, **settings}
    with contextlib.ExitStack() as stack:
        addresses = []
        for _ in range(shards):
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if on_disk else None
            server = replaysvc.serve({"tables": {"steps": table}}, data_dir=folder)
            addresses.append(stack.enter_context(server).address)
        yield ",".join(addresses)


def servers():
    children = psutil.Process().children(recursive=True)
    return [x for x in children if "multiprocessing" not in " ".join(x.cmdline())]


def fill(_, address, steps, data="small", envs=1000):
    table = Table(address, data, envs=envs)
    for step in itertools.islice(table.endless_steps(), -(-steps * 1002 // 1000 // envs)):
        table.add(*step)
    table.buffer.close()


def trial_add(_, address, envs, seconds):
    table = Table(address, envs=envs)
    steps = table.endless_steps()

    def add():
        for step in itertools.islice(steps, 10):
            table.add(*step)

    with table.buffer:
        return repeat(add, 10 * envs, seconds, table.finish)


def step_adding(bench):
    columns = (
        "work",
        "in memory",
        "with --data-dir",
        "fastest peer",
        "against it",
        "with --data-dir",
    )
    heading("Step tables: adding until flushed, in steps a second", *columns)
    for label, (data, envs) in list(buffer.ADDING.items())[:3]:
        with serving() as memory, serving(on_disk=True) as disk:

            def measure(name, data=data, envs=envs):
                if name in peers.PEERS:
                    return bench.call(buffer.trial_add, name, data, envs, bench.seconds)
                return bench.call(trial_add, "ours", name, envs, bench.seconds)

            rates = [
                rate for rate, _ in bench.medians([memory, disk, *peers.PEERS], measure).values()
            ]
        best = max(rates[2:])
        row(label, *rates[:2], best, times(rates[0], best), times(rates[1], best))


def act_for_ever(address, ready, rate=10_000, adders=1):
    """Each adder is one environment, and takes `rate` steps a second."""
    if adders > 10:
        # A thread that waits for the GIL wakes at this interval, and each adder has five threads.
        sys.setswitchinterval(0.5)
    replay, (first, steps) = replaysvc.connect(address), workloads.episodes("small")[0]
    made = [replay.adder("steps") for _ in range(adders)]
    ready.wait()
    began, count = time.perf_counter(), 0
    while True:
        for adder in made:
            adder.add_first(first)
        for step in steps:
            for adder in made:
                adder.add(*step)
            if (ahead := (count := count + 1) / rate - (time.perf_counter() - began)) > 0.005:
                time.sleep(ahead)


@functools.lru_cache(1)
def _follower(address, kind):
    return Table(address, kind=kind)


def trial_sample(_, address, kind, size, seconds):
    return repeat(_follower(address, kind).sampler(size), size, seconds)


def step_sampling(bench):
    columns = "work", "step table", "local Buffer", "against it"
    heading("Step tables: sampling while an actor adds 10,000 steps a second", *columns)
    for label, (data, kind, size) in buffer.SAMPLING.items():
        if data != "small":
            continue
        sampler = {"prioritized": peers.EXPONENT} if kind == "prioritized" else "uniform"
        with serving(sampler=sampler) as address:
            bench.call(fill, "ours", address, MILLION, envs=1)

            def measure(name, kind=kind, size=size):
                if name == "local":
                    return bench.call(
                        buffer.trial_sample, "ours", "small", kind, size, bench.seconds
                    )
                ready = harness.CONTEXT.Barrier(2)
                with harness.running([act_for_ever], address, ready):
                    ready.wait(300)
                    return bench.call(trial_sample, name, address, kind, size, bench.seconds)

            (ours, _), (local, _) = bench.medians(["follower", "local"], measure).values()
        row(label, ours, local, times(ours, local))


def stamp_for_ever(address):
    """One step every 10 ms, whose reward is the time."""
    table, seen = Table(address), np.zeros(17, np.float32)
    while True:
        table.add(seen, np.zeros(6), time.monotonic() % 4096, seen, False, False)
        time.sleep(0.01)


def trial_delays(_, address, seconds):
    follower, delays = Table(address).buffer, []
    follower.sample(1)
    known, began = len(follower), time.monotonic()
    while time.monotonic() - began < seconds:
        if len(follower) > known:
            now, stamps = time.monotonic(), next(follower.scan(MILLION)).data.reward
            delays, known = (
                [*delays, *((now - stamps[known:].astype(float) + 1) % 4096 - 1)],
                len(stamps),
            )
        time.sleep(0.001)
    return np.percentile(delays, [50, 99]).tolist()


def trial_catch_up(_, address, **options):
    """Steps a second, and the process's peak memory in MB."""
    with Stopwatch() as watch:
        watch.count = len(Table(address, **options).buffer)
    return watch.result.rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def step_following(bench):
    heading("Step tables: from `add` to a learner, one step every 10 ms", "median, s", "99%, s")
    with serving(on_disk=True) as address, harness.running([stamp_for_ever], address):
        row(*bench.call(trial_delays, "ours", address, 10 * bench.seconds))
    heading("Step tables: a late learner fetches a million steps", "written by", "steps a second")
    for label, envs in (("1 environment", 1), ("1,000 environments", 1000)):
        with serving(on_disk=True) as address:
            bench.call(fill, "ours", address, MILLION, envs=envs)
            rates = [bench.call(trial_catch_up, "ours", address)[0] for _ in range(bench.rounds)]
            row(label, statistics.median(rates))
    heading("Step tables: a checkpoint, with the steps before it", "after", "MB written", "seconds")
    with serving(on_disk=True) as address, replaysvc.connect(address) as replay:
        for label, steps in (("a million steps", MILLION), ("1% more", MILLION // 100)):
            before = sum(process.io_counters().write_bytes for process in servers())
            bench.call(fill, "ours", address, steps)
            began = time.perf_counter()
            replay.checkpoint()
            seconds = time.perf_counter() - began
            written = sum(process.io_counters().write_bytes for process in servers()) - before
            row(label, written / 1e6, seconds)


def learn_for_ever(address, ready, part=None):
    """It samples seldom, so that its CPU goes to following."""
    follower = Table(address, part=part).buffer
    ready.wait()
    while True:
        follower.sample(256)
        time.sleep(0.05)


def crowd(address, roles, seconds):
    """Steps a second, the cores that the servers and each role took, and the servers' MB."""
    ready, replay = harness.CONTEXT.Barrier(len(roles) + 1), replaysvc.connect(address)
    with harness.running(roles, address, ready) as processes:
        ready.wait(600)
        groups = {act_for_ever: [], learn_for_ever: []}
        for role, process in zip(roles, processes, strict=True):
            groups[role.func].append(psutil.Process(process.pid))
        readings = []
        for pause in (10 + len(roles) * 2, seconds):  # a thousand adders are slow to connect
            time.sleep(pause)
            cpu = [
                sum(sum(x.cpu_times()[:2]) for x in each) for each in (servers(), *groups.values())
            ]
            readings.append(np.array([time.perf_counter(), replay.tables()["steps"].inserts, *cpu]))
        elapsed, *totals = readings[1] - readings[0]
        return *(total / elapsed for total in totals), sum(
            x.memory_info().rss for x in servers()
        ) / 1e6


def step_limits(bench):
    def actors(processes, adders, rate):
        return [functools.partial(act_for_ever, rate=rate, adders=adders)] * processes

    def learners(count, has_parts=False):
        return [
            functools.partial(learn_for_ever, part=(i, count) if has_parts else None)
            for i in range(count)
        ]

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    columns = "offered", "steps a second", "server's cores", "actors'", "learners'", "server, MB"
    heading("Step tables: crowds, with --data-dir", "setting", *columns)
    for label, shards, groups, count, has_parts in (
        ("1,000 actors, 1 learner", 1, (10, 100, 10), 1, False),
        ("8 actors, 8 learners", 1, (1, 8, 5000), 8, False),
        ("the same with `part`", 1, (1, 8, 5000), 8, True),
        ("8 actors at full speed, 1 learner", 1, (2, 4, MILLION), 1, False),
        ("the same on two shards", 2, (2, 4, MILLION), 1, False),
    ):
        with serving(on_disk=True, shards=shards) as address:
            offered = np.prod(groups) if groups[2] < MILLION else "all"
            row(
                label,
                offered,
                *crowd(address, actors(*groups) + learners(count, has_parts), 10 * bench.seconds),
            )

    columns = "added a second", "server, MB", "disk, MB", "fetched a second", "learner, MB"
    heading("Step tables: a million Atari steps, with --data-dir", *columns)
    with serving("atari_first", on_disk=True) as address, Bench(1, bench.seconds) as fresh:
        began = time.perf_counter()
        bench.call(fill, "ours", address, MILLION, "atari_first", 1)
        added = MILLION / (time.perf_counter() - began)
        with os.scandir(replaysvc.connect(address).checkpoint()) as entries:
            size = sum(entry.stat().st_size for entry in entries)
        late = fresh.call(trial_catch_up, "ours", address, data="atari_first", compress=True)
        row(added, sum(x.memory_info().rss for x in servers()) / 1e6, size / 1e6, *late)


def step_crowd(bench):
    heading("Step tables: 16 actors and one learner", "a second", "ours", "Acme", "against Acme")
    results = [
        crowd_rates(bench, contender, Work("small", kind), {"only": ("steps", "three")})
        for contender, kind in (("ours", "steps"), ("Acme", "three"))
    ]
    for label, *pair in zip(("steps added", "items sampled"), *results, strict=True):
        row(f"no limiter: {label}", *pair, times(*pair))
