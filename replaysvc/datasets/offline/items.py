"""An item table of a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from replaysvc.batches.joining import refilled
from replaysvc.checkpoints.reading import CHUNKS
from replaysvc.checkpoints.spool import Contents, Spool
from replaysvc.config.model import Table
from replaysvc.datasets.item_tables.batching import Batcher
from replaysvc.datasets.item_tables.episodes import EpisodeFormat
from replaysvc.datasets.offline.passes import Filter, verdicts
from replaysvc.datasets.offline.steps import SavedSteps, on_disk
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs.samples import ReplaySample
from replaysvc.steps.disk import DamagedFile
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.decode import Decoder, RawItem

_BLOCK_ROWS = 256


class SavedItems:
    """Reads a saved item table. `progress` is called with the fraction of a pass that is done."""

    def __init__(self, spool: Spool, name: str, progress: Callable[[float], None]) -> None:
        self._spool, self._name, self._progress = spool, name, progress

    def contents(self) -> Contents:
        return self._spool.contents(self._name, self._progress)

    def batches(
        self, batcher: Batcher, size: int, seed: int | None, where: Filter | None
    ) -> Iterator[ReplaySample]:
        count, decoder = self._spool.size(self._name), Decoder(batcher.signature)
        order = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)

        def read(indices: Ints) -> ReplaySample:
            with self._naming_the_file():
                return batcher.assemble(self._decoded(indices, decoder))

        blocks = self._blocks(order, size)
        if where:
            # Items that pass the filter are read again, as a batch is padded to its longest item.
            blocks = refilled((block[verdicts(where, read(block))] for block in blocks), size)
        return map(read, blocks)

    def as_steps(self, declaration: Table) -> SavedSteps:
        """Loads an episode table's items as steps, so that views can read them."""
        stored = EpisodeFormat(declaration)
        decoder, order = Decoder(stored.signature), np.arange(self._spool.size(self._name))
        blocks = self._blocks(order, 1 + _BLOCK_ROWS // stored.max_length)
        with self._naming_the_file():
            groups = (self._decoded(block, decoder) for block in blocks)
            return SavedSteps(stored.stored(groups, on_disk(self._spool.rows(self._name))))

    def _blocks(self, order: Ints, size: int) -> Iterator[Ints]:
        for start in range(0, len(order), size):
            yield order[start : start + size]
            self._progress(min(1.0, (start + size) / len(order)))

    def _decoded(self, indices: Ints, decoder: Decoder) -> list[RawItem]:
        return [decoder.decode(item) for item in self._spool.items(self._name, indices)]

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            raise SpecError(f"{self._spool.path}: {error}") from None
        except ReplayError as error:
            if isinstance(error, DamagedFile) or self._spool.is_closed:
                raise
            raise DamagedFile(self._spool.path / CHUNKS, f"is unusable: {error}") from None
