"""A checkpoint read as data, with no server."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

import numpy as np
from typing_extensions import Unpack

from replaysvc.batches.extras import ExtrasChoice
from replaysvc.batches.joining import concatenate, select
from replaysvc.batches.statistics import FieldSurvey, hides_padding
from replaysvc.buffer import listing, saving
from replaysvc.buffer.buffer import Buffer
from replaysvc.buffer.store import Store
from replaysvc.buffer.viewers import Viewer
from replaysvc.checkpoints import segments
from replaysvc.checkpoints.reading import CHUNKS, Checkpoint
from replaysvc.checkpoints.recovery import Recovered, open_newest
from replaysvc.checkpoints.spool import Contents, Spool
from replaysvc.config import items
from replaysvc.config.model import Table
from replaysvc.datasets.item_tables.batching import Batcher
from replaysvc.datasets.item_tables.episodes import EpisodeFormat, table_viewer
from replaysvc.datasets.offline import stores
from replaysvc.datasets.offline.stores import Episode
from replaysvc.datasets.policy_lag import fresh_versions, is_fresh, stores_no_versions
from replaysvc.errors import ReplayError, SpecError, log
from replaysvc.specs import nests
from replaysvc.specs.arguments import require_count, require_known
from replaysvc.specs.messages import likely_fix
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Data, ReplaySample
from replaysvc.steps.block import Layout
from replaysvc.steps.disk import DamagedFile, exists
from replaysvc.steps.log import Record as LogRecord
from replaysvc.views import View
from replaysvc.wire.codec import schema
from replaysvc.wire.codec.decode import Decoder, Record
from replaysvc.wire.generated.reverb_pb2 import TableCheckpoint
from replaysvc.wire.held_weights import NO_WEIGHTS
from replaysvc.wire.weight_tables import WeightsTables, head_in

if TYPE_CHECKING:
    import tensorflow as tf

# Called now and then with what is being read, and the part of it that is done, from 0 to 1.
Progress: TypeAlias = Callable[[str, float], None]
# Takes a batch, and gives a boolean for each of its items.
Filter: TypeAlias = Callable[[ReplaySample], Any]
Indices: TypeAlias = np.ndarray[Any, Any]

_BLOCK_ITEMS = 256
_BLOCK_ELEMENTS = 1 << 21


class PassOptions(TypedDict, total=False):
    """The keyword arguments of one pass over a saved table.

    Attributes:
        seed: Shuffles the pass, in the same way each time. Without it, the oldest come first.
        where: Takes a batch, and gives a boolean for each row. Those that pass fill whole batches.
        drop_remainder: Drops a last batch that is short.
        reuse: Has no effect here, where every sample is read by itself.
        pad_to: As for a live table, as are `mask`, `pad_lists` and `extras`.
        max_policy_lag: As for a live table, behind the weights that the checkpoint holds.
    """

    seed: int | None
    where: Filter | None
    drop_remainder: bool
    reuse: int | None
    pad_to: int | None
    mask: bool
    pad_lists: bool
    extras: Iterable[str] | None
    max_policy_lag: int | None


@dataclasses.dataclass(frozen=True)
class SavedTable:
    """One table of a checkpoint.

    Attributes:
        name: As in replay.yaml.
        size: The items that it holds. For a step table, exactly the steps.
        max_size: As in `TableInfo`, as are `inserts` and `samples`.
        spec: One item as a learner gets it. None for an empty table without a signature.
        declaration: Its entry in replay.yaml. A stock Reverb checkpoint has none.
    """

    name: str
    size: int
    max_size: int
    inserts: int
    samples: int
    spec: Nest | None
    declaration: Table | None = dataclasses.field(repr=False)


def open_checkpoint(
    path: str | os.PathLike[str], *, progress: Progress | None = None
) -> SavedReplay:
    """Verifies a checkpoint, ours or stock Reverb's, and unpacks it into a temporary file.

    Args:
        path: The checkpoint, or a folder of them, of which the newest is read. In a data directory
            with a journal, what the journal has synced since then is read too. The folder of a
            saved `Buffer` has one table, "steps".
        progress: Called now and then with what is being read, and the part that is done.
    """
    return SavedReplay(path, progress)


class SavedReplay:
    """An open checkpoint. Closing it frees its temporary file. Threads may share it.

    Attributes:
        path: The checkpoint's folder.
        taken_at: When it was taken, or else the journal's last write, in Unix seconds.
        bytes_on_disk: Of its files, and of the journal's after it.
        journal_entries: How many of the journal's entries were read after it.
        journal_losses: What the journal has lost, as by damage. Each is logged too.
        tables: Its tables, by name.
    """

    def __init__(self, path: str | os.PathLike[str], progress: Progress | None = None) -> None:
        self._progress = report = progress or (lambda subject, done: None)
        self._file_progress = lambda file, done: report(file.name, done)
        self._spool: Spool | None = None
        self._stores: dict[str, Store] = {}
        self._step_bytes: dict[str, int] = {}
        self._is_closed = False
        self.tables: dict[str, SavedTable] = {}
        self.journal_entries = 0
        self.journal_losses: tuple[str, ...] = ()
        self.path = Path(path)
        if exists(self.path / saving.HEAD):
            self._open_buffer()
            return
        with contextlib.ExitStack() as files:
            source, losses = open_newest(path, files, self._file_progress)
            records = source.tables()
            declared = source.manifest.config.tables if source.manifest else {}
            heads = [WeightsTables(each.origin).head for each in declared.values() if each.origin]
            self._spool = Spool(source, [*records, *set(heads)])
        self.path = source.path
        self.taken_at: float = source.taken_at
        self.bytes_on_disk: int = source.bytes_on_disk
        for name in sorted({*records, *declared}):
            if (table := declared.get(name)) and table.steps:
                self.tables[name] = self._open_steps(source, name, table)
            else:
                self.tables[name] = self._saved_table(records[name], table)
        self.journal_entries = source.recovery.entry_count if isinstance(source, Recovered) else 0
        self.journal_losses = (*losses, *(x for each in source.logs.values() for x in each.losses))
        for loss in self.journal_losses:
            log.error("%s", loss)

    def batches(
        self,
        table: str,
        batch_size: int,
        *,
        view: View[Data] | None = None,
        **options: Unpack[PassOptions],
    ) -> Iterator[ReplaySample[Data]]:
        """One pass over a table: each item once, or through a view each step once.

        Args:
            table: Its name.
            batch_size: The first dimension of every array, except perhaps in the last batch.
            view: What a sample of a step table is. By default, a one-step `Transition`.
            **options: See `PassOptions`.
        """
        require_known(options, PassOptions.__annotations__)
        seed, where = options.get("seed"), options.get("where")
        require_count(batch_size, "batch_size")
        require_count(0 if seed is None else seed, "seed", least=0)
        batcher, viewer = self._reading(table, view, options)
        if (max_lag := options.get("max_policy_lag")) is not None:
            where = self._only_fresh(table, max_lag, where)
        choose = ExtrasChoice(batcher.item, options.get("extras"))
        if viewer:
            samples = self._view_pass(table, viewer, batch_size, seed)
            if where:
                kept = (select(each, _verdicts(where, each)) for each in samples)
                samples = _rebatched(kept, batch_size)
        else:
            samples = self._item_pass(table, batcher, batch_size, seed, where)
        fewest = batch_size if options.get("drop_remainder") else 1
        return (choose(sample) for sample in samples if len(sample.info.key) >= fewest)

    def dataset(
        self,
        table: str,
        batch_size: int,
        *,
        view: View[object] | None = None,
        **options: Unpack[PassOptions],
    ) -> tf.data.Dataset:
        """`batches` as a tf.data.Dataset. Its batch dimension is static with `drop_remainder`."""
        import tensorflow as tf

        from replaysvc.batches.tf.dataset import tensor_spec

        open_batches = functools.partial(self.batches, table, batch_size, view=view, **options)
        open_batches()  # a mistake in the arguments is raised here, and not inside TensorFlow
        batcher, viewer = self._reading(table, view, options)
        spec = (viewer or batcher).spec(batch_size if options.get("drop_remainder") else None)
        spec = ExtrasChoice(batcher.item, options.get("extras"))(spec)
        signature = nests.map_leaves(tensor_spec, spec)
        return tf.data.Dataset.from_generator(open_batches, output_signature=signature)

    def statistics(self, table: str) -> Nest:
        """A nest like one item, with the `FieldStatistics` of each field; None for strings."""
        if hides_padding(self._table(table).declaration):
            raise SpecError(
                f"table {table!r} has no `mask: true`, so its padding would be counted as steps"
            )
        return self._statistics(table)

    def _statistics(self, table: str) -> Nest:
        saved = self._table(table)
        self._reading(table, None, {})  # refuses a table with no type
        survey, leaves = FieldSurvey(saved.spec, saved.declaration), nests.leaves(saved.spec)
        elements = sum(math.prod(leaf.fixed_shape) * (leaf.max_length or 1) for leaf in leaves)
        # Items of open length go one at a time, so that no padding is counted.
        is_open = any(leaf.is_open for leaf in leaves)
        step = 1 if is_open else max(1, min(_BLOCK_ITEMS, _BLOCK_ELEMENTS // (elements + 1)))
        for sample in self.batches(table, step):
            survey.add(sample.data)
        return survey.result()

    def contents(self, table: str) -> Contents:
        """A table's stored bytes, episodes and priorities."""
        if table not in self._step_bytes:
            return self._items.contents(
                self._table(table).name, functools.partial(self._progress, table)
            )
        ring = self._store(table).ring
        assert ring is not None
        rows = listing.by_episode(ring)
        priorities = (
            np.ones(len(rows)) if ring.priorities is None else ring.priorities[np.sort(rows)]
        )
        return Contents(self._step_bytes[table], len(np.unique(ring.episode[rows])), priorities)

    def close(self) -> None:
        self._is_closed, self._stores = True, {}
        if self._spool:
            self._spool.close()

    def __enter__(self) -> SavedReplay:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _table(self, name: str) -> SavedTable:
        if name not in self.tables:
            raise SpecError(f"{self.path} has no table {name!r}: {likely_fix(name, self.tables)}")
        return self.tables[name]

    @property
    def _items(self) -> Spool:
        if self._is_closed or not self._spool:
            raise ReplayError(f"the checkpoint {self.path} is closed")
        return self._spool

    def _open_buffer(self) -> None:
        buffer = Buffer.load(self.path, compress=True, path=tempfile.gettempdir())
        *step, extras = buffer._row()
        environment = dict(zip(items.Row._fields, step, strict=False))
        table = Table.model_validate(
            {"steps": {}, "max_size": buffer.max_size, "environment": environment, "extras": extras}
        )
        self._stores["steps"], ring = buffer._store, buffer._store.start(Layout(buffer._row()))
        self.taken_at = (self.path / saving.HEAD).stat().st_mtime
        self.bytes_on_disk = self._step_bytes["steps"] = sum(
            x.stat().st_size for x in self.path.glob("*.rec")
        )
        self.tables["steps"] = SavedTable(
            "steps", len(buffer), buffer.max_size, ring.count, 0, items.item_spec(table), table
        )

    def _open_steps(self, source: Checkpoint, name: str, table: Table) -> SavedTable:
        records: Iterable[LogRecord] = ()
        oldest = inserts = samples = most_steps = 0
        if saved := source.logs.get(name):
            records = (
                record
                for _, record, _ in saved.records(self._file_progress)
                if record.header.inserts < inserts or not record.header.steps
            )
            oldest, inserts, samples = saved.oldest, saved.last.inserts, saved.last.samples
            most_steps = inserts - oldest
        elif table.steps and table.steps.segment:
            records = segments.as_log(self._items, name, table)
            most_steps = self._items.size(name) * table.steps.segment
        store, self._step_bytes[name] = stores.replayed(table, records, oldest, most_steps)
        self._stores[name] = store
        return SavedTable(
            name,
            len(store),
            table.max_size,
            inserts or len(store),
            samples,
            items.item_spec(table),
            table,
        )

    def _store(self, name: str) -> Store:
        """Of a step table, or of an episode table, which is read when it is first needed."""
        if (store := self._stores.get(name)) is None:
            size, declaration = self._items.size(name), self.tables[name].declaration
            assert declaration
            stored = EpisodeFormat(declaration)
            decoder, blocks = (
                Decoder(stored.signature),
                self._blocks(name, np.arange(size), 1 + _BLOCK_ITEMS // stored.max_length),
            )
            with self._naming_the_file():
                groups = (self._records(name, block, decoder) for block in blocks)
                store = self._stores[name] = stored.stored(
                    groups, stores.on_disk(self._items.rows(name))
                )
        return store

    def _saved_table(self, record: TableCheckpoint, declaration: Table | None) -> SavedTable:
        name, limiter = record.table_name, record.rate_limiter
        counts = self._items.size(name), record.max_size, limiter.insert_count, limiter.sample_count
        return SavedTable(name, *counts, self._spec(record, declaration), declaration)

    def _reading(
        self, name: str, view: View[Any] | None, options: PassOptions
    ) -> tuple[Batcher, Viewer | None]:
        table, pad_to = self._table(name), options.get("pad_to")
        require_count(1 if pad_to is None else pad_to, "pad_to")
        if table.spec is None:
            raise SpecError(f"the table {name!r} of {self.path} has no signature and no items")
        pad_lists = options.get("pad_lists", False)
        viewer = table_viewer(table.declaration, view, options.get("reuse"), pad_lists)
        spec = viewer.item if viewer else table.spec
        return Batcher(spec, pad_to, options.get("mask", False), pad_lists=pad_lists), viewer

    def _only_fresh(self, name: str, max_lag: int, where: Filter | None) -> Filter:
        require_count(max_lag, "max_policy_lag", least=0)
        declaration = self._table(name).declaration
        if not (declaration and declaration.origin):
            raise stores_no_versions([name])
        table = WeightsTables(declaration.origin).head
        items = self._items.items(table, range(self._items.size(table)))
        heads = [head_in(chunk) for item in items for chunk in item.chunks.values()]
        allowed = fresh_versions(max_lag, [NO_WEIGHTS, *heads])
        return lambda sample: (
            is_fresh(sample.data, allowed) & (not where or _verdicts(where, sample))
        )

    def _item_pass(
        self, table: str, batcher: Batcher, batch_size: int, seed: int | None, where: Filter | None
    ) -> Iterator[ReplaySample]:
        size, decoder = self._items.size(table), Decoder(batcher.signature)
        order = np.arange(size) if seed is None else np.random.default_rng(seed).permutation(size)

        def read(indices: Indices) -> ReplaySample:
            with self._naming_the_file():
                return batcher.assemble(self._records(table, indices, decoder))

        waiting = order[:0]
        for block in self._blocks(table, order, batch_size):
            # Read again, since an item of open length is padded to the longest in its batch.
            waiting = np.append(waiting, block[_verdicts(where, read(block))] if where else block)
            if len(waiting) >= batch_size:
                yield read(waiting[:batch_size])
                waiting = waiting[batch_size:]
        if len(waiting):
            yield read(waiting)

    def _view_pass(
        self, table: str, viewer: Viewer, batch_size: int, seed: int | None
    ) -> Iterator[ReplaySample]:
        store, done = self._store(table), 0
        for sample in listing.scan(store, viewer, batch_size, seed):
            yield sample
            self._store(table)  # raises if it has been closed meanwhile
            self._progress(table, (done := done + len(sample.info.key)) / len(store))

    def _blocks(self, table: str, order: Indices, size: int) -> Iterator[Indices]:
        for start in range(0, len(order), size):
            yield order[start : start + size]
            self._progress(table, min(1.0, (start + size) / len(order)))

    def _records(self, table: str, indices: Indices, decoder: Decoder) -> list[Record]:
        return [decoder.decode(item) for item in self._items.items(table, indices)]

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            raise SpecError(f"{self.path}: {error}") from None
        except ReplayError as error:
            if isinstance(error, DamagedFile) or self._is_closed:
                raise
            raise DamagedFile(self.path / CHUNKS, f"is unusable: {error}") from None

    def _spec(self, record: TableCheckpoint, declaration: Table | None) -> Nest | None:
        if declaration and declaration.signature != "unchecked":
            return items.item_spec(declaration)
        if record.HasField("signature"):
            return schema.decode_signature(record.signature)
        return self._items.first_item_spec(record.table_name)


def episodes_of(saved: SavedReplay, table: str) -> Iterator[Episode]:
    """Of a step or episode table."""
    return stores.stored_episodes(saved._store(table), functools.partial(saved._progress, table))


def _rebatched(samples: Iterable[ReplaySample], size: int) -> Iterator[ReplaySample]:
    """Takes batches of at most `size`."""
    waiting: list[ReplaySample] = []
    for sample in samples:
        waiting.append(sample)
        if sum(len(each.info.key) for each in waiting) >= size:
            whole = concatenate(waiting)
            yield select(whole, slice(size))
            waiting = [select(whole, slice(size, None))]
    if any(len(each.info.key) for each in waiting):
        yield concatenate(waiting)


def _verdicts(where: Filter, sample: ReplaySample) -> Any:
    count = len(sample.info.key)
    verdicts = np.asarray(where(sample))
    if verdicts.dtype != bool or verdicts.shape != (count,):
        found = Leaf(verdicts.shape, verdicts.dtype)
        raise SpecError(f"`where` gave {found}, expected bool[{count}]: one for each item")
    return verdicts
