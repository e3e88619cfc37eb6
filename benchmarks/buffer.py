"""`replaysvc.Buffer` beside the fastest of cpprb, TorchRL and Stable-Baselines3.

The `trial_` functions run in the contender's own process.
"""

import itertools
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from benchmarks import peers
from benchmarks.harness import Bench, heading, row, times
from benchmarks.trials import resident_bytes
from benchmarks.workloads import Stopwatch

STEPS = {"small": 1_000_000, "atari": 50_000, "atari_first": 50_000}
COLUMNS = ("work", "ours", *peers.PEERS, "against the fastest")
ADDING = {
    "1 environment": ("small", 1),
    "64 environments": ("small", 64),
    "4,096 environments": ("small", 4096),
    "Atari stacks": ("atari_first", 1),
}
SAMPLING = {
    "1-step, batches of 256": ("small", "1-step", 256),
    "3-step, batches of 256": ("small", "3-step", 256),
    "3-step, batches of 4,096": ("small", "3-step", 4096),
    "3-step, batches of 32,768": ("small", "3-step", 32768),
    "prioritized, batches of 256, with updates": ("small", "prioritized", 256),
    "16 windows of 64": ("small", "windows", 16),
    "Atari stacks, batches of 32": ("atari_first", "1-step", 32),
}
# The last buffer that this process filled, by its arguments.
_filled = {}


def filled(name, data, kind, steps, envs=1):
    # Ours stores the same for every view.
    stored = kind == "prioritized" if name == "ours" else kind
    if (key := (name, data, stored, steps, envs)) not in _filled:
        _filled.clear()
        buffer = _filled[key] = peers.BUFFERS[name](data, kind, envs, steps)
        if envs == 1:
            buffer.fill(steps)
        else:
            for step in itertools.islice(buffer.endless_steps(), steps // envs):
                buffer.add(*step)
    _filled[key].kind = kind
    return _filled[key]


def repeat(call, count, seconds, finish=lambda: None):
    """`count` is what one call gets done."""
    for duration in (seconds / 2, seconds):
        with Stopwatch() as watch:
            while watch.elapsed < duration:
                call()
                watch.count += count
            finish()
    return watch.result


def trial_add(name, data, envs, seconds):
    """Into a buffer that is full already, so that nobody pays for fresh pages."""
    buffer = filled(name, data, "1-step", STEPS[data], envs)
    steps = buffer.endless_steps()

    def add():
        for step in itertools.islice(steps, 10):
            buffer.add(*step)

    return repeat(add, 10 * envs, seconds, buffer.finish)


def trial_sample(name, data, kind, size, seconds, steps=None):
    return repeat(filled(name, data, kind, steps or STEPS[data]).sampler(size), size, seconds)


def trial_loop(name, seconds):
    buffer = filled(name, "small", "1-step", STEPS["small"])
    steps, draw = buffer.endless_steps(), buffer.sampler(256)

    def turn():
        buffer.add(*next(steps))
        draw()

    return repeat(turn, 1, seconds)


def trial_bytes(name, data, steps):
    filled(name, data, "1-step", 1000).sampler(1)()  # loads its libraries
    before = resident_bytes()
    filled(name, data, "1-step", steps).sampler(1)()
    return (resident_bytes() - before) / steps


def trial_beyond_memory(name, steps, seconds):
    """Steps added and sampled a second, and the most resident memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        contender = type("OnDisk", (peers.Ours,), {"options": {"path": folder, "compress": False}})
        buffer = contender("atari_first", "1-step", 1, steps)
        with Stopwatch() as watch:
            buffer.fill(steps)
            watch.count = steps
        rate = repeat(buffer.sampler(32), 32, seconds).rate
    return watch.result.rate, rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def trial_saves(name, data):
    """The seconds and the MB written of a first save, and of one after 1% of new steps."""
    buffer, found = filled(name, data, "1-step", STEPS[data]), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            before, began = psutil.Process().io_counters().write_chars, time.perf_counter()
            buffer.buffer.save(folder)
            written = psutil.Process().io_counters().write_chars - before
            found += [time.perf_counter() - began, written / 1e6]
            buffer.fill(max(1000, STEPS[data] // 100))
    return found


def compare(bench, label, trial, *arguments, kind="1-step"):
    names = ["ours", *peers.able_to(kind)]
    rates = bench.medians(names, lambda name: bench.call(trial, name, *arguments, bench.seconds))
    ours, *others = (rates[name][0] for name in names)
    cells = (rates[name][0] if name in rates else "" for name in peers.PEERS)
    row(label, ours, *cells, times(ours, max(others)))


def buffer_adding(bench):
    heading("The buffer: adding, in steps a second", *COLUMNS)
    for label, arguments in ADDING.items():
        compare(bench, label, trial_add, *arguments)


def buffer_sampling(bench):
    heading("The buffer: sampling, in samples a second", *COLUMNS)
    compare(bench, "add one step and sample 256, in turns", trial_loop)
    for label, (data, kind, size) in SAMPLING.items():
        compare(bench, label, trial_sample, data, kind, size, kind=kind)


def buffer_memory(bench):
    heading("The buffer: bytes a step", "work", *peers.BUFFERS)
    for label, data in (("small", "small"), ("Atari stacks", "atari_first")):
        cells = []
        for name in peers.BUFFERS:
            # In a new process each time, since one that has freed memory would use that again.
            with Bench(1, bench.seconds) as fresh:
                own = "atari" if name == "cpprb" and data != "small" else data
                cells.append(fresh.call(trial_bytes, name, own, STEPS[data]))
        row(label, *cells)


def buffer_scale(bench):
    heading("The buffer: at 10 million steps, in samples a second", *COLUMNS[:2], "of 1 million")
    with Bench(bench.rounds, bench.seconds) as small:
        works = [(label, *work) for label, work in SAMPLING.items() if work[2] in (16, 256)]
        for label, *work in sorted(works, key=lambda x: x[2] == "prioritized"):

            def measure(steps, work=work):
                own = small if steps == 10**6 else bench
                return own.call(trial_sample, "ours", *work, bench.seconds, steps)

            (before, _), (after, _) = bench.medians([10**6, 10**7], measure).values()
            row(label, after, times(after, before))

    heading("The buffer: saving", "work", "first, s", "first, MB", "second, s", "second, MB")
    for label, data in (("a million small steps", "small"), ("50,000 Atari steps", "atari_first")):
        row(label, *bench.call(trial_saves, "ours", data))

    heading("The buffer: a million raw Atari steps under path=", "added", "sampled", "peak MB")
    with Bench(1, bench.seconds) as fresh:
        row(*fresh.call(trial_beyond_memory, "ours", 10**6, bench.seconds))

    code = (
        "import time; began = time.perf_counter(); import replaysvc; b = replaysvc.Buffer(10**6);"
        "b.add([0.], 0, 0, [1.], False, False); b.sample(256); print(time.perf_counter() - began)"
    )
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    runs = [
        subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(5)
    ]
    heading("The buffer: from before `import replaysvc` to a first sample", "seconds")
    row(statistics.median(map(float, runs)))
