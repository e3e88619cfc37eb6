"""Batches as JAX arrays."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, cast

import jax
import numpy as np

from replaysvc.batches.images import map_images
from replaysvc.batches.iterator import Batches, ReadPlan
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.samples import Data, ReplaySample


class JaxBatches(Batches[Data]):
    """`Batches` as JAX arrays, on the device that is the default at each call, or on a sharding.

    The next batch is copied while the learner works on this one, if it has been read ahead.
    With a sharding over several hosts, each host's batch is its own part of the global arrays.
    `info.key` is uint32 [..., 2], the low half first, since JAX would cut a 64-bit key short.
    Strings stay on the host, as NumPy arrays of bytes objects.
    """

    def __init__(self, plan: ReadPlan, sharding: Any, image_dtype: Any) -> None:
        if image_dtype is not None and not jax.numpy.issubdtype(image_dtype, jax.numpy.floating):
            raise SpecError(f"image_dtype must be a floating-point type, not {image_dtype!r}")
        if _spans_hosts(sharding):
            _check_hosts_parts(sharding, plan)
        super().__init__(plan)
        self._to_device = functools.partial(_to_device, sharding=sharding)
        self._image_dtype = image_dtype
        # The next batch, copied ahead: (the NumPy batch, JAX's settings at the time, the copy).
        self._copied: tuple[ReplaySample, Any, ReplaySample] | None = None

    def _convert(self, sample: ReplaySample) -> ReplaySample:
        settings = jax.config.jax_default_device, jax.config.jax_enable_x64
        copied, self._copied = self._copied, None
        is_copied = copied and copied[0] is sample and copied[1] == settings
        result = copied[2] if copied and is_copied else self._to_device(sample)
        if following := self._reader.peek():
            with contextlib.suppress(SpecError):  # raised when that batch is asked for
                self._copied = following, settings, self._to_device(following)
        if self._image_dtype is None:
            return result
        # Not done ahead, since all hosts must launch their computations in the same order.
        return map_images(lambda image: _scale(image, self._image_dtype), result, np.uint8)


class LocalRows:
    """The rows of `array` at the indices that this host holds of `like`, read only when needed."""

    def __init__(self, array: Any, like: Any) -> None:
        self._rows = _local_rows(like.sharding, like.shape)
        self._array = array if isinstance(array, jax.Array) else np.array(array)
        self.shape = (len(self._rows), *self._array.shape[1:])
        if isinstance(array, jax.Array):
            self._parts = [(shard.index, shard.data) for shard in array.addressable_shards]
        else:
            self._parts = [(..., self._array)]

    def is_ready(self) -> bool:
        return not isinstance(self._array, jax.Array) or bool(self._array.is_ready())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        whole = np.zeros(self._array.shape, self._array.dtype)
        is_here = np.zeros(self._array.shape, bool)
        for index, part in self._parts:
            whole[index], is_here[index] = part, True
        if not is_here[self._rows].all():
            raise SpecError("keys and priorities are split over the hosts in different ways")
        return np.asarray(whole[self._rows], dtype)


def _spans_hosts(sharding: Any) -> bool:
    return not getattr(sharding, "is_fully_addressable", True)


def _host_count(sharding: Any) -> int:
    return len({device.process_index for device in sharding.device_set})


def _local_rows(sharding: Any, shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    indices = sharding.addressable_devices_indices_map(shape).values()
    rows = [np.arange(shape[0])[index[0]] for index in indices]
    return cast("np.ndarray[Any, Any]", np.unique(rows))


def _check_hosts_parts(sharding: Any, plan: ReadPlan) -> None:
    """Hosts draw different items, so no two may hold the same rows, and shapes must agree."""
    size = plan.batch_size
    try:
        rows = len(_local_rows(sharding, (size * _host_count(sharding),)))
    except ValueError as error:
        raise SpecError(
            f"a batch of {size} on each host does not fit the sharding: {error}"
        ) from None
    if rows != size:
        raise SpecError("the sharding must split the first dimension evenly over all its hosts")
    if any(None in leaf.shape for leaf in nests.leaves(plan.spec.data)):
        raise SpecError(
            "items of open length need pad_to, and lists pad_lists, so that all hosts' shapes agree"
        )


def _to_device(sample: ReplaySample, sharding: Any) -> ReplaySample:
    halves = np.ascontiguousarray(sample.info.key, "<u8")[..., None].view("<u4")
    sample = sample._replace(info=sample.info._replace(key=halves))
    for label, array in nests.labelled_leaves(sample.data):
        _check_fits(label, array)
    arrays, structure = jax.tree_util.tree_flatten(sample)
    copies = iter(_put([array for array in arrays if not array.dtype.hasobject], sharding))
    arrays = [array if array.dtype.hasobject else next(copies) for array in arrays]
    return cast(ReplaySample, structure.unflatten(arrays))


def _put(arrays: list[np.ndarray[Any, Any]], sharding: Any) -> Any:
    if not _spans_hosts(sharding):
        return jax.device_put(arrays, sharding)

    def as_global(part: np.ndarray[Any, Any]) -> Any:
        shape = (len(part) * _host_count(sharding), *part.shape[1:])
        rows = _local_rows(sharding, shape)

        def on_device(index: tuple[slice, ...]) -> Any:
            own = np.searchsorted(rows, np.arange(shape[0])[index[0]])
            return part[(own, *index[1:])]

        return jax.make_array_from_callback(shape, sharding, on_device)

    return map(as_global, arrays)


def _check_fits(label: str, array: np.ndarray[Any, Any]) -> None:
    if array.dtype.kind not in "iu":
        return
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrowed != array.dtype and np.any(array.astype(narrowed) != array):
        raise SpecError(f"{label} holds values beyond {narrowed}: turn on jax_enable_x64")


@functools.partial(jax.jit, static_argnums=1)
def _scale(image: Any, dtype: Any) -> Any:
    return (image.astype(np.float32) / 255).astype(dtype)
