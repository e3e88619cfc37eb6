"""A dataset's episodes, added to a buffer or to a live table."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np

from replaysvc.adders import Adder
from replaysvc.adders.base import keep_given_origins
from replaysvc.buffer import listing
from replaysvc.buffer.buffer import Buffer
from replaysvc.checks.rehearsal import rehearsal_adder
from replaysvc.client import Client
from replaysvc.config.items import ORIGIN, Row
from replaysvc.errors import ReplayError, SpecError, log
from replaysvc.formats import fitting
from replaysvc.formats.common import LastStep, Report, Source, by_path, explained
from replaysvc.formats.episodes import Episodes
from replaysvc.formats.sources import open_source
from replaysvc.formats.starter import measured_spec
from replaysvc.progress import Progress
from replaysvc.specs.messages import counted
from replaysvc.steps.block import Layout
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.rpc.shards import shards_of

_MOST_CAUSES = 20


def import_dataset(
    dataset: str,
    replay: Client | Buffer,
    table: str | None = None,
    *,
    split: str | None = None,
    last_step: LastStep = "auto",
    skip_bad: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Adds a dataset's episodes to a buffer or a table, and returns once that holds them.

    Args:
        dataset: "minari:ID", "rlds:DIR" or "lerobot:DIR".
        replay: A `Buffer`, which takes the dataset's types where it has none, with float32 rewards.
            Or what `connect` gave, whose shards take the episodes in turn.
        table: For a client: a step, n-step, sequence or episode table. It gets the fields that it
            declares.
        split: Of an RLDS or LeRobot dataset, such as "train". By default, all.
        last_step: Whether the last row of an RLDS episode is a step. "auto" takes it as one where
            it has an action or a reward.
        skip_bad: Leaves out the episodes that cannot be read or stored, and imports the rest.
        force: Goes on although something would be evicted, or a limiter would wait for samples.
        progress: Called now and then with what is being read, and the part that is done.

    Raises:
        SpecError: Before anything is added, if the dataset does not fit, or has bad episodes,
            which it names.
    """
    target, progress = _target_of(replay, table), progress or (lambda subject, done: None)
    source = open_source(dataset, split, last_step, progress)
    with _as_misfit(dataset, target.name), explained(dataset, "read"):
        row = target.row_for(source, functools.partial(progress, dataset))
    episodes, notes = Episodes(dataset, source, row, progress), list(source.notes)
    if empty := len(source.lengths) - len(episodes.lengths):
        notes.append(f"{counted(empty, 'episode')} left out, with no step")

    def check_size() -> list[str]:
        with _as_misfit(dataset, target.name):
            return target.check_size(np.fromiter(episodes.lengths.values(), np.int64), force)

    with _as_misfit(dataset, target.name):
        notes += fitting.check_fields(episodes.declared, episodes.found)
    if not skip_bad:  # at once, since reading every episode may take long
        check_size()
    bad = episodes.remove_bad(lambda: _with_origins(target.rehearsal(row)))
    if bad and not (skip_bad and episodes.lengths):
        fix = f". Import the rest with {target.skip_option}" * bool(episodes.lengths)
        summary = f"{dataset} has {counted(len(bad), 'bad episode')}, so nothing was imported{fix}"
        raise SpecError("\n".join([summary, *_described(bad)]))
    notes += [f"left out as bad: {line}" for line in _described(bad)]
    notes += fitting.check_later_fields(source.spec, episodes.seen) + check_size()
    for note in notes:
        log.warning("%s: %s", dataset, note)

    with contextlib.ExitStack() as stack:
        episodes.add_to([_with_origins(stack.enter_context(x)) for x in target.adders(row)])
    steps = sum(episodes.lengths.values())
    return Report(len(episodes.lengths), steps, notes=tuple(notes), bad_episodes=tuple(bad))


