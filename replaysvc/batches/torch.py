"""Batches as PyTorch tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic

import numpy as np
import torch

from replaysvc.batches.images import map_images
from replaysvc.batches.iterator import Batches, ReadPlan
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.samples import Data, ReplaySample


class TorchDataset(torch.utils.data.IterableDataset, Generic[Data]):  # type: ignore[misc]
    """Whole batches: iterate over it, or give it to a `DataLoader` with `batch_size=None`.

    Copies to a CUDA device go through pinned memory and do not block. `info.key` is int64, with
    the key's own bits. Strings stay on the host, as nested lists of bytes.
    """

    def __init__(self, make_plan: Callable[[], ReadPlan], device: Any, image_dtype: Any) -> None:
        if image_dtype is not None and not getattr(image_dtype, "is_floating_point", False):
            raise SpecError(f"image_dtype must be a torch floating-point type, not {image_dtype!r}")
        self._make_plan = make_plan
        self._device = torch.device("cpu" if device is None else device)
        self._image_dtype = image_dtype

    def __iter__(self) -> Batches[Data]:
        worker = torch.utils.data.get_worker_info()
        if worker and self._device.type != "cpu":
            raise SpecError(
                f"a DataLoader worker should not copy to {self._device}: "
                "use num_workers=0, or leave out device and pass pin_memory=True"
            )
        plan = self._make_plan()
        if worker:
            plan = plan.for_worker(worker.id)
        return _TorchBatches(plan, self._device, self._image_dtype)


class _TorchBatches(Batches[Data]):
    def __init__(self, plan: ReadPlan, device: Any, image_dtype: Any) -> None:
        super().__init__(plan)
        self._device, self._image_dtype = device, image_dtype

    def _convert(self, sample: ReplaySample) -> ReplaySample:
        info = sample.info._replace(key=sample.info.key.view(np.int64))
        sample = ReplaySample(*nests.map_leaves(self._to_device, (info, sample.data)))
        if self._image_dtype is None:
            return sample
        return map_images(lambda image: image.to(self._image_dtype) / 255, sample, torch.uint8)

    def _to_device(self, array: np.ndarray[Any, Any]) -> Any:
        if array.dtype == nests.STRING:
            return array.tolist()
        array = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"])
        if array.dtype.name == "bfloat16":  # PyTorch does not know NumPy's.
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(array)
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        if self._device.type == "mps" and tensor.dtype == torch.float64:
            tensor = tensor.float()  # Apple's GPUs have no float64.
        return tensor.to(self._device)
