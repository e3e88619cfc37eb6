"""Fixed shares of several buffers in every batch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from replaysvc.batches import joining
from replaysvc.batches.keys import run_or_trace
from replaysvc.buffer.buffer import Buffer
from replaysvc.buffer.readers import Choice, Readable
from replaysvc.errors import SpecError
from replaysvc.specs.arguments import require_count
from replaysvc.specs.samples import Data, ReplaySample
from replaysvc.views import View

if TYPE_CHECKING:
    import tensorflow as tf


def mix(shares: Mapping[Buffer, float]) -> Mixture:
    """Several buffers as one to sample from, such as `mix({demos: 0.5, online: 0.5})`.

    Every batch has those shares, evenly interleaved, and round-off is carried from batch to batch.
    Its `info` describes the whole, so importance weights correct towards all the buffers' steps.
    """
    return Mixture(shares)


class Mixture(Readable):
    """Made by `mix`. Threads may share it."""

    def __init__(self, shares: Mapping[Buffer, float]) -> None:
        found = joining.normalized(shares, "buffers")
        if not all(isinstance(buffer, Buffer) for buffer in found):
            raise SpecError(
                "mix takes buffers. To mix tables, give their names to a client's reader"
            )
        self._buffers, self._shares = list(found), np.array(list(found.values()))
        self._apportioner, self._lock = joining.Apportioner(len(found)), threading.Lock()
        self._checked: Choice | None = None

    def sample(
        self,
        size: int,
        *,
        view: View[Data] | None = None,
        pad_lists: bool = False,
        extras: Iterable[str] | None = None,
    ) -> ReplaySample[Data]:
        """As `Buffer.sample`. Where the buffers' extras differ, `extras` names the shared ones."""
        require_count(size, "size")
        return self._draw(size, Choice.of(view, pad_lists, extras))

    def can_sample(self, size: int = 1, *, view: View[Any] | None = None) -> bool:
        """Whether every one of the buffers can give its share."""
        require_count(size, "size")
        pairs = zip(self._buffers, np.ceil(size * self._shares).astype(int).tolist(), strict=True)
        return all(buffer.can_sample(count, view=view) for buffer, count in pairs)

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> tf.Operation | None:
        """As `Buffer.update_priorities`, for those of the buffers that have priorities."""
        chosen = [x for x in self._buffers if x.priority_exponent is not None] or self._buffers

        def update(keys: Any, priorities: Any) -> None:
            # Highest exponent first: it accepts the least, so a refused call changes no buffer.
            for buffer in sorted(chosen, key=lambda each: -(each.priority_exponent or 0)):
                buffer._update_priorities(keys, priorities)

        return run_or_trace(update, keys, priorities)

    def __len__(self) -> int:
        return sum(map(len, self._buffers))

    def _spec(self, size: int, choice: Choice) -> ReplaySample | None:
        specs = [spec for x in self._buffers if (spec := x._spec(size, choice)) is not None]
        for spec in specs[1:]:
            joining.require_mixable(specs[0].data, spec.data, "the buffers cannot be mixed")
        self._checked = choice if len(specs) == len(self._buffers) else None
        return specs[0] if specs else None

    def _draw(
        self, size: int, choice: Choice, random: Any = None, is_closed: Callable[[], bool] = bool
    ) -> ReplaySample:
        if choice != self._checked:
            self._spec(size, choice)
        with self._lock:
            counts = self._apportioner.split(size, self._shares)
        pairs = zip(self._buffers, counts, strict=True)
        parts = [buffer._draw(n, choice, random, is_closed) for buffer, n in pairs if n]
        return joining.mixed(parts, self._shares[np.nonzero(counts)].tolist(), len(self))
