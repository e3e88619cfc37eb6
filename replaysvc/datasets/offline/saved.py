"""A checkpoint read as data, with no server."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from replaysvc.batches.joining import refilled, select
from replaysvc.batches.options import check_options
from replaysvc.batches.statistics import FieldSurvey, hides_padding
from replaysvc.buffer import listing, saving
from replaysvc.buffer.viewers import Viewer
from replaysvc.checkpoints.recovery import Recovered, open_newest
from replaysvc.checkpoints.spool import Contents, Spool
from replaysvc.config.model import Table
from replaysvc.datasets.offline import steps
from replaysvc.datasets.offline.items import SavedItems
from replaysvc.datasets.offline.passes import Filter, PassOptions, only_fresh, verdicts
from replaysvc.datasets.offline.steps import SavedSteps, StoredEpisode
from replaysvc.datasets.policy_lag import stores_no_versions
from replaysvc.datasets.sample_format import SampleFormat
from replaysvc.errors import ReplayError, SpecError, log
from replaysvc.progress import Progress
from replaysvc.specs.messages import likely_fix
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import Data, ReplaySample
from replaysvc.steps.disk import exists
from replaysvc.views import View
from replaysvc.wire.codec import schema
from replaysvc.wire.generated.reverb_pb2 import TableCheckpoint
from replaysvc.wire.weight_tables import WeightsTables

if TYPE_CHECKING:
    import tensorflow as tf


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
        self._progress = progress or (lambda subject, done: None)
        self._spool: Spool | None = None
        # The steps of each step table, and of each episode table that has been read as steps.
        self._steps: dict[str, SavedSteps] = {}
        self._is_closed = False
        self.tables: dict[str, SavedTable] = {}
        self.journal_entries = 0
        self.journal_losses: tuple[str, ...] = ()
        self.path = Path(path)
        if exists(self.path / saving.HEAD):
            self._add_steps("steps", *steps.of_buffer(self.path))
            self.taken_at: float = (self.path / saving.HEAD).stat().st_mtime
            self.bytes_on_disk: int = self._steps["steps"].stored_bytes
        else:
            self._open_checkpoint()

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
        check_options(batch_size, options, PassOptions)
        samples = self._format(table, view, options)
        seed, where = options.get("seed"), self._filter(table, options)
        if not samples.viewer:
            found = self._items(table).batches(samples.batcher, batch_size, seed, where)
        else:
            found = self._scan(table, samples.viewer, batch_size, seed)
            if where:
                found = refilled((select(x, verdicts(where, x)) for x in found), batch_size)
        fewest = batch_size if options.get("drop_remainder") else 1
        return (samples.choose_extras(each) for each in found if len(each.info.key) >= fewest)

    def dataset(
        self,
        table: str,
        batch_size: int,
        *,
        view: View[object] | None = None,
        **options: Unpack[PassOptions],
    ) -> tf.data.Dataset:
        """`batches` as a tf.data.Dataset. Its batch dimension is static with `drop_remainder`."""
        from replaysvc.batches.tf.dataset import to_dataset

        open_batches = functools.partial(self.batches, table, batch_size, view=view, **options)
        open_batches()  # a mistake in the arguments is raised here, and not inside TensorFlow
        samples = self._format(table, view, options)
        size = batch_size if options.get("drop_remainder") else None
        return to_dataset(open_batches, samples.spec(size, samples.key_shape))

    def statistics(self, table: str) -> Nest:
        """A nest like one item, with the `FieldStatistics` of each field; None for strings."""
        if hides_padding(self._table(table).declaration):
            raise SpecError(
                f"table {table!r} has no `mask: true`, so its padding would be counted as steps"
            )
        return statistics_of(self, table)

    def contents(self, table: str) -> Contents:
        """A table's stored bytes, episodes and priorities."""
        declaration = self._table(table).declaration
        has_steps = declaration and declaration.steps
        return (self._steps_of(table) if has_steps else self._items(table)).contents()

    def close(self) -> None:
        self._is_closed, self._steps = True, {}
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

    def _open_checkpoint(self) -> None:
        def file_progress(file: Path, done: float) -> None:
            self._progress(file.name, done)

        with contextlib.ExitStack() as files:
            source, losses = open_newest(self.path, files, file_progress)
            records = source.tables()
            declared = source.manifest.config.tables if source.manifest else {}
            heads = {WeightsTables(each.origin).head for each in declared.values() if each.origin}
            self._spool = spool = Spool(source, [*records, *heads])
        self.path, self.taken_at = source.path, source.taken_at
        self.bytes_on_disk = source.bytes_on_disk
        for name in sorted({*records, *declared}):
            table = declared.get(name)
            if not (table and table.steps):
                self.tables[name] = _item_table(spool, records[name], table)
            elif name in source.logs:
                self._add_steps(name, table, steps.of_log(table, source.logs[name], file_progress))
            else:
                self._add_steps(name, table, steps.without_log(table, spool, name))
        self.journal_entries = source.recovery.entry_count if isinstance(source, Recovered) else 0
        self.journal_losses = (*losses, *(x for each in source.logs.values() for x in each.losses))
        for loss in self.journal_losses:
            log.error("%s", loss)

    def _add_steps(self, name: str, table: Table, saved: SavedSteps) -> None:
        counts = len(saved.store), table.max_size, saved.inserts, saved.samples
        self._steps[name] = saved
        self.tables[name] = SavedTable(name, *counts, table.item_spec, table)

    def _open_spool(self) -> Spool:
        if self._is_closed or not self._spool:
            raise ReplayError(f"the checkpoint {self.path} is closed")
        return self._spool

    def _items(self, name: str) -> SavedItems:
        return SavedItems(self._open_spool(), name, functools.partial(self._progress, name))

    def _steps_of(self, name: str) -> SavedSteps:
        if (found := self._steps.get(name)) is None:
            declaration = self.tables[name].declaration
            assert declaration
            found = self._steps[name] = self._items(name).as_steps(declaration)
        return found

    def _format(self, name: str, view: View[Any] | None, options: PassOptions) -> SampleFormat:
        if (table := self._table(name)).spec is None:
            raise SpecError(f"the table {name!r} of {self.path} has no signature and no items")
        return SampleFormat(table.declaration, table.spec, view, options)

    def _filter(self, name: str, options: PassOptions) -> Filter | None:
        where, declaration = options.get("where"), self.tables[name].declaration
        if (max_lag := options.get("max_policy_lag")) is None:
            return where
        if not (declaration and declaration.origin):
            raise stores_no_versions([name])
        return only_fresh(self._open_spool(), declaration.origin, max_lag, where)

    def _scan(
        self, name: str, viewer: Viewer, batch_size: int, seed: int | None
    ) -> Iterator[ReplaySample]:
        store, done = self._steps_of(name).store, 0
        for sample in listing.scan(store, viewer, batch_size, seed):
            yield sample
            self._steps_of(name)  # raises if the checkpoint has been closed meanwhile
            self._progress(name, (done := done + len(sample.info.key)) / len(store))


def statistics_of(saved: SavedReplay, table: str) -> Nest:
    """As `SavedReplay.statistics`, even where padding would be counted."""
    spec = saved._format(table, None, {}).item
    survey = FieldSurvey(spec, saved.tables[table].declaration)
    for sample in saved.batches(table, survey.batch_size):
        survey.add(sample.data)
    return survey.result()


def episodes_of(saved: SavedReplay, table: str) -> Iterator[StoredEpisode]:
    """The episodes of a saved step table or episode table."""
    return saved._steps_of(table).episodes(functools.partial(saved._progress, table))


def _item_table(spool: Spool, record: TableCheckpoint, declaration: Table | None) -> SavedTable:
    name, limiter = record.table_name, record.rate_limiter
    if declaration and declaration.signature != "unchecked":
        spec = declaration.item_spec
    elif record.HasField("signature"):
        spec = schema.decode_signature(record.signature)
    else:
        spec = spool.first_item_spec(name)
    counts = spool.size(name), record.max_size, limiter.insert_count, limiter.sample_count
    return SavedTable(name, *counts, spec, declaration)
