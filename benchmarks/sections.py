"""The parts of the benchmark. Each prints a table; the first two also return their ratios."""

import statistics
import subprocess
import sys

from benchmarks import harness, trials
from benchmarks.harness import Server, heading, row, times
from benchmarks.workloads import Work

SMALL, SMALL_SEQUENCES = Work("small", "transitions"), Work("small", "sequences")
ATARI, ATARI_SEQUENCES = Work("atari", "transitions"), Work("atari", "sequences")
ONCE, ONCE_SEQUENCES = (work._replace(frames_once=True) for work in (ATARI, ATARI_SEQUENCES))
LABELS = {
    SMALL: "5-step, small",
    SMALL._replace(envs=64): "5-step, small, 64 environments",
    SMALL_SEQUENCES: "sequences 80/40, small",
    ATARI: "5-step, Atari",
    ONCE: "5-step, Atari, frames once",
    ATARI_SEQUENCES: "sequences 80/40, Atari",
    ONCE_SEQUENCES: "sequences 80/40, Atari, frames once",
}
# The work, the batch size, and whether through tf.data.
READINGS = [
    *((SMALL, size, as_tensors) for size in (256, 32) for as_tensors in (False, True)),
    (SMALL_SEQUENCES, 32, False),
    (ATARI, 256, False),
    *((work, 32, False) for work in (ATARI, ONCE, ATARI_SEQUENCES, ONCE_SEQUENCES)),
]
_SPEED_COLUMNS = (
    *("ours", "Acme", "Reverb", "limit", "against Acme", "against Reverb", "of the limit"),
    *("our CPU, us", "Acme's CPU, us"),
)


def _speed_row(label, results):
    ours, acme, reverb, limit = (results[contender][0] for contender in trials.MODULES)
    ratios = times(ours, acme), times(ours, reverb), f"{ours / limit:.0%}"
    row(label, ours, acme, reverb, limit, *ratios, results["ours"][1], results["Acme"][1])
    return ours / acme


def adding(bench):
    heading("Adding, in steps a second", "work", *_SPEED_COLUMNS)
    ratios = {}
    for work, label in LABELS.items():
        with Server() as server:

            def measure(contender, work=work, server=server):
                server.clear()
                return bench.run("add", contender, server.address, work, bench.seconds)

            ratios[f"add {label}"] = _speed_row(label, bench.medians(trials.MODULES, measure))
    return ratios


def _fill(bench, server, work, contenders=("ours", "Acme")):
    steps = 20_000 if work == SMALL_SEQUENCES else 5000
    for contender in contenders:
        if not server.replay.tables()[work.table(contender.lower())].size:
            bench.run("add", contender, server.address, work, steps=steps)


def sampling(bench):
    heading("Sampling, in items a second", "work", *_SPEED_COLUMNS)
    ratios = {}
    with Server() as server:
        for work, size, as_tensors in READINGS:
            _fill(bench, server, work)
            arguments = server.address, work, size, as_tensors, bench.seconds
            results = bench.medians(
                trials.MODULES, lambda c, a=arguments: bench.run("sample", c, *a)
            )
            label = f"{LABELS[work]}, batches of {size}{', tf.data' * as_tensors}"
            ratios[f"sample {label}"] = _speed_row(label, results)
    return ratios


def memory(bench):
    heading("Server memory, in bytes an item", "work", "ours", "Acme", "against Acme")
    for work, label in LABELS.items():
        if work.envs == 1:
            steps = 80_000 if work == SMALL_SEQUENCES else 16_000
            sizes = []
            for contender in ("ours", "Acme"):
                with Server() as server:
                    bench.run("add", contender, server.address, work, steps=steps)
                    sizes.append(server.bytes_an_item())
            row(label, *sizes, times(*sizes))


def paced(bench):
    heading("64 adders, each at 50 steps a second", "measure", "ours", "Acme", "against Acme")
    results = []
    for contender in ("ours", "Acme"):
        with Server() as server:
            result = bench.run("paced", contender, server.address, SMALL, 64, 50, 15)
            results.append((result.rate, result.cpu, server.bytes_an_item()))
    labels = "steps a second reached", "client CPU, us a step", "server memory, bytes an item"
    for label, *pair in zip(labels, *results, strict=True):
        row(label, *pair, times(*pair))


