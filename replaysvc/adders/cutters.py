"""Each kind of item: which rows make one, and what its columns hold."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.adders import buffer as rows
from replaysvc.adders.buffer import History
from replaysvc.config import items
from replaysvc.config.model import Episode, Kind, NStep, Sequence
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Step, Transition
from replaysvc.trajectories import windows
from replaysvc.trajectories.returns import n_step_returns
from replaysvc.trajectories.windows import Flags, Ints, Spans

PaddingFn: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Any]


class Cut(NamedTuple):
    """Items, as runs of rows in the history."""

    start: Ints  # a place
    length: Ints
    ends_episode: Flags


class Source(NamedTuple):
    """Where a column of an item comes from."""

    number: int | None  # of a column of the history; None if it is computed
    rows: str  # "first", "end" (the row after a transition's steps) or "all"


class Cutter(abc.ABC):
    # How many rows an item can span, and how many steps pass between two items.
    reach: int
    period: int
    # Rows are counted from the adder's start or reset, not from the episode's.
    spans_episodes = False
    # The rows that an item is padded to, or None where it keeps its own length.
    width: int | None = None
    sources: list[Source]

    def __init__(self, history: History, spec: Nest) -> None:
        self.history = history
        self.leaves: list[Leaf] = nests.leaves(spec)
        # Unless they are zeros: the values that pad each column of the history.
        self.padding: dict[int, NDArray[Any]] = {}
        self._build = nests.builder(spec)

    @abc.abstractmethod
    def count(self, t: Any, last: Any) -> Any:
        """How many items the arrival of row `t` finishes."""

    @abc.abstractmethod
    def _spans(self, t: Ints, last: Flags) -> Spans: ...

    @abc.abstractmethod
    def columns(self, cut: Cut, wanted: list[bool]) -> list[NDArray[Any] | None]:
        """The wanted columns, each shaped [items, ...] as the item's spec says."""

    def cut(self, arrivals: Ints, run_starts: Ints) -> Cut:
        """The items that the rows at these places finished."""
        at = self.history.rows(arrivals)
        t, last = self.history.t.take(at), self.history.is_last.take(at)
        if self.spans_episodes:
            t = arrivals - run_starts[arrivals >> rows.ENV_SHIFT]
        spans = self._spans(t, last)
        ends_episode = last[spans.arrival]
        ends_episode[:-1] &= spans.arrival[:-1] != spans.arrival[1:]
        return Cut((arrivals - t)[spans.arrival] + spans.start, spans.length, ends_episode)

    def block(self, cut: Cut) -> Nest:
        """The items as one nest of arrays, padded to the longest where their length is open."""
        return self._build(self.columns(cut, [True] * len(self.sources)))

    def each(self, cut: Cut) -> list[Nest]:
        columns = self.columns(cut, [True] * len(self.sources))
        is_open = [self.width is None and source.rows == "all" for source in self.sources]
        pairs: list[tuple[Any, bool]] = list(zip(columns, is_open, strict=True))
        return [
            self._build([column[i, :length] if trim else column[i, ...] for column, trim in pairs])
            for i, length in enumerate(cut.length.tolist())
        ]


class TransitionCutter(Cutter):
    period = 1

    def __init__(self, history: History, spec: Transition, kind: NStep) -> None:
        super().__init__(history, spec)
        self._steps, self._short_starts = kind.steps, kind.short_starts
        self.reach = kind.steps + 1
        numbers = history.numbers
        terms = items.return_terms(numbers.reward, numbers.discount, kind.discount)
        self._terms = list(zip(*map(nests.leaves, terms), strict=True))
        self._first_return = len(nests.leaves((numbers.observation, numbers.action)))
        self.sources = [
            *(Source(n, "first") for n in nests.leaves((numbers.observation, numbers.action))),
            *[Source(None, "first")] * (2 * len(self._terms)),
            *(Source(n, "end") for n in nests.leaves(numbers.observation)),
            *(Source(n, "first") for n in nests.leaves(numbers.extras)),
        ]

    def count(self, t: Any, last: Any) -> Any:
        return windows.count_transitions(t, last, self._steps, self._short_starts)

    def _spans(self, t: Ints, last: Flags) -> Spans:
        return windows.transitions(t, last, self._steps, self._short_starts)

    def columns(self, cut: Cut, wanted: list[bool]) -> list[NDArray[Any] | None]:
        history = self.history
        steps = history.window_rows(cut.start, cut.length, int(cut.length.max())).T
        at = {"first": steps[0], "end": history.rows(cut.start + cut.length)}
        columns = [
            history.read(number, at[which]) if is_wanted and number is not None else None
            for (number, which), is_wanted in zip(self.sources, wanted, strict=True)
        ]
        for index, (reward, discount, agent_discount) in enumerate(self._terms):
            places = [self._first_return + index + skip for skip in (0, len(self._terms))]
            reward_type, discount_type = (_working_type(self.leaves[p].dtype) for p in places)
            results = n_step_returns(
                history.read(reward, steps).astype(reward_type, copy=False),
                history.read(discount, steps).astype(discount_type, copy=False),
                agent_discount.astype(discount_type),
                cut.length,
            )
            for place, result in zip(places, results, strict=True):
                columns[place] = result.astype(self.leaves[place].dtype, copy=False)
        return columns


