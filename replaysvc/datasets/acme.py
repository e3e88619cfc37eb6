"""Acme's dataset function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from replaysvc.batches.options import ReadOptions
from replaysvc.datasets.plan import Tables, plan_reading, shares_of
from replaysvc.datasets.sample_format import SampleFormat
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf
from replaysvc.specs.samples import Ragged, ReplaySample
from replaysvc.views import View
from replaysvc.wire.rpc.shards import Server, shards_of

if TYPE_CHECKING:
    import tensorflow as tf

# With no batch size, items go to TensorFlow in groups this large, unless there is a rate limit.
_ITEMS_A_CROSSING = 64


def make_reverb_dataset(
    server_address: Server,
    batch_size: int | None = None,
    prefetch_size: int | None = None,
    table: Tables = "priority_table",
    num_parallel_calls: int | None = 12,
    max_in_flight_samples_per_worker: int | None = None,
    postprocess: Callable[[ReplaySample], ReplaySample] | None = None,
    environment_spec: object = None,
    extra_spec: object = None,
    transition_adder: bool = False,
    convert_zero_size_to_none: bool = False,
    using_deprecated_adder: bool = False,
    sequence_length: int | None = None,
    *,
    view: View[object] | None = None,
    reuse: int | None = None,
    extras: Iterable[str] | None = None,
    max_policy_lag: int | None = None,
) -> tf.data.Dataset:
    """A tf.data dataset of a table, or of a mixture of tables.

    Args:
        server_address: Our client, a `reverb.Client`, or one or more addresses.
        batch_size: None gives single items.
        prefetch_size: Batches for tf.data to prefetch.
        table: A name, or a mapping of names to their shares.
        num_parallel_calls: Ignored: there is one worker.
        max_in_flight_samples_per_worker: Bounds the read-ahead.
        postprocess: Sees each item unpadded, before batching.
        environment_spec: Must be left out, as must `extra_spec`. The next four arguments have no
            effect, here as in Acme.
        view: For a step table, as for `Client.batches`, as are the options after it.
    """
    import tensorflow as tf

    from replaysvc.batches.tf.dataset import dataset_of, explaining_timeouts

    del num_parallel_calls, transition_adder, convert_zero_size_to_none
    del using_deprecated_adder, sequence_length
    if environment_spec or extra_spec:
        raise SpecError("environment_spec and extra_spec are not taken: the table has the specs")
    shards = shards_of(server_address)
    by_item = bool(postprocess) or not batch_size
    is_rate_limited = any(shards.table(name).is_rate_limited for name in shares_of(table))
    size = batch_size or (1 if is_rate_limited else _ITEMS_A_CROSSING)
    in_flight = max_in_flight_samples_per_worker
    read_ahead = None if in_flight is None else in_flight // size
    options = ReadOptions(
        read_ahead=read_ahead, reuse=reuse, extras=extras, max_policy_lag=max_policy_lag
    )
    plan = plan_reading(shards, table, size, view, options, with_lengths=by_item)
    dataset = dataset_of(plan)
    if by_item:
        dataset = dataset.unbatch()
        if (samples := plan.parts[0].samples).batcher.is_open:
            as_written = tf.autograph.experimental.do_not_convert
            dataset = dataset.map(as_written(lambda sample: _unpadded(samples, sample)))
        if postprocess:
            dataset = dataset.map(postprocess)
        if batch_size:
            shapes = [spec.shape for spec in tf.nest.flatten(dataset.element_spec)]
            is_open = any(shape.rank and not shape.is_fully_defined() for shape in shapes)
            batch = dataset.padded_batch if is_open else dataset.batch
            dataset = batch(batch_size, drop_remainder=True)
    return explaining_timeouts(dataset.prefetch(prefetch_size) if prefetch_size else dataset)


def _unpadded(samples: SampleFormat, sample: ReplaySample) -> ReplaySample:
    import tensorflow as tf

    item = samples.choose_extras.item
    data, lengths = sample.data if samples.batcher.with_lengths else (sample.data, ())
    remaining = iter(lengths)

    def trimmed(leaf: Leaf, column: Any) -> Any:
        if leaf.is_open:
            rows = next(remaining)
            column = nests.map_leaves(lambda array: array[:rows], column)
        if leaf.max_length:
            entries = (
                *[slice(None)] * len(leaf.encoded.shape),
                slice(tf.reduce_max(column.lengths)),
            )
            column = Ragged(column.values[entries], column.lengths)
        return column

    columns = map(trimmed, nests.leaves(item), nests.parts_at_leaves(item, data))
    return ReplaySample(sample.info, nests.builder(item)(list(columns)))
