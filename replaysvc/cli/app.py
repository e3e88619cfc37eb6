"""Joins the commands into one program."""

from __future__ import annotations

import importlib
import keyword

import typer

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
        module = importlib.import_module(f"replaysvc.cli.{file}")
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
