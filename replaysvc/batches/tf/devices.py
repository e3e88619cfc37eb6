"""Brings a tf.data pipeline's batches to a device, or to the replicas of a strategy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from replaysvc.batches.images import map_images
from replaysvc.batches.iterator import ReadPlan
from replaysvc.batches.tf.dataset import dataset_of, explaining_timeouts
from replaysvc.errors import SpecError
from replaysvc.specs.samples import ReplaySample


def dataset_on(plan: ReadPlan, device: str | None, scale_images: bool) -> Any:
    batches = stage(dataset_of(plan), device, scale_images, read_ahead=plan.reads_ahead)
    return explaining_timeouts(batches)


def stage(dataset: Any, device: str | None, scale_images: bool, *, read_ahead: bool = False) -> Any:
    """Copies batches to `device` and scales images there. `read_ahead` keeps one batch ready."""
    if device is None:
        return _without_own_buffers(dataset.map(_image_scaler())) if scale_images else dataset
    device_type = _type_of(device)
    dataset = dataset.apply(tf.data.experimental.copy_to_device(device))
    with tf.device(device):
        if scale_images and device_type == "GPU":
            # `Dataset.map` runs on CPUs only, and its counterpart has no public name.
            from tensorflow.python.data.experimental.ops.prefetching_ops import map_on_gpu

            dataset = dataset.apply(map_on_gpu(_image_scaler()))
        elif scale_images:
            dataset = dataset.map(_image_scaler())
        return _without_own_buffers(dataset.prefetch(1) if read_ahead else dataset)


def distribute(
    strategy: Any,
    make_dataset: Callable[[int], Any],
    global_batch_size: int,
    scale_images: bool,
    *,
    read_ahead: bool = False,
) -> Any:
    """Gives each replica an equal part of the global batch, from `make_dataset(part_size)`."""
    replicas = strategy.num_replicas_in_sync
    if global_batch_size % replicas:
        raise SpecError(
            f"a global batch of {global_batch_size} does not split evenly over {replicas} replicas"
        )
    batch_size = global_batch_size // replicas

    def for_worker(context: Any) -> Any:
        return stage(make_dataset(batch_size), None, scale_images)

    def for_replica(context: Any) -> Any:
        with tf.device("CPU:0"):
            dataset = make_dataset(batch_size)
        device = strategy.extended.worker_devices[context.input_pipeline_id]
        return stage(dataset, device, scale_images, read_ahead=read_ahead)

    # No other strategy lets a pipeline run on the replicas' own devices.
    if scale_images and isinstance(strategy, tf.distribute.MirroredStrategy):
        options = tf.distribute.InputOptions(
            experimental_fetch_to_device=False,
            experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA,
            experimental_place_dataset_on_device=True,
        )
        with _input_layout_kept(strategy):
            return strategy.distribute_datasets_from_function(for_replica, options)
    options = tf.distribute.InputOptions(experimental_per_replica_buffer_size=int(read_ahead))
    return strategy.distribute_datasets_from_function(for_worker, options)


@contextlib.contextmanager
def _input_layout_kept(strategy: Any) -> Iterator[None]:
    """Restores the strategy's input devices, or all later datasets would be per replica too."""
    layout = getattr(strategy.extended, "_input_workers_devices", None)
    try:
        yield
    finally:
        strategy.extended._input_workers_devices = layout


def _without_own_buffers(dataset: Any) -> Any:
    """Stops tf.data from adding buffers of its own, which would take items from a queue."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def _type_of(device: str) -> str:
    """Refuses a device that is not there, where TensorFlow would quietly use another."""
    present = [logical.name for logical in tf.config.list_logical_devices()]
    try:
        wanted = tf.DeviceSpec.from_string(device)
    except ValueError:
        wanted = tf.DeviceSpec()
    on_this_host = {name[name.index("/device:") :] for name in present}
    if f"/device:{wanted.device_type}:{wanted.device_index or 0}" not in on_this_host:
        raise SpecError(f"there is no device {device!r}: TensorFlow has {', '.join(present)}")
    return str(wanted.device_type)


def _image_scaler() -> Any:
    dtype = tf.keras.mixed_precision.global_policy().compute_dtype

    def scale(sample: ReplaySample) -> ReplaySample:
        return map_images(lambda image: tf.cast(image, dtype) / 255, sample, tf.uint8)

    return tf.autograph.experimental.do_not_convert(scale)
