"""The command line: each module here parses one command's arguments, calls and prints."""

from __future__ import annotations

import importlib
import keyword
import os
import sys

import typer

from replaysvc.cli import output
from replaysvc.errors import ReplayError

_COMMANDS = (
    "demo",
    "serve",
    "status",
    "checkpoint",
    "check",
    "init",
    "inspect",
    "import",
    "export",
    "schema",
    "install-engine",
)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Fast, durable experience replay for reinforcement learning.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_common_options)
    for name in _COMMANDS:
        file = f"{name}_" if keyword.iskeyword(name) else name.replace("-", "_")
        module = importlib.import_module(f"{__name__}.{file}")
        app.command(name)(module.command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"replaysvc {metadata.version('replaysvc')}")
        raise typer.Exit


def _common_options(
    version: bool = typer.Option(
        False, "--version", help="Print the version.", callback=_print_version, is_eager=True
    ),
) -> None:
    """Typer takes the options that come before a command from this signature."""


def main() -> None:
    # Before NumPy loads. Its threads only slow the demo's small network, on cores that actors use.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    output.escape_what_cannot_be_encoded()
    try:
        build_app()(prog_name="replaysvc")
    except ReplayError as error:
        output.print_error(str(error))
        sys.exit(output.exit_status(error))
