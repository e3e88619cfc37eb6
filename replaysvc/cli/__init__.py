"""The command line: each module here parses one command's arguments, calls and prints."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from replaysvc.errors import ReplayError


@contextlib.contextmanager
def ending_on_ctrl_c() -> Iterator[None]:
    """Lets Ctrl-C end the process at once. In an import, it would print a traceback instead."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def main() -> None:
    # Set before NumPy loads. BLAS threads only slow the demo's small network and its actors.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with ending_on_ctrl_c():
        from typer.main import get_command

        from replaysvc.cli import app, output

        run = get_command(app.build_app())
    output.escape_what_cannot_be_encoded()
    try:
        run(prog_name="replaysvc")
    except ReplayError as error:
        output.print_error(str(error))
        sys.exit(output.exit_status(error))
