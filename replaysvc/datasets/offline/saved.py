"""A checkpoint read as data, with no server."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaysvc.checkpoints.reading import CHUNKS, find_checkpoint
from replaysvc.checkpoints.records import DamagedCheckpoint
from replaysvc.config import items
from replaysvc.config.model import Table
from replaysvc.datasets.batching import Batcher
from replaysvc.datasets.offline.spool import Contents, Spool
from replaysvc.datasets.offline.statistics import FieldSurvey
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.arguments import require_count
from replaysvc.specs.messages import likely_fix
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import ReplaySample
from replaysvc.wire.codec import schema
from replaysvc.wire.codec.decode import Decoder
from replaysvc.wire.generated.reverb_pb2 import TableCheckpoint

# Called now and then with what is being read, and the part of it that is done, from 0 to 1.
Progress: TypeAlias = Callable[[str, float], None]
# Takes a batch, and gives a boolean for each of its items.
Filter: TypeAlias = Callable[[ReplaySample], Any]
Indices: TypeAlias = np.ndarray[Any, Any]

_BLOCK_ITEMS = 256
_BLOCK_ELEMENTS = 1 << 21


@dataclasses.dataclass(frozen=True)
class SavedTable:
    """One table of a checkpoint."""

    name: str
    size: int
    max_size: int
    inserts: int
    samples: int
    # One item as a learner gets it. None for an empty table without a signature.
    spec: Nest | None
    # Its entry in replay.yaml. A stock Reverb checkpoint has none.
    declaration: Table | None = dataclasses.field(repr=False)


def open_checkpoint(
    path: str | os.PathLike[str], *, progress: Progress | None = None
) -> SavedReplay:
    """Verifies a checkpoint, ours or stock Reverb's, and unpacks it into a temporary file.

    `path` is the checkpoint, or a folder of them, of which the newest is read.
    """
    return SavedReplay(path, progress)


class SavedReplay:
    """An open checkpoint. Closing it frees its temporary file."""

    def __init__(self, path: str | os.PathLike[str], progress: Progress | None = None) -> None:
        self._progress = progress or (lambda subject, done: None)
        source = find_checkpoint(path, lambda file, done: self._progress(file.name, done))
        source.verify()
        records = source.tables()
        declared = source.manifest.config.tables if source.manifest else {}
        self.path: Path = source.path
        # Unix seconds.
        self.taken_at: float = source.taken_at
        self._spool = Spool(source, records)
        self.tables: dict[str, SavedTable] = {
            name: SavedTable(
                name,
                self._spool.size(name),
                record.max_size,
                record.rate_limiter.insert_count,
                record.rate_limiter.sample_count,
                self._spec(record, declared.get(name)),
                declared.get(name),
            )
            for name, record in sorted(records.items())
        }

    def batches(
        self,
        table: str,
        batch_size: int,
        *,
        seed: int | None = None,
        where: Filter | None = None,
        drop_remainder: bool = False,
        pad_to: int | None = None,
        mask: bool = False,
    ) -> Iterator[ReplaySample]:
        """One pass over a table, each item once: oldest first, or shuffled by `seed`.

        `where` takes a batch and gives a boolean for each item; the items that pass fill whole
        batches. The last batch may be short, unless `drop_remainder` drops it.
        """
        require_count(batch_size, "batch_size")
        require_count(0 if seed is None else seed, "seed", least=0)
        batcher = self._batcher(table, pad_to, mask)
        size = self.tables[table].size
        order = np.arange(size) if seed is None else np.random.default_rng(seed).permutation(size)

        def one_pass() -> Iterator[ReplaySample]:
            waiting = order[:0]
            for block in self._blocks(table, order, batch_size):
                if where:
                    block = block[_verdicts(where, self._read(table, block, batcher), len(block))]
                waiting = np.concatenate([waiting, block])
                if len(waiting) >= batch_size:
                    yield self._read(table, waiting[:batch_size], batcher)
                    waiting = waiting[batch_size:]
            if len(waiting) and not drop_remainder:
                yield self._read(table, waiting, batcher)

        return one_pass()

    def dataset(
        self,
        table: str,
        batch_size: int,
        *,
        seed: int | None = None,
        where: Filter | None = None,
        drop_remainder: bool = False,
        pad_to: int | None = None,
        mask: bool = False,
    ) -> Any:
        """`batches` as a tf.data.Dataset. Its batch dimension is static with `drop_remainder`."""
        import tensorflow as tf

        from replaysvc.datasets.tf.dataset import tensor_spec

        open_batches = functools.partial(
            self.batches,
            table,
            batch_size,
            seed=seed,
            where=where,
            drop_remainder=drop_remainder,
            pad_to=pad_to,
            mask=mask,
        )
        open_batches()  # a mistake in the arguments is raised here, and not inside TensorFlow
        spec = self._batcher(table, pad_to, mask).spec(batch_size if drop_remainder else None)
        signature = nests.map_leaves(tensor_spec, spec)
        return tf.data.Dataset.from_generator(open_batches, output_signature=signature)

    def statistics(self, table: str) -> Nest:
        """A nest like one item, with the `FieldStatistics` of each field; None for strings."""
        batcher, saved = self._batcher(table, None, False), self.tables[table]
        survey, leaves = FieldSurvey(saved.spec, saved.declaration), nests.leaves(saved.spec)
        elements = sum(math.prod(leaf.fixed_shape) for leaf in leaves)
        # Items of open length go one at a time, so that no padding is counted.
        is_open = any(None in leaf.shape for leaf in leaves)
        step = 1 if is_open else max(1, min(_BLOCK_ITEMS, _BLOCK_ELEMENTS // (elements + 1)))
        for block in self._blocks(table, np.arange(saved.size), step):
            survey.add(self._read(table, block, batcher).data)
        return survey.result()

    def contents(self, table: str) -> Contents:
        """A table's stored bytes, episodes and priorities."""
        return self._spool.contents(
            self._table(table).name, functools.partial(self._progress, table)
        )

    def close(self) -> None:
        self._spool.close()

    def __enter__(self) -> SavedReplay:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _table(self, name: str) -> SavedTable:
        if name not in self.tables:
            raise SpecError(f"{self.path} has no table {name!r}: {likely_fix(name, self.tables)}")
        return self.tables[name]

    def _batcher(self, table: str, pad_to: int | None, mask: bool) -> Batcher:
        require_count(1 if pad_to is None else pad_to, "pad_to")
        spec = self._table(table).spec
        if spec is None:
            raise SpecError(f"the table {table!r} of {self.path} has no signature and no items")
        return Batcher(spec, pad_to=pad_to, mask=mask)

    def _blocks(self, table: str, order: Indices, size: int) -> Iterator[Indices]:
        for start in range(0, len(order), size):
            yield order[start : start + size]
            self._progress(table, min(1.0, (start + size) / len(order)))

    def _read(self, table: str, indices: Indices, batcher: Batcher) -> ReplaySample:
        stored = self._spool.items(table, indices)
        try:
            return batcher.assemble(list(map(Decoder(batcher.signature).decode, stored)))
        except SpecError as error:
            raise SpecError(f"{self.path}: {error}") from None
        except ReplayError as error:
            raise DamagedCheckpoint(self.path / CHUNKS, f"is unusable: {error}") from None

    def _spec(self, record: TableCheckpoint, declaration: Table | None) -> Nest | None:
        if declaration and declaration.signature != "unchecked":
            return items.item_spec(declaration)
        if record.HasField("signature"):
            return schema.decode_signature(record.signature)
        return self._spool.first_item_spec(record.table_name)


def _verdicts(where: Filter, sample: ReplaySample, count: int) -> Any:
    verdicts = np.asarray(where(sample))
    if verdicts.dtype != bool or verdicts.shape != (count,):
        found = Leaf(verdicts.shape, verdicts.dtype)
        raise SpecError(f"`where` gave {found}, expected bool[{count}]: one for each item")
    return verdicts
