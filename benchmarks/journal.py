"""What the journal costs: `python -m benchmarks.journal`.

The data directories are in the temporary folder. Set TMPDIR to measure another disk.
"""

import argparse
import concurrent.futures
import contextlib
import logging
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import yaml

import replaysvc
from benchmarks import trials, workloads
from benchmarks.harness import CONTEXT, heading, row, times
from benchmarks.workloads import Work
from replaysvc.checkpoints import journal
from tests.harness import ServerProcess

SMALL = Work("small", "transitions")
WORKS = {
    "small steps, as transitions": SMALL,
    "small steps, 64 environments, in a step table": Work("small", "steps", envs=64),
    "Atari, as transitions": Work("atari", "transitions", frames_once=True),
    "Atari, in a step table": Work("atari", "steps", frames_once=True),
}
ALL_TABLES = workloads.config(only=("transitions", "steps"))["tables"]
FLUSHES = 200


@contextlib.contextmanager
def serving(work, *flags, **settings):
    """A server with the one table. It is killed at the end, so nothing is saved."""
    with tempfile.TemporaryDirectory() as folder:
        server, name = ServerProcess(Path(folder)), work.table("ours")
        config = {"tables": {name: ALL_TABLES[name] | settings}, "weights": ["policy"]}
        server.file.write_text(yaml.safe_dump(config))
        try:
            yield server.start(None, "--checkpoint-every", 0, *flags)
        finally:
            server.kill()


def adding(rounds, seconds):
    heading("Adding, with the final flush", "steps a second", "without", "with", "ratio", "range")
    for title, work in WORKS.items():
        with serving(work, "--no-journal") as plain, serving(work) as journaled:
            rates = [
                [_rate(each, work, seconds) for each in (plain, journaled)] for _ in range(rounds)
            ]
        ratios = sorted(ours / without for without, ours in rates)
        medians = map(statistics.median, zip(*rates, strict=True))
        row(
            title,
            *medians,
            times(statistics.median(ratios), 1),
            f"{ratios[0]:.2f}-{ratios[-1]:.2f}",
        )


def _rate(server, work, seconds):
    rate = trials.add("ours", server.address, work, seconds).rate
    with replaysvc.connect(server.address) as replay:
        replay.clear(work.table("ours"))
    return rate


def flushing():
    heading("One step and a flush, on an idle server", "milliseconds", "median", "99th percentile")
    first, steps = workloads.episodes("small")[0]
    for title, flags in {"without the journal": ("--no-journal",), "with it": ()}.items():
        with (
            serving(SMALL, *flags) as server,
            replaysvc.connect(server.address).adder(SMALL.table("ours")) as adder,
        ):
            adder.add_first(first)
            _time_each(title, steps[:FLUSHES], lambda step: (adder.add(*step), adder.flush()))
    with tempfile.TemporaryFile(buffering=0) as file:
        pieces = [os.urandom(500) for _ in range(FLUSHES)]
        _time_each("the disk's sync", pieces, lambda x: (file.write(x), os.fdatasync(file)))


def _time_each(title, values, action):
    spans = []
    for value in values:
        time.sleep(0.01)
        began = time.perf_counter()
        action(value)
        spans.append(1000 * (time.perf_counter() - began))
    row(title, statistics.median(spans), statistics.quantiles(spans, n=100)[-1])


def recovering(steps):
    heading("Recovery after kill -9", "journal", "items", "MB", "seconds", "microseconds an item")
    for title, work in list(WORKS.items())[::2]:
        for count in (steps, 10 * steps):
            with serving(work, "--journal-limit", 1e6) as server:
                trials.add("ours", server.address, work, steps=count)
                server.kill()
                size = sum(each.path.stat().st_size for each in journal.segments(server.data))
                (event,) = server.start().events("restored")
            items, seconds = event["items"], event["seconds"]
            row(title, items, size / 1e6, seconds, 1e6 * seconds / items)


def restarting(saved):
    heading(f"A start with {saved:,} saved items", "after", "seconds", "CPU seconds")
    with serving(SMALL, max_size=saved) as server:
        trials.add("ours", server.address, SMALL, steps=saved)
        server.stop()
        row("(their save)", server.events("checkpoint")[-1]["seconds"], "")
        row("a clean stop", *(clean := _time_start(server)))
        trials.add("ours", server.address, SMALL, steps=400)
        server.kill()
        row("kill -9, with 400 more in the journal", *(recovery := _time_start(server)))
        row("ratio", *map(times, recovery, clean))


def _time_start(server):
    began = time.monotonic()
    server.start()
    spent = [psutil.Process(pid).cpu_times() for pid in (server.process.pid, server.engine_pid)]
    return time.monotonic() - began, sum(each.user + each.system for each in spent)


def publishing(megabytes):
    places = "publisher", "supervisor", "engine", "all"
    heading(f"Publishing {megabytes} MB three times", "peak MB", *places, "seconds each")
    for title, flags in {"without the journal": ("--no-journal",), "with it": ()}.items():
        with (
            serving(SMALL, *flags) as server,
            concurrent.futures.ProcessPoolExecutor(1, CONTEXT) as publisher,
        ):
            seconds, peak = publisher.submit(_publish, server.address, megabytes).result()
            peaks = [peak, *map(_peak_megabytes, (server.process.pid, server.engine_pid))]
        row(title, *peaks, sum(peaks), seconds)
    with tempfile.TemporaryFile() as file:
        content, began = os.urandom(megabytes * 10**6), time.perf_counter()
        file.write(content)
        os.fdatasync(file)
        row("the disk's write and sync", *[""] * len(places), time.perf_counter() - began)


def _publish(address, megabytes):
    values, spans = np.random.default_rng(0).random(megabytes * 250_000, np.float32), []
    policy = replaysvc.connect(address).weights("policy")
    for _ in range(3):
        began = time.perf_counter()
        policy.publish(values)
        spans.append(time.perf_counter() - began)
    return statistics.median(spans), _peak_megabytes(os.getpid())


def _peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def filling(seconds):
    title = "One adder into a full table, with --journal-limit 32"
    heading(title, "", "steps a second", "largest journal, MB", "a save, MB", "its seconds")
    for (title, work), size in zip(list(WORKS.items())[::2], (200_000, 40_000), strict=True):
        with (
            serving(work, "--journal-limit", 32, max_size=size) as server,
            concurrent.futures.ThreadPoolExecutor() as pool,
        ):
            rate, largest = pool.submit(trials.add, "ours", server.address, work, seconds), 0
            while concurrent.futures.wait([rate], 0.25).not_done:
                largest = max(largest, server.metric("journal_bytes"))
            saves = server.view().status.checkpoints
        row(title, rate.result().rate, largest / 1e6, saves.last_bytes / 1e6, saves.last_seconds)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.journal", description=__doc__)
    names = ["adding", "flushing", "recovering", "restarting", "publishing", "filling"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=5, help="for each median")
    parser.add_argument("--seconds", type=float, default=2.0, help="of each measurement")
    parser.add_argument("--steps", type=int, default=30_000, help="in the smaller journal")
    arguments = parser.parse_args()
    logging.getLogger("replaysvc").setLevel(logging.ERROR)
    if "adding" in arguments.only:
        adding(arguments.rounds, arguments.seconds)
    if "flushing" in arguments.only:
        flushing()
    if "recovering" in arguments.only:
        recovering(arguments.steps)
    if "restarting" in arguments.only:
        restarting(700_000)
    if "publishing" in arguments.only:
        publishing(200)
    if "filling" in arguments.only:
        filling(15 * arguments.seconds)


if __name__ == "__main__":
    main()
