"""The ways to read batches from a buffer or from a mixture, which draw on the caller's thread."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import Unpack

from replaysvc.batches.iterator import Batches, DirectReader
from replaysvc.batches.options import ReadOptions, check_options
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.differences import require_same
from replaysvc.specs.samples import Data, ReplaySample
from replaysvc.views import View

if TYPE_CHECKING:
    import jax
    import tensorflow as tf
    import torch

    from replaysvc.batches.jax import JaxBatches
    from replaysvc.batches.torch import TorchDataset

_NOT_FOR_BUFFERS = {
    "pad_to": "pad_to is for items of open length, and a view's have a fixed one",
    "max_policy_lag": "max_policy_lag needs a server's weights: use the client's `batches`",
    "name": "name is for a client's readers, and for its `buffer` as a whole",
}


class Choice(NamedTuple):
    """A reader's choice of view, padding and extras."""

    view: View[Any] | None = None
    pad_lists: bool = False
    extras: tuple[str, ...] | None = None

    @classmethod
    def of(cls, view: View[Any] | None, pad_lists: bool, extras: Any) -> Choice:
        if not (extras is None or hasattr(extras, "__iter__")):
            raise SpecError(f"extras is {extras!r}, expected a list of names")
        extras = [extras] if isinstance(extras, str) else extras
        return cls(view, pad_lists, None if extras is None else tuple(extras))


class Readable(abc.ABC):
    """The batch readers of buffers and mixtures. They take the same arguments as a `Client`'s."""

    def batches(
        self, batch_size: int, *, view: View[Data] | None = None, **options: Unpack[ReadOptions]
    ) -> Batches[Data]:
        """An endless iterator of what `sample` gives."""
        return Batches(plan_reading(self, batch_size, view, options))

    def dataset(
        self,
        batch_size: int,
        *,
        view: View[object] | None = None,
        device: str | None = None,
        scale_images: bool = False,
        **options: Unpack[ReadOptions],
    ) -> tf.data.Dataset:
        """`batches` as a `tf.data.Dataset` with static shapes."""
        from replaysvc.batches.tf.devices import dataset_on

        return dataset_on(plan_reading(self, batch_size, view, options), device, scale_images)

    def jax_batches(
        self,
        batch_size: int,
        *,
        view: View[Data] | None = None,
        sharding: jax.sharding.Sharding | jax.Device | None = None,
        image_dtype: DTypeLike | None = None,
        **options: Unpack[ReadOptions],
    ) -> JaxBatches[Data]:
        """`batches` as JAX arrays."""
        from replaysvc.batches.jax import JaxBatches

        return JaxBatches(plan_reading(self, batch_size, view, options), sharding, image_dtype)

    def torch_dataset(
        self,
        batch_size: int,
        *,
        view: View[Data] | None = None,
        device: torch.device | str | int | None = None,
        image_dtype: torch.dtype | None = None,
        **options: Unpack[ReadOptions],
    ) -> TorchDataset[Data]:
        """`batches` as a PyTorch `IterableDataset`."""
        from replaysvc.batches.torch import TorchDataset

        check_options(batch_size, options)
        plan = functools.partial(plan_reading, self, batch_size, view, options)
        return TorchDataset(plan, device, image_dtype)

    @abc.abstractmethod
    def _spec(self, size: int, choice: Choice) -> ReplaySample | None:
        """A batch's spec, or None until a step's type is known. Raises if `choice` does not fit."""

    @abc.abstractmethod
    def _draw(
        self, size: int, choice: Choice, random: Any = None, is_closed: Callable[[], bool] = bool
    ) -> ReplaySample:
        """`random` replaces the buffer's own generator. `is_closed` ends a wait for a server."""


class BufferPlan(NamedTuple):
    """Implements `batches.iterator.ReadPlan`."""

    source: Readable
    batch_size: int
    choice: Choice
    seed: int | None
    reads_ahead: bool
    consumes: bool = False
    group_size: int = 1

    @property
    def spec(self) -> ReplaySample:
        spec = self.source._spec(self.batch_size, self.choice)
        if spec is None:
            raise SpecError(
                "the buffer has no types yet: add a step first, or give it environment="
            )
        return spec

    def open(self) -> DirectReader:
        random = None if self.seed is None else np.random.default_rng(self.seed)
        draw = functools.partial(self.source._draw, self.batch_size, self.choice, random)
        return DirectReader(draw)

    def for_worker(self, number: int) -> NoReturn:
        raise SpecError(
            "each DataLoader worker would have its own copy of the buffer, which no later step "
            "reaches: use num_workers=0. Sampling takes less time than a worker would"
        )


def plan_reading(
    source: Readable, batch_size: int, view: View[Any] | None, options: ReadOptions
) -> BufferPlan:
    check_options(batch_size, options)
    for name, problem in _NOT_FOR_BUFFERS.items():
        if options.get(name) is not None:
            raise SpecError(problem)
    choice = Choice.of(view, options.get("pad_lists", False), options.get("extras"))
    source._spec(batch_size, choice)  # a mistake is raised here, and not at the first batch
    reads_ahead = bool(options.get("read_ahead"))
    plan = BufferPlan(source, int(batch_size), choice, options.get("seed"), reads_ahead)
    if options.get("expect") is not None:
        one = nests.map_leaves(lambda leaf: leaf.without_leading(), plan.spec.data)
        require_same(nests.leaves_from(options["expect"]), one, "the buffer is not as expected")
    return plan
