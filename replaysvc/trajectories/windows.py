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

from replaysvc.config.model import Episode, NStep, Sequence

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Spans(NamedTuple):
    """Items as runs of rows, in the order in which they were completed."""

    step: Ints  # which of the given steps completed each
    start: Ints  # its first row
    length: Ints  # the steps of a transition, or else the rows without padding


class Windowing(NamedTuple):
    """The rule of one kind of table. Both functions take `t` and `last`."""

    count: Callable[[Any, Any], Any]  # type: ignore[assignment]
    spans: Callable[[Ints, Flags], Spans]
    # Takes `t` alone: whether an episode that stopped there would leave a step out of its items.
    has_tail: Callable[[Any], Any]
    # How far an item can start behind the step that completes it, and the steps between two items.
    reach: int
    period: int
    # If so, `t` counts rows since the adder's start or reset, and not since the episode's start.
    crosses_episodes: bool = False


def windowing_of(kind: NStep | Sequence | Episode) -> Windowing:
    if isinstance(kind, Episode):
        sizes = kind.max_length, kind.max_length
        return Windowing(count_episodes, episodes, lambda t: t > 0, *sizes)
    if isinstance(kind, NStep):
        rule: dict[str, Any] = {"steps": kind.steps, "short_starts": kind.short_starts}
        count, spans = (functools.partial(f, **rule) for f in (count_transitions, transitions))
        return Windowing(
            count, spans, functools.partial(_has_later_starts, **rule), kind.steps + 1, 1
        )
    rule = {"length": kind.length, "period": kind.period, "ending": kind.end_of_episode}
    count, spans = (functools.partial(f, **rule) for f in (count_sequences, sequences))
    return Windowing(
        count,
        spans,
        lambda t: _ends_window(t, kind.length, kind.period) == 0,
        *(kind.length + 1, kind.period, kind.end_of_episode == "continue"),
    )


def count_transitions(t: Any, last: Any, steps: int, short_starts: bool) -> Any:
    """One transition ends at each row. At the last row, so does every later start."""
    count = ((t >= steps) | short_starts) * 1
    return count if last is False else count + last * (np.minimum(t, steps) - count)


def transitions(t: Ints, last: Flags, steps: int, short_starts: bool) -> Spans:
    step, nth = numbered(count_transitions(t, last, steps, short_starts))
    end = t[step]
    start = np.maximum(end - steps, 0) + nth
    return Spans(step, start, end - start)


def count_sequences(t: Any, last: Any, length: int, period: int, ending: str) -> Any:
    """A window may end before the new row, and the episode's end may add one."""
    count = _ends_window(t, length, period)
    return count if last is False else count + last * _ends_tail(t + 1, length, period, ending)


def sequences(t: Ints, last: Flags, length: int, period: int, ending: str) -> Spans:
    step, nth = numbered(count_sequences(t, last, length, period, ending))
    t = t[step]
    is_tail = nth >= _ends_window(t, length, period)
    end = t + is_tail
    start = end - length
    if ending in ("zero_pad", "truncate"):
        start = _next_start(end, length, period)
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
    return count_transitions(t, True, steps, short_starts) > count_transitions(
        t, False, steps, short_starts
    )


def _ends_window(rows: Any, length: int, period: int) -> Any:
    return (rows >= length) * ((rows - length) % period == 0) * 1


def _ends_tail(rows: Any, length: int, period: int, ending: str) -> Any:
    if ending == "continue":
        return _ends_window(rows, length, period)
    if ending == "write":
        return (rows >= length) * 1
    return (_next_start(rows, length, period) < rows) * 1


def _next_start(rows: Any, length: int, period: int) -> Any:
    """The start of the first window that ends at or after this many rows."""
    return (rows > length) * -((length - rows) // period) * period
