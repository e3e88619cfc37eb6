"""What the journal costs: `python -m benchmarks.journal`.

The data directories are in the temporary folder. Set TMPDIR to measure another disk.
"""

import argparse
import contextlib
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

import replaysvc
from benchmarks import trials, workloads
from benchmarks.harness import heading, row, times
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
def serving(work, *flags):
    """A server with the one table. It is killed at the end, so nothing is saved."""
    with tempfile.TemporaryDirectory() as folder:
        server, name = ServerProcess(Path(folder)), work.table("ours")
        try:
            yield server.start({name: ALL_TABLES[name]}, "--checkpoint-every", 0, *flags)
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


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.journal", description=__doc__)
    names = ["adding", "flushing", "recovering"]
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


if __name__ == "__main__":
    main()
