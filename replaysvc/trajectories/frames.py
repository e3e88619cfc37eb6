"""A sequence of frame stacks, and the run of frames that stores it.

The first row, and each row that starts an episode, gives all its k frames. Every other row gives
its newest. Padding at the end gives none, and padding at the start counts as rows of zeros.

    stacks  [a b c] [b c d] [c d e] | [x x x] [x x y] [0 0 0]
    frames   a b c       d       e     x x x       y
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import SpecError
from replaysvc.specs.nests import Leaf

_WORD = np.dtype("<u4")
_ROWS_IN_CACHE = 16


class ShiftCheck:
    """Checks that each stack is the one before it, less its oldest frame, plus a new one.

    It compares the stacks' bytes, which is several times faster than comparing strided views.
    """

    def __init__(self, leaf: Leaf, label: str, stacks: int) -> None:
        depth, *inner = leaf.fixed_shape[leaf.frame_stack_axis :]
        self._run = math.prod(inner) * leaf.dtype.itemsize  # the bytes of a frame that lie together
        self._stack_bytes, self._compared = leaf.nbytes, stacks * leaf.nbytes - self._run
        # Which bytes belong to any frame but the newest. None if all that are compared do.
        self._is_older: NDArray[np.bool_] | None = None
        if (groups := stacks * leaf.nbytes // (depth * self._run)) > 1:
            is_older = (np.arange(depth) < depth - 1).repeat(self._run)
            self._is_older = np.tile(is_older, groups)[: self._compared]
        self._problem = (
            f"{label} is not a stack of the last {depth} frames along axis "
            f"{leaf.frame_stack_axis}: its older frames differ from the previous observation's "
            "newer ones"
        )

    def __call__(self, before: bytes, after: bytes, chosen: Any) -> None:
        """`chosen` is True, or has a flag for each stack that is to be checked."""
        if self._is_older is None:
            is_shifted = after.startswith(memoryview(before)[self._run :])
            is_wrong = not is_shifted and bool(np.any(chosen))
        else:
            old = np.frombuffer(before, np.uint8, self._compared, self._run)
            differs = old != np.frombuffer(after, np.uint8, self._compared)
            differs &= self._is_older
            is_wrong = np.count_nonzero(differs) > 0 and (
                chosen is True or chosen[differs.nonzero()[0] // self._stack_bytes].any()
            )
        if is_wrong:
            raise SpecError(self._problem)


def oldest_frames(start_of_episode: NDArray[np.bool_], depth: int, count: int) -> NDArray[np.int64]:
    """Where each row's stack begins in a run of `count` frames. Padding rows are left out."""
    given = np.where(start_of_episode, depth, 1)
    given[:1] = depth
    ends = np.cumsum(given)
    oldest: NDArray[np.int64] = ends[ends <= count] - depth
    return oldest


def frames_of(
    stacks: NDArray[Any], start_of_episode: NDArray[np.bool_], may_be_padded: bool
) -> NDArray[Any] | None:
    """The run of frames that stores these [rows, k, ...] stacks, or None if they do not overlap."""
    runs = [stacks[0]]
    for row in range(1, len(stacks)):
        if start_of_episode[row]:
            runs.append(stacks[row])
        elif stacks[row, :-1].tobytes() == stacks[row - 1, 1:].tobytes():
            runs.append(stacks[row, -1:])
        elif stacks[row:].any() or not may_be_padded:
            return None
        else:
            break
    run: NDArray[Any] = np.concatenate(runs)
    return run


def new_frames(stacks: NDArray[Any], axis: int, with_older: bool) -> NDArray[Any]:
    """The newest frame of each stack, after the older frames of the first if those are wanted."""
    if _is_word(stacks, axis):
        newest = (stacks.view(_WORD)[..., 0] >> 24).astype(np.uint8).view(stacks.dtype)
    else:
        newest = stacks.take(-1, axis)
    if not with_older:
        return newest
    run: NDArray[Any] = np.concatenate([np.moveaxis(stacks[0], axis - 1, 0)[:-1], newest])
    return run


def fill_stacks(out: NDArray[Any], run: NDArray[Any], oldest: NDArray[np.int64], axis: int) -> None:
    """Writes into `out` the stacks that begin at these frames of a run."""
    depth, count = out.shape[axis], len(oldest)
    if count and oldest[-1] == count - 1:  # one episode: each layer is a slice
        fill_layers(out, [run[age : age + count] for age in range(depth)], axis)
    else:
        fill_layers(out, [run[oldest + age] for age in range(depth)], axis)


def fill_layers(out: NDArray[Any], layers: Any, axis: int) -> None:
    """Stacks k arrays of frames, oldest first, along an axis of `out`."""
    if not _is_word(out, axis):
        for target, layer in zip(np.moveaxis(out, axis, 0), layers, strict=True):
            target[...] = layer
        return
    words = out.view(_WORD)[..., 0]
    for start in range(0, len(out), _ROWS_IN_CACHE):
        part = slice(start, start + _ROWS_IN_CACHE)
        low, high = (_pairs(layers[age][part], layers[age + 1][part]) for age in (0, 2))
        words[part] = high
        words[part] <<= 16
        words[part] |= low


def _pairs(low: NDArray[Any], high: NDArray[Any]) -> NDArray[np.uint16]:
    pairs = high.view(np.uint8).astype(np.uint16)
    pairs <<= 8
    pairs |= low.view(np.uint8)
    return pairs


def _is_word(stacks: NDArray[Any], axis: int) -> bool:
    """Whether a pixel's frames are four adjacent bytes, which are much faster to move as a word."""
    return axis == stacks.ndim - 1 and stacks.shape[-1] == 4 and stacks.itemsize == 1
