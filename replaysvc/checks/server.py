"""Checks a configuration against a live server, by asking only what its tables are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from replaysvc.checks.findings import Finding, Severity, difference
from replaysvc.config import changes
from replaysvc.config.model import Config, Table
from replaysvc.wire.tables import TableInfo


def check_server(config: Config, live: Mapping[str, TableInfo]) -> list[Finding]:
    """What would break a client that was written for `config` is an error. The rest are notes."""
    findings: list[Finding] = []
    for name, table in config.tables.items():
        if name in live:
            findings += _table_findings(table, live[name])
        else:
            findings.append(difference(name, "", "present", "absent"))
    others = (name for name in live if name not in config.tables)
    return findings + [difference(name, "", "absent", "present", "note") for name in others]


def _table_findings(table: Table, info: TableInfo) -> Iterator[Finding]:
    if info.declaration is not None:
        found = changes.compare_tables(info.name, info.declaration, table)
    else:
        found = changes.compare_signature(info.name, info.signature, table)
        found += changes.compare_settings(info.name, info, table)
        if info.signature is None and table.signature != "unchecked":
            message = "the server has no signature for it, so its items were not compared"
            yield Finding(message, info.name, severity="warning")
        elif table.kind:
            message = f"the server has only a signature, so `{table.kind_key}` was not compared"
            yield Finding(message, info.name, severity="warning")
    for change in found:
        severity: Severity = "error" if change.breaks else "note"
        yield difference(info.name, change.field, change.new, change.old, severity)
