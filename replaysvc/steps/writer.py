"""Holds one writer's newest calls, and makes a block of them.

A call is committed by appending one `Tick` to a list. So a call that is refused or interrupted has
added its whole step or nothing, and another thread can make a block with no lock on the writer.
The work that costs the same for few steps as for many is left for the block.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.config import limits
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Leaf
from replaysvc.steps.block import Block, Layout, last_steps
from replaysvc.steps.packing import Packed, Packer, unpack
from replaysvc.trajectories.windows import Flags, Ints

# A block is as small as its fixed cost allows, since small ones stay in the processor's cache.
_FEWEST_TICKS, _MOST_TICKS = 24, 4096
_USUAL_BYTES, _BLOCK_BYTES = 2 << 20, 8 << 20
_WIDE = 256


class Events(NamedTuple):
    """What happened in a tick. Each field is a flag for each environment, or one flag for all."""

    stepped: Any = True
    ends: Any = False  # the episode ends with this step
    is_cut: Any = False  # the episode ended before this tick, and no step said so


class Tick(NamedTuple):
    """One call, for all the writer's environments."""

    # The leaves of a `Row`, and the observation that followed. None if nothing stepped.
    step: Packed | None
    outcome: Packed | None
    events: Events | None  # None if every environment stepped and no episode ended
    # State for the next call: each environment's current observation, and its phase.
    observation: Packed | None
    phase: Any
    steps: int  # the writer's total, including this tick


# `Tick(...)` takes twice as long, and this runs for every step.
make_tick: Callable[[tuple[Any, ...]], Tick] = functools.partial(tuple.__new__, Tick)


class Written(NamedTuple):
    """What earlier blocks have said of each environment."""

    newest: Ints  # the number of its newest step, or 0
    is_open: Flags  # whether that step's episode goes on
    string_bytes: int = 0


