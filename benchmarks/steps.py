"""Step tables, beside our n-step tables, Acme, and buffers inside the learner's process."""

import statistics

from benchmarks import peers
from benchmarks.harness import Bench, Server, heading, row, times
from benchmarks.sections import crowd_rates
from benchmarks.workloads import Work

SMALL, WINDOWS = Work("small", "steps"), Work("small", "windows")
FRAMES, FRAMES_FIRST = Work("atari", "steps", True), Work("atari_first", "steps", True)
# The work, the batch size, and whether through tf.data.
READINGS = {
    "3-step, small, batches of 256": (SMALL, 256, False),
    "the same through tf.data": (SMALL, 256, True),
    "3-step, small, batches of 4,096": (SMALL, 4096, False),
    "windows of 64, batches of 16": (WINDOWS, 16, False),
    "frame stacks 84x84x4, batches of 32": (FRAMES, 32, False),
    "frame stacks 4x84x84, batches of 32": (FRAMES_FIRST, 32, False),
}
_KINDS = ("steps", "windows", "three")
_OTHERS = ("n-step", "Acme", *peers.PEERS)
_COLUMNS = ("work", "step table", *_OTHERS, *(f"against {other}" for other in _OTHERS))


def _row(label, results):
    ours = results["steps"]
    found = [results.get(other) for other in _OTHERS]
    row(label, ours, *(x or "" for x in found), *(times(ours, x) if x else "" for x in found))


def _contenders(work, has_peers=True):
    """By name: the contender and its work."""
    found = {"steps": ("ours", work)}
    if work.kind == "steps":
        found["n-step"] = "ours", work._replace(kind="three")
    if work == FRAMES:
        found["Acme"] = "Acme", work._replace(kind="three")
    return found | {p: (p, work) for p in peers.PEERS if has_peers and peers.can_do(p, work)}


def _steps_held(work):
    return 100_000 if work.data == "small" else 10_000


def _rates(bench, contenders, measure):
    medians = bench.medians(contenders, lambda name: measure(*contenders[name]))
    return {name: rate for name, (rate, _) in medians.items()}


def step_adding(bench):
    heading("Step tables: adding, in steps a second", *_COLUMNS)
    for envs in (1, 64, 4096):
        with Server(only=_KINDS) as server:

            def measure(contender, work, server=server):
                if contender in peers.PEERS:
                    return bench.run("peer_add", contender, work, bench.seconds)
                server.clear()
                return bench.run("add", contender, server.address, work, bench.seconds)

            rates = _rates(bench, _contenders(SMALL._replace(envs=envs)), measure)
            _row(f"small, {envs:,} environment{'s' * (envs > 1)}", rates)


def step_sampling(bench):
    heading("Step tables: sampling, in items a second", *_COLUMNS)
    with Server(only=_KINDS) as server:
        for label, (work, size, as_tensors) in READINGS.items():

            def measure(contender, work, size=size, as_tensors=as_tensors):
                steps = _steps_held(work)
                if contender in peers.PEERS:
                    return bench.run("peer_sample", contender, work, steps, size, bench.seconds)
                if not server.replay.tables()[work.table(contender.lower())].size:
                    bench.run("add", contender, server.address, work, steps=steps)
                arguments = server.address, work, size, as_tensors, bench.seconds
                return bench.run("sample", contender, *arguments)

            _row(label, _rates(bench, _contenders(work, not as_tensors), measure))


def step_memory(bench):
    heading("Step tables: memory, in bytes a step", *_COLUMNS)
    readers = []
    for label, work, size in (
        ("small", SMALL, 256),
        ("small, for windows of 64", WINDOWS, 16),
        ("frame stacks", FRAMES, 32),
    ):
        results = {}
        for name, (contender, own) in _contenders(work).items():
            steps = _steps_held(work) * (1 if own.kind == "three" else 10 if work != FRAMES else 3)
            # In a new process each time, since one that has freed memory would use that again.
            with Bench(1, bench.seconds) as fresh, Server(only=_KINDS) as server:
                if contender in peers.PEERS:
                    results[name] = fresh.run("peer_bytes", contender, own, steps)
                    continue
                bench.run("add", contender, server.address, own, steps=steps)
                results[name] = server.bytes_an_item()
                if name == "steps":
                    each = fresh.run("reader_bytes", contender, server.address, own, size)
                    readers.append((f"{label}, batches of {size}", each / 1e6))
        _row(label, results)
    heading("Step tables: what a reader at full speed adds to its process", "work", "MB")
    for reader in readers:
        row(*reader)


def step_crowd(bench):
    heading("Step tables: 16 actors and one learner", "a second", "ours", "Acme", "against Acme")
    results = [
        crowd_rates(bench, contender, work, {"only": _KINDS})
        for contender, work in (("ours", SMALL), ("Acme", SMALL._replace(kind="three")))
    ]
    for label, *pair in zip(("steps added", "items sampled"), *results, strict=True):
        row(f"no limiter: {label}", *pair, times(*pair))


def step_scale(bench):
    columns = "adding, us a step", "sampling, us an item", "server memory, bytes a step"
    heading("Step tables: at ten times the size", "setting", *columns)
    for label, size, episode, envs in (
        ("a table of 1,000,000, episodes of 1,000, 64 environments", 10**6, 1000, 64),
        ("a table of 10,000,000", 10**7, 1000, 64),
        ("episodes of 10,000", 10**6, 10_000, 64),
        ("640 environments", 10**6, 1000, 640),
    ):
        work = SMALL._replace(episode=episode, envs=envs)
        with Server(max_size=size, only=_KINDS) as server:
            while server.replay.tables()[work.table("ours")].size < 0.99 * size:
                bench.run("add", "ours", server.address, work, 1.0)
            each, costs = server.bytes_an_item(), []
            for trial, options in (("add", ()), ("sample", (256, False))):
                arguments = trial, "ours", server.address, work, *options, bench.seconds
                rates = [bench.run(*arguments).rate for _ in range(bench.rounds)]
                costs.append(1e6 / statistics.median(rates))
            row(label, *costs, each)
