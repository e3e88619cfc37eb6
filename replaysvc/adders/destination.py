"""A server's tables, as the place that an adder writes to."""

from __future__ import annotations

import secrets
from typing import Any

from replaysvc import lifecycle
from replaysvc.adders import tables
from replaysvc.adders.options import WritePlan
from replaysvc.adders.recording import Recording
from replaysvc.adders.sending.items import ItemSender
from replaysvc.adders.sending.mixed import MixedSender
from replaysvc.adders.sending.steps import StepSender
from replaysvc.adders.staging.priorities import STEPS_TAKE_NO_PRIORITY, Priority, require_priority
from replaysvc.adders.watching.activity import AdderMeter
from replaysvc.adders.watching.origins import Origin
from replaysvc.config.items import Row
from replaysvc.config.kinds import Kind
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Nest
from replaysvc.watching import reports


class ServerDestination:
    """Implements `Destination`. It asks the server nothing until the first step.

    `kind` is the kind of item that an Acme constructor asks for. None follows the tables.
    """

    def __init__(self, plan: WritePlan, kind: Kind | None = None) -> None:
        for table, priority in plan.priorities.items():
            require_priority(priority, table)
        self.origin: Origin | None = Origin(plan.shards, plan.options.name)
        self.last_flush_seconds = plan.shards.timeout or lifecycle.EXIT_SECONDS
        self._plan, self._kind = plan, kind
        self._targets: list[tables.Target] = []

    refuse_after_fork = staticmethod(lifecycle.refuse_after_fork)

    def add_table(self, name: str, priority: Priority) -> None:
        if name in self._plan.priorities:
            raise SpecError(f"this adder already writes to {name!r}")
        require_priority(priority, name)
        self._plan = self._plan._replace(priorities={**self._plan.priorities, name: priority})
        self._targets = []

    def declared_row(self) -> Row | None:
        assert self.origin
        if not self._targets:
            found = map(self._plan.shards.table, self._plan.priorities)
            self._targets = [tables.target_for(table, self._kind) for table in found]
        self.origin.weights = tables.origin_of(self._targets)
        return tables.declared_row(self._targets)

    def observation_type(self, observation: Nest, batch: tuple[int, ...]) -> Nest:
        return tables.observation_spec(self._targets, observation)

    def row_type(self, observation_type: Nest, step: Row, batch: tuple[int, ...]) -> Row:
        return tables.inferred_row(self._targets, observation_type, step)

    def start(self, row: Row, batch: tuple[int, ...], mode: str) -> Recording:
        assert self.origin
        plan, targets = self._plan, self._targets
        for target in targets:
            tables.require_fit(target, row, plan.padding_fn is not None)
            if target.table.has_steps and plan.priorities[target.table.name] not in (None, "max"):
                raise SpecError(STEPS_TAKE_NO_PRIORITY.format(target.table.name))
        of_steps = [target.table for target in targets if target.table.has_steps]
        of_items = [target for target in targets if not target.table.has_steps]
        items = ItemSender(plan, of_items, row, batch, mode) if of_items else None
        steps = StepSender(plan, of_steps, row, batch, mode) if of_steps else None
        recording = MixedSender(items, steps) if items and steps else items or steps
        assert recording
        key = steps.id if steps else secrets.randbits(64)
        meter = AdderMeter(recording, key, self.origin, list(plan.priorities))
        reports.watch_adder(plan.shards.connections, plan.shard, meter)
        return recording

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_targets": []}
