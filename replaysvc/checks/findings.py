"""What a check finds."""

from __future__ import annotations

import dataclasses
from typing import Literal, TypeAlias

from replaysvc.config.changes import Change
from replaysvc.config.model import Config

# Only an error fails the check.
Severity: TypeAlias = Literal["error", "warning", "note"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """One difference or mistake. `expected` is the file's side and `found` the other side."""

    message: str
    table: str | None = None
    field: str | None = None
    expected: str | None = None
    found: str | None = None
    severity: Severity = "error"
    breaks: tuple[str, ...] = ()
    file: str | None = None
    line: int | None = None


def difference(
    table: str, field: str, expected: str, found: str, severity: Severity = "error"
) -> Finding:
    message = f"{field or 'the table'} is {found}, expected {expected}"
    return Finding(message, table, field or None, expected, found, severity)


def from_change(change: Change, severity: Severity, verdict: str) -> Finding:
    breaks = tuple(party.value for party in change.breaks)
    if change.drops_weights:
        return Finding(str(change), severity=severity, breaks=breaks)
    return Finding(
        f"{change.field or 'the table'} was {change.old}, is now {change.new} ({verdict})",
        change.table,
        change.field or None,
        expected=change.new,
        found=change.old,
        severity=severity,
        breaks=breaks,
    )


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The findings of one check: `file`, `env`, `extras`, `server`, `checkpoint` or `against`."""

    check: str
    subject: str
    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


@dataclasses.dataclass(frozen=True)
class Report:
    file: str
    # None if the file could not be loaded.
    config: Config | None
    outcomes: list[Outcome]

    @property
    def passed(self) -> bool:
        return not any(outcome.errors for outcome in self.outcomes)
