"""Inserts and samples since the supervisor started, as counters for Prometheus.

A table's own counts go back to a checkpoint's after a crash. Prometheus takes any fall for a
restart from zero, and would count all of the checkpoint's traffic again.
"""

from __future__ import annotations

import collections

from replaysvc.wire.tables import TableInfo


class TableCounters:
    """One thread adds, and any may read."""

    def __init__(self) -> None:
        self.inserts: collections.Counter[str] = collections.Counter()
        self.samples: collections.Counter[str] = collections.Counter()

    def add(self, was: TableInfo, now: TableInfo) -> None:
        """Takes two readings of a table from one engine."""
        is_cleared = now.inserts < was.inserts or now.samples < was.samples
        self.inserts[now.name] += now.inserts - (0 if is_cleared else was.inserts)
        self.samples[now.name] += now.samples - (0 if is_cleared else was.samples)
