"""Which items a step finishes.

A step arrives as row `t` of its episode, counted from 0, and may be the `last`. That row holds
only an observation so far, unless it is the last, whose other columns stay zero.

The `count_*` functions take Python scalars or arrays alike, so one adder's hot path and a whole
block of steps follow the same rule. The others take arrays and list the items.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Spans(NamedTuple):
    """Items, in the order in which they were finished."""

    arrival: Ints  # the index of the step that finished each
    start: Ints  # its first row, counted as `t` is
    length: Ints  # its steps (transitions) or its rows without padding (the rest)


def count_transitions(t: Any, last: Any, steps: int, short_starts: bool) -> Any:
    """One transition ends at each row. At the last row, so does every later start."""
    count = ((t >= steps) | short_starts) * 1
    return count if last is False else count + last * (np.minimum(t, steps) - count)


def transitions(t: Ints, last: Flags, steps: int, short_starts: bool) -> Spans:
    arrival, nth = _numbered(count_transitions(t, last, steps, short_starts))
    end = t[arrival]
    start = np.maximum(end - steps, 0) + nth
    return Spans(arrival, start, end - start)


def count_sequences(t: Any, last: Any, length: int, period: int, ending: str) -> Any:
    """A window may end before the arriving row, and the episode's end may add one."""
    count = _ends_window(t, length, period)
    return count if last is False else count + last * _ends_tail(t + 1, length, period, ending)


def sequences(t: Ints, last: Flags, length: int, period: int, ending: str) -> Spans:
    arrival, nth = _numbered(count_sequences(t, last, length, period, ending))
    t = t[arrival]
    is_tail = nth >= _ends_window(t, length, period)
    end = t + is_tail
    start = end - length
    if ending in ("zero_pad", "truncate"):
        start = _next_start(end, length, period)
    return Spans(arrival, start, end - start)


def episodes(t: Ints, last: Flags) -> Spans:
    (arrival,) = np.nonzero(last)
    return Spans(arrival, np.zeros_like(arrival), t[arrival] + 1)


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


def _numbered(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 0, 1]: the owners [0, 0, 2] and the places [0, 1, 0] within them."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
