"""One measurement each, run inside a contender's process."""

import ctypes
import gc
import importlib
import itertools
import time

import numpy as np
import psutil

from benchmarks import workloads
from benchmarks.workloads import Stopwatch

MODULES = {"ours": "ours", "Acme": "acme_replay", "Reverb": "stock_reverb", "limit": "limit"}


def _module(contender):
    return importlib.import_module(f"benchmarks.{MODULES[contender]}")


def add(contender, address, work, seconds=None, steps=None):
    """Steps a second, for a time or a number of steps, with the final flush."""
    module = _module(contender)
    if contender == "limit":
        return module.insert(address, work)
    if contender == "ours" and work.envs > 1:
        return module.add_vector(address, work, seconds)
    workloads.episodes(work.data, work.episode)
    adders = [module.make_adder(address, work) for _ in range(work.envs)]
    with Stopwatch() as watch:
        watch.count = workloads.play(
            adders, work, lambda done: done < steps if steps else watch.elapsed < seconds
        )
        for adder in adders:
            module.flush(adder)
    return watch.result


def sample(contender, address, work, batch_size, as_tensors, seconds):
    """Items a second, once any read-ahead from the start has been used up."""
    module = _module(contender)
    if contender == "limit":
        return module.drain(address, work, seconds)
    batches = module.open_batches(address, work, batch_size, as_tensors)
    next(batches)
    for duration in (0.5, seconds):
        with Stopwatch() as watch:
            while watch.elapsed < duration:
                next(batches)
                watch.count += batch_size
    del batches
    gc.collect()
    return watch.result


def paced(contender, address, work, adders, per_second, seconds):
    """Many single adders, each given a step at a fixed rate, or as near to it as they can take."""
    module = _module(contender)
    first, steps = workloads.episodes(work.data)[0]
    made = [module.make_adder(address, work) for _ in range(adders)]
    for adder in made:
        adder.add_first(first)
    with Stopwatch() as watch:
        for tick, step in enumerate(steps[: per_second * seconds]):
            time.sleep(max(0, tick / per_second - watch.elapsed))
            for adder in made:
                adder.add(*step)
            watch.count += adders
        for adder in made:
            module.flush(adder)
    return watch.result


def add_latencies(contender, address, work, episodes, pause):
    """Microseconds in `add`: the median, the 99th percentile, and the median at episodes' ends."""
    module = _module(contender)
    adder, inside, at_end = module.make_adder(address, work), [], []
    for first, steps in itertools.islice(
        itertools.cycle(workloads.episodes(work.data, work.episode)), episodes
    ):
        adder.add_first(first)
        for step in steps:
            started = time.perf_counter()
            adder.add(*step)
            inside.append(time.perf_counter() - started)
            while time.perf_counter() - started < inside[-1] + pause:  # the environment's step
                pass
        at_end.append(inside[-1])
    module.flush(adder)
    return [1e6 * value for value in (*np.percentile(inside, [50, 99]), np.percentile(at_end, 99))]


def time_to_table(contender, address, work, table, repeats):
    """Median milliseconds from an `add` until another process could sample its item."""
    import replaysvc

    module, replay = _module(contender), replaysvc.connect(address)
    first, steps = workloads.episodes(work.data)[0]
    adder, delays = module.make_adder(address, work), []
    adder.add_first(first)
    for step in steps[:repeats]:
        before, started = replay.tables()[table].inserts, time.perf_counter()
        adder.add(*step)
        while replay.tables()[table].inserts == before and time.perf_counter() - started < 1:
            time.sleep(0.001)
        delays.append(time.perf_counter() - started)
    module.flush(adder)
    return 1e3 * float(np.median(delays))


def waiting_share(contender, address, work, batch_size, reader, step_seconds, seconds):
    """The share of its time that a learner waits for a batch. Its step leaves the CPU free."""
    batches = _module(contender).open_batches(address, work, batch_size, reader != "NumPy")
    take = batches.__next__
    if reader == "tf.function":
        import tensorflow as tf

        take = tf.function(lambda samples=batches: next(samples).data.reward, autograph=False)
    take()
    for duration in (1.0, seconds):
        waited = 0.0
        with Stopwatch() as watch:
            while watch.elapsed < duration:
                started = time.perf_counter()
                take()
                waited += time.perf_counter() - started
                time.sleep(step_seconds)
            total = watch.elapsed
    del batches, take
    gc.collect()
    return waited / total


def act_for_ever(contender, address, work, ready):
    adder = _module(contender).make_adder(address, work)
    ready.wait()
    workloads.play([adder], work, lambda _: True)


def learn_for_ever(contender, address, work, ready):
    batches = _module(contender).open_batches(address, work, 256, False)
    ready.wait()
    for _ in batches:
        pass


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss
