"""A tf.data loop that waits for a batch can be left, by Ctrl-C or otherwise."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import dm_env
import numpy as np
import pytest

import replaysvc
from replaysvc.specs.nests import Leaf
from replaysvc.specs.samples import ReplaySample
from tests.harness import eventually, numbers
from tests.model import NUMBERED, ONE_STEP, step_to

TABLES = {"empty": numbers(), "queue": numbers(queue=True), "added": {**ONE_STEP, "max_size": 9}}
CONFIG = {"environment": NUMBERED, "tables": TABLES}


def run(function, address):
    call = f"from {__name__} import *; {function.__name__}({address!r})"
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", call]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=150)


def is_in_an_op():
    def place():
        frame = sys._current_frames()[threading.main_thread().ident]
        return frame.f_code.co_filename, frame.f_lasti

    before = place()
    time.sleep(0.05)
    return before == place() and before[0].endswith(("execute.py", "gen_dataset_ops.py"))


def signal_once_waiting(number=signal.SIGINT):
    """Sends it to this process once a new iterator is read, and the main thread is in an op."""
    from replaysvc.batches.tf import dataset

    before = set(dataset._open_iterators)

    def send():
        eventually(lambda: set(dataset._open_iterators) - before)
        eventually(is_in_an_op)
        os.kill(os.getpid(), number)

    threading.Thread(target=send, daemon=True).start()


class NeverReady:
    """A reading whose source has no thread, and waits in `take`."""

    group_size, reads_ahead, consumes = 1, False, False
    spec = ReplaySample((), Leaf((), np.dtype("int64")))

    def __init__(self):
        self.has_shut_down = threading.Event()

    def open(self):
        return NeverReady()

    def take(self, convert):
        self.has_shut_down.wait()
        raise StopIteration

    def peek(self):
        return None

    def shut_down(self, timeout):
        self.has_shut_down.set()


def fail():
    raise OSError("the reason")


def interrupt_each_kind_of_loop(address):
    import tensorflow as tf

    from replaysvc.batches.tf.dataset import dataset_of

    signal.signal(signal.SIGINT, signal.default_int_handler)
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    replay = replaysvc.connect(address)
    adder = replay.adder("added", max_delay=1000, max_in_flight_items=1000)
    adder.add_first(dm_env.restart(0))

    def eagerly(dataset):
        for _ in dataset:
            pass

    def in_a_function(dataset):
        tf.function(lambda iterator: next(iterator), autograph=False)(iter(dataset))

    for dataset in (
        replay.dataset("empty", 2),
        replay.dataset("queue", 2).prefetch(2),
        replay.dataset("empty", 2, device="CPU:1"),
        replaysvc.datasets.make_reverb_dataset(address, 2, 4, "empty", postprocess=lambda x: x),
        replay.distributed_dataset(strategy, "empty", 2),
        dataset_of(NeverReady()).prefetch(1),
    ):
        for loop in (eagerly, in_a_function):
            signal_once_waiting()
            with pytest.raises(KeyboardInterrupt):
                loop(dataset)

    with pytest.raises(tf.errors.UnknownError, match="the reason"):  # TensorFlow's errors work on
        tf.function(lambda: tf.numpy_function(fail, [], tf.int32), autograph=False)()

    # The iterator goes on, and a signal that has been handled ends no later wait.
    iterator = iter(replay.dataset("queue", 1))
    signal_once_waiting()
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    threading.Timer(0.4, replay.insert, ("queue", [7])).start()
    assert next(iterator).data.numpy().tolist() == [7]

    replay.insert("queue", [8])
    for _ in replay.dataset("queue", 1).prefetch(2):
        time.sleep(0.2)  # so that the prefetching thread is waiting when its iterator is dropped
        break

    for number in range(3):
        adder.add(*step_to(number))
    signal_once_waiting()
    print("the last loop", flush=True)
    eagerly(dataset_of(NeverReady()).prefetch(1))


def test_ctrl_c_ends_any_loop_and_then_the_program_with_its_adders_flushed(address):
    done = run(interrupt_each_kind_of_loop, address)
    assert (done.stdout, done.returncode) == ("the last loop\n", -signal.SIGINT), done.stderr
    with replaysvc.connect(address, 30) as replay:
        assert replay.tables()["added"].size == 3


def handle_sigterm(address):
    replay, handled = replaysvc.connect(address), []
    signal.signal(signal.SIGTERM, lambda *_: handled.append(True))
    iterator = iter(replay.dataset("queue", 1))
    signal_once_waiting(signal.SIGTERM)
    threading.Timer(2, replay.insert, ("queue", [7])).start()
    assert next(iterator).data.numpy().tolist() == [7]
    eventually(lambda: handled)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    signal_once_waiting(signal.SIGTERM)
    next(iter(replay.dataset("empty", 1)))


@pytest.mark.slow
def test_a_programs_own_handler_runs_after_the_batch_or_without_it(address):
    done = run(handle_sigterm, address)
    assert done.returncode == 3, done.stderr
