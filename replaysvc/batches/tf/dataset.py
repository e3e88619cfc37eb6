"""Batches as a tf.data dataset."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from replaysvc import lifecycle
from replaysvc.batches.iterator import Batches, ReadPlan
from replaysvc.batches.tf import shutdown, signals
from replaysvc.batches.tf.polling import PolledBatches
from replaysvc.config.items import FLAG
from replaysvc.errors import ReplayTimeout, log
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest

_READY, _WAITING, _LATE = map(np.int32, range(3))
_open_iterators: dict[int, PolledBatches] = {}
_tokens = itertools.count()
_latest_timeout: collections.deque[str] = collections.deque(maxlen=1)


def _tensor_spec(leaf: Leaf) -> Any:
    return tf.TensorSpec(leaf.shape, tf.string if leaf.dtype.hasobject else tf.as_dtype(leaf.dtype))


def dataset_of(plan: ReadPlan) -> Any:
    """A dataset of a plan's batches. Small ones go several to a call, since calls are costly."""
    if plan.group_size < 2:
        return to_dataset(functools.partial(Batches, plan), plan.spec, not plan.reads_ahead)
    spec = nests.map_leaves(lambda leaf: leaf.with_leading(None), plan.spec)
    groups = to_dataset(functools.partial(_Groups, plan), (FLAG.with_leading(None), spec))
    current = groups.unbatch().filter(_as_written(lambda is_current, _: is_current))
    return current.map(_as_written(lambda _, batch: batch))


class _Groups(Batches):
    """Stacks the next batch with some that are ready behind it, each with a flag.

    TensorFlow shares the flags' memory, so a `clear` can withdraw the batches that it still holds.
    """

    _reader: Any  # one that reads ahead

    def __init__(self, plan: ReadPlan) -> None:
        super().__init__(plan)
        self._flags = flags = [_shared(plan.group_size, True)]

        def withdraw() -> None:
            old, flags[0] = flags[0], _shared(len(flags[0]), True)
            old[:] = False

        self._reader.on_forget = withdraw

    def __next__(self) -> Any:
        flags = self._flags[0]  # read first, so that a `clear` from now on withdraws this group
        batches, reader = [nests.leaves(super().__next__())], self._reader
        while len(batches) < reader.read_ahead // 2 and reader.peek():
            batches.append(nests.leaves(super().__next__()))
        return [flags[: len(batches)], *map(np.array, zip(*batches, strict=True))]


def to_dataset(
    open_batches: Callable[[], Iterator[Any]], spec: Nest, on_demand: bool = False
) -> Any:
    """A dataset whose every iterator reads its own `open_batches()`.

    It is built on `map`, not on a generator: an exception ends a generator for good, and one that
    is alive at exit makes TensorFlow print an error. `on_demand` keeps tf.data from reading ahead.
    """
    specs = [_tensor_spec(leaf) for leaf in nests.leaves(spec)]
    blanks = [np.zeros(0, leaf.dtype) for leaf in nests.leaves(spec)]
    build = nests.builder(spec)
    signals.watch()

    def fetch(token: Any) -> list[Any]:
        number = int(token[0])
        shutdown.note_caller()
        if lifecycle.is_exiting():
            raise StopIteration
        if number not in _open_iterators:
            _open_iterators[number] = PolledBatches(open_batches)
        try:
            batch = _open_iterators[number].poll()
        except ReplayTimeout as error:
            log.warning("%s", error)
            _latest_timeout.append(str(error))
            return [_LATE, *blanks]
        if batch is None:
            signals.raise_if_interrupted()
            return [_WAITING, *blanks]
        return [_READY, *nests.leaves(batch)]

    def next_batch(token: Any) -> Any:
        def poll(*_: Any) -> Any:
            return tf.numpy_function(fetch, [token], [tf.int32, *(s.dtype for s in specs)])

        def is_waiting(state: Any, *_: Any) -> Any:
            return tf.reshape(state, []) == _WAITING

        def wait() -> Any:
            # TensorFlow ends this loop when it cancels the call, as it does to drop an iterator.
            state, *columns = tf.while_loop(is_waiting, poll, first, parallel_iterations=1)
            with tf.control_dependencies([_raise_deadline_exceeded_if(state == _LATE)]):
                return tf.identity_n(columns)

        first = poll()
        columns = tf.cond(first[0] == _READY, lambda: first[1:], wait)
        return build([tf.ensure_shape(c, s.shape) for c, s in zip(columns, specs, strict=True)])

    def batches(_: Any) -> Any:
        token = tf.ensure_shape(tf.numpy_function(_new_token, [], tf.int64), [1])
        tokens = tf.data.Dataset.from_tensors(token).repeat()
        # Unlike the v2 `map`, this one takes a StopIteration for the end of the data.
        return tf.compat.v1.data.Dataset.map(tokens, _as_written(next_batch))

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    # How far to read ahead is the iterator's choice.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    if on_demand:
        options.experimental_optimization.apply_default_optimizations = False
    return tf.data.Dataset.range(1).flat_map(_as_written(batches)).with_options(options)


def _new_token() -> NDArray[np.int64]:
    """Names one iterator's batches, which are dropped when TensorFlow lets go of the token."""
    token = _shared(1, np.int64(next(_tokens)))
    weakref.finalize(token.base, _close, int(token[0])).atexit = False
    return token


def _close(number: int) -> None:
    if batches := _open_iterators.pop(number, None):
        batches.close()


def _shared(size: int, value: Any) -> NDArray[Any]:
    """An array aligned to 64 bytes, whose memory TensorFlow shares instead of copying it."""
    room = np.full(size + 64, value)
    start = -room.ctypes.data % 64 // room.itemsize
    return room[start : start + size]


def explaining_timeouts(dataset: Any) -> Any:
    """Makes eager iteration of this dataset say why it timed out. In a graph only the log can."""
    dataset.__class__ = _explaining_dataset(dataset.__class__)
    return dataset


@functools.cache
def _explaining_dataset(plain: Any) -> type:
    def iterate(dataset: Any) -> Any:
        iterator = plain.__iter__(dataset)
        iterator.__class__ = _explaining_iterator(iterator.__class__)
        return iterator

    return type(plain.__name__, (plain,), {"__iter__": iterate})


@functools.cache
def _explaining_iterator(plain: Any) -> type:
    def advance(iterator: Any) -> Any:
        try:
            return plain.__next__(iterator)
        except tf.errors.DeadlineExceededError:
            if not _latest_timeout:
                raise
            raise tf.errors.DeadlineExceededError(None, None, _latest_timeout.pop()) from None

    return type(plain.__name__, (plain,), {"__next__": advance})


def _as_written(function: Callable[..., Any]) -> Any:
    return tf.autograph.experimental.do_not_convert(function)


def _raise_deadline_exceeded_if(condition: Any) -> Any:
    """Raises DeadlineExceededError in a graph. Python cannot, but a starved Unbatch op does."""

    def time_out() -> Any:
        return tf.raw_ops.Unbatch(
            batched_tensor=tf.zeros([0], tf.int32),
            batch_index=tf.zeros([0, 3], tf.int64),
            id=tf.cast(tf.timestamp() * 1e9, tf.int64),
            timeout_micros=1,
            shared_name="replaysvc_timeout",
            name="replaysvc_timed_out_see_the_log",
        )

    return tf.cond(condition, time_out, lambda: tf.zeros([0], tf.int32))
