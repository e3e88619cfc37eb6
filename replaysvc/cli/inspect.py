"""replaysvc inspect"""

from __future__ import annotations

import json
import os
import re
from typing import Annotated

import typer

from replaysvc.cli import options
from replaysvc.cli.progress import reading_progress

_SOURCE = "A checkpoint or a folder that holds some, or a server as HOST:PORT."
_ADDRESSES = re.compile(r"[^\s/\\]+:\d+(\s*,\s*[^\s/\\]+:\d+)*|(dns|unix):\S+")


def command(
    source: Annotated[str, typer.Argument(metavar="DIR|ADDRESS", help=_SOURCE)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    timeout: options.Timeout = options.ANSWER_SECONDS,
    ca: options.Ca = None,
    cert: options.Cert = None,
    key: options.Key = None,
) -> None:
    """Show what tables hold: all of a checkpoint, which is verified, or a server's recent items."""
    from replaysvc.checks import inspection
    from replaysvc.datasets.offline.saved import open_checkpoint
    from replaysvc.wire.rpc.shards import Shards

    if _ADDRESSES.fullmatch(source) and not os.path.exists(source):
        document = inspection.inspect_server(Shards(source, timeout, options.tls(ca, cert, key)))
        as_text = inspection.server_as_text
    else:
        with reading_progress() as progress, open_checkpoint(source, progress=progress) as saved:
            document, as_text = inspection.inspect(saved), inspection.as_text
    print(json.dumps(document, indent=2) if as_json else as_text(document))
    if any(table["problem"] for table in document["tables"].values()):
        raise typer.Exit(1)
