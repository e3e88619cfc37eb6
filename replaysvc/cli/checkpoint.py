"""replaysvc checkpoint"""

from __future__ import annotations

from replaysvc.cli import options, output
from replaysvc.client import connect


def command(
    address: options.Address,
    timeout: options.Timeout = 3600.0,
    ca: options.Ca = None,
    cert: options.Cert = None,
    key: options.Key = None,
) -> None:
    """Have a server save a checkpoint now, and print its path on the server."""
    # A save may take long, but a mistyped address should not.
    with connect(
        address, min(timeout, options.ANSWER_SECONDS), ca=ca, cert=cert, key=key
    ) as replay:
        replay.tables()
    with connect(address, timeout, ca=ca, cert=cert, key=key) as replay:
        output.console().print(output.text(replay.checkpoint()), soft_wrap=True)
