"""Frame stacks, which are stored as runs of frames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.columns.dense import Assembly, Column
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Leaf
from replaysvc.trajectories import frames
from replaysvc.trajectories.windows import Ints
from replaysvc.wire.codec.decode import Raw
from replaysvc.wire.codec.encode import Inline


class FrameStackColumn(Column):
    def __init__(self, leaf: Leaf, label: str) -> None:
        super().__init__(leaf, label)
        assert leaf.frame_stack_axis is not None
        self._axis = leaf.frame_stack_axis

    def inline(
        self, rows: NDArray[Any], has_time: bool, starts: NDArray[Any] | None, lengths: Ints | None
    ) -> Inline:
        stacks = np.moveaxis(rows, self._axis + 1, 1 if starts is None else 2)
        if starts is None:
            return Inline(stacks, False)
        runs = []
        for index, item in enumerate(stacks):
            own = item if lengths is None else item[: lengths[index]]
            run = frames.frames_of(own, starts[index], may_be_padded=not self.leaf.is_open)
            if run is None:
                raise SpecError(f"{self.label} of item {index} is not a stack of the last frames")
            runs.append(run)
        sizes = np.array([len(run) for run in runs], np.int64)
        padded = np.zeros((len(runs), max(sizes, default=0), *stacks.shape[3:]), rows.dtype)
        for row, run in zip(padded, runs, strict=True):
            row[: len(run)] = run
        return Inline(padded, False, sizes)

    def stack(self, raws: Sequence[Raw], assembly: Assembly) -> tuple[NDArray[Any], list[int]]:
        if assembly.starts is not None:
            return self._stack_sequences(raws, assembly.starts, assembly)
        axis, shape, dtype = self._axis, self.leaf.fixed_shape, self.leaf.dtype
        runs = assembly.pool.empty((len(raws), shape[axis], *self.leaf.frame.fixed_shape), dtype)
        batch = assembly.pool.empty((len(raws), *shape), dtype)

        def fill(items: range) -> None:
            part = slice(items.start, items.stop)
            frames.fill_layers(batch[part], runs[part].swapaxes(0, 1), axis + 1)

        assembly.copy(raws, runs)
        assembly.then(fill)
        return batch, []

    def _stack_sequences(
        self, raws: Sequence[Raw], starts: Sequence[Raw], assembly: Assembly
    ) -> tuple[NDArray[Any], list[int]]:
        axis, shape, dtype = self._axis, self.leaf.fixed_shape, self.leaf.dtype
        frame = Leaf(shape[1:axis] + shape[axis + 1 :], dtype)
        counts = [len(raw) // max(1, frame.nbytes) for raw in raws]
        oldest_of = [
            frames.oldest_frames(np.frombuffer(bytes(flags), bool), shape[axis], count)
            for flags, count in zip(starts, counts, strict=True)
        ]
        lengths = [len(oldest) for oldest in oldest_of]
        width = self.leaf.shape[0] or assembly.width(self.label, lengths)
        runs = assembly.pool.empty((len(raws), max(counts), *frame.fixed_shape), dtype)
        batch = assembly.pool.empty((len(raws), width, *shape[1:]), dtype)

        def fill(items: range) -> None:
            for i in items:
                frames.fill_stacks(batch[i, : lengths[i]], runs[i], oldest_of[i], axis)
                batch[i, lengths[i] :] = 0

        assembly.copy(raws, runs)
        assembly.then(fill)
        return batch, lengths
