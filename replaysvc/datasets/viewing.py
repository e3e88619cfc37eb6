"""A view applied to one table: what it checks, and how it builds a batch from drawn steps."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc import views
from replaysvc.columns import NestDecoder
from replaysvc.config import items, model, segments
from replaysvc.config.model import Table
from replaysvc.datasets.fetched import Fetched, Starts
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arguments import require_count
from replaysvc.specs.arrays import as_array
from replaysvc.specs.messages import likely_fix
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Step
from replaysvc.trajectories.builders import Builder, TransitionBuilder, WindowBuilder

_ONE_STEP = views.NStep(1, 1.0)
_MOST_REUSE = 4096


class Viewer(abc.ABC):
    builder: Builder
    # A draw needs this many steps left in its episode.
    fewest_steps = 1
    # How many of the stored rows one sample delivers, going by their bytes.
    rows_a_sample = 1
    # Whether several batches may be built as one.
    can_group = True
    reuse: int
    # Makes what a learner gets of what `build` gives.
    decode: NestDecoder

    def __init__(self, table: Table, span: int) -> None:
        self.table, self.row = table, items.row_of(table)
        # The most steps that an item has, and the rows that it has besides.
        if table.steps:
            self.most_steps, self.extra_rows = table.steps.size, table.steps.max_window - 1
        else:
            assert table.episode
            self.most_steps, self.extra_rows = table.episode.max_length - 1, 1
        if table.steps and span > table.steps.max_window:
            raise SpecError(
                f"the view spans {span} rows, but max_window is {table.steps.max_window}: "
                f"declare `steps: {{max_window: {span}}}`"
            )

    @property
    def spec(self) -> Nest:
        """One sample's data."""
        return nests.map_leaves(lambda leaf: leaf.unstacked, self.builder.spec)

    @abc.abstractmethod
    def build(self, fetched: Fetched, starts: Starts, random: np.random.Generator) -> Nest: ...


class _Transitions(Viewer):
    def __init__(self, table: Table, view: views.NStep) -> None:
        kind = model.NStep(steps=view.steps, discount=view.discount)
        super().__init__(table, kind.steps + 1)
        self.builder, self._steps = TransitionBuilder(self.row, kind), kind.steps

    def build(self, fetched: Fetched, starts: Starts, random: np.random.Generator) -> Nest:
        return self.builder.batch(fetched, starts.row, np.minimum(starts.steps_left, self._steps))


class _Windows(Viewer):
    def __init__(self, table: Table, view: views.Window) -> None:
        super().__init__(table, view.length)
        self._length = int(view.length)
        self._crosses_episodes = view.end_of_episode == "continue"
        if view.end_of_episode == "skip":
            self.fewest_steps = max(1, self._length - 1)
            if table.episode and self._length > table.episode.max_length:
                raise SpecError(f"no episode of {table.episode.max_length} rows fits the window")
        row, columns = self.row, self.row.numbered()
        parts = {**(columns.extras if isinstance(columns.extras, Mapping) else {})}
        parts["observation"] = columns.observation
        for name in view.first_row_only:
            if name not in parts:
                raise SpecError(f"first_row_only names {name!r}: {likely_fix(name, parts)}")
        untimed = nests.leaves([parts[name] for name in view.first_row_only])
        sizes = [leaf.frame.nbytes for leaf in nests.leaves(row)]
        once = sum(sizes[column] for column in untimed) / max(1, sum(sizes))
        self.rows_a_sample = round(once + (1 - once) * self._length)
        typed = [
            leaf if column in untimed else leaf.with_leading(self._length)
            for column, leaf in enumerate(nests.leaves(row))
        ]
        *step, extras = nests.builder(row)(typed)
        if nests.children(extras) != [] and (
            not isinstance(extras, Mapping) or {*items.MASK_KEYS} & {*extras}
        ):
            raise SpecError(
                "a Window adds `mask` and `is_last` to extras, so declare extras as a mapping "
                "without those keys"
            )
        flag = items.FLAG.with_leading(self._length)
        spec = Step._make([*step, flag, items.with_mask(extras, flag, flag)])
        self.builder = WindowBuilder(row, spec, self._length, True, untimed)

    def build(self, fetched: Fetched, starts: Starts, random: np.random.Generator) -> Nest:
        rows = starts.rows_left if self._crosses_episodes else starts.steps_left + 1
        return self.builder.batch(fetched, starts.row, rows)


