"""Runs the checks that were asked for, and gathers a report."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from typing import NamedTuple

from replaysvc.checks.environment import check_environment
from replaysvc.checks.extras import check_extras, load_example
from replaysvc.checks.findings import Finding, Outcome, Report
from replaysvc.checks.server import check_server
from replaysvc.checks.stored import check_against, check_checkpoint
from replaysvc.config import loading
from replaysvc.config.model import Config, Table
from replaysvc.errors import ReplayError, SpecError
from replaysvc.gym.loading import load_environment
from replaysvc.specs.messages import likely_fix
from replaysvc.steps.disk import FileProgress
from replaysvc.wire.rpc.connection import Connection


class Play(NamedTuple):
    """Which environment to play, and how much."""

    env: str
    episodes: int
    max_steps: int
    seed: int


def run_checks(
    file: str,
    *,
    play: Play | None = None,
    extras: str | None = None,
    tables: Sequence[str] = (),
    server: Connection | None = None,
    timeout: float = 10.0,
    checkpoint: str | None = None,
    against: str | None = None,
    progress: FileProgress | None = None,
) -> Report:
    """A replay.yaml that does not load gives a report without a configuration.

    `play` and `extras` are compared with the named `tables`, or else with all.
    """
    sources, outcomes = {}, []
    for path in dict.fromkeys([file, against or file]):
        try:
            sources[path] = loading.load_file(path)
        except loading.FileError as error:
            mistakes = [Finding(x.message, file=x.file, line=x.line) for x in error.mistakes]
            outcomes.append(Outcome("file", path, mistakes))
    if outcomes:
        return Report(file, None, outcomes)
    source = sources[file]
    config = source.config

    def add(check: str, subject: str, findings: list[Finding]) -> None:
        outcomes.append(Outcome(check, subject, [_placed(x, file, source) for x in findings]))

    warnings = [
        Finding(x.message, severity="warning", file=x.file, line=x.line) for x in source.warnings
    ]
    for name, table in config.tables.items():
        for key in sorted(table.steps.model_fields_set if table.steps else ()):
            message = f"steps.{key} has no effect, since any view fits a step table: it can go"
            warnings.append(Finding(message, name, f"steps.{key}", severity="note"))
    add("file", file, warnings)
    for name in tables:
        if name not in config.tables:
            raise SpecError(f"there is no table {name!r}: {likely_fix(name, config.tables)}")
    chosen = {name: config.tables[name] for name in tables or config.tables}
    # What the user's code prints must not end up in a report on standard output.
    with contextlib.redirect_stdout(sys.stderr):
        if play:
            add("env", play.env, _play(chosen, play))
        if extras:
            add("extras", extras, check_extras(chosen, load_example(extras)))
    if server:
        add("server", server.address, _compare_with_server(config, server, timeout))
    if checkpoint is not None:
        add("checkpoint", checkpoint, check_checkpoint(config, checkpoint, progress))
    if against:
        add("against", against, check_against(source, sources[against]))
    return Report(file, config, outcomes)


def _play(tables: dict[str, Table], play: Play) -> list[Finding]:
    env = load_environment(play.env, play.seed)
    try:
        return check_environment(tables, env, play.episodes, play.max_steps, play.seed)
    finally:
        with contextlib.suppress(Exception):  # the findings matter more
            env.close()


def _compare_with_server(config: Config, server: Connection, timeout: float) -> list[Finding]:
    try:
        with contextlib.closing(server):
            return check_server(config, server.fetch_info(timeout).tables)
    except ReplayError as error:
        return [Finding(f"could not be compared: {error}")]


def _placed(finding: Finding, file: str, source: loading.LoadedFile) -> Finding:
    """Points a finding at the line that declares its field, or else its table."""
    if finding.table not in source.config.tables:
        return finding
    line = source.line_of(finding.table, finding.field or "")
    return dataclasses.replace(finding, file=file, line=line)
