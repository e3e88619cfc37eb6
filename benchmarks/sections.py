"""The parts of the benchmark. Each prints a table; adding and sampling also return their ratios."""

import statistics
import subprocess
import sys
import time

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


def queues(bench):
    heading("Adding to a queue, in steps a second", "work", "ours", "Acme", "against Acme")
    for work in (SMALL, SMALL_SEQUENCES):
        with Server(queue=True) as server:
            arguments = server.address, work, bench.seconds
            results = bench.medians(
                ("ours", "Acme"), lambda c, a=arguments: bench.run("add", c, *a)
            )
            rates = [rate for rate, _ in results.values()]
            row(LABELS[work], *rates, times(*rates))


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
    readers = "NumPy", "tf.function", "eager tf.data"
    contenders = "ours", "Acme", "limit"
    columns = [f"{reader}: {', '.join(contenders)}" for reader in readers]
    heading("The share of its time that a learner waits for data", "work", *columns)
    with Server() as server:
        for work, size, step in ((SMALL, 256, 5), (ATARI, 32, 5), (SMALL_SEQUENCES, 32, 2)):
            _fill(bench, server, work)
            cells = []
            for reader in readers:
                arguments = server.address, work, size, reader, step / 1000, bench.seconds
                shares = [bench.run("waiting_share", c, *arguments) for c in contenders]
                cells.append(", ".join(map("{:.0%}".format, shares)))
            row(f"{LABELS[work]}, batches of {size}, steps of {step} ms", *cells)


def crowd(bench):
    heading("16 actors and one learner, 5-step, small", "a second", "ours", "Acme", "against Acme")
    ratio = {"samples_per_insert": 4, "min_size": 1000, "error_buffer": 4000}
    for setting, limit in (("no limiter", {}), ("4 samples an insert", {"rate_limit": ratio})):
        results = [crowd_rates(bench, contender, SMALL, limit) for contender in ("ours", "Acme")]
        for label, *pair in zip(("steps added", "items sampled"), *results, strict=True):
            row(f"{setting}: {label}", *pair, times(*pair))


def crowd_rates(bench, contender, work, settings):
    """By the server's counts, while all are at work."""
    with Server(**settings) as server:
        roles = [trials.learn_for_ever, *[trials.act_for_ever] * 16]
        ready = harness.CONTEXT.Barrier(len(roles) + 1)
        with harness.running(roles, contender, server.address, work, ready):
            ready.wait(300)
            readings = []
            for pause in (4, 5 * bench.seconds):
                time.sleep(pause)
                table = server.replay.tables()[work.table(contender.lower())]
                readings.append((time.perf_counter(), table.inserts, table.samples))
    seconds, steps, items = (later - earlier for earlier, later in zip(*readings, strict=True))
    return steps / seconds, items / seconds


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
            costs = []
            for trial, options in (("add", ()), ("sample", (256, False))):
                arguments = trial, "ours", server.address, work, *options, bench.seconds
                rates = [bench.run(*arguments).rate for _ in range(bench.rounds)]
                costs.append(1e6 / statistics.median(rates))
            row(label, *costs, each)


_IMPORT = """
import time
started = time.perf_counter()
{}
print(time.perf_counter() - started, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def importing(bench):
    columns = "seconds", "peak memory, MiB", "against Acme's time", "against Acme's memory"
    heading("Importing", "statement", *columns)
    acme = _import_cost("import tests.acme_setup, acme.adders.reverb")
    row("`import acme.adders.reverb`", *acme, "", "")
    for statement in ("import replaysvc", "from replaysvc import adders, connect, datasets"):
        ours = _import_cost(statement)
        row(f"`{statement}`", *ours, *map(times, ours, acme))


def _import_cost(statement):
    command = [sys.executable, "-c", _IMPORT.format(statement)]
    runs = [subprocess.run(command, capture_output=True, check=True).stdout for _ in range(5)]
    columns = zip(*map(bytes.split, runs), strict=True)
    seconds, kilobytes = (statistics.median(map(float, column)) for column in columns)
    return seconds, kilobytes / 1024
