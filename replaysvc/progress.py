"""A progress bar on the standard error stream."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from rich.console import Console

# Called now and then with what is being read, and the part of it that is done, from 0 to 1.
Progress: TypeAlias = Callable[[str, float], None]

# Where there is no bar, long work logs how far it has come this often.
PROGRESS_SECONDS = 3.0


@contextlib.contextmanager
def progress_bar(console: Console | None = None) -> Iterator[Progress]:
    """Yields a function of a label and the part done. The bar shows only on a terminal."""
    import rich.console
    import rich.progress as bars

    console = console or rich.console.Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
    )
    bar = bars.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    task = bar.add_task("", total=1)

    def show(label: str, done: float) -> None:
        if console.is_terminal:
            bar.update(task, description=label, completed=done)
            bar.start()

    try:
        yield show
    finally:
        if console.is_terminal:
            bar.stop()
