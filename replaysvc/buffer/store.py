"""A buffer's state, behind its one lock: the ring, its selectors, and the steps on their way in."""

from __future__ import annotations

import collections
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.buffer.column_storage import choose_storage
from replaysvc.buffer.ring import Ring
from replaysvc.buffer.selectors import Needs, Uniform, selector_for
from replaysvc.buffer.viewers import Viewer
from replaysvc.config.machine import keep_freed_memory, memory_limit
from replaysvc.config.memory import format_bytes
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs.samples import ReplaySample, SampleInfo
from replaysvc.steps.block import Block, Layout, random_first_number
from replaysvc.steps.writer import StepWriter, Tick
from replaysvc.trajectories.windows import Ints

_MOST_SELECTORS = 16
# Up to this many steps go into the ring one at a time, which then costs less than a block.
_FEW_TICKS = 12
# Limit on priority ** exponent: far from overflow, even summed over a whole buffer.
_MOST_WEIGHT = 1e100
# The share of the memory that compressed rows may take.
_MOST_MEMORY = 0.9


class Settings(NamedTuple):
    max_size: int
    priority_exponent: float | None = None
    compress: bool | None = None
    path: Path | None = None


class Store:
    """Any thread may call it. The ring is used only under `lock`, after `settle`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Reentrant, since a signal handler may save the buffer.
        self.lock = threading.RLock()
        self.ring: Ring | None = None
        # Writers of garbage-collected adders. That can happen in mid-change, so `settle` ends them.
        self.abandoned: collections.deque[StepWriter] = collections.deque()
        # A step's number minus its id. All local writers share it, so their numbers are one span.
        self._number_offset = random_first_number()
        # The only writer that may have ticks waiting, so that steps reach the ring in call order.
        self._writer: StepWriter | None = None
        self._selectors: dict[Needs, Uniform] = {}
        self._most_variable_bytes = _MOST_MEMORY * memory_limit()

    def start(self, layout: Layout) -> Ring:
        """Returns the ring. The first call creates it, which fixes the type of a step."""
        with self.lock:
            if self.ring is None:
                self.ring = self._new_ring(layout)
            return self.ring

    def commit(self, writer: StepWriter, tick: Tick) -> None:
        with self.lock:
            if self._writer is not writer or writer.is_full():
                self.settle()
                self.require_room()
                self._writer = writer
            writer.ticks.append(tick)

    def close(self, writer: StepWriter) -> None:
        """Ends a writer's episodes, as truncated."""
        with self.lock:
            self.abandoned.append(writer)
            self.settle()

    def append(self, block: Block) -> None:
        with self.lock:
            assert self.ring is not None
            self.ring.finish()
            self.ring.append(block)

    def clear(self) -> None:
        with self.lock:
            if self.ring is not None:
                # In one assignment, since other threads read the ring's layout with no lock.
                self.ring, self._selectors = self._new_ring(self.ring.layout), {}

    def settle(self) -> Ring | None:
        """Brings the ring up to date. The caller holds the lock."""
        if (ring := self.ring) is not None:
            ring.finish()
            if self._writer is not None and len(self._writer.ticks) > 1:
                self._take_ticks(ring, self._writer)
            while self.abandoned:
                ring.append(*self.abandoned[0].next_block(0, is_last=True))
                self.abandoned.popleft()
        return ring

    def __len__(self) -> int:
        with self.lock:
            return len(self.settle() or ())

    def can_draw(self, needs: Needs) -> bool:
        with self.lock:
            ring = self.settle()
            return ring is not None and self._selector(ring, needs).can_draw

    def why_nothing(self, needs: Needs) -> str:
        with self.lock:
            if not (ring := self.settle()):
                return "it is empty"
            if self._selector(ring, needs).count:
                return "every step that the view can start at has a priority of 0"
            ended = f", or {needs.ended_steps} in one that has ended" * (needs.ended_steps > 1)
            return (
                f"none of its {len(ring):,} steps can start the view, which needs "
                f"{needs.open_steps} steps of an episode that goes on{ended}"
            )

    def draw(self, viewer: Viewer, size: int, random: np.random.Generator) -> ReplaySample | None:
        """Draws a batch, or returns None if there is no step that the view can start at."""
        with self.lock:
            if (ring := self.settle()) is None:
                return None
            selector = self._selector(ring, viewer.needs)
            if not selector.can_draw:
                return None
            rows, probability = selector.draw(size, random)
            gathered = viewer.gather(ring, rows, random)
            info = info_of(ring, rows, gathered.keys, probability)
        return ReplaySample(info, viewer.build(gathered))

    def update_priorities(self, keys: NDArray[np.uint64], priorities: NDArray[Any]) -> None:
        exponent, values = self.settings.priority_exponent, priorities.real.astype(np.float64)
        assert exponent is not None
        highest = _MOST_WEIGHT ** (1 / max(exponent, 1))
        if len(values) and not (values.min() >= 0 and values.max() <= highest):
            index = int(np.argmin((values >= 0) & (values <= highest)))
            raise SpecError(
                f"priorities holds {values[index]} at [{index}], expected a number from 0 to "
                f"{highest:.3g}"
            )
        with self.lock:
            if (ring := self.settle()) is None:
                return
            rows = ring.find(keys.view(np.int64))
            if not (is_step := rows < ring.capacity).all():
                rows, values = rows[is_step], values[is_step]
            for needs, selector in list(self._selectors.items()):
                if not selector.note_priorities(rows):
                    del self._selectors[needs]
            assert ring.priorities is not None
            ring.max_priority = max(ring.max_priority, float(values.max(initial=0)))
            ring.priorities[rows] = values

    def _new_ring(self, layout: Layout) -> Ring:
        max_size, exponent, compress, path = self.settings
        keep_freed_memory()
        storage = choose_storage(layout, max_size, compress, path)
        try:
            return Ring(layout, max_size, storage, exponent is not None)
        except MemoryError:
            raise SpecError(
                f"max_size is {max_size:,}, and the system refuses the memory for that: "
                "lower it, or use compress=True or path= a folder on a large disk"
            ) from None

    def _selector(self, ring: Ring, needs: Needs) -> Uniform:
        # Removed during the refresh, so that an interrupted selector is rebuilt, not reused.
        selector = self._selectors.pop(needs, None)
        if selector is None or selector.revision != ring.revision:
            selector = selector_for(ring, needs, self.settings.priority_exponent)
            if len(self._selectors) >= _MOST_SELECTORS:
                del self._selectors[next(iter(self._selectors))]
        selector.refresh()
        self._selectors[needs] = selector
        return selector

    def _take_ticks(self, ring: Ring, writer: StepWriter) -> None:
        while writer.num_envs == 1 and 1 < len(writer.ticks) <= _FEW_TICKS:
            step = writer.next_step(number := self._number_offset + ring.count)
            if step is None or not ring.continue_episode(number, *step):
                break
        if len(writer.ticks) > 1:
            block, forget = writer.next_block(self._number_offset + ring.count)
            # The ring counts only the steps that it keeps of a block larger than itself.
            offset = self._number_offset + max(0, len(block.run) - ring.capacity)

            def then() -> None:
                self._number_offset = offset
                forget()

            ring.append(block, then)

    def require_room(self) -> None:
        assert self.ring is not None
        size = sum(column.variable_bytes for column in self.ring.columns)
        if size > self._most_variable_bytes:
            raise ReplayError(
                f"{len(self.ring):,} steps take {format_bytes(size)} although compressed, which is "
                "nearly all the memory: save the buffer, and load it with path= a folder"
            )


def info_of(ring: Ring, rows: Ints, keys: Ints, probability: Any) -> SampleInfo:
    """A batch's info. `probability` is a number or an array. `times_sampled` is always 0."""
    size = len(rows)
    priority = _full(size, 1.0) if ring.priorities is None else ring.priorities.take(rows)
    if isinstance(probability, float):
        probability = _full(size, probability)
    table_size = _full(size, len(ring), np.int64)
    return SampleInfo(keys.view(np.uint64), probability, table_size, priority, np.zeros(size, "i4"))


def _full(size: int, value: float, dtype: Any = np.float64) -> NDArray[Any]:
    """As `np.full`, which takes three times as long for a batch."""
    array = np.empty(size, dtype)
    array.fill(value)
    return array
