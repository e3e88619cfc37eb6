"""A server's tables, and actors for them."""

import contextlib
import itertools
import subprocess
import sys
import threading
import time
import urllib.request

import dm_env

from replaysvc import ReplayError
from tests.harness import PATIENCE
from tests.model import NUMBERED, ONE_STEP, queue, step_to

HOSTILE = '<img src=x onerror="document.title=1"> [bold]\\n{x="y"}'
CONFIG = {
    "environment": NUMBERED,
    "weights": ["policy"],
    "tables": {
        "free": {**ONE_STEP, "max_size": 100_000, "origin": "policy"},
        "steps": {"steps": {}, "max_size": 100_000},
        "queue": queue(4, **ONE_STEP),
    },
}


def play(adder, rewards):
    """One whole episode."""
    adder.add_first(dm_env.restart(0))
    for t, reward in enumerate(rewards, 1):
        make = dm_env.termination if t == len(rewards) else dm_env.transition
        adder.add(0, make(reward, t))


@contextlib.contextmanager
def adding(adder, pause=0.005):
    """Plays episodes of three steps and a return of 6 on a thread, until the block ends."""
    stop = threading.Event()

    def run():
        with contextlib.suppress(ReplayError):
            while not stop.wait(pause):
                play(adder, [1, 2, 3])

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        adder.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)  # ends a wait for room
        thread.join()


@contextlib.contextmanager
def repeating(action, period):
    """Calls it on a thread at a steady rate, until the block ends."""
    stop, began = threading.Event(), time.monotonic()

    def run():
        with contextlib.suppress(ReplayError, StopIteration):
            for count in itertools.count():
                if stop.wait(began + count * period - time.monotonic()):
                    return
                action()

    threading.Thread(target=run, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def add_numbers(adder, numbers):
    adder.add_first(dm_env.restart(numbers.start))
    for action, timestep in map(step_to, numbers):
        adder.add(action, timestep)


def actor_process(address, name, then=""):
    """It plays one episode of return 6, runs `then`, and ends without closing its adder."""
    code = f"""
import time, replaysvc
from tests.watching.run import play
adder = replaysvc.connect({address!r}).adder("free", name={name!r})
play(adder, [1, 2, 3])
{then}
"""
    return subprocess.Popen([sys.executable, "-c", code])


@contextlib.contextmanager
def killed_at_the_end(address, code):
    """Runs the code, with a client as `replay`, in a process that gets SIGKILL after the block."""
    script = f"""
import time, replaysvc
from tests.watching.run import play
replay = replaysvc.connect({address!r})
{code}
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        try:
            yield
        finally:
            process.kill()


def get(server, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{server.admin_address}{path}", timeout=PATIENCE) as response:
        return response.read().decode(), response.headers


def metrics(server):
    """Each value, by its name less the prefix and its labels' values."""
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(get(server, "/metrics")[0])
    samples = itertools.chain.from_iterable(family.samples for family in families)
    return {(x.name.removeprefix("replaysvc_"), *x.labels.values()): x.value for x in samples}
