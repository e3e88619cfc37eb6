"""A dataset's episodes, added to a live table."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator

import dm_env

from replaysvc.adders import Adder
from replaysvc.adders.base import keep_given_origins
from replaysvc.client import Client
from replaysvc.columns import column_for
from replaysvc.config.items import ORIGIN, Row, row_of
from replaysvc.datasets.offline.saved import Progress
from replaysvc.errors import ReplayError, ReplayTimeout, SpecError
from replaysvc.formats import fitting
from replaysvc.formats.common import (
    LastStep,
    Report,
    Source,
    by_path,
    counted,
    explained,
    label,
    with_named_extras,
)
from replaysvc.formats.sources import open_source
from replaysvc.specs import nests
from replaysvc.specs.arguments import checks_keywords
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.rpc.shards import shards_of

_ERRORS = (SpecError, ReplayTimeout, ReplayError)


@checks_keywords()
def import_dataset(
    dataset: str,
    replay: Client,
    table: str,
    *,
    split: str | None = None,
    last_step: LastStep = "auto",
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Adds a dataset's episodes to a table, and returns once the server holds them.

    Args:
        dataset: "minari:ID" or "rlds:DIR".
        replay: What `connect` gave. Shards take the episodes in turn.
        table: A step, n-step, sequence or episode table. It gets the fields that it declares.
        split: Of an RLDS dataset, such as "train" or "train[:10%]". By default, all.
        last_step: Whether the last row of an RLDS episode is a step. "auto" takes it as one if any
            episode has an action or a reward there.
        force: Goes on although the table would evict items, or its limiter would wait for samples.
        progress: Called now and then with what is being read, and the part that is done.

    Raises:
        SpecError: Before anything is added, if the dataset does not fit the table.
    """
    if not isinstance(replay, Client):
        raise SpecError(f"replay is {replay!r}, expected what replaysvc.connect returns")
    shards, progress = shards_of(replay), progress or (lambda subject, done: None)
    declaration = shards.table(table).declaration
    if not (declaration and declaration.kind and declaration.environment):
        raise SpecError(
            f"table {table!r} does not declare how its items are made: import into one with "
            "steps, n_step, sequence or episode"
        )
    row = Row(**dict(declaration.environment), extras=declaration.extras or ())
    source = open_source(dataset, split, last_step, progress)
    if declaration.origin and {("extras", key) for key in ORIGIN} <= by_path(source.spec).keys():
        row = row_of(declaration)
    row = _with_padded_lists(row, source.spec)
    lengths = source.lengths[source.lengths > 0]
    notes = list(source.notes)
    if empty := len(source.lengths) - len(lengths):
        notes.append(f"{counted(empty, 'episode')} left out, with no step")
    try:
        notes += fitting.check_fields(row, source.spec)
        notes += fitting.check_lengths(declaration.kind, lengths)
        tables = [server.table(table) for server in shards.fetch_info()]
        if len(tables) < len(shards.connections):
            raise ReplayError(f"not all of {shards.name} answer: import when they do")
        notes += fitting.check_room(tables, declaration.kind, lengths, force)
    except SpecError as error:
        raise SpecError(f"{dataset} does not fit table {table!r}: {error}") from None
    for note in notes:
        log.warning("%s: %s", dataset, note)

    steps, total = 0, int(lengths.sum())
    with contextlib.ExitStack() as stack:
        adders = [stack.enter_context(replay.adder(table, shard=i)) for i in range(len(tables))]
        for adder in adders:
            keep_given_origins(adder)
        episodes = itertools.groupby(_blocks(dataset, source), operator.itemgetter(0))
        for done, (number, blocks) in enumerate(episodes):
            length = int(source.lengths[number])
            try:
                _add(adders[done % len(adders)], _rows(row, (x for _, x in blocks)), length)
            except ReplayError as error:
                place = f"stopped in episode {number} of {dataset}, after {counted(done, 'other')}"
                kind = next(x for x in _ERRORS if isinstance(error, x))
                raise kind(f"{place}: {error}") from error.__cause__
            steps += length
            progress(dataset, steps / total)
    return Report(len(lengths), steps, notes=tuple(notes))


def _with_padded_lists(declared: Row, dataset: Row) -> Row:
    """An export writes a list as `values` and `lengths`. An adder takes those as a `Ragged`."""
    found = by_path(dataset)
    leaves = [
        column_for(leaf, label(path)).spec(False) if (*path, "lengths") in found else leaf
        for path, leaf in by_path(with_named_extras(declared)).items()
    ]
    row: Row = nests.builder(declared)(leaves)
    return row


def _blocks(dataset: str, source: Source) -> Iterator[tuple[int, Row]]:
    with explained(dataset, "read"):
        yield from (each for each in source.blocks() if source.lengths[each[0]])


def _rows(declared: Row, blocks: Iterable[Row]) -> Iterator[Row]:
    """One by one, with the declared fields only."""
    paths, build = list(by_path(with_named_extras(declared))), nests.builder(declared)
    for block in blocks:
        columns = by_path(block)
        if missing := [label(path) for path in paths if path not in columns]:
            raise SpecError(f"it lacks {', '.join(missing)}")
        if len(sizes := {len(columns[path]) for path in paths}) > 1:
            raise SpecError(f"its fields have from {min(sizes)} to {max(sizes)} rows")
        yield from map(build, zip(*(columns[path] for path in paths), strict=True))


def _add(adder: Adder, rows: Iterator[Row], length: int) -> None:
    t = 0
    for t, (row, after) in enumerate(itertools.pairwise(rows), 1):
        try:
            if t == 1:
                adder.add_first(dm_env.restart(row.observation))
            kind = dm_env.StepType.LAST if t == length else dm_env.StepType.MID
            timestep = dm_env.TimeStep(kind, row.reward, row.discount, after.observation)
            adder.add(row.action, timestep, row.extras)
        except SpecError as error:
            raise SpecError(f"step {t - 1}: {error}") from None
    if t != length:
        raise SpecError(f"it has {counted(t, 'step')}, and was said to have {length:,}")
