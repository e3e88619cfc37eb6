"""Steps in the order of their arrival, with all that is needed to read them.

Every step has a number, which its writer counts up from a random start. A run is the part of one
episode that lies in one block. It names the step that came before it, and ends in a last row: the
observation that followed its last step. So a block can be read alone, and a reader that has the
blocks before it can join their episodes.

    step    0    1    2    3    4        two environments, a and b
    run     a0   b0   a0   b0   a1       a's episode ended with step 2, and another began
"""

from __future__ import annotations

import secrets
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.config.items import Row
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf
from replaysvc.trajectories.windows import Flags, Ints, numbered

NO_NUMBERS: Ints = np.zeros(0, np.int64)


class Layout:
    """The columns of one type of step, in the order of `Row`'s leaves.

    Attributes:
        leaves: What a step stores. Of a frame stack that is the oldest frame, so that a stack is
            made of its own step's frame and of later ones, which are evicted later.
        last_leaves: What a last row stores: the whole observation, and then extras, which are
            zeros until a learner writes to them.
    """

    def __init__(self, row: Row) -> None:
        self.row, self.columns = row, row.numbered()
        self.declared: list[Leaf] = nests.leaves(row)
        self.labels = [label for label, _ in nests.labelled_leaves(row)]
        self.leaves = [leaf.frame for leaf in self.declared]
        self.observation_count = len(nests.leaves(row.observation))
        self.last_columns: list[int] = nests.leaves((self.columns.observation, self.columns.extras))
        self.last_leaves = [self.declared[column].encoded for column in self.last_columns]


class Block(NamedTuple):
    # The steps' numbers, as pairs of a first number and a count.
    spans: Ints
    # One entry for each step: the index of its run, and its values.
    run: NDArray[np.int32]
    columns: list[NDArray[Any]]
    # One entry for each run. `previous` is the number of its environment's step before it, or 0.
    environment: Ints
    previous: Ints
    starts_episode: Flags
    last_rows: list[NDArray[Any]]  # the extras may be left out
    # `ended`: numbers of steps, in this block or an earlier one, that ended their episodes.
    # `closed`: numbers of steps after which their environments will add nothing more.
    ended: Ints = NO_NUMBERS
    closed: Ints = NO_NUMBERS
    # The runs whose last step was marked as terminal or truncated, oldest first. Not encoded.
    finished: Ints = NO_NUMBERS

    @property
    def numbers(self) -> Ints:
        return numbers_in(self.spans)


def random_first_number() -> int:
    """Far from 0 and from other writers' numbers. Twice a number still fits an int64."""
    return (1 << 40) + secrets.randbits(61)


def numbers_in(spans: Ints) -> Ints:
    span, offset = numbered(spans[:, 1])
    numbers: Ints = spans[span, 0] + offset
    return numbers


def spans_of(numbers: Ints) -> Ints:
    """The inverse of `numbers_in`: a (first number, count) pair for each consecutive stretch."""
    (starts,) = np.nonzero(np.diff(numbers, prepend=-1) != 1)
    return np.stack([numbers[starts], np.diff(starts, append=len(numbers))], axis=1)


def last_steps(run: NDArray[Any], run_count: int) -> Ints:
    """The index of each run's last step, or -1 if it has none."""
    last = np.full(run_count, -1)
    last[run] = np.arange(len(run))  # of repeated indices, NumPy assigns the last
    return last


def select(block: Block, is_kept: Flags) -> Block:
    """The block with only the kept steps. A run may lose its first steps or all, but no others."""
    lengths = np.bincount(block.run, minlength=len(block.previous))
    kept_lengths = np.bincount(block.run[is_kept], minlength=len(lengths))
    is_left, is_whole = kept_lengths > 0, kept_lengths == lengths
    return block._replace(
        spans=spans_of(block.numbers[is_kept]),
        run=(is_left.cumsum(dtype=np.int32) - 1)[block.run[is_kept]],
        columns=[column[is_kept] for column in block.columns],
        environment=block.environment[is_left],
        previous=(block.previous * is_whole)[is_left],
        starts_episode=(block.starts_episode & is_whole)[is_left],
        last_rows=[column[is_left] for column in block.last_rows],
    )


def with_runs_joined(block: Block) -> Block:
    """For blocks that were put end to end: makes one run of the parts of each episode."""
    runs = np.arange(len(block.previous))
    last_numbers = block.numbers[last_steps(block.run, len(runs))]
    order = last_numbers.argsort()
    before = order[np.minimum(last_numbers[order].searchsorted(block.previous), len(runs) - 1)]
    continues = (last_numbers[before] == block.previous) & ~block.starts_episode & (before < runs)
    if not continues.any():
        return block
    first = np.where(continues, before, runs)
    while not np.array_equal(further := first[first], first):
        first = further
    joined = ((~continues).cumsum(dtype=np.int32) - 1)[first]
    last = last_steps(joined, np.count_nonzero(~continues))
    return block._replace(
        run=joined[block.run],
        environment=block.environment[~continues],
        previous=block.previous[~continues],
        starts_episode=block.starts_episode[~continues],
        last_rows=[column[last] for column in block.last_rows],
    )
