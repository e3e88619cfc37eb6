"""replaysvc check"""

from __future__ import annotations

import enum
from typing import Annotated, Any

import typer

from replaysvc.cli import options
from replaysvc.cli.progress import reading_progress
from replaysvc.wire.rpc.connection import Connection


class Format(enum.Enum):
    TEXT = "text"
    JSON = "json"
    JUNIT = "junit"
    GITHUB = "github"


def _compared(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning, rich_help_panel="Compare with")


def _playing(metavar: str, meaning: str, least: int | None = None) -> Any:
    return typer.Option(metavar=metavar, help=meaning, min=least, rich_help_panel="Playing --env")


def command(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="One replay.yaml or more.")],
    env: Annotated[str | None, _compared("NAME", "A Gymnasium id, or module:factory.")] = None,
    extras: Annotated[str | None, _compared("NAME", "module:name of one step's extras.")] = None,
    server: Annotated[str | None, _compared("ADDRESS", "A live server, ours or Reverb's.")] = None,
    checkpoint: Annotated[str | None, _compared("DIR", "A data folder to restore.")] = None,
    against: Annotated[str | None, _compared("OLD.yaml", "An older version of FILE.")] = None,
    episodes: Annotated[int, _playing("N", "How many episodes.", least=1)] = 3,
    max_steps: Annotated[int, _playing("N", "Cut an episode short here.", least=1)] = 2000,
    seed: Annotated[int, _playing("N", "For the environment and the actions.", least=0)] = 0,
    table: Annotated[
        list[str] | None, _compared("NAME", "Limits --env and --extras. Repeats.")
    ] = None,
    report_format: Annotated[Format, typer.Option("--format", help="Of the report.")] = Format.TEXT,
    timeout: options.Timeout = 10.0,
    ca: options.Ca = None,
    cert: options.Cert = None,
    key: options.Key = None,
) -> None:
    """Validate FILE, show its tables, and compare it with an environment, a server or old data."""
    from replaysvc.checks import formats
    from replaysvc.checks.running import Play, run_checks

    given = {
        "--env": env,
        "--extras": extras,
        "--server": server,
        "--checkpoint": checkpoint,
        "--against": against,
    }
    for flag, value in given.items():
        if value == "":  # an unset variable in a CI script must not switch a check off
            raise typer.BadParameter("is empty", param_hint=flag)
    if table and not (env or extras):
        raise typer.BadParameter("needs --env or --extras", param_hint="--table")
    if len(files) > 1 and report_format in (Format.JSON, Format.JUNIT):
        raise typer.BadParameter(f"{report_format.value} takes one FILE", param_hint="--format")
    status = 0
    for file in files:
        with reading_progress() as progress:
            report = run_checks(
                file,
                play=Play(env, episodes, max_steps, seed) if env else None,
                extras=extras,
                tables=table or (),
                server=Connection(server, options.tls(ca, cert, key)) if server else None,
                timeout=timeout,
                checkpoint=checkpoint,
                against=against,
                progress=progress,
            )
        print(formats.WRITERS[report_format.value](report))
        if not report.passed:
            status = max(status, 1 if report.config else 2)
    raise typer.Exit(status)
