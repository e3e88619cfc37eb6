"""A server and a process for each contender, and the tables that results are printed in."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import statistics
import time

import psutil

import replaysvc
from benchmarks import trials, workloads

CONTEXT = multiprocessing.get_context("spawn")


def _silence():
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _run_silently(function, *arguments):
    _silence()
    function(*arguments)


@contextlib.contextmanager
def running(functions, *arguments):
    """Runs each function in a process of its own, until the block ends."""
    processes = [CONTEXT.Process(target=_run_silently, args=(f, *arguments)) for f in functions]
    for process in processes:
        process.start()
    try:
        yield processes
        assert all(process.is_alive() for process in processes), "a process died"
    finally:
        for process in processes:
            process.kill()
            process.join()


class Bench(contextlib.ExitStack):
    def __init__(self, rounds, seconds):
        super().__init__()
        self.rounds, self.seconds = rounds, seconds
        self._workers = {}

    def run(self, trial, contender, *arguments, **keywords):
        return self.call(getattr(trials, trial), contender, *arguments, **keywords)

    def call(self, trial, contender, *arguments, **keywords):
        if contender not in self._workers:
            self._workers[contender] = self.enter_context(
                concurrent.futures.ProcessPoolExecutor(1, CONTEXT, initializer=_silence)
            )
        future = self._workers[contender].submit(trial, contender, *arguments, **keywords)
        return future.result(timeout=600)

    def medians(self, contenders, measure):
        """Runs the contenders in turn, round after round: {contender: (rate, client CPU)}."""
        results = {contender: [] for contender in contenders}
        for _ in range(self.rounds):
            for contender in contenders:
                results[contender].append(measure(contender))
        return {
            contender: tuple(
                statistics.median(getattr(r, key) for r in runs) for key in ("rate", "cpu")
            )
            for contender, runs in results.items()
        }


class Server(contextlib.ExitStack):
    """A fresh server in other processes."""

    def __init__(self, **options):
        super().__init__()
        before = set(psutil.Process().children(recursive=True))
        self.address = self.enter_context(replaysvc.serve(workloads.config(**options))).address
        self._processes = set(psutil.Process().children(recursive=True)) - before
        self.replay = replaysvc.connect(self.address)
        self._idle_bytes = self._bytes()

    def clear(self):
        for name, table in self.replay.tables().items():
            if table.size:
                self.replay.clear(name)

    def bytes_an_item(self):
        time.sleep(0.5)
        items = sum(table.size for table in self.replay.tables().values())
        return (self._bytes() - self._idle_bytes) / items

    def _bytes(self):
        return sum(process.memory_info().rss for process in self._processes)


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(_cell(cell) for cell in cells) + " |", flush=True)


def times(ours, theirs):
    ratio = ours / theirs
    return (
        f"{ratio:.0f}x"
        if ratio >= 20
        else f"{ratio:.1f}x"
        if ratio >= 2
        else f"{ratio:.{2 + (ratio < 0.1)}f}x"
    )


def _cell(value):
    if isinstance(value, str):
        return value
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"
