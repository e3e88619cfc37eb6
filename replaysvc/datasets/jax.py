"""Batches as JAX arrays."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from replaysvc.datasets.images import map_images
from replaysvc.datasets.iterator import Batches
from replaysvc.datasets.reading import Reading
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.samples import Data, ReplaySample


class JaxBatches(Batches[Data]):
    """`Batches` as JAX arrays, on the device that is the default at each call, or on a sharding.

    The next batch is copied while the learner works on this one, if it has been read ahead.
    `info.key` is uint32 [B, 2], the low half first, since JAX would cut a 64-bit key short.
    """

    def __init__(self, reading: Reading, sharding: Any, image_dtype: Any) -> None:
        if image_dtype is not None and not jax.numpy.issubdtype(image_dtype, jax.numpy.floating):
            raise SpecError(f"image_dtype must be a floating-point type, not {image_dtype!r}")
        super().__init__(reading)
        self._to_device = functools.partial(_to_device, sharding=sharding, image_dtype=image_dtype)
        # A batch that is still the reader's, JAX's settings when it was copied, and the copy.
        self._copied: tuple[ReplaySample, Any, ReplaySample] | None = None

    def _convert(self, sample: ReplaySample) -> ReplaySample:
        settings = jax.config.jax_default_device, jax.config.jax_enable_x64
        copied, self._copied = self._copied, None
        is_copied = copied and copied[0] is sample and copied[1] == settings
        result = copied[2] if copied and is_copied else self._to_device(sample)
        if following := self._reader.peek():
            with contextlib.suppress(SpecError):  # raised when that batch is asked for
                self._copied = following, settings, self._to_device(following)
        return result


def _to_device(sample: ReplaySample, sharding: Any, image_dtype: Any) -> ReplaySample:
    halves = np.ascontiguousarray(sample.info.key, "<u8").view("<u4").reshape(-1, 2)
    sample = sample._replace(info=sample.info._replace(key=halves))
    for label, array in nests.labelled_leaves(sample.data):
        _check_fits(label, array)
    sample = jax.device_put(sample, sharding)
    if image_dtype is None:
        return sample
    return map_images(lambda image: _scale(image, image_dtype), sample, np.uint8)


def _check_fits(label: str, array: np.ndarray[Any, Any]) -> None:
    if array.dtype == nests.STRING:
        raise SpecError(f"{label} holds strings, which JAX cannot: use replay.batches")
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
    if (
        array.dtype.kind in "iu"
        and narrowed != array.dtype
        and np.any(array.astype(narrowed) != array)
    ):
        raise SpecError(f"{label} holds values beyond {narrowed}: turn on jax_enable_x64")


@functools.partial(jax.jit, static_argnums=1)
def _scale(image: Any, dtype: Any) -> Any:
    return (image.astype(np.float32) / 255).astype(dtype)
