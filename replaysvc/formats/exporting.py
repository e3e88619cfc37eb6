"""A saved table's episodes, written as a dataset."""

from __future__ import annotations

import collections
import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from replaysvc.columns import NestDecoder
from replaysvc.config.items import Row
from replaysvc.datasets.offline.saved import SavedReplay, episodes_of, open_checkpoint
from replaysvc.datasets.offline.steps import StoredEpisode
from replaysvc.errors import SpecError, log
from replaysvc.formats.common import Report, blank_row, explained, parse_name, with_named_extras
from replaysvc.progress import Progress
from replaysvc.specs import nests
from replaysvc.specs.messages import counted, likely_fix

_CUT_START = "whose start was evicted or lost"
_CUT_END = "whose end had not arrived or was lost"


def export_dataset(
    data_dir: str | os.PathLike[str],
    dataset: str,
    table: str,
    *,
    keep_cut: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Writes a saved table's episodes as a new dataset, which appears whole or not at all.

    Args:
        data_dir: A server's data folder, or one checkpoint, as for `open_checkpoint`.
        dataset: "minari:ID" or "rlds:DIR". It must not exist.
        table: A step or episode table.
        keep_cut: Also writes what is left of episodes that lack their start or their end. One
            without its end is written as truncated.
        progress: Called now and then with what is being read, and the part that is done.
    """
    kind, place = parse_name(dataset)
    if kind == "lerobot":
        raise SpecError("LeRobot's format can only be imported: export as minari:ID or rlds:DIR")
    with explained(dataset, "write"):
        writer = importlib.import_module(f"replaysvc.formats.{kind}")
        destination = writer.folder_of(place)
        if destination.exists() and (destination.is_file() or any(destination.iterdir())):
            raise SpecError(f"{destination} exists: delete it, or choose another name")
    tally = _Tally(keep_cut)
    with (
        open_checkpoint(data_dir, progress=progress) as saved,
        explained(dataset, "write"),
        _appearing_whole(destination) as folder,
    ):
        spec = with_named_extras(_row_of(saved, table))
        notes = writer.write(folder, place, spec, tally.rows(episodes_of(saved, table)))
    notes = [*tally.notes(), *notes]
    for note in notes:
        log.warning("%s: %s", dataset, note)
    return Report(tally.episodes, tally.steps, tally.cut_episodes.total(), tuple(notes))


def _row_of(saved: SavedReplay, name: str) -> Row:
    if name not in saved.tables:
        raise SpecError(f"{saved.path} has no table {name!r}: {likely_fix(name, saved.tables)}")
    table = saved.tables[name].declaration
    if not (table and (table.steps or table.episode)):
        raise SpecError(f"table {name!r} holds no whole episodes: export a step or episode table")
    row: Row = NestDecoder(table.row, pad_lists=True).spec
    return row


class _Tally:
    """Chooses the episodes to write, and counts them and the others."""

    def __init__(self, keep_cut: bool) -> None:
        self.episodes = self.steps = 0
        self.cut_episodes: collections.Counter[str] = collections.Counter()
        self._cut_steps: collections.Counter[str] = collections.Counter()
        self._keep_cut = keep_cut

    def rows(self, episodes: Iterator[StoredEpisode]) -> Iterator[Row]:
        for rows, steps, has_start, has_end in episodes:
            if not (has_start and has_end):
                cause = _CUT_END if has_start else _CUT_START
                self.cut_episodes[cause] += 1
                self._cut_steps[cause] += steps
                if not self._keep_cut:
                    continue
            self.episodes, self.steps = self.episodes + 1, self.steps + steps
            rest = nests.map_leaves(lambda x: np.concatenate([x[:-1], blank_row(x)]), rows[1:])
            yield with_named_extras(Row(rows.observation, *rest))
        if not self.episodes:
            raise SpecError("; ".join(["the table holds no whole episode", *self.notes()]))

    def notes(self) -> list[str]:
        fate = "written as they are" if self._keep_cut else "left out, unless you pass --keep-cut"
        return [
            f"{counted(count, 'episode')} {cause}: {counted(self._cut_steps[cause], 'step')} {fate}"
            for cause, count in self.cut_episodes.items()
        ]


@contextlib.contextmanager
def _appearing_whole(destination: Path) -> Iterator[Path]:
    """Yields a hidden folder on the same disk, and renames it to `destination` on success."""
    destination = destination.resolve()
    existing = next(parent for parent in destination.parents if parent.exists())
    with tempfile.TemporaryDirectory(prefix=".replaysvc-export-", dir=existing) as hidden:
        folder = Path(hidden, "dataset")  # with the usual permissions, which `hidden` lacks
        folder.mkdir()
        yield folder
        destination.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(destination)
