"""replaysvc export"""

from __future__ import annotations

import signal
from typing import Annotated

import typer

from replaysvc.cli import options, output
from replaysvc.cli.progress import reading_progress


def command(
    folder: Annotated[
        str, typer.Argument(metavar="DATA_DIR", help="A server's data folder, or a checkpoint.")
    ],
    dataset: options.Dataset,
    table: options.TableName,
    keep_cut: Annotated[
        bool, typer.Option("--keep-cut", help="Also write episodes that lack their start or end.")
    ] = False,
) -> None:
    """Write a saved step or episode table as a Minari or RLDS dataset."""
    from replaysvc.formats.exporting import export_dataset
    from replaysvc.specs.messages import counted

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    with reading_progress() as progress:
        report = export_dataset(folder, dataset, table, keep_cut=keep_cut, progress=progress)
    done = f"{counted(report.episodes, 'episode')}, {counted(report.steps, 'step')}"
    output.console().print(output.text(f"Exported {done}, as {dataset}."), soft_wrap=True)
