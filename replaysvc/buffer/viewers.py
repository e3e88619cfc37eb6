"""What a drawn step becomes: each view, for one type of step.

A viewer walks the ring's links to a matrix of rows, and then reads each column at those rows.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc import views
from replaysvc.buffer.ring import Ring
from replaysvc.buffer.selectors import Needs
from replaysvc.columns import NestDecoder
from replaysvc.config import items, kinds
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.messages import likely_fix
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import INFO_SPEC, ReplaySample, step_class
from replaysvc.trajectories.builders import IS_LAST, MASK, START_OF_EPISODE, Returns
from replaysvc.trajectories.windows import Flags, Ints

_ONE_STEP = views.NStep(1, 1.0)
# While following links, check after this many hops whether every episode has ended.
_HOPS_A_LOOK = 32


class Gathered(NamedTuple):
    """Copies of all that a batch needs of the ring."""

    keys: Ints
    leaves: list[NDArray[Any]]
    # For `Hindsight`: which rows get a new goal, and the leaves of those goals.
    goals: tuple[Ints, list[NDArray[Any]]] | None = None


class Viewer(abc.ABC):
    """One view of one type of step. Threads may share it.

    Attributes:
        item: The type of one sample's data, before lists and images are decoded.
        key_shape: Of one sample's key.
    """

    needs = Needs()
    key_shape: tuple[int, ...] = ()

    def __init__(self, item: Nest, pad_lists: bool) -> None:
        self.item = nests.map_leaves(lambda leaf: leaf.unstacked, item)
        self.decode, self._nest = NestDecoder(item, pad_lists), nests.builder(item)

    def spec(self, batch_size: int | None) -> ReplaySample:
        info = INFO_SPEC._replace(key=Leaf(self.key_shape, INFO_SPEC.key.dtype))
        one = ReplaySample(info, nests.map_leaves(lambda leaf: leaf.unstacked, self.decode.spec))
        sample: ReplaySample = nests.map_leaves(lambda leaf: leaf.with_leading(batch_size), one)
        return sample

    @property
    def is_of_several_steps(self) -> bool:
        return self.needs.open_steps > 1

    @abc.abstractmethod
    def gather(self, ring: Ring, rows: Ints, random: np.random.Generator) -> Gathered:
        """Copies what a batch needs for the steps at `rows`. `build` then needs no lock."""

    def build(self, gathered: Gathered) -> Nest:
        """A batch's data. It does not use the ring, so users' functions run with no lock held."""
        return self.decode(self._nest(gathered.leaves), gathered.keys)


class _Transitions(Viewer):
    def __init__(self, row: Row, view: views.NStep, pad_lists: bool) -> None:
        kind, columns = kinds.NStep(steps=view.steps, discount=view.discount), row.numbered()
        super().__init__(items.spec_of(kind, row), pad_lists)
        self.needs, self._returns = Needs(kind.steps), Returns(row, kind)
        self._observation, self._extras = map(nests.leaves, (columns.observation, columns.extras))
        # Over one step, a plain reward and discount are the stored ones.
        self._has_sums = kind.steps > 1 or not self._returns.is_plain
        self._first = nests.leaves(columns[: 2 if self._has_sums else 4])

    def gather(self, ring: Ring, rows: Ints, random: np.random.Generator) -> Gathered:
        walk, after = [rows], ring.link.take(rows)
        for hop in range(1, self.needs.open_steps):
            if not hop % _HOPS_A_LOOK and after.min() > ring.capacity:
                break
            walk.append(after)
            after = ring.following(after)
        leaves = ring.read_steps(self._first, rows)
        if self._has_sums:
            steps = np.array(walk)
            leaves += self._returns(lambda c: ring.columns[c].take(steps), steps < ring.capacity)
        leaves += ring.read(self._observation, after)
        leaves += ring.read_steps(self._extras, rows)
        return Gathered(ring.step_keys(rows), leaves)


class Windows(Viewer):
    """The viewer for `views.Window`. `read` also serves `Buffer.get`, for any rows."""

    def __init__(self, row: Row, view: views.Window, pad_lists: bool) -> None:
        columns, length = row.numbered(), int(view.length)
        parts = {**(columns.extras if isinstance(columns.extras, Mapping) else {})}
        parts["observation"] = columns.observation
        for name in view.first_row_only:
            if name not in parts:
                raise SpecError(f"first_row_only names {name!r}: {likely_fix(name, parts)}")
        self._untimed = nests.leaves([parts[name] for name in view.first_row_only])
        self._timed = [c for c in nests.leaves(columns) if c not in self._untimed]
        extras = items.with_mask(columns.extras, MASK, IS_LAST) if can_mask(row) else columns.extras
        layout = step_class(view.first_row_only)(*columns[:4], START_OF_EPISODE, extras)
        self._order, leaves = nests.leaves(layout), nests.leaves(row)

        def typed(column: int) -> Leaf:
            leaf: Leaf = leaves[column] if column >= 0 else items.FLAG
            return leaf if column in self._untimed else leaf.with_leading(length)

        super().__init__(nests.map_leaves(typed, layout), pad_lists)
        # Without its observation, an episode's last row holds nothing.
        self._has_last_row = "observation" not in view.first_row_only
        fewest = max(1, length - self._has_last_row) if view.end_of_episode == "skip" else 1
        self.needs = Needs(length, fewest, view.end_of_episode == "continue")
        self.key_shape = (length,)

    def gather(self, ring: Ring, rows: Ints, random: np.random.Generator) -> Gathered:
        (length,), padding, take = self.key_shape, ring.capacity, ring.link.take
        walk = np.full((length, len(rows)), padding)
        left = ring.steps_left(rows)
        hops = length if self.needs.crosses_episodes else min(length, 1 + left.max(initial=0))
        walk[0] = current = rows
        for following in walk[1:hops]:
            following[...] = take(current)
            current = following
        window = np.ascontiguousarray(walk.T)
        if not self.needs.crosses_episodes:
            window[np.arange(length) > left[:, None]] = padding
        if not self._has_last_row:
            np.minimum(window, padding, out=window)
        return self.read(ring, window)

    def read(self, ring: Ring, rows: Ints) -> Gathered:
        found = dict(zip(self._timed, ring.read(self._timed, rows), strict=True))
        if self._untimed:
            found |= zip(self._untimed, ring.read_steps(self._untimed, rows[:, 0]), strict=True)
        is_step = rows < ring.capacity
        found[START_OF_EPISODE] = is_step & (ring.position.take(rows, mode="clip") == 0)
        found[MASK], found[IS_LAST] = rows != ring.capacity, rows > ring.capacity
        return Gathered(ring.keys(rows), [found[column] for column in self._order])


class _Hindsight(_Transitions):
    is_of_several_steps = True

    def __init__(self, row: Row, view: views.Hindsight, pad_lists: bool) -> None:
        super().__init__(row, _ONE_STEP, pad_lists)
        self._view, types = view, _named_parts(row.observation)
        for option in ("goal", "achieved"):
            if (key := getattr(view, option)) not in types:
                fix = likely_fix(key, types) if types else "it must be a mapping"
                raise SpecError(f"{option} is {key!r}, which is not in the observation: {fix}")
        goal, achieved = (nests.leaves(types[key]) for key in (view.goal, view.achieved))
        if [(str(x), not x.codec) for x in goal] != [(str(x), not x.codec) for x in achieved]:
            raise SpecError(
                f"{view.goal!r} and {view.achieved!r} must have one shape and dtype, and one codec"
            )
        if not isinstance(self.item.reward, Leaf):
            raise SpecError("Hindsight needs a reward that is one array")
        self._decode_goals = NestDecoder((types[view.achieved], types[view.goal]))
        self._achieved = nests.leaves(_named_parts(row.numbered().observation)[view.achieved])

    def gather(self, ring: Ring, rows: Ints, random: np.random.Generator) -> Gathered:
        (chosen,) = np.nonzero(random.random(len(rows)) < self._view.share)
        goals = ring.read(self._achieved, _later_rows(ring, rows[chosen], random))
        return super().gather(ring, rows, random)._replace(goals=(chosen, goals))

    def build(self, gathered: Gathered) -> Nest:
        assert gathered.goals
        view, data, (chosen, goals) = self._view, self._nest(gathered.leaves), gathered.goals
        now, after = _named_parts(data.observation), _named_parts(data.next_observation)

        def compute(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
            # Copies, so that a function that works in place cannot change the batch.
            copies = nests.map_leaves(np.copy, (after[view.achieved], after[view.goal]))
            function: Callable[..., Any] = getattr(view, name)
            result = as_array(
                function(*self._decode_goals(copies, gathered.keys)), f"{name}'s result"
            )
            if result.shape != shape or not np.isfinite(result[chosen]).all():
                raise SpecError(
                    f"{name} gave {Leaf(result.shape, result.dtype)}, expected finite numbers of "
                    f"shape {list(shape)}: one for each row"
                )
            return result[chosen]

        def reaches_goal() -> Flags:
            return compute("compute_terminated", gathered.keys.shape).astype(bool)

        if view.compute_terminated:
            was_reached = chosen[reaches_goal()]
            data.discount[was_reached] += data.discount[was_reached] == 0
        for observation in (now, after):
            for array, goal in zip(nests.leaves(observation[view.goal]), goals, strict=True):
                array[chosen] = goal
        data.reward[chosen] = compute("compute_reward", data.reward.shape)
        if view.compute_terminated:
            data.discount[chosen[reaches_goal()]] = 0
        return self.decode(data, gathered.keys)


def _later_rows(ring: Ring, rows: Ints, random: np.random.Generator) -> Ints:
    """For each step, one of the later rows of its episode, each as likely as any other."""
    slots, left = ring.episode.take(rows), ring.steps_left(rows)
    is_last = random.random(len(rows)) * left < 1
    found = np.where(is_last, slots.astype(np.int64) + ring.capacity, rows)
    (waiting,) = np.nonzero(~is_last)
    # The later steps lie between this one and the episode's newest. In a long episode it is
    # quicker to try rows there at random than to follow the links, unless few of them are its own.
    spans, tries = (ring.episodes.newest.take(slots) - rows) % ring.capacity, 1
    while 8 * tries < left[waiting].max(initial=0):
        offsets = (random.random((tries, len(waiting))) * spans[waiting]).astype(np.int64)
        tried = (rows[waiting] + 1 + offsets) % ring.capacity
        is_own = ring.episode.take(tried) == slots[waiting]
        is_found = is_own.any(axis=0)
        found[waiting[is_found]] = tried[is_own.argmax(axis=0), np.arange(len(waiting))][is_found]
        waiting, tries = waiting[~is_found], 2 * tries
    hops = 1 + (random.random(len(waiting)) * (left[waiting] - 1)).astype(np.int64)
    for hop in range(hops.max(initial=0)):
        found[waiting] = np.where(hop < hops, ring.link.take(found[waiting]), found[waiting])
    return found


def _named_parts(nest: Nest) -> dict[str, Any]:
    return {key: part for key, part in nests.children(nest) or () if isinstance(key, str)}


def can_mask(row: Row) -> bool:
    is_named = isinstance(row.extras, Mapping) and not {*items.MASK_KEYS} & {*row.extras}
    return is_named or nests.children(row.extras) == []


def viewer_for(row: Row, view: views.View[Any] | None, pad_lists: bool = False) -> Viewer:
    if isinstance(view, views.Window):
        if not can_mask(row):
            raise SpecError(
                "a Window adds `mask` and `is_last` to extras, so declare extras as a mapping "
                "without those keys"
            )
        return Windows(row, view, pad_lists)
    if isinstance(view, views.Hindsight):
        return _Hindsight(row, view, pad_lists)
    if view is None or isinstance(view, views.NStep):
        return _Transitions(row, view or _ONE_STEP, pad_lists)
    raise SpecError(f"view is {view!r}, expected a views.NStep, Window or Hindsight")
