"""What watching a run costs: `python -m benchmarks.actors`.

Adding and sampling are timed with and without reports by turns. The supervisor gets real reports at
the rate of so many actor processes, though from a few connections.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import statistics
import threading
import time
import urllib.request
from unittest import mock

import psutil

import replaysvc
from benchmarks import workloads
from benchmarks.harness import heading, row
from benchmarks.workloads import Stopwatch, Work
from replaysvc.adders.watching import activity
from replaysvc.watching import peek_samples, reports
from replaysvc.watching.readers import ReaderMeter
from replaysvc.wire.actors import REPORT_SECONDS
from replaysvc.wire.generated.watching_pb2 import ClientMessage, Copy, Report
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel

WORKS = (
    Work("small", "transitions"),
    Work("small", "steps"),
    Work("small", "steps", episode=20),
    Work("small", "transitions", envs=64),
    Work("small", "steps", envs=64),
    Work("small", "steps", envs=256),
    Work("atari", "transitions", frames_once=True),
)
SENDERS = 4
COUNTING = ("count", "give_up", "add_vector_step", "end_in_vector")


@contextlib.contextmanager
def without_reports():
    with (
        mock.patch.object(reports, "watch_adder", lambda *_: None),
        mock.patch.multiple(activity.Episodes, **dict.fromkeys(COUNTING, lambda *_: None)),
        mock.patch.multiple(ReaderMeter, ask=lambda *_: None, count=lambda *_: None),
        mock.patch.object(peek_samples.RecentBlocks, "add", lambda *_: None),
    ):
        yield


def add(replay, work, seconds):
    table = work.table("ours")
    if work.envs == 1:
        workloads.episodes(work.data, work.episode)
        with Stopwatch() as watch, replay.adder(table) as adder:
            watch.count = workloads.play([adder], work, lambda _: watch.elapsed < seconds)
    else:
        first, steps = workloads.vector_steps(work)
        with Stopwatch() as watch, replay.vector_adder(table, work.envs) as adder:
            adder.add_first(first)
            while watch.elapsed < seconds:
                adder.add(*next(steps))
                watch.count += work.envs
    replay.clear(table)
    return watch.result


def sample(replay, work, seconds):
    with replay.batches(work.table("ours"), 256) as batches:
        next(batches)
        with Stopwatch() as watch:
            while watch.elapsed < seconds:
                next(batches)
                watch.count += 1
    return watch.result


def compare(label, run, rounds, seconds):
    run(seconds / 4)  # the first makes the caches and connections
    pairs = []
    for index in range(rounds):
        pair = {}
        for has_reports in (False, True)[:: 1 if index % 2 else -1]:
            with contextlib.nullcontext() if has_reports else without_reports():
                pair[has_reports] = run(seconds)
        pairs.append((pair[False], pair[True]))
    row(
        label,
        *(statistics.median(x.rate for x in side) for side in zip(*pairs, strict=True)),
        f"{statistics.median(b.rate / a.rate for a, b in pairs) - 1:+.1%}",
        f"{statistics.median(b.cpu / a.cpu for a, b in pairs) - 1:+.1%}",
    )


def sampling(rounds, seconds):
    heading("Sampling", "table", "batches/s without", "with", "speed", "CPU a batch")
    with replaysvc.serve(workloads.config(100_000, ("transitions", "steps"))) as server:
        replay = replaysvc.connect(server.address)
        for work in WORKS[:2]:
            with replay.adder(work.table("ours")) as adder:
                workloads.play([adder], work, lambda steps: steps < 10_000)
            compare(work.kind, functools.partial(sample, replay, work), rounds, seconds)


def adding(rounds, seconds):
    heading("Adding", "work", "steps/s without", "with", "speed", "CPU a step")
    with replaysvc.serve(workloads.config(100_000, ("transitions", "steps"))) as server:
        replay = replaysvc.connect(server.address)
        for work in WORKS:
            label = f"{work.data} {work.kind}, {work.envs} env, episodes of {work.episode}"
            compare(label, functools.partial(add, replay, work), rounds, seconds)


def send_reports(address, table, actors, stop):
    """Each actor's report, with as much of a copy as a slow actor may send. Returns how many."""
    copy, sent, began = Copy(table=table, request=bytes(4096), items=16), 0, time.monotonic()
    with contextlib.closing(Channel(address)) as channel:
        while not stop.wait(began + sent * REPORT_SECONDS / len(actors) - time.monotonic()):
            actor = actors[sent % len(actors)]
            report = Report(id=actor, name=f"actor-{actor}", tables=[table], count=sent)
            message = ClientMessage(adders=[report], copies=[copy])
            messages.post(channel, messages.MESSAGE_TABLE, message.SerializeToString(), 60)
            sent += 1
    return sent


def milliseconds(call, *arguments):
    def once():
        began = time.perf_counter()
        call(*arguments)
        return 1000 * (time.perf_counter() - began)

    return statistics.median(once() for _ in range(5))


def get(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}") as response:
        return response.read()


def supervising(seconds):
    heading(
        "The supervisor",
        *("actors", "listed", "messages/s", "its CPU", "engine's CPU", "its MB"),
        *("first actors(), ms", "later, ms", "/metrics, ms", "page, ms"),
    )
    table = Work("small", "steps").table("ours")
    for count in (20, 2000):
        stop, before = threading.Event(), set(psutil.Process().children())
        with (
            replaysvc.serve(workloads.config(1000, ("steps",))) as server,
            concurrent.futures.ThreadPoolExecutor(SENDERS) as pool,
        ):
            (supervisor,) = set(psutil.Process().children()) - before
            processes, began = (supervisor, *supervisor.children()), time.monotonic()
            parts = (range(first, count, SENDERS) for first in range(SENDERS))
            sent = [pool.submit(send_reports, server.address, table, part, stop) for part in parts]
            for process in processes:
                process.cpu_percent()
            time.sleep(max(seconds, 5 * REPORT_SECONDS))
            loads = [f"{process.cpu_percent():.0f}%" for process in processes]
            stop.set()
            rate = sum(each.result() for each in sent) / (time.monotonic() - began)
            replay = replaysvc.connect(server.address)
            with Stopwatch() as first:  # it waits behind any messages that are still unread
                listed = len(replay.actors())
                waited = 1000 * first.elapsed
            row(
                *(count, listed, rate, *loads, supervisor.memory_info().rss / 1e6, waited),
                milliseconds(replay.actors),
                *(milliseconds(get, server.admin_address, x) for x in ("/metrics", "/recent.json")),
            )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.actors", description=__doc__)
    parser.add_argument("--only", choices=("adding", "sampling", "supervising"))
    parser.add_argument("--rounds", type=int, default=5, help="for each median")
    parser.add_argument("--seconds", type=float, default=2 * REPORT_SECONDS, help="of each round")
    arguments = parser.parse_args()
    if arguments.only in (None, "adding"):
        adding(arguments.rounds, arguments.seconds)
    if arguments.only in (None, "sampling"):
        sampling(arguments.rounds, arguments.seconds)
    if arguments.only in (None, "supervising"):
        supervising(arguments.seconds)


if __name__ == "__main__":
    main()
