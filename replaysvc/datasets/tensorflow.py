"""Batches as a tf.data dataset."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from replaysvc.errors import ReplayTimeout
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.wire.waiting import log

_open_iterators: dict[int, Iterator[Any]] = {}
_tokens = itertools.count()
_latest_timeout: collections.deque[str] = collections.deque(maxlen=1)


def tensor_spec(leaf: Leaf) -> Any:
    return tf.TensorSpec(leaf.shape, tf.string if leaf.dtype.hasobject else tf.as_dtype(leaf.dtype))


def to_dataset(open_batches: Callable[[], Iterator[Any]], spec: Nest) -> Any:
    """A dataset whose every iterator reads a new `open_batches()`, and closes it when dropped.

    An exception would end a generator for good. So the generator only owns the batches, and they
    come through a `map`, which goes on after an error.
    """
    specs = [tensor_spec(leaf) for leaf in nests.leaves(spec)]
    blanks = [np.zeros(0, leaf.dtype) for leaf in nests.leaves(spec)]
    build = nests.builder(spec)

    def own_batches() -> Iterator[int]:
        token = next(_tokens)
        batches = _open_iterators[token] = open_batches()
        try:
            yield token
        finally:
            del _open_iterators[token]
            getattr(batches, "close", lambda: None)()

    def fetch(token: Any) -> list[Any]:
        try:
            # TensorFlow takes a StopIteration for the end of the data.
            return [False, *nests.leaves(next(_open_iterators[int(token)]))]
        except ReplayTimeout as error:
            log.warning("%s", error)
            _latest_timeout.append(str(error))
            return [True, *blanks]

    def next_batch(token: Any) -> Any:
        is_late, *columns = tf.numpy_function(fetch, [token], [tf.bool, *(s.dtype for s in specs)])
        with tf.control_dependencies([_raise_deadline_exceeded_if(tf.reshape(is_late, []))]):
            return build([tf.ensure_shape(c, s.shape) for c, s in zip(columns, specs, strict=True)])

    def batches_of(token: Any) -> Any:
        return tf.data.Dataset.from_tensors(token).repeat().map(_as_written(next_batch))

    owner = tf.data.Dataset.from_generator(
        own_batches, output_signature=tf.TensorSpec((), tf.int64)
    )
    options = tf.data.Options()
    # How far to read ahead is the iterator's choice: on a queue, any further would lose items.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    return owner.flat_map(_as_written(batches_of)).with_options(options)


def explaining_timeouts(dataset: Any) -> Any:
    """Makes eager iteration of this dataset say why it timed out. In a graph only the log can."""
    dataset.__class__ = _explaining_dataset(type(dataset))
    return dataset


@functools.cache
def _explaining_dataset(plain: Any) -> type:
    def iterate(dataset: Any) -> Any:
        iterator = plain.__iter__(dataset)
        iterator.__class__ = _explaining_iterator(type(iterator))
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
    """No Python exception becomes that error, but an Unbatch op that is never fed raises it."""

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
