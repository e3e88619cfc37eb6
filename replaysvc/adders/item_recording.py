"""Records for item tables: stages each call in a ring, and commits it once there is room."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc import lifecycle
from replaysvc.adders import tables
from replaysvc.adders.options import Plan
from replaysvc.adders.recording import AdderStats
from replaysvc.adders.sending.items import Sender
from replaysvc.adders.staging.item_makers import ItemMaker
from replaysvc.adders.staging.priorities import Prioritizer
from replaysvc.adders.staging.stage import NewRows, Stage
from replaysvc.adders.watching.activity import Activity
from replaysvc.columns.checking import cast
from replaysvc.config import limits
from replaysvc.config.items import Row
from replaysvc.config.model import Episode, Sequence, Steps
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest
from replaysvc.steps.calls import ENDED, PHASE_AFTER_AN_END, refuse
from replaysvc.trajectories.builders import builder_for
from replaysvc.trajectories.windows import Flags, Ints, windowing_of
from replaysvc.watching import reports
from replaysvc.wire.priorities import largest_priority
from replaysvc.wire.rpc.retry import log

_MOST_CACHED_COUNTS = 1 << 14


class ItemRecording:
    def __init__(
        self, plan: Plan, targets: list[tables.Target], row: Row, batch: tuple[int, ...], mode: str
    ) -> None:
        self._mode = mode
        self._makers = [_maker(plan, target, row) for target in targets]
        self.label = f"table {', '.join(repr(target.table.name) for target in targets)}"
        self.short_episodes = self.abandoned_episodes = 0
        kinds = {target.table.name: target.kind for target in targets}
        limits = (kind.max_length for kind in kinds.values() if isinstance(kind, Episode))
        self.max_rows = min(limits, default=2**62)
        # A shorter episode gives nothing to a table that takes only whole windows.
        self._fewest_rows = {
            name: kind.length - kind.pad_start
            for name, kind in kinds.items()
            if isinstance(kind, Sequence) and kind.end_of_episode == "write"
        }
        self._has_item_functions = any(maker.prioritizer.item_function for maker in self._makers)
        self._can_cache = not any(maker.crosses_episodes for maker in self._makers)
        # By `t`, what `count` gave in mid-episode. Asking again would be a fifth of an `add`.
        self.cached_counts: dict[int, int] = {}
        self.stage = Stage(row, batch, plan.options.strict)
        self.sender = Sender(self.stage, self._makers, plan)

    @property
    def is_closed(self) -> bool:
        return self.sender.is_closed

    @property
    def phase(self) -> Any:
        return self.stage.cursor.t

    def begin(self, observation: Nest, chosen: Any) -> None:
        stage, cursor = self.stage, self.stage.cursor
        if cursor.clock >= stage.reserved_until:
            self.sender.make_room()
        t: Any
        if stage.ring.batch:
            newest, t = cursor.newest + chosen, np.where(chosen, 0, cursor.t)
            rows = np.where(chosen, stage.ring.rows(newest), stage.ring.scrap_row)
        else:
            newest, t, rows = cursor.newest + 1, 0, stage.ring.rows(cursor.newest + 1)
        try:
            stage.stage_first(observation, rows)
        except SpecError as error:
            raise SpecError(f"{self.label}: {error}") from None
        self.commit(NewRows(newest, rows, newest, t))

    def add(self, values: tuple[Any, ...], is_last: bool) -> None:
        stage = self.stage
        cursor = stage.cursor
        index, t = cursor.newest + 1, cursor.t + 1
        if t >= self.max_rows:
            self._give_up(True)
            raise self.too_long()
        if cursor.clock >= stage.reserved_until:
            self.sender.make_room()
        ring = stage.ring
        wrap = ring.capacity - 1
        row, next_row = (index - 1) & wrap, index & wrap
        try:
            stage.stage(values, row, next_row, t, is_last)
            if ring.stacks:
                ring.require_shifted_stacks(row, next_row)
            if stage.text_room < 0:
                self._require_room_for_text(index)
        except SpecError as error:
            raise SpecError(f"{self.label}: {error}") from None
        if is_last:
            ring.mark_last(next_row)
        if is_last or (items := self.cached_counts.get(t)) is None:
            items = self.count_one(t, index - cursor.run_start, is_last)
        fields = index, next_row, index, ENDED if is_last else t, 1, items, 1
        self.commit(tuple.__new__(NewRows, fields))  # twice as fast as `NewRows(...)`
        if is_last:
            self.note_episode_ends(t)

    def add_vector(
        self, values: tuple[Any, ...], flags: tuple[Any, Any], info: Any, mask: Any
    ) -> None:
        stage, cursor = self.stage, self.stage.cursor
        moved = True if mask is None else self._flags(mask, "mask")
        playing = cursor.t >= 0 if mask is None else (cursor.t >= 0) & moved
        if (steps := np.count_nonzero(playing)) < len(playing):
            refuse(moved & (cursor.t == ENDED), "add came outside an episode: add_first")
        terminated = self._flags(flags[0], "terminated")
        last = (terminated | self._flags(flags[1], "truncated")) & playing
        if values[3] is None:
            values = *values[:3], _discounts(stage.ring.spec.discount, terminated), values[4]
        indices, t = cursor.newest + moved, (cursor.t + 1) * playing
        if np.count_nonzero(too_long := t >= self.max_rows):
            self._give_up(too_long)
            refuse(too_long, str(self.too_long()))
        if cursor.clock >= stage.reserved_until:
            self.sender.make_room()
        ring, has_ends = stage.ring, np.count_nonzero(last)
        rows, next_rows = ring.rows(cursor.newest), ring.rows(indices)
        if steps < len(t):  # a step that only resets has no action or reward
            rows[~playing] = ring.scrap_row
        if mask is not None:
            next_rows[~moved], t = ring.scrap_row, np.where(moved, t, cursor.t)
        new = NewRows(indices, next_rows, indices, t, int(steps))
        try:
            stage.stage(values, rows, next_rows, t, last)
            if has_ends and self._mode == "same_step":
                _stage_restarts(stage, info, indices, last)
                new = new._replace(newest=indices + last, most_rows=2)
            if ring.stacks:
                ring.require_shifted_stacks(rows[playing], next_rows[playing])
            if stage.text_room < 0:
                self._require_room_for_text(indices)
        except SpecError as error:
            raise SpecError(f"{self.label}: {error}") from None
        if has_ends:
            ring.mark_last(next_rows[last])
            new = new._replace(t=np.where(last, PHASE_AFTER_AN_END[self._mode], t))
        counts = self.count(t, indices - cursor.run_start, last) * playing
        some = counts > 0
        new = new._replace(indices=indices[some], rows=next_rows[some], items=int(counts.sum()))
        self.commit(new)
        episodes = self.sender.episodes
        episodes.add_vector_step(rows if steps == len(t) else np.minimum(rows, ring.zero_row))
        if has_ends:
            episodes.end_in_vector(last, lengths := t[last])
            self.note_episode_ends(lengths)

    def flush(self, timeout: float | None) -> None:
        self.sender.flush(timeout)

    def shut_down(self, timeout: float) -> None:
        self.sender.shut_down(timeout)
        reports.send_soon()

    def stats(self) -> AdderStats:
        sender = self.sender
        return AdderStats(
            steps=self.stage.cursor.steps,
            items_sent=sender.blocks.progress.job.block.total_items,
            items_acknowledged=sender.writer.in_flight.acknowledged,
            items_dropped=sender.dropped,
            items_resent=sender.writer.in_flight.resent,
            items_maybe_lost=sender.writer.maybe_lost,
            episodes_abandoned=self.abandoned_episodes,
            episodes_too_short=self.short_episodes,
            seconds_waiting=sender.waits.seconds,
        )

    def activity(self) -> Activity:
        sender = self.sender
        has_stopped = sender.has_stopped  # first, so that a last report has the last counts
        steps, totals = self.stage.cursor.steps, sender.episodes.totals()
        # An adder whose table has changed under it has items that no longer fit.
        blocks = None if sender.writer.failure else sender.recent_blocks
        return Activity(steps, totals, sender.waits.so_far(), has_stopped, blocks)

    def _flags(self, values: Any, label: str) -> Flags:
        batch = self.stage.ring.batch
        if type(values) is np.ndarray and values.dtype == bool and values.shape == batch:
            return values
        return cast(values, np.dtype(bool), batch, label)

    def _require_room_for_text(self, newest: Any) -> None:
        """No declaration bounds an item's text. Takes the step indices of staged rows."""
        ring, newest = self.stage.ring, np.atleast_1d(newest)
        t, run = ring.t[ring.rows(newest)], newest - self.stage.cursor.run_start
        earlier = np.zeros_like(newest)
        for maker in self._makers:
            earlier = np.maximum(
                earlier, np.minimum(run if maker.crosses_episodes else t, maker.reach - 1)
            )
        sizes = ring.text_bytes(newest, earlier)
        if sizes.max() > limits.MAX_ITEM_BYTES:
            rows = earlier[sizes.argmax()] + 1
            raise SpecError(
                f"with this step, {rows} rows hold {sizes.max():,} bytes of text, and the limit "
                "for an item is 1 GiB: shorten the texts or the items"
            )
        self.stage.text_room = limits.MAX_ITEM_BYTES - int(sizes.max())

    def count(self, t: Any, run: Any, last: Any) -> Any:
        """How many items new rows complete, over all the tables."""
        return sum(maker.count(t, run, last) for maker in self._makers)

    def count_one(self, t: int, run: int, last: bool) -> int:
        count = int(self.count(t, run, last))
        if self._can_cache and not last and t <= _MOST_CACHED_COUNTS:
            self.cached_counts[t] = count
        return count

    def commit(self, new: NewRows) -> None:
        """Commits what is staged, once there is room for the items that it completes."""
        sender = self.sender
        is_kept = new.items > 0 and sender.admit()
        if is_kept and self._has_item_functions:
            self._prioritize(np.atleast_1d(new.indices))
        self.stage.commit(new, is_kept)
        if sender.is_closed:  # by another thread, whose last flush may have missed this step
            sender.require_open()
        if is_kept:
            sender.note_commit(new.items)

    def _prioritize(self, steps: Ints) -> None:
        """Runs the priority functions of single items, on the items that staged rows complete."""
        ring, run_start = self.stage.ring, self.stage.cursor.run_start
        encoded = np.atleast_1d(self.sender.blocks.progress.cursor.newest)
        for maker in self._makers:
            if maker.prioritizer.item_function:
                maker.prioritize(ring, maker.items(ring, steps, run_start), encoded)

    def note_episode_ends(self, t: Any) -> None:
        """Takes the positions of last rows in their episodes."""
        if self._fewest_rows and (short := np.sum(t + 1 < max(self._fewest_rows.values()))):
            if not self.short_episodes:
                for table, rows in self._fewest_rows.items():
                    log.warning("table %r: episodes under %d rows are dropped", table, rows)
            self.short_episodes += int(short)

    def abandon(self, chosen: Any) -> None:
        self.sender.tails.note_reset(chosen)
        self._give_up(chosen)

    def _give_up(self, chosen: Flags | bool) -> None:
        if np.any(chosen & (self.stage.cursor.t >= 0)):
            self.sender.send()
        self.sender.episodes.give_up(chosen)
        self.abandoned_episodes += self.stage.end_episodes(chosen)

    def close(self, timeout: float | None) -> None:
        sender = self.sender
        if lifecycle.is_forked():
            return
        if not sender.is_closed:
            try:
                sender.is_closed = True  # first, so that no other thread adds behind the flush
                sender.send()
                sender.tails.store()
                sender.flush(timeout, is_closing=True)
                self._give_up(True)
            except BaseException:
                sender.is_closed = False
                raise
        sender.stop()
        reports.send_soon()

    def too_long(self) -> SpecError:
        return SpecError(
            f"{self.label}: the episode is longer than max_length ({self.max_rows} rows, one more "
            "than its actions) and was dropped; start the next with add_first"
        )