def _target_of(replay: Client | Buffer, table: str | None) -> _IntoTable | _IntoBuffer:
    if isinstance(replay, Buffer):
        if table is not None:
            raise SpecError("a buffer has no tables: call import_dataset(dataset, buffer)")
        return _IntoBuffer(replay)
    if not isinstance(replay, Client):
        raise SpecError(
            f"replay is {replay!r}, expected what replaysvc.connect returns, or a Buffer"
        )
    if table is None:
        raise SpecError("import_dataset needs a table's name after a client")
    return _IntoTable(replay, table)


class _IntoTable:
    skip_option = "--skip-bad"

    def __init__(self, replay: Client, table: str) -> None:
        self.name, self._table = f"table {table!r}", table
        self._replay, self._shards = replay, shards_of(replay)
        declaration = self._shards.table(table).declaration
        if not (declaration and declaration.kind and declaration.environment):
            raise SpecError(
                f"table {table!r} does not declare how its items are made: import into one with "
                "steps, n_step, sequence or episode"
            )
        self._declaration, self._kind = declaration, declaration.kind
        self._row = Row(**dict(declaration.environment), extras=declaration.extras or ())

    def row_for(self, source: Source, progress: Callable[[float], None]) -> Row:
        has_origins = {("extras", key) for key in ORIGIN} <= by_path(source.spec).keys()
        return self._declaration.row if self._declaration.origin and has_origins else self._row

    def check_size(self, lengths: Ints, force: bool) -> list[str]:
        notes = fitting.check_lengths(self._kind, lengths)
        tables = [server.table(self._table) for server in self._shards.fetch_info()]
        if len(tables) < len(self._shards.connections):
            raise ReplayError(f"not all of {self._shards.name} answer: import when they do")
        return notes + fitting.check_room(tables, self._kind, lengths, force)

    def rehearsal(self, row: Row) -> Adder:
        return rehearsal_adder({self._table: self._declaration})

    def adders(self, row: Row) -> list[Adder]:
        shards = range(len(self._shards.connections))
        return [self._replay.adder(self._table, shard=shard) for shard in shards]


class _IntoBuffer:
    """Imports into a buffer. An untyped one gets its types in `adders`, after every check."""

    name, skip_option = "the buffer", "skip_bad=True"

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    def row_for(self, source: Source, progress: Callable[[float], None]) -> Row:
        destination = self._buffer._destination
        return destination.declared_row() or destination.row_like(measured_spec(source, progress))

    def check_size(self, lengths: Ints, force: bool) -> list[str]:
        steps, room, notes = int(lengths.sum()), listing.room(self._buffer._store), []
        if steps > room:
            notes.append(
                f"it needs room for {counted(steps, 'step')}, and has it for {room:,}, so some "
                f"would be evicted unless max_size is at least "
                f"{self._buffer.max_size - room + steps:,}"
            )
            if not force:
                raise SpecError(f"{notes[0]}. Make a larger one, or go on with force=True")
        if held := len(self._buffer):
            notes.append(f"the buffer already holds {counted(held, 'step')}, and this adds more")
        return notes

    def rehearsal(self, row: Row) -> Adder:
        environment = row._asdict()
        extras = environment.pop("extras")
        return Buffer(1, environment=environment, extras=extras).adder(strict=True)

    def adders(self, row: Row) -> list[Adder]:
        self._buffer._store.start(Layout(row))
        return [self._buffer.adder()]


def _with_origins(adder: Adder) -> Adder:
    keep_given_origins(adder)
    return adder


@contextlib.contextmanager
def _as_misfit(dataset: str, target: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{dataset} does not fit {target}: {error}") from None


def _described(bad: dict[int, str]) -> list[str]:
    """Every episode's number, and the causes of the first few."""
    numbers = list(bad)
    lines = [f"episode {number}: {bad[number]}" for number in numbers[:_MOST_CAUSES]]
    if others := numbers[_MOST_CAUSES:]:
        lines.append(f"episodes {', '.join(map(str, others))}")
    return lines
