"""replaysvc import"""

from __future__ import annotations

from typing import Annotated, Literal

import typer

from replaysvc.cli import options, output
from replaysvc.cli.progress import reading_progress
from replaysvc.client import connect


def command(
    dataset: options.Dataset,
    address: options.Address,
    table: options.TableName,
    split: options.Split = None,
    last_step: Annotated[
        Literal["auto", "keep", "drop"],
        typer.Option(help="Whether the last row of an RLDS episode is a step."),
    ] = "auto",
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out episodes that cannot be read or stored.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Go on if the table would evict, or its limiter block.")
    ] = False,
    timeout: options.Timeout = 3600.0,
    ca: options.Ca = None,
    cert: options.Cert = None,
    key: options.Key = None,
) -> None:
    """Add a Minari, RLDS or LeRobot dataset to a server's table."""
    from replaysvc.formats.importing import import_dataset
    from replaysvc.specs.messages import counted

    # A limiter may take long, but a mistyped address should not.
    with connect(
        address, min(timeout, options.ANSWER_SECONDS), ca=ca, cert=cert, key=key
    ) as replay:
        replay.tables()
    with (
        connect(address, timeout, ca=ca, cert=cert, key=key) as replay,
        reading_progress() as progress,
    ):
        report = import_dataset(
            dataset,
            replay,
            table,
            split=split,
            last_step=last_step,
            skip_bad=skip_bad,
            force=force,
            progress=progress,
        )
    done = f"{counted(report.episodes, 'episode')}, {counted(report.steps, 'step')}"
    skipped = f" Skipped {counted(len(report.bad_episodes), 'bad episode')}." * skip_bad
    output.console().print(output.text(f"Imported {done}, into {table}.{skipped}"), soft_wrap=True)
