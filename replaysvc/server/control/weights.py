"""Keeps the published weights' versions in the status."""

from __future__ import annotations

import contextlib

from replaysvc.server.watching.state import ServerState
from replaysvc.wire.rpc.channel import Call, Channel
from replaysvc.wire.weight_tables import WeightsTables, fetch_with_time


class WeightsWatcher:
    """Reads the newest version of each name of weights from one engine."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._tables = {name: WeightsTables(name) for name in state.weight_names}
        self._has_started = False

    def update(self, channel: Channel, timeout: float) -> None:
        for name, tables in self._tables.items():
            if not self._has_started:
                tables.start(channel, self._state.read().started_at, timeout)
            with contextlib.closing(Call(channel, "SampleStream", timeout)) as call:
                head, inserted_at = fetch_with_time(call, tables.head)
            with self._state.edit(announce=False) as status:
                known = status.weights[name]
                known.version, known.bytes = head.version, head.bytes
                known.published_at = inserted_at if head.version else 0
        self._has_started = True
