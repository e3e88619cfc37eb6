"""Reverb's own StructuredWriter and TrajectoryDataset as a contender."""

import functools

import reverb
from reverb import structured_writer

from benchmarks.workloads import LENGTH, PERIOD, STEPS, Stopwatch

_STEP = {"observation": None, "action": None, "reward": None, "discount": None}
# Workers, and samples in flight for each.
_SETTINGS = [(1, 512), (1, 4096), (2, 2048), (4, 512)]
_BYTES_IN_FLIGHT = 256 << 20


class _Adder:
    """It checks nothing and sums no return: its transitions hold the five rewards as they came."""

    def __init__(self, address, work):
        step, conditions = structured_writer.create_reference_step(_STEP), []
        if work.kind == "transitions":
            pattern = {name: step[name][-STEPS - 1 : -1] for name in ("reward", "discount")}
            pattern |= {name: step[name][-STEPS - 1] for name in ("observation", "action")}
            pattern["next_observation"] = step["observation"][-1]
        else:
            pattern = {name: column[-LENGTH:] for name, column in step.items()}
            conditions = [structured_writer.Condition.step_index() % PERIOD == PERIOD - 1]
        config = structured_writer.create_config(pattern, work.table("structured"), conditions)
        self.writer = reverb.Client(address).structured_writer([config])

    def add_first(self, timestep):
        self._observation = timestep.observation

    def add(self, action, timestep):
        step = {"action": action, "reward": timestep.reward, "discount": timestep.discount}
        self.writer.append({"observation": self._observation, **step})
        self._observation = timestep.observation
        if timestep.last():
            self.writer.end_episode()


make_adder = _Adder


def flush(adder):
    adder.writer.flush()


def open_batches(address, work, batch_size, as_tensors):
    """Reads what Acme wrote, with the fastest of several settings."""
    return _iterator(address, work, batch_size, as_tensors, _best(address, work, batch_size))


def _iterator(address, work, batch_size, as_tensors, setting):
    workers, in_flight = setting
    if work.data == "atari":
        item_bytes = 84 * 84 * 4 * (LENGTH if work.kind == "sequences" else 2)
        in_flight = min(in_flight, _BYTES_IN_FLIGHT // item_bytes // workers)
    dataset = reverb.TrajectoryDataset.from_table_signature(
        address, work.table("acme"), in_flight, num_workers_per_iterator=workers
    )
    dataset = dataset.batch(batch_size, drop_remainder=True).prefetch(2)
    return iter(dataset) if as_tensors else dataset.as_numpy_iterator()


@functools.cache
def _best(address, work, batch_size):
    def rate(setting):
        batches = _iterator(address, work, batch_size, True, setting)
        next(batches)
        with Stopwatch() as watch:
            while watch.elapsed < 0.7:
                next(batches)
                watch.count += 1
        return watch.result.rate

    return max(_SETTINGS, key=rate)
