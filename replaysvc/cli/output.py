"""Printing. Users' text stays text: no markup in it is read, and no control character obeyed."""

from __future__ import annotations

import io
import sys

from rich.console import Console
from rich.text import Text

from replaysvc.errors import ReplayError, SpecError
from replaysvc.server.events import printable


def escape_what_cannot_be_encoded() -> None:
    """Has stdout escape what it cannot encode. Redirected on Windows, it is not UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def text(content: object, style: str = "") -> Text:
    """One line, safe to put in a table or to print."""
    return Text(printable(str(content)), style)


def print_error(message: str) -> None:
    first, *rest = message.split("\n")
    terminal = console(stderr=True)
    terminal.print(Text("error: ", "bold red") + text(first), soft_wrap=True)
    for line in rest:
        terminal.print(text(f"  {line}"), soft_wrap=True)


def exit_status(error: ReplayError) -> int:
    """2 for bad usage or a bad file; 1 for a run that failed."""
    return 2 if isinstance(error, SpecError) else 1
