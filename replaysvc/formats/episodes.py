"""Feeds a dataset's episodes to adders, whether those write to a buffer or a table."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import dm_env

from replaysvc.adders import Adder
from replaysvc.config.items import Row
from replaysvc.errors import ReplayError, ReplayTimeout, SpecError
from replaysvc.formats import padding
from replaysvc.formats.common import FieldPath, Source, by_path, explained, label, with_named_extras
from replaysvc.progress import Progress
from replaysvc.specs import nests
from replaysvc.specs.messages import cause_of, counted

_ERRORS = (SpecError, ReplayTimeout, ReplayError)


class Episodes:
    """Those episodes of a dataset that have steps, with only the declared fields.

    Attributes:
        declared: What an adder is given for each step.
        found: The dataset's fields, to compare with `declared`.
        lengths: By number, the steps of each episode that `add_to` would add.
        seen: The fields of all the episodes read so far, which may be more than `found`.
    """

    def __init__(self, dataset: str, source: Source, declared: Row, progress: Progress) -> None:
        self._dataset, self._source, self._progress = dataset, source, progress
        self._padded = padding.padded_shapes(declared, source.spec)
        self.declared = padding.with_padded_lists(declared, source.spec)
        self.found = padding.with_padded_specs(source.spec, self._padded)
        self.lengths = {number: steps for number, steps in source.lengths.items() if steps}
        self.seen: set[FieldPath] = set()
        self._paths = list(by_path(with_named_extras(self.declared)))
        self._build = nests.builder(self.declared)

    def remove_bad(self, new_adder: Callable[[], Adder]) -> dict[int, str]:
        """Tries each episode on an adder that stores nothing. Returns why the bad ones failed."""
        causes, adder = {}, new_adder()
        try:
            for number, blocks in self._read(f"{self._dataset}, to check it"):
                try:
                    self._add(adder, number, blocks)
                except SpecError as error:
                    causes[number] = str(error)
                    adder.close()  # `reset` would warn of a dropped episode
                    adder = new_adder()
        finally:
            adder.close()
        self.lengths = {number: n for number, n in self.lengths.items() if number not in causes}
        return causes

    def add_to(self, adders: Sequence[Adder]) -> None:
        """The adders take the episodes in turn."""
        for done, (number, blocks) in enumerate(self._read(self._dataset)):
            try:
                self._add(adders[done % len(adders)], number, blocks)
            except ReplayError as error:
                place = f"episode {number} of {self._dataset}, after {counted(done, 'other')}"
                kind = next(x for x in _ERRORS if isinstance(error, x))
                raise kind(f"stopped in {place}: {error}") from error.__cause__

    def _read(self, subject: str) -> Iterator[tuple[int, Iterator[Row]]]:
        steps, total = 0, sum(self.lengths.values())
        for number, blocks in _episodes(self._dataset, self._source):
            if number in self.lengths:
                yield number, blocks
                steps += self.lengths[number]
                self._progress(subject, steps / total)

    def _add(self, adder: Adder, number: int, blocks: Iterable[Row]) -> None:
        t, length = 0, self.lengths[number]
        for t, (row, after) in enumerate(itertools.pairwise(self._rows(blocks)), 1):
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

    def _rows(self, blocks: Iterable[Row]) -> Iterator[Row]:
        with _blamed_on_the_episode():
            for block in blocks:
                columns = by_path(block)
                self.seen.update(columns)
                columns |= padding.padded_columns(columns, self._padded)
                if missing := [label(path) for path in self._paths if path not in columns]:
                    raise SpecError(f"it lacks {', '.join(missing)}")
                sizes = {len(columns[path]): label(path) for path in self._paths}
                if len(sizes) > 1:
                    short, long = min(sizes), max(sizes)
                    raise SpecError(
                        f"its {sizes[short]} is {counted(long - short, 'row')} short for its "
                        f"{sizes[long]}"
                    )
                yield from map(self._build, zip(*(columns[x] for x in self._paths), strict=True))


def _episodes(dataset: str, source: Source) -> Iterator[tuple[int, Iterator[Row]]]:
    with explained(dataset, "read"):
        yield from source.episodes()


@contextlib.contextmanager
def _blamed_on_the_episode() -> Iterator[None]:
    """Turns a library's error, of any type, into the SpecError that marks an episode as bad."""
    try:
        yield
    except (ReplayError, MemoryError):
        raise
    except Exception as error:
        raise SpecError(cause_of(error)) from error
