"""Records for an adder that writes to item tables and to step tables."""

from __future__ import annotations

import dataclasses
import operator

from replaysvc.adders.recording import AdderStats, Recording
from replaysvc.adders.sending.items import ItemSender
from replaysvc.adders.sending.steps import StepSender
from replaysvc.adders.watching.activity import Activity
from replaysvc.steps.writer import Tick


class MixedSender(Recording):
    """Each call is checked and copied once, and then committed to both senders."""

    def __init__(self, items: ItemSender, steps: StepSender) -> None:
        super().__init__(steps.writer, steps.label)
        self._items, self._steps = items, steps

    @property
    def is_closed(self) -> bool:  # type: ignore[override]
        return self._items.is_closed or self._steps.is_closed

    def commit(self, tick: Tick) -> None:
        """The step tables get a call if and only if the item tables did, even under Ctrl-C."""
        committed = self._items.writer.ticks
        admitted, before = self._steps.admit(tick), committed[-1]
        try:
            self._items.commit(tick)
        finally:
            if (newest := committed[-1]) is tick:
                self._steps.append(admitted)
            elif newest is not before:  # episodes were given up, as for being too long
                self._steps.append(self.writer.abandon(newest.events.is_cut))

    def flush(self, timeout: float | None) -> None:
        self._steps.flush(timeout)
        self._items.flush(timeout)

    def close(self, timeout: float | None) -> None:
        self.flush(timeout)
        self._items.close(timeout)
        self._steps.close(timeout)

    def shut_down(self, timeout: float) -> None:
        self._steps.shut_down(timeout)
        self._items.shut_down(timeout)

    def stats(self) -> AdderStats:
        ours, theirs = (dataclasses.astuple(each.stats()) for each in (self._items, self._steps))
        sums = AdderStats(*map(operator.add, ours, theirs))
        return dataclasses.replace(sums, steps=self._steps.steps)

    def activity(self) -> Activity:
        items, steps = self._items.activity(), self._steps.activity()
        return items._replace(seconds_waiting=items.seconds_waiting + steps.seconds_waiting)
