"""replaysvc inspect"""

from __future__ import annotations

import json
from typing import Annotated

import typer

from replaysvc.cli.progress import reading_progress


def command(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="A checkpoint, or a folder that holds some.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Verify a checkpoint, ours or Reverb's, and show what its tables hold."""
    from replaysvc.checks import inspection
    from replaysvc.datasets.offline.saved import open_checkpoint

    with reading_progress() as progress, open_checkpoint(folder, progress=progress) as saved:
        document = inspection.inspect(saved)
    print(json.dumps(document, indent=2) if as_json else inspection.as_text(document))
    if any(table["problem"] for table in document["tables"].values()):
        raise typer.Exit(1)