class StepWriter:
    """Collects ticks until they make a block. `ticks[0]` is in a block already, the rest not."""

    def __init__(
        self, layout: Layout, batch: tuple[int, ...], phase: Any, strict: bool = False
    ) -> None:
        self.layout, self.num_envs = layout, math.prod(batch)
        self.packer = Packer(layout, batch, strict)
        self.ticks = [Tick(None, None, None, None, phase, 0)]
        self.written = Written(np.zeros(self.num_envs, np.int64), np.zeros(self.num_envs, bool))
        numbers = [leaf for leaf in layout.declared if not leaf.encoded.dtype.hasobject]
        tick_bytes = self.num_envs * sum(leaf.nbytes for leaf in numbers)
        if tick_bytes > limits.MAX_ITEM_BYTES // 2:
            raise SpecError(
                f"one step of {self.num_envs:,} environments has {tick_bytes:,} bytes, and the "
                "limit is 512 MiB: use several adders"
            )
        usual = max(_FEWEST_TICKS, _USUAL_BYTES // max(1, tick_bytes))
        self.most_ticks = min(usual, _MOST_TICKS, 1 + _BLOCK_BYTES // max(1, tick_bytes))
        # Counts episodes cut off because `observation` was not the last `next_observation`.
        self.cuts = 0
        self.has_strings = len(numbers) < len(layout.declared)

    @property
    def phase(self) -> Any:
        return self.ticks[-1].phase

    def is_full(self) -> bool:
        """Whether a block is due."""
        return len(self.ticks) > self.most_ticks or (
            self.has_strings and self.packer.string_bytes - self.written.string_bytes > _BLOCK_BYTES
        )

    def cut(self, chosen: Flags | bool, phase: Any) -> Tick:
        """A tick that ends these environments' episodes where they are, as truncated."""
        newest = self.ticks[-1]
        return Tick(None, None, Events(is_cut=chosen), newest.observation, phase, newest.steps)

    def next_block(
        self, first_number: int, is_last: bool = False
    ) -> tuple[Block, Callable[[], None]]:
        """A block of the waiting ticks, and a function that drops them (safe to call twice)."""
        ticks, string_bytes = self.ticks.copy(), self.packer.string_bytes
        block, newest, is_open = _block_of(ticks[1:], self.layout, self.written, first_number)
        if is_last:
            block = block._replace(closed=newest[newest > 0])
            newest, is_open = np.zeros_like(newest), np.zeros_like(is_open)
        written = Written(newest, is_open, string_bytes)
        return block, functools.partial(self.forget, ticks[0], len(ticks) - 1, written)

    def next_step(self, number: int) -> tuple[Packed, Packed, Callable[[], None]] | None:
        """Fast path for one environment: the oldest waiting tick, if it follows step `number - 1`.

        Returns the step's columns, its outcome, and a function that drops the tick; or else None.
        """
        (oldest, tick), (newest, is_open, string_bytes) = self.ticks[:2], self.written
        step, outcome, events, *_ = tick
        if events or step is None or outcome is None or newest.item() != number - 1:
            return None
        if not is_open.item():
            return None
        for column in self.packer.stacks:
            leaf = self.layout.declared[column]
            frame = unpack([step[column]], leaf, 1)[0].take(0, leaf.frame_stack_axis)
            step = [*step[:column], frame.tobytes(), *step[column + 1 :]]
        written = Written(newest + 1, is_open, string_bytes)
        return step, outcome, functools.partial(self.forget, oldest, 1, written)

    def forget(self, oldest: Tick, count: int, written: Written) -> None:
        self.written = written
        if self.ticks[0] is oldest:
            del self.ticks[:count]


def _block_of(
    ticks: Sequence[Tick], layout: Layout, written: Written, first_number: int
) -> tuple[Block, Ints, Flags]:
    """The ticks as a block, and the `newest` and `is_open` of the next `Written`."""
    envs = len(written.newest)
    stepped, ends, boundaries = _grids(ticks, envs)
    ticks = [tick for tick in ticks if tick.step is not None]

    # Each environment begins in a stretch with its own index. Each boundary begins a new one.
    at_boundary = np.flatnonzero(boundaries)
    stretches = np.zeros(boundaries.shape, np.int32)
    stretches[0] = np.arange(envs)
    stretches.flat[at_boundary] = np.arange(envs, envs + len(at_boundary))
    if envs < _WIDE:
        np.maximum.accumulate(stretches, out=stretches)
    else:  # `accumulate` goes down each column, which is far slower
        for above, row in itertools.pairwise(stretches):
            np.maximum(above, row, out=row)
    environment_of = np.concatenate([np.arange(envs), at_boundary % envs])

    # A stretch with steps is a run. Runs are ordered by environment, and then by time.
    places = None if stepped.all() else np.flatnonzero(stepped)
    stretch_of = stretches[:-1].ravel() if places is None else stretches.take(places)
    last = last_steps(stretch_of, len(environment_of))
    runs = environment_of.argsort(kind="stable")
    runs = runs[last[runs] >= 0]
    run_of = np.zeros(len(last), np.int32)
    run_of[runs] = np.arange(len(runs))
    environment, last = environment_of[runs], last[runs]

    previous = written.newest[environment]
    (later,) = np.nonzero(environment[1:] == environment[:-1])
    previous[later + 1] = first_number + last[later]
    starts_episode = (runs >= envs) | ~written.is_open[environment]
    goes_on = stretches[-1, environment] == runs

    was_cut = written.is_open & boundaries.any(axis=0)
    was_cut[environment[~starts_episode]] = False
    newest, is_open = written.newest.copy(), written.is_open & ~was_cut
    newest[environment], is_open[environment] = first_number + last, goes_on

    steps, last_places = len(stretch_of), last if places is None else places[last]
    (finished,) = np.nonzero(ends.take(last_places))
    block = Block(
        spans=np.array([[first_number, steps]] if steps else np.zeros((0, 2)), np.int64),
        run=run_of.take(stretch_of),
        columns=[_column(ticks, i, x, envs, places) for i, x in enumerate(layout.declared)],
        environment=environment,
        previous=previous,
        starts_episode=starts_episode,
        last_rows=_outcomes(ticks, layout, envs, last_places),
        ended=np.concatenate([written.newest[was_cut], first_number + last[~goes_on]]),
        finished=finished[last[finished].argsort()],
    )
    return block, newest, is_open


def _grids(ticks: Sequence[Tick], envs: int) -> tuple[Flags, Flags, Flags]:
    """Three [ticks with a step, environments] masks: stepped, ended an episode with this step, and
    had ended one before this step. The third has an extra row, for after the last tick.
    """
    stepped, ends = np.ones((len(ticks), envs), bool), np.zeros((len(ticks), envs), bool)
    boundaries, without_step = np.zeros((len(ticks) + 1, envs), bool), 0
    for index, tick in [each for each in enumerate(ticks) if each[1][2] or each[1][0] is None]:
        row, events = index - without_step, tick.events or Events()
        if events.is_cut is not False:
            boundaries[row] |= events.is_cut
        if tick.step is None:
            without_step += 1
        else:
            stepped[row], ends[row] = events.stepped, events.ends
    rows = len(ticks) - without_step
    boundaries[1:] |= ends
    return stepped[:rows], ends[:rows], boundaries[: rows + 1]


def _column(
    ticks: Sequence[Any], column: int, leaf: Leaf, envs: int, places: Ints | None
) -> NDArray[Any]:
    if not ticks:
        return np.zeros((0, *leaf.frame.fixed_shape), leaf.frame.dtype)
    parts, axis = [tick[0][column] for tick in ticks], leaf.frame_stack_axis
    if axis == 0 and envs == 1:
        size = leaf.frame.nbytes
        return unpack([memoryview(part)[:size] for part in parts], leaf.frame, len(parts))
    values = unpack(parts, leaf.encoded, len(ticks) * envs)
    if axis is not None:
        frames: NDArray[Any] = np.moveaxis(values, axis + 1, 0)[0]
        return frames if places is None else frames[places]
    return values if places is None else values.take(places, axis=0)


def _outcomes(ticks: Sequence[Any], layout: Layout, envs: int, places: Ints) -> list[NDArray[Any]]:
    """The observations that followed the steps at these places of the grid."""
    leaves = layout.last_leaves[: layout.observation_count]
    columns = [np.empty((len(places), *leaf.fixed_shape), leaf.dtype) for leaf in leaves]
    order = places.argsort(kind="stable")
    tick_of, env_of = np.divmod(places[order], envs)
    ends = [*(np.flatnonzero(tick_of[1:] != tick_of[:-1]) + 1).tolist(), len(places)]
    for start, end in zip([0, *ends], ends if len(places) else [], strict=False):
        outcome = ticks[tick_of[start]].outcome
        for column, packed, leaf in zip(columns, outcome, leaves, strict=True):
            column[order[start:end]] = unpack([packed], leaf, envs).take(env_of[start:end], axis=0)
    return columns