@functools.cache
def _working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Half-precision returns are summed in float32 and rounded once."""
    return dtype if dtype.itemsize >= 4 else np.dtype("float32")


class _RowCutter(Cutter):
    def __init__(self, history: History, spec: Step, mask: bool, untimed: tuple[str, ...]) -> None:
        super().__init__(history, spec)
        numbers = history.numbers
        extras = numbers.extras
        once = set(nests.leaves([extras[name] for name in untimed]))
        if mask:
            extras = items.with_mask(extras, rows.MASK, rows.IS_LAST)
        flat = nests.leaves(Step(*numbers[:4], rows.START_OF_EPISODE, extras))
        self.sources = [Source(number, "first" if number in once else "all") for number in flat]

    def columns(self, cut: Cut, wanted: list[bool]) -> list[NDArray[Any] | None]:
        window = self.history.window_rows(cut.start, cut.length, self.width or cut.length.max())
        columns: list[NDArray[Any] | None] = []
        for (number, which), is_wanted in zip(self.sources, wanted, strict=True):
            assert number is not None
            at = window if which == "all" else window[:, 0]
            column = self.history.read(number, at) if is_wanted else None
            if column is not None and number in self.padding:
                column[at == self.history.zero_row] = self.padding[number]
            columns.append(column)
        return columns


class SequenceCutter(_RowCutter):
    def __init__(self, history: History, spec: Step, kind: Sequence) -> None:
        super().__init__(history, spec, kind.mask, kind.first_row_only)
        self._length, self._ending = kind.length, kind.end_of_episode
        self.reach, self.period = kind.length + 1, kind.period
        self.spans_episodes = kind.end_of_episode == "continue"
        self.width = None if kind.end_of_episode == "truncate" else kind.length

    def count(self, t: Any, last: Any) -> Any:
        return windows.count_sequences(t, last, self._length, self.period, self._ending)

    def _spans(self, t: Ints, last: Flags) -> Spans:
        return windows.sequences(t, last, self._length, self.period, self._ending)


class EpisodeCutter(_RowCutter):
    def __init__(
        self, history: History, spec: Step, kind: Episode, padding_fn: PaddingFn | None
    ) -> None:
        super().__init__(history, spec, kind.mask, ())
        self.reach = self.period = kind.max_length
        if padding_fn:
            if history.has_stacks:
                raise SpecError("padding_fn cannot pad a frame stack: pad when sampling instead")
            self.width = kind.max_length
            self.padding = {
                number: np.asarray(padding_fn(leaf.fixed_shape, leaf.dtype), leaf.dtype)
                for number, leaf in enumerate(history.leaves)
            }

    def count(self, t: Any, last: Any) -> Any:
        return last * 1

    def _spans(self, t: Ints, last: Flags) -> Spans:
        return windows.episodes(t, last)


def make_cutter(history: History, spec: Nest, kind: Kind, padding_fn: PaddingFn | None) -> Cutter:
    if isinstance(kind, NStep):
        return TransitionCutter(history, spec, kind)
    if isinstance(kind, Sequence):
        return SequenceCutter(history, spec, kind)
    return EpisodeCutter(history, spec, kind, padding_fn)
