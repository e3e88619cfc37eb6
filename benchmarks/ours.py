"""replaysvc as a contender, with default settings."""

import replaysvc
from benchmarks import workloads
from benchmarks.workloads import Stopwatch


def make_adder(address, work):
    return replaysvc.connect(address).adder(work.table("ours"))


def flush(adder):
    adder.flush()


def add_vector(address, work, seconds):
    first, steps = workloads.vector_steps(work)
    with replaysvc.connect(address).vector_adder(work.table("ours"), work.envs) as adder:
        adder.add_first(first)
        with Stopwatch() as watch:
            while watch.elapsed < seconds:
                for _ in range(10):
                    adder.add(*next(steps))
            adder.flush()
            watch.count = adder.stats().steps
    return watch.result


def open_batches(address, work, batch_size, as_tensors):
    replay, table = replaysvc.connect(address), work.table("ours")
    return iter(
        (replay.dataset if as_tensors else replay.batches)(
            table, batch_size, view=workloads.VIEWS.get(work.kind)
        )
    )
