"""Arguments that several commands share."""

from __future__ import annotations

import math
from typing import Annotated

import typer

from replaysvc.wire.rpc.channel import Tls

# How long a command waits for a server to answer at all.
ANSWER_SECONDS = 5.0


def _positive(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise typer.BadParameter("must be a number of seconds above 0")
    return seconds


Address = Annotated[str, typer.Argument(metavar="ADDRESS", help="The server, as HOST:PORT.")]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long to wait.", callback=_positive)
]
Ca = Annotated[str | None, typer.Option(metavar="FILE", help="Use TLS and trust this authority.")]
Cert = Annotated[str | None, typer.Option(metavar="FILE", help="This client's TLS certificate.")]
Key = Annotated[str | None, typer.Option(metavar="FILE", help="The certificate's private key.")]
Dataset = Annotated[
    str, typer.Argument(metavar="DATASET", help="minari:ID, rlds:DIR or, to import, lerobot:DIR.")
]
TableName = Annotated[str, typer.Option(metavar="NAME", help="The table.")]
Split = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of RLDS or LeRobot. By default, all.")
]


def tls(ca: str | None, cert: str | None, key: str | None) -> Tls | None:
    return Tls(ca, cert, key) if ca or cert or key else None
