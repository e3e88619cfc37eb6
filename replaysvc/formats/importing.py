"""A dataset's episodes, added to a live table."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from replaysvc.adders import Adder
from replaysvc.adders.base import keep_given_origins
from replaysvc.checks.rehearsal import rehearsal_adder
from replaysvc.client import Client
from replaysvc.config.items import ORIGIN, Row, row_of
from replaysvc.config.model import Kind
from replaysvc.datasets.offline.saved import Progress
from replaysvc.errors import ReplayError, SpecError
from replaysvc.formats import fitting
from replaysvc.formats.common import LastStep, Report, by_path, counted
from replaysvc.formats.episodes import Episodes
from replaysvc.formats.sources import open_source
from replaysvc.specs.arguments import checks_keywords
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.rpc.shards import Shards, shards_of

_MOST_CAUSES = 20


@checks_keywords()
def import_dataset(
    dataset: str,
    replay: Client,
    table: str,
    *,
    split: str | None = None,
    last_step: LastStep = "auto",
    skip_bad: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Adds a dataset's episodes to a table, and returns once the server holds them.

    Args:
        dataset: "minari:ID", "rlds:DIR" or "lerobot:DIR".
        replay: What `connect` gave. Shards take the episodes in turn.
        table: A step, n-step, sequence or episode table. It gets the fields that it declares.
        split: Of an RLDS or LeRobot dataset, such as "train". By default, all.
        last_step: Whether the last row of an RLDS episode is a step. "auto" takes it as one where
            it has an action or a reward.
        skip_bad: Leaves out the episodes that cannot be read or stored, and imports the rest.
        force: Goes on although the table would evict items, or its limiter would wait for samples.
        progress: Called now and then with what is being read, and the part that is done.

    Raises:
        SpecError: Before anything is added, if the dataset does not fit the table, or has bad
            episodes, which it names.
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
    episodes, notes = Episodes(dataset, source, row, progress), list(source.notes)
    if empty := len(source.lengths) - len(episodes.lengths):
        notes.append(f"{counted(empty, 'episode')} left out, with no step")
    with _as_misfit(dataset, table):
        notes += fitting.check_fields(episodes.declared, episodes.found)
        if not skip_bad:  # at once, since reading every episode may take long
            _check_size(shards, table, declaration.kind, episodes, force)
    bad = episodes.remove_bad(lambda: _with_origins(rehearsal_adder({table: declaration})))
    if bad and not (skip_bad and episodes.lengths):
        fix = ". Import the rest with --skip-bad" * bool(episodes.lengths)
        summary = f"{dataset} has {counted(len(bad), 'bad episode')}, so nothing was imported{fix}"
        raise SpecError("\n".join([summary, *_described(bad)]))
    notes += [f"left out as bad: {line}" for line in _described(bad)]
    notes += fitting.check_later_fields(source.spec, episodes.seen)
    with _as_misfit(dataset, table):
        notes += _check_size(shards, table, declaration.kind, episodes, force)
    for note in notes:
        log.warning("%s: %s", dataset, note)

    with contextlib.ExitStack() as stack:
        adders = (replay.adder(table, shard=i) for i in range(len(shards.connections)))
        episodes.add_to([_with_origins(stack.enter_context(adder)) for adder in adders])
    steps = sum(episodes.lengths.values())
    return Report(len(episodes.lengths), steps, notes=tuple(notes), bad_episodes=tuple(bad))


def _with_origins(adder: Adder) -> Adder:
    keep_given_origins(adder)
    return adder


def _check_size(
    shards: Shards, table: str, kind: Kind, episodes: Episodes, force: bool
) -> list[str]:
    lengths = np.fromiter(episodes.lengths.values(), np.int64)
    notes = fitting.check_lengths(kind, lengths)
    tables = [server.table(table) for server in shards.fetch_info()]
    if len(tables) < len(shards.connections):
        raise ReplayError(f"not all of {shards.name} answer: import when they do")
    return notes + fitting.check_room(tables, kind, lengths, force)


@contextlib.contextmanager
def _as_misfit(dataset: str, table: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{dataset} does not fit table {table!r}: {error}") from None


def _described(bad: dict[int, str]) -> list[str]:
    """Every episode's number, and the causes of the first few."""
    numbers = list(bad)
    lines = [f"episode {number}: {bad[number]}" for number in numbers[:_MOST_CAUSES]]
    if others := numbers[_MOST_CAUSES:]:
        lines.append(f"episodes {', '.join(map(str, others))}")
    return lines
