"""Batches as JAX arrays."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from replaysvc.datasets.images import map_images
from replaysvc.errors import ReplayTimeout, SpecError
from replaysvc.specs import nests
from replaysvc.specs.samples import ReplaySample

_CLOSING_SECONDS = 5.0


class JaxBatches:
    """An iterator of batches on JAX's default device, or laid out by `sharding`.

    The next batch is copied while the learner works on this one, unless sampling consumes the
    table's items. `info.key` is uint32 [B, 2], the low half first, since JAX would cut a 64-bit
    key short. With `image_dtype`, images are cast to it and scaled to [0, 1] on the device.
    """

    def __init__(
        self,
        batches: Any,
        *,
        sharding: Any = None,
        image_dtype: Any = None,
        read_ahead: bool = True,
    ) -> None:
        if image_dtype is not None and not jax.numpy.issubdtype(image_dtype, jax.numpy.floating):
            batches.close()
            raise SpecError(f"image_dtype must be a floating-point type, not {image_dtype!r}")
        self._reads_ahead = read_ahead and not batches.consumes
        self._ahead = _OneAhead(lambda: _to_device(next(batches), sharding, image_dtype))
        self._close = weakref.finalize(self, _close, batches, self._ahead)

    def __iter__(self) -> JaxBatches:
        return self

    def __next__(self) -> ReplaySample:
        if self._reads_ahead and self._close.alive:
            return self._ahead.take()
        return self._ahead.fetch()

    def close(self) -> None:
        self._close()

    def __enter__(self) -> JaxBatches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _OneAhead:
    """Fetches the next batch in a thread, so that this one never waits for it."""

    def __init__(self, fetch: Callable[[], ReplaySample]) -> None:
        self.fetch = fetch
        self.coming: concurrent.futures.Future[ReplaySample] | None = None

    def take(self) -> ReplaySample:
        coming = self.coming
        # A wait that ran out while the learner was busy says nothing about the table now.
        if coming is None or (coming.done() and isinstance(coming.exception(), ReplayTimeout)):
            coming = self._start()
        if coming.exception() is None:
            self._start()
        else:
            self.coming = None
        return coming.result()

    def _start(self) -> concurrent.futures.Future[ReplaySample]:
        future = self.coming = concurrent.futures.Future()

        def run() -> None:
            try:
                future.set_result(self.fetch())
            except Exception as error:
                future.set_exception(error)

        # An executor would be joined at exit, before anything could end its wait.
        threading.Thread(target=run, name="replaysvc-jax", daemon=True).start()
        return future


def _close(batches: Any, ahead: _OneAhead) -> None:
    batches.close()
    if ahead.coming is not None:
        # A thread that is inside JAX when the interpreter exits aborts the process.
        concurrent.futures.wait([ahead.coming], _CLOSING_SECONDS)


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
