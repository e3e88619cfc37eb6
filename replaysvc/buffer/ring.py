"""The newest steps, in the order of their arrival, each linked to the next of its episode.

With a capacity of N, a row's index says what it is:

    0 to N - 1    a step: the one with the id i is in row i % N
    N             padding, which is all zeros, and is linked to itself
    N + slot      an episode's last row, which is linked to the first step of its environment's
                  next episode, or else to padding

Last rows lie apart, so the ring holds exactly N steps, however long their episodes are.

Each change is first worked out, and then made by a function that is safe to call twice. If Ctrl-C
interrupts that function, `finish` calls it again. So a step is stored whole, or not at all.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.buffer.column_storage import Storage
from replaysvc.buffer.episode_slots import CLOSED, ENDED, OPEN, EpisodeSlots
from replaysvc.buffer.step_numbers import NumberIndex
from replaysvc.columns.array_pool import ArrayPool
from replaysvc.specs import nests
from replaysvc.steps import block as blocks
from replaysvc.steps.block import Block, Layout
from replaysvc.steps.packing import Packed
from replaysvc.trajectories import frames
from replaysvc.trajectories.windows import Ints

# Positions are 32 bits, so an episode that passes this many steps goes on as another.
_LONGEST_EPISODE = 1 << 30
# A save writes whole pages: this many to a ring, unless they would be too short or too large.
_PAGES, _FEWEST_PAGE_STEPS, _PAGE_BYTES = 64, 100, 32 << 20


class Ring:
    """A buffer's steps. One thread at a time may use it, and must call `finish` first.

    Attributes:
        count: The steps so far, which is the next one's id.
        link: For each row, the next.
        episode: For each step's row, its episode's slot.
        position: For each step's row, how many steps of its episode came before it.
        priorities: For each step's row, if the buffer has them.
        version: Changes with each change to the steps or episodes.
        revision: Changes when steps that a view could serve may no longer be served.
        stamps: For each page that was changed in place, a random number for its latest change.
    """

    def __init__(self, layout: Layout, capacity: int, storage: Storage, has_priorities: bool):
        self.layout, self.capacity, self.storage = layout, capacity, storage
        self.count = self.deleted = self.version = self.revision = 0
        self.columns = [storage.rows(leaf, capacity + 1) for leaf in layout.leaves]
        self.link = storage.array((2 * capacity + 1,), np.int32 if capacity < 2**30 else np.int64)
        self.link[capacity] = capacity
        self.episode = storage.array((capacity + 1,), np.int32)
        self.position = storage.array((capacity + 1,), np.int32)
        self.priorities = storage.array((capacity,), np.float64) if has_priorities else None
        self.max_priority = 1.0
        self.episodes = EpisodeSlots(layout, storage, 2)
        row_bytes = 1 + sum(leaf.nbytes for leaf in layout.leaves)
        steps = max(_FEWEST_PAGE_STEPS, capacity // _PAGES)
        self.page_steps = min(steps, 1 + _PAGE_BYTES // row_bytes)
        self.stamps: dict[int, int] = {}
        self.first_stamp = secrets.randbits(63)
        self._spans = NumberIndex()
        # Each step's key. None while all numbers are consecutive, as a key then follows from a row.
        self._keys: Ints | None = None
        self._unfinished: Callable[[], None] | None = None
        self._last_index = {column: i for i, column in enumerate(layout.last_columns)}
        self._stack_axes = [leaf.frame_stack_axis for leaf in layout.declared]
        self._pool = ArrayPool()

    def __len__(self) -> int:
        return min(self.count, self.capacity) - self.deleted

    @property
    def oldest(self) -> int:
        """The id of the oldest step."""
        return max(0, self.count - self.capacity)

    # Finding rows.

    def rows_from(self, first_id: int, stop_id: int) -> Ints:
        rows = np.arange(first_id, stop_id) - first_id // self.capacity * self.capacity
        rows[self.capacity - first_id % self.capacity :] -= self.capacity
        return rows

    def ids(self, rows: Ints) -> Ints:
        """The ids of the steps in these rows."""
        return (rows - self.count) % self.capacity + (self.count - self.capacity)

    def step_keys(self, rows: Ints) -> Ints:
        """A step's key is twice its number."""
        if self._keys is not None:
            return self._keys.take(rows, mode="clip")
        # As `ids`, with the constants added up first.
        first = self.count - self.capacity + self._spans.newest_number - self._spans.newest_id
        keys: Ints = (rows - self.count) % self.capacity + first
        return keys + keys

    def keys(self, rows: Ints) -> Ints:
        """A last row's key is one more than its step's, and that of padding is 0."""
        keys, flat = self.step_keys(rows), rows.ravel()
        (others,) = np.nonzero(flat >= self.capacity)
        if len(others):
            slots = flat[others] - self.capacity
            keys.flat[others] = (self.step_keys(self.episodes.newest[slots]) + 1) * (slots > 0)
        return keys

    def find(self, keys: Ints) -> Ints:
        """The rows that have these keys, and padding for the others."""
        rows = self._step_rows(keys >> 1, self._spans, self.count)
        if self.deleted:
            rows[self.episode[rows] == 0] = self.capacity
        return np.where(keys & 1, np.maximum(self.link[rows], self.capacity), rows)

    def slots(self, rows: Ints) -> Ints:
        """The episode slot of each row, whether it is a step, a last row or padding."""
        return np.where(
            rows < self.capacity, self.episode.take(rows, mode="clip"), rows - self.capacity
        )

    def steps_left(self, rows: Ints) -> Ints:
        """How many steps each step's episode has from that step on, itself included."""
        left: Ints = self.episodes.length.take(self.episode.take(rows)) - self.position.take(rows)
        return left

    def open_episodes(self) -> Ints:
        """The number of the newest step of each open episode."""
        is_open = self.episodes.state == OPEN
        is_open[self.episodes.free] = False
        return self.step_keys(self.episodes.newest[is_open]) >> 1

    def following(self, rows: Ints) -> Ints:
        """The next row of each one's episode. A last row stays where it is."""
        return np.where(rows < self.capacity, self.link.take(rows), rows)

    # Reading rows.

    def read(self, columns: list[int], rows: Ints) -> list[NDArray[Any]]:
        """New arrays, shaped [*rows.shape, ...]."""
        lasts = (rows > self.capacity).nonzero()
        if not len(lasts[0]):
            return self.read_steps(columns, rows)
        arrays, slots = self.read_steps(columns, rows), rows[lasts] - self.capacity
        for column, array in zip(columns, arrays, strict=True):
            if column in self._last_index and self._stack_axes[column] is None:
                array[lasts] = self.episodes.last_rows[self._last_index[column]].take(slots)
        return arrays

    def read_steps(self, columns: list[int], rows: Ints) -> list[NDArray[Any]]:
        """As `read`, but faster. No row may be an episode's last row."""
        stored, axes = self.columns, self._stack_axes
        return [stored[c].take(rows) if axes[c] is None else self._stacks(c, rows) for c in columns]

    def _stacks(self, column: int, rows: Ints) -> NDArray[Any]:
        leaf, axis = self.layout.declared[column], self._stack_axes[column]
        assert axis is not None
        walk = [rows.ravel()]
        for _ in range(leaf.older_frames):
            walk.append(self.following(walk[-1]))
        frame_rows = np.array(walk).T
        found = self.columns[column].take(frame_rows)
        # Near an episode's end, the newer frames are the first ones of the last row's stack.
        (near,) = np.nonzero(walk[-1] > self.capacity)
        if len(near):
            whole = self.episodes.last_rows[column].take(walk[-1][near] - self.capacity)
            is_last = frame_rows[near] > self.capacity
            stack, age = np.nonzero(is_last)
            nth = age - is_last.argmax(axis=1)[stack]
            found[near[stack], age] = np.moveaxis(whole, axis + 1, 1)[stack, nth]
        if axis:
            stacks = self._pool.empty((rows.size, *leaf.fixed_shape), leaf.dtype)
            frames.fill_layers(stacks, found.swapaxes(0, 1), axis + 1)
            found = stacks
        return found.reshape(*rows.shape, *leaf.fixed_shape)

    # Changing rows.

    def finish(self) -> None:
        """Completes a change that was interrupted, or that a full disk stopped."""
        if self._unfinished:
            self._unfinished()
            self._unfinished = None

    def append(self, block: Block, then: Callable[[], None] = lambda: None) -> None:
        """Adds a block, evicting the oldest steps. `then` runs as part of the repeatable change."""
        capacity, size = self.capacity, len(block.run)
        if size > capacity:
            block = blocks.select(block, np.arange(size) >= size - capacity)
        add_steps = self._plan_steps(block) if size else lambda: None

        def change() -> None:
            add_steps()
            self.end_episodes(block.ended, block.closed)
            then()

        self._make(change)

    def continue_episode(
        self, number: int, step: Packed, outcome: Packed, then: Callable[[], None]
    ) -> bool:
        """The fast path for one step that follows the ring's newest. False if it does not apply."""
        capacity, count, link, episodes = self.capacity, self.count, self.link, self.episodes
        row, before = count % capacity, (count - 1) % capacity
        slot = link.item(before) - capacity
        is_next = number - count == self._spans.newest_number - self._spans.newest_id
        if not is_next or slot <= 0 or row == before or self.deleted:
            return False
        position, evicted_slot = episodes.length.item(slot), link.item(row) - capacity
        if position >= _LONGEST_EPISODE or episodes.state.item(slot) != OPEN:
            return False
        free_count, version = len(episodes.free), self.version + 1

        def change() -> None:
            for column, packed in zip(self.columns, step):  # noqa: B905 (strict is slow)
                column.put_packed(row, packed)
            for column, packed in zip(episodes.last_rows, outcome):  # noqa: B905
                column.put_packed(slot, packed)
            link[before], link[row] = row, capacity + slot
            self.episode[row], self.position[row] = slot, position
            episodes.length[slot], episodes.newest[slot] = position + 1, row
            if evicted_slot > 0:
                episodes.free[free_count:] = [evicted_slot]
            if self.priorities is not None:
                self.priorities[row] = self.max_priority
            if self._keys is not None:
                self._keys[row] = number << 1
            self.count, self.version = count + 1, version
            then()

        self._make(change)
        return True

    def end_episodes(self, ended: Ints, closed: Ints) -> None:
        """Marks the episodes that end with these step numbers, as `Block.ended` and `closed` do."""
        for numbers, state in ((ended, ENDED), (closed, CLOSED)):
            if len(numbers):
                slots = self.link[self._step_rows(numbers, self._spans, self.count)] - self.capacity
                self.episodes.state[slots[slots > 0]] = state
        self.version += 1

    def write(self, rows: Ints, columns: Mapping[int, NDArray[Any]]) -> None:
        """Overwrites stored values. Padding is skipped, and a last row takes only extras."""
        is_step, is_last = rows < self.capacity, rows > self.capacity
        steps, slots = rows[is_step], rows[is_last] - self.capacity

        def change() -> None:
            self._stamp(np.append(steps, self.episodes.newest[slots]))
            for column, values in columns.items():
                self.columns[column].put(steps, values[is_step])
                if column in self._last_index:
                    self.episodes.last_rows[self._last_index[column]].put(slots, values[is_last])

        self._make(change)

    def delete(self, slots: Ints) -> None:
        """Removes episodes. Their rows stay empty until the ring comes round to them."""
        capacity, episodes = self.capacity, self.episodes
        is_deleted = np.zeros(len(episodes.length), bool)
        is_deleted[slots], is_deleted[0] = True, False
        (rows,) = np.nonzero(is_deleted[self.episode[: min(self.count, capacity)]])
        if not len(rows):
            return
        last_links = self.link[capacity : capacity + len(is_deleted)]
        (earlier,) = np.nonzero(is_deleted[self.episode[last_links]])
        free = [*episodes.free, *np.flatnonzero(is_deleted).tolist()]
        counts = self.deleted + len(rows), self.version + 1, self.revision + 1

        def change() -> None:
            self._stamp(rows)
            self.episode[rows], self.link[rows] = 0, capacity
            last_links[earlier], episodes.state[earlier] = capacity, CLOSED
            episodes.free = free
            self.deleted, self.version, self.revision = counts

        self._make(change)

    def _make(self, change: Callable[[], None]) -> None:
        self._unfinished = change
        change()
        self._unfinished = None

    def _plan_steps(self, block: Block) -> Callable[[], None]:
        capacity, link, first_id, size = self.capacity, self.link, self.count, len(block.run)
        count, start = first_id + size, first_id % capacity
        spans = self._spans.extended(block.spans, max(0, count - capacity), first_id)
        keys = self._keys_for(spans, block)
        rows = self.rows_from(first_id, count)
        target = slice(start, start + size) if start + size <= capacity else rows

        evicted_links = link[target]
        freed = evicted_links[evicted_links > capacity] - capacity
        deleted = self.deleted
        if deleted:
            deleted -= np.count_nonzero(self.episode[target][max(0, capacity - first_id) :] == 0)

        # A run goes on with the episode of its previous step, if the ring will still hold that.
        before = self._step_rows(block.previous, spans, count)
        is_new = (before - start) % capacity < size
        slots = np.where(block.starts_episode | is_new, 0, link[before] - capacity).clip(0)
        slots[self.episodes.length[slots] >= _LONGEST_EPISODE] = 0
        continues = slots > 0
        revision = self.revision + np.any(self.episodes.state[slots[continues]] != OPEN)
        first_positions = np.where(continues, self.episodes.length[slots], ~block.starts_episode)
        new_slots, kept_free, freed_left = self._take_slots(len(slots) - continues.sum(), freed)
        slots[~continues], episodes = new_slots, self.episodes

        lengths = np.bincount(block.run, minlength=len(slots))
        links, positions, firsts, lasts = _link_runs(block.run, rows, lengths, first_positions)
        links[lasts] = capacity + slots
        follows = block.starts_episode & (before < capacity)
        # A block may leave out the extras of its last rows, which are then zeros.
        given = len(block.last_rows)
        left_out = list(zip(episodes.last_rows, self.layout.last_leaves, strict=True))[given:]

        def add_steps() -> None:
            for column, values in zip(self.columns, block.columns, strict=True):
                column.put(target, values)
            for column, values in zip(episodes.last_rows, block.last_rows, strict=False):
                column.put(slots, values)
            for column, leaf in left_out:
                column.put(new_slots, nests.zeros((len(new_slots), *leaf.fixed_shape), leaf.dtype))
            link[target], link[capacity + slots] = links, capacity
            self.episode[target], self.position[target] = slots.take(block.run), positions
            link[before[continues]] = rows[firsts[continues]]
            # A new episode is linked from the last row of its environment's previous one.
            last_before = link[before[follows]]
            is_held = last_before > capacity
            link[last_before[is_held]] = rows[firsts[follows][is_held]]
            episodes.length[slots], episodes.newest[slots] = first_positions + lengths, rows[lasts]
            episodes.state[slots] = OPEN
            episodes.free[kept_free:] = freed_left
            if self.priorities is not None:
                self.priorities[target] = self.max_priority
            if keys is not None:
                keys[target] = block.numbers << 1
            self._spans, self._keys = spans, keys
            self.count, self.deleted, self.revision = count, int(deleted), int(revision)

        return add_steps

    def _keys_for(self, spans: NumberIndex, block: Block) -> Ints | None:
        if self._keys is not None or not len(spans.numbers):
            return self._keys
        keys = self.storage.array((self.capacity + 1,), np.int64)
        held = min(self.count, self.capacity)
        keys[:held] = self.step_keys(np.arange(held))
        return keys

    def _take_slots(self, count: int, freed: Ints) -> tuple[Ints, int, list[int]]:
        """Slots for new episodes, how many of `free` stay free, and the unused ones of `freed`."""
        size, missing = len(self.episodes.length), count - len(freed) - len(self.episodes.free)
        if missing > 0:
            size = min(max(size + missing, size + size // 2), self.capacity + 1)
            self.episodes = self.episodes.grown(size)
        free = self.episodes.free
        kept = len(free) - max(0, count - len(freed))
        return np.array([*freed[:count].tolist(), *free[kept:]], int), kept, freed[count:].tolist()

    def _step_rows(self, numbers: Ints, spans: NumberIndex, count: int) -> Ints:
        ids = spans.find(numbers, max(0, count - self.capacity), count)
        return np.where(ids < 0, self.capacity, ids % self.capacity)

    def _stamp(self, rows: Ints) -> None:
        pages = np.unique(self.ids(rows) // self.page_steps).tolist()
        held = {p: s for p, s in self.stamps.items() if p >= self.oldest // self.page_steps}
        self.stamps = held | dict.fromkeys(pages, secrets.randbits(63))


def _link_runs(
    run: NDArray[np.int32], rows: Ints, lengths: Ints, first_positions: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    """Each step's next row and position, and the index of each run's first and last step."""
    ends = lengths.cumsum()
    # NumPy sorts 16 bits by radix, several times faster.
    order = (run.astype(np.uint16) if len(lengths) <= 1 << 16 else run).argsort(kind="stable")
    links, positions = np.empty(len(run), np.int64), np.empty(len(run), np.int64)
    links[order[:-1]] = rows.take(order[1:])
    positions[order] = np.arange(len(run)) + (first_positions - ends + lengths).repeat(lengths)
    return links, positions, order[ends - lengths], order[ends - 1]
