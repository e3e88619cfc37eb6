"""Logs how much memory the server will need, and warns if it has less."""

from __future__ import annotations

from replaysvc.config.memory import estimate_bytes, format_bytes
from replaysvc.config.model import Config
from replaysvc.server import events
from replaysvc.server.settings import Settings
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.reserved import item_tables

# Reverb copies every item's index before it writes. Measured on n-step transitions.
_SAVE_BYTES_AN_ITEM = 1100
# Copies of weights in memory: the held version, an unfreed one, and the next as sent and parsed.
# The journal may hold one more, and so may a save.
_COPIES_OF_WEIGHTS = 4


class MemoryEstimate:
    def __init__(self, config: Config, settings: Settings) -> None:
        on_disk = {
            name for name, table in config.tables.items() if table.steps and settings.data_dir
        }
        self._tables = {
            name: 0 if name in on_disk else estimate_bytes(table)
            for name, table in config.tables.items()
        }
        items = sum(table.max_size for table in item_tables(config).values())
        self._save = _SAVE_BYTES_AN_ITEM * items if settings.data_dir else 0
        self._copies = _COPIES_OF_WEIGHTS + settings.has_journal + bool(settings.data_dir)
        self._logged_weights: int | None = None

    def update(self, status: Status) -> None:
        """Logs at first, and when weights have grown: replay.yaml does not give their size."""
        weights = self._copies * sum(each.bytes for each in status.weights.values())
        if self._logged_weights is not None and weights <= 1.1 * self._logged_weights:
            return
        self._logged_weights = weights
        tables, limit = sum(self._tables.values()), status.memory_limit_bytes
        total = tables + self._save + weights
        estimate = f"when full, the tables take about {format_bytes(tables)} before compression"
        if not tables:
            estimate = "the tables are kept on the disk"
        if self._save:
            estimate += f", and a save {format_bytes(self._save)} more"
        if weights:
            estimate += f", and weights take {format_bytes(weights)} while they are published"
        if total <= limit:
            message = f"{estimate}; the memory limit is {format_bytes(limit)}"
            events.info("memory_estimate", message, bytes=total)
            return
        name = max(self._tables, key=self._tables.__getitem__)
        remedy = f"lower max_size, first of {name!r} ({format_bytes(self._tables[name])})"
        if weights > self._tables[name]:
            remedy = "publish smaller weights"
        message = f"{estimate}, which exceeds the {format_bytes(limit)} of memory here: {remedy}"
        events.warning("memory_estimate", message, bytes=total)
