"""A sequence of frame stacks, and the run of frames that stores it.

The first row, and each row that starts an episode, gives all its k frames. Every other row gives
its newest. Padding gives none.

    stacks  [a b c] [b c d] [c d e] | [x x x] [x x y] [0 0 0]
    frames   a b c       d       e     x x x       y
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def oldest_frames(start_of_episode: NDArray[np.bool_], depth: int, count: int) -> NDArray[np.int64]:
    """Where each row's stack begins in a run of `count` frames. Padding rows are left out."""
    given = np.where(start_of_episode, depth, 1)
    given[:1] = depth
    ends = np.cumsum(given)
    oldest: NDArray[np.int64] = ends[ends <= count] - depth
    return oldest


def frames_of(stacks: NDArray[Any], start_of_episode: NDArray[np.bool_]) -> NDArray[Any] | None:
    """The run for stacks shaped [rows, k, ...], or None if they are not such stacks."""
    runs = [stacks[0]]
    for row in range(1, len(stacks)):
        if start_of_episode[row]:
            runs.append(stacks[row])
        elif stacks[row, :-1].tobytes() == stacks[row - 1, 1:].tobytes():
            runs.append(stacks[row, -1:])
        elif stacks[row:].any():
            return None
        else:
            break
    run: NDArray[Any] = np.concatenate(runs)
    return run


def stacked(layers: Any, axis: int) -> NDArray[Any]:
    """Stacks k arrays of frames, oldest first, along a new axis."""
    first = layers[0]
    out = np.empty((*first.shape[:axis], len(layers), *first.shape[axis:]), first.dtype)
    _fill(out, layers, axis)
    return out


def fill_stacks(out: NDArray[Any], run: NDArray[Any], oldest: NDArray[np.int64], axis: int) -> None:
    """Writes into `out` the stacks that begin at these frames of a run."""
    depth, count = out.shape[axis], len(oldest)
    if count and oldest[-1] == count - 1:  # one episode: each layer is a slice
        _fill(out, [run[age : age + count] for age in range(depth)], axis)
    else:
        _fill(out, [run[oldest + age] for age in range(depth)], axis)


def _fill(out: NDArray[Any], layers: Any, axis: int) -> None:
    # A layer at a time: NumPy is slow over a short last axis.
    for target, layer in zip(np.moveaxis(out, axis, 0), layers, strict=True):
        target[...] = layer
