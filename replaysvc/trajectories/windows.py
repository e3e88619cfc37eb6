"""Which steps make an item.

An episode of T actions is T + 1 rows. A step brings row `t` of its episode, counted from 0, which
may be the `last`. Until the next step, that row holds only its observation.

The `count_*` functions take Python scalars or arrays alike, so that one `add` and a whole block of
steps follow the same rule. The others take arrays, and list the items.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.config.kinds import Episode, NStep, Sequence

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Spans(NamedTuple):
    """Items as runs of rows, in the order in which they were completed."""

    step: Ints  # the index of the step that completed each item
    start: Ints  # the item's first row; negative if it starts in the padding of `pad_start`
    length: Ints  # the steps of a transition, or else the rows without the padding at the end


class Windowing(NamedTuple):
    """The rule by which a table makes items. `count` and `spans` take `t` and `last`."""

    count: Callable[[Any, Any], Any]  # type: ignore[assignment]
    spans: Callable[[Ints, Flags], Spans]
    # Takes `t` alone: whether an episode that stopped there would leave a step out of its items.
    has_tail: Callable[[Any], Any]
    # How far an item can start behind the step that completes it.
    reach: int
    # In mid-episode, an item is complete at row `first`, and another after each `period` rows.
    first: int
    period: int
    # If true, `t` counts rows since the adder's start or reset, not since the episode's start.
    crosses_episodes: bool = False


def windowing_of(kind: NStep | Sequence | Episode) -> Windowing:
    if isinstance(kind, Episode):
        never = kind.max_length
        return Windowing(count_episodes, episodes, lambda t: t > 0, kind.max_length, never, never)
    if isinstance(kind, NStep):
        count, spans, has_tail = (
            functools.partial(function, steps=kind.steps, short_starts=kind.short_starts)
            for function in (count_transitions, transitions, _has_later_starts)
        )
        first = 1 if kind.short_starts else kind.steps
        return Windowing(count, spans, has_tail, kind.steps + 1, first, period=1)
    count, spans, has_tail = (
        functools.partial(f, kind=kind) for f in (count_sequences, sequences, _is_inside_a_window)
    )
    first, crosses_episodes = kind.length - kind.pad_start, kind.end_of_episode == "continue"
    return Windowing(count, spans, has_tail, kind.length + 1, first, kind.period, crosses_episodes)


def count_transitions(t: Any, last: Any, steps: int, short_starts: bool) -> Any:
    """One transition ends at each row. At the last row, so does every later start."""
    count = ((t >= steps) | short_starts) * 1
    return count if last is False else count + last * (np.minimum(t, steps) - count)


def transitions(t: Ints, last: Flags, steps: int, short_starts: bool) -> Spans:
    step, nth = numbered(count_transitions(t, last, steps, short_starts))
    end = t[step]
    start = np.maximum(end - steps, 0) + nth
    return Spans(step, start, end - start)


def count_sequences(t: Any, last: Any, kind: Sequence) -> Any:
    """A window may end before the new row, and the episode's end may add one."""
    count = _ends_window(t, kind)
    return count if last is False else count + last * _ends_tail(t + 1, kind)


def sequences(t: Ints, last: Flags, kind: Sequence) -> Spans:
    step, nth = numbered(count_sequences(t, last, kind))
    t = t[step]
    is_tail = nth >= _ends_window(t, kind)
    end = t + is_tail
    start = _start_of_window(end, kind)
    return Spans(step, start, end - start)


def count_episodes(t: Any, last: Any) -> Any:
    return last * 1


def episodes(t: Ints, last: Flags) -> Spans:
    (step,) = np.nonzero(last)
    return Spans(step, np.zeros_like(step), t[step] + 1)


def numbered(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 0, 1]: the owners [0, 0, 2], and the positions [0, 1, 0] within them."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def _has_later_starts(t: Any, steps: int, short_starts: bool) -> Any:
    at_an_end = count_transitions(t, True, steps, short_starts)
    return at_an_end > count_transitions(t, False, steps, short_starts)


def _is_inside_a_window(t: Any, kind: Sequence) -> Any:
    """Whether a window that is not complete holds one of the steps before row t."""
    return (t > 0) & (_ends_window(t, kind) == 0) & (_next_start(t, kind) < t)


def _ends_window(rows: Any, kind: Sequence) -> Any:
    beyond_first = rows + kind.pad_start - kind.length
    return (beyond_first >= 0) * (beyond_first % kind.period == 0) * 1


def _ends_tail(rows: Any, kind: Sequence) -> Any:
    if kind.end_of_episode == "continue":
        return _ends_window(rows, kind)
    start = _start_of_window(rows, kind)
    # With `pad_start`, an action must follow the burn-in. The last row has none.
    needed = kind.pad_start + 2 if kind.pad_start else 1
    return (start >= -kind.pad_start) * (start + needed <= rows) * 1


def _start_of_window(rows: Any, kind: Sequence) -> Any:
    """The first row of the window that is written once there are this many rows."""
    is_whole = kind.end_of_episode in ("write", "continue")
    return rows - kind.length if is_whole else _next_start(rows, kind)


def _next_start(rows: Any, kind: Sequence) -> Any:
    """The start of the first window that ends at or after this many rows."""
    beyond_first = rows + kind.pad_start - kind.length
    return (beyond_first > 0) * -(-beyond_first // kind.period) * kind.period - kind.pad_start