def latency(bench):
    heading("Latency, 5-step, small", "measure", "ours", "Acme")
    with Server() as server:
        calls, delays = [], []
        for contender in ("ours", "Acme"):
            work, table = SMALL._replace(episode=100), SMALL.table(contender.lower())
            calls.append(bench.run("add_latencies", contender, server.address, work, 100, 100e-6))
            delays.append(bench.run("time_to_table", contender, server.address, SMALL, table, 15))
    labels = "median", "99th percentile", "99th percentile at an episode's end"
    for label, *pair in zip(labels, *calls, strict=True):
        row(f"one `add`, {label}, us", *pair)
    row("from a lone `add` until its item can be sampled, ms", *delays)


def waiting(bench):
    heading("The share of its time that a learner waits for data", "work", "ours", "Acme")
    with Server() as server:
        for work, size, step in ((SMALL, 256, 5), (ATARI, 32, 5), (SMALL_SEQUENCES, 32, 2)):
            _fill(bench, server, work)
            arguments = server.address, work, size, step / 1000, 2 * bench.seconds
            shares = [bench.run("waiting_share", c, *arguments) for c in ("ours", "Acme")]
            row(
                f"{LABELS[work]}, batches of {size}, steps of {step} ms",
                *map("{:.0%}".format, shares),
            )


def crowd(bench):
    heading("16 actors and one learner, 5-step, small", "a second", "ours", "Acme", "against Acme")
    results = []
    for contender in ("ours", "Acme"):
        with (
            Server() as server,
            harness.CONTEXT.Manager() as manager,
            harness.processes(16) as pool,
        ):
            barrier, seconds = manager.Barrier(17), 5 * bench.seconds
            arguments = contender, server.address, SMALL, barrier, seconds
            actors = [pool.submit(trials.act_from, *arguments) for _ in range(16)]
            barrier.wait(300)
            learner = bench.run("sample", contender, server.address, SMALL, 256, False, seconds - 1)
            steps, durations = zip(*(actor.result() for actor in actors), strict=True)
            results.append((sum(steps) / max(durations), learner.rate))
    for label, *pair in zip(("steps added", "items sampled"), *results, strict=True):
        row(label, *pair, times(*pair))


def scale(bench):
    columns = "adding, us a step", "sampling, us an item", "server memory, bytes an item"
    heading("At ten times the size, 5-step, small", "setting", *columns)
    settings = [
        ("a table of 100,000, episodes of 1,000, 64 environments", 100_000, 1000, 64),
        ("a table of 1,000,000", 1_000_000, 1000, 64),
        ("episodes of 10,000", 100_000, 10_000, 64),
        ("640 environments", 100_000, 1000, 640),
    ]
    for label, size, episode, envs in settings:
        work = SMALL._replace(episode=episode, envs=envs)
        with Server(max_size=size) as server:
            while server.replay.tables()[work.table("ours")].size < size:
                bench.run("add", "ours", server.address, work, 0.5)
            each = server.bytes_an_item()
            added = bench.run("add", "ours", server.address, work, 2 * bench.seconds)
            sampled = bench.run("sample", "ours", server.address, work, 256, False, bench.seconds)
            row(label, 1e6 / added.rate, 1e6 / sampled.rate, each)


_IMPORT = """
import time
started = time.perf_counter()
{}
print(time.perf_counter() - started, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def importing(bench):
    heading("Importing", "measure", "ours", "Acme", "against Acme")
    results = []
    for statement in ("import replaysvc", "import tests.acme_setup, acme.adders.reverb"):
        command = [sys.executable, "-c", _IMPORT.format(statement)]
        runs = [
            subprocess.run(command, capture_output=True, check=True).stdout.split()
            for _ in range(5)
        ]
        seconds, kilobytes = (
            statistics.median(map(float, column)) for column in zip(*runs, strict=True)
        )
        results.append((seconds, kilobytes / 1024))
    for label, *pair in zip(("seconds", "peak memory, MiB"), *results, strict=True):
        row(label, *pair, times(*pair))