def _maker(plan: Plan, target: tables.Target, row: Row) -> ItemMaker:
    table, kind = target
    largest = functools.partial(largest_priority, plan.shards.connections, table.name)
    prioritizer = Prioritizer(plan.priorities[table.name], table, largest)
    assert not isinstance(kind, Steps)
    return ItemMaker(
        table, windowing_of(kind), builder_for(row, kind, plan.padding_fn), prioritizer
    )


def _stage_restarts(
    stage: Stage, info: Mapping[str, Any] | None, indices: Ints, last: Flags
) -> None:
    """Under same_step, the observation of an environment that ended starts its next episode."""
    if not info or "final_obs" not in info:
        raise SpecError("an episode ended, so under same_step `info` must hold 'final_obs'")
    ring = stage.ring
    rows, next_rows = ring.rows(indices[last]), ring.rows(indices[last] + 1)
    for column in ring.columns:
        column[next_rows] = column[rows]
    stage.stage_start(next_rows)
    for env, row in zip(np.flatnonzero(last).tolist(), rows.tolist(), strict=True):
        ring.store_one.observation(info["final_obs"][env], row)


def _discounts(spec: Nest, terminated: Flags) -> Nest:
    def discount(leaf: nests.Leaf) -> Any:
        alive = (~terminated).astype(leaf.dtype)
        if not leaf.shape:
            return alive
        return np.broadcast_to(
            alive.reshape(-1, *[1] * len(leaf.shape)), (len(alive), *leaf.fixed_shape)
        )

    return discount(spec) if isinstance(spec, nests.Leaf) else nests.map_leaves(discount, spec)
