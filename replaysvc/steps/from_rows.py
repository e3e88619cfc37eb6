"""Blocks from rows in which each episode's steps are followed by its last row, as in an item."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.steps.block import Block, Layout, last_steps
from replaysvc.steps.encoding import MalformedBlock
from replaysvc.trajectories.windows import Flags, Ints


def block_of_rows(
    layout: Layout, columns: list[NDArray[Any]], is_first: Flags, steps: Ints, first_number: int
) -> Block:
    """Builds a block whose runs have no `previous` step and are not marked as ended.

    Args:
        columns: A value for each row. A frame stack has frames: a whole stack for a row that
            `is_first`, and one more for any other.
        is_first: Which rows begin an episode, or the part of one that is here.
        steps: The rows that are to be steps. The next row must be of the same episode.
    """
    episode = is_first.cumsum() - 1
    _, run = np.unique(episode[steps], return_inverse=True)
    last_rows = steps[last_steps(run, run.max(initial=-1) + 1)] + 1
    values, lasts = [], []
    for index, (column, leaf) in enumerate(zip(columns, layout.declared, strict=True)):
        if not leaf.nbytes:  # such a column does not show its length
            column = np.zeros((len(is_first), *leaf.fixed_shape), leaf.dtype)
        if len(column) != len(is_first) + leaf.older_frames * is_first.sum():
            raise MalformedBlock("its columns differ in length")
        values.append(column[steps + leaf.older_frames * episode[steps]])
        if index < layout.observation_count:
            oldest = last_rows + leaf.older_frames * episode[last_rows]
            frames = [column[oldest + i] for i in range(leaf.older_frames + 1)]
            axis = leaf.frame_stack_axis
            lasts.append(frames[0] if axis is None else np.stack(frames, axis + 1))
    return Block(
        spans=np.array([[first_number, len(steps)]]),
        run=run.astype(np.int32),
        columns=values,
        environment=np.zeros(len(last_rows), np.int64),
        previous=np.zeros(len(last_rows), np.int64),
        starts_episode=np.ones(len(last_rows), bool),
        last_rows=lasts,
    )