class _Hindsight(_Transitions):
    can_group = False

    def __init__(self, table: Table, view: views.Hindsight) -> None:
        super().__init__(table, _ONE_STEP)
        self._view = view
        self._most_steps = table.steps.max_window - 1 if table.steps else 2**31
        types = _named_parts(self.row.observation)
        for option in ("goal", "achieved"):
            if (key := getattr(view, option)) not in types:
                fix = likely_fix(key, types) if types else "it must be a mapping"
                raise SpecError(f"{option} is {key!r}, which is not in the observation: {fix}")
        goal, achieved = (nests.leaves(types[key]) for key in (view.goal, view.achieved))
        if [(str(x), not x.codec) for x in goal] != [(str(x), not x.codec) for x in achieved]:
            raise SpecError(
                f"{view.goal!r} and {view.achieved!r} must have one shape and dtype, and one codec"
            )
        if not isinstance(self.builder.spec.reward, Leaf):
            raise SpecError("Hindsight needs a reward that is one array")
        self._decode_goals = NestDecoder((types[view.achieved], types[view.goal]))
        self._achieved = nests.leaves(_named_parts(self.row.numbered().observation)[view.achieved])

    def build(self, fetched: Fetched, starts: Starts, random: np.random.Generator) -> Nest:
        view, data = self._view, super().build(fetched, starts, random)
        (chosen,) = np.nonzero(random.random(len(starts.row)) < view.share)
        ahead = random.integers(np.minimum(starts.steps_left[chosen], self._most_steps)) + 1
        goals = [fetched.read(column, starts.row[chosen] + ahead) for column in self._achieved]
        now, after = _named_parts(data.observation), _named_parts(data.next_observation)
        for observation in (now, after):
            for array, goal in zip(nests.leaves(observation[view.goal]), goals, strict=True):
                array[chosen] = goal
        # Copies, so that a function that works in place cannot change the batch.
        copies = nests.map_leaves(np.copy, (after[view.achieved], after[view.goal]))
        arguments = self._decode_goals(copies, fetched.info.key[starts.item])
        rewards = as_array(view.compute_reward(*arguments), "compute_reward's result")
        if rewards.shape != data.reward.shape or not np.isfinite(rewards[chosen]).all():
            raise SpecError(
                f"compute_reward gave {Leaf(rewards.shape, rewards.dtype)}, expected finite "
                f"numbers of shape {list(data.reward.shape)}: one reward for each row"
            )
        data.reward[chosen] = rewards[chosen]
        return data


def _named_parts(nest: Nest) -> dict[str, Any]:
    return {key: part for key, part in nests.children(nest) or () if isinstance(key, str)}


def viewer_for(
    table: Table | None, view: views.View[Any] | None, reuse: int | None, pad_lists: bool = False
) -> Viewer | None:
    """None where the table's own items are the samples."""
    if table is None or not (table.steps or (table.episode and view is not None)):
        if view is not None or reuse is not None:
            raise SpecError(
                "view and reuse are for a `steps` table, or for an `episode` table with a view. "
                "This one's items were fixed as they were written"
            )
        return None
    viewer: Viewer
    if isinstance(view, views.Window):
        viewer = _Windows(table, view)
    elif isinstance(view, views.Hindsight):
        viewer = _Hindsight(table, view)
    elif view is None or isinstance(view, views.NStep):
        viewer = _Transitions(table, view or _ONE_STEP)
    else:
        raise SpecError(f"view is {view!r}, expected a views.NStep, Window or Hindsight")
    viewer.decode = NestDecoder(viewer.builder.spec, pad_lists)
    # Each batch pads its lists to its own longest.
    viewer.can_group &= not viewer.decode.has_open_lists
    viewer.reuse = _default_reuse(viewer) if reuse is None else reuse
    require_count(viewer.reuse, "reuse")
    if viewer.reuse > _MOST_REUSE:
        raise SpecError(f"reuse is {viewer.reuse}, and the limit is {_MOST_REUSE}")
    return viewer


def _default_reuse(viewer: Viewer) -> int:
    """Enough to deliver each fetched row about once."""
    rows = viewer.most_steps + viewer.extra_rows * (viewer.rows_a_sample > 1)
    return max(1, min(segments.MOST_REUSE, round(rows / viewer.rows_a_sample)))
