"""Images, each stored as one JPEG file. libjpeg-turbo releases the GIL, so threads share them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns.array_pool import ArrayPool
from replaysvc.columns.dense import Check, Column, Shape
from replaysvc.columns.text import damaged, strings_array
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Leaf
from replaysvc.wire.codec.compression import in_parts

# JPEG takes at least this many times as long a byte as Snappy, which `in_parts` is tuned for.
_COST = 4


class JpegColumn(Column):
    def __init__(self, leaf: Leaf, label: str) -> None:
        super().__init__(leaf, label)
        try:
            import simplejpeg
        except ImportError:
            raise SpecError(f"{label} is stored as JPEG: pip install 'replaysvc[jpeg]'") from None
        assert leaf.codec
        self._library, self._pool = simplejpeg, ArrayPool()
        self._quality, layout = leaf.codec
        self._image_shape = leaf.fixed_shape[-len(layout) :]
        sizes = dict(zip(layout, self._image_shape, strict=True))
        self._hwc = sizes["h"], sizes["w"], sizes.get("c", 1)
        is_grey = self._hwc[2] == 1
        self._colours, self._subsampling = ("GRAY", "Gray") if is_grey else ("RGB", "420")
        self._is_planar = layout == "chw" and not is_grey

    def encode(self, value: Any, batch: Shape, check: Check) -> NDArray[Any]:
        array = super().encode(value, batch, check)
        images = self._as_hwc(array)
        files = [b""] * len(images)

        def encode_part(part: range) -> None:
            for i in part:
                image = np.ascontiguousarray(images[i])
                # Padding is stored as nothing, and so stays exactly zero.
                if image[0].any() or image.any():
                    files[i] = self._library.encode_jpeg(
                        image, self._quality, self._colours, self._subsampling
                    )

        in_parts(encode_part, len(files), _COST * array.nbytes)
        return strings_array(files, array.shape[: -len(self._image_shape)])

    def decode(self, rows: NDArray[Any], pad_lists: bool) -> NDArray[Any]:
        batch = self._pool.empty((*rows.shape, *self._image_shape), self.leaf.dtype)
        images, files = self._as_hwc(batch), rows.ravel().tolist()

        def decode_part(part: range) -> None:
            for i in part:
                try:
                    self._decode_into(files[i], images[i])
                except ValueError as error:
                    problem = f"its {self.label} is not a JPEG of the declared size: {error}"
                    raise damaged(rows, i, problem) from None

        in_parts(decode_part, len(files), _COST * batch.nbytes)
        return batch

    def spec(self, pad_lists: bool) -> Leaf:
        return self.leaf.unstacked

    def _decode_into(self, file: bytes, image: NDArray[Any]) -> None:
        if not file:
            image[...] = 0
            return
        height, width, *_ = self._library.decode_jpeg_header(file)
        if (height, width) != self._hwc[:2]:
            raise ValueError(f"it is {height}x{width}")
        if not self._is_planar:
            self._library.decode_jpeg(file, self._colours, buffer=image)
            return
        decoded = self._library.decode_jpeg(file, self._colours)
        for channel in range(3):  # several times faster than one transposed copy
            image[..., channel] = decoded[..., channel]

    def _as_hwc(self, array: NDArray[Any]) -> NDArray[Any]:
        """As [images, height, width, channels]: a view, if the array is contiguous."""
        if self._is_planar:
            return array.reshape(-1, *self._image_shape).transpose(0, 2, 3, 1)
        return array.reshape(-1, *self._hwc)
