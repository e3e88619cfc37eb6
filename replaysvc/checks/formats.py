"""A report as text, JSON, JUnit XML or GitHub annotations."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from replaysvc.checks.findings import Finding, Report
from replaysvc.config import memory
from replaysvc.config.model import Table
from replaysvc.server.events import printable
from replaysvc.specs import nests
from replaysvc.specs.differences import describe
from replaysvc.specs.messages import counted

JSON_VERSION = 1


def as_text(report: Report) -> str:
    return "\n".join(map(printable, _text_lines(report)))


def as_json(report: Report) -> str:
    """`version`, `file`, `passed`, `tables`, and `checks`, each with its `findings`.

    A finding has `severity`, `table`, `field`, `expected` (this file's side), `found` (the other
    side), `breaks`, `file`, `line` and `message`.
    """
    tables = report.config.tables if report.config else {}
    document = {
        "version": JSON_VERSION,
        "file": report.file,
        "passed": report.passed,
        "tables": {name: _table_document(table) for name, table in tables.items()},
        "checks": [
            {**dataclasses.asdict(outcome), "passed": not outcome.errors}
            for outcome in report.outcomes
        ],
    }
    return json.dumps(document, indent=2)


def as_junit(report: Report) -> str:
    """A suite for each check, and in it a case for each table."""
    root = ElementTree.Element("testsuites", name="replaysvc check")
    for outcome in report.outcomes:
        cases: dict[str | None, list[Finding]] = {}
        for finding in outcome.findings:
            cases.setdefault(finding.table, []).append(finding)
        for name in report.config.tables if report.config else ():
            cases.setdefault(name, [])
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=printable(f"{outcome.check} {outcome.subject}"),
            tests=str(len(cases)),
            failures=str(len({finding.table for finding in outcome.errors})),
            errors="0",
        )
        for table, findings in cases.items():
            _add_case(suite, f"replaysvc.{outcome.check}", table or outcome.subject, findings)
    ElementTree.indent(root)
    return str(ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True), "ascii")


def as_github(report: Report) -> str:
    lines = []
    for outcome in report.outcomes:
        for finding, text in _merged(outcome.findings):
            properties = {
                "file": finding.file or report.file,
                "line": finding.line,
                "title": f"replaysvc check: {outcome.check}",
            }
            listed = ",".join(
                f"{key}={_annotation(str(value)).replace(':', '%3A').replace(',', '%2C')}"
                for key, value in properties.items()
                if value
            )
            level = "notice" if finding.severity == "note" else finding.severity
            lines.append(f"::{level} {listed}::{_annotation(text)}")
    return "\n".join([*lines, _verdict(report)])


WRITERS = {"text": as_text, "json": as_json, "junit": as_junit, "github": as_github}


def _text_lines(report: Report) -> Iterator[str]:
    for name, table in report.config.tables.items() if report.config else ():
        size = memory.format_bytes(memory.estimate_bytes(table))
        unit = "steps" if table.steps else "items"
        yield f"table {name!r}: {_kind(table)}; {table.max_size:,} {unit} take about {size}"
        fields = _fields(table)
        width = max(map(len, fields), default=0)
        yield from (f"  {label:{width}}  {kind}" for label, kind in fields.items())
        yield ""
    if report.config:
        total = sum(map(memory.estimate_bytes, report.config.tables.values()))
        yield f"Full tables take about {memory.format_bytes(total)}, estimated without compression."
        yield ""
    for outcome in report.outcomes:
        yield f"{outcome.check} {outcome.subject}: {'FAILED' if outcome.errors else 'ok'}"
        for finding, text in _merged(outcome.findings):
            place = f"{finding.file}:{finding.line}: " if finding.line else ""
            yield f"  {place}{finding.severity}: {text}"
    if not report.passed:
        yield from ("", _verdict(report))


def _verdict(report: Report) -> str:
    errors = sum(len(_merged(outcome.errors)) for outcome in report.outcomes)
    return f"Found {counted(errors, 'error')}." if errors else "All checks passed."


def _merged(findings: list[Finding]) -> list[tuple[Finding, str]]:
    """Each finding and its text, once for all the tables that share it."""
    tables: dict[Finding, list[str]] = {}
    for finding in findings:
        names = tables.setdefault(dataclasses.replace(finding, table=None), [])
        names += [] if finding.table is None else [repr(finding.table)]

    def prefix(names: list[str]) -> str:
        return f"table{'s' * (len(names) > 1)} {', '.join(names)}: " if names else ""

    return [(finding, prefix(names) + finding.message) for finding, names in tables.items()]


def _kind(table: Table) -> str:
    if table.steps:
        return "steps"
    if table.n_step:
        return f"{table.n_step.steps}-step transitions"
    if table.sequence:
        return f"sequences of {table.sequence.length}, every {table.sequence.period} steps"
    if table.episode:
        return f"episodes of up to {table.episode.max_length} rows"
    return "unchecked, contents not counted" if table.signature == "unchecked" else "a signature"


def _fields(table: Table) -> dict[str, str]:
    spec = table.item_spec
    labelled = () if spec is None else nests.labelled_leaves(spec)
    return {label or "the item": describe(leaf) for label, leaf in labelled}


def _table_document(table: Table) -> dict[str, Any]:
    return {
        "kind": table.kind_key,
        "max_size": table.max_size,
        "estimated_bytes": memory.estimate_bytes(table),
        "fields": _fields(table),
    }


def _add_case(suite: ElementTree.Element, group: str, name: str, findings: list[Finding]) -> None:
    case = ElementTree.SubElement(suite, "testcase", classname=group, name=printable(name))
    errors: list[str] = []
    others: list[str] = []
    for finding in findings:
        place = f"{finding.file}:{finding.line}: " if finding.line else ""
        text = printable(f"{place}{finding.severity}: {finding.message}")
        (errors if finding.severity == "error" else others).append(text)
    if errors:
        ElementTree.SubElement(case, "failure", message=errors[0]).text = "\n".join(errors)
    if others:
        ElementTree.SubElement(case, "system-out").text = "\n".join(others)


def _annotation(text: str) -> str:
    return printable(text).replace("%", "%25")
