"""A progress bar for reading a checkpoint."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from replaysvc.cli import output

_LOG_SECONDS = 5.0


@contextlib.contextmanager
def reading_progress() -> Iterator[Callable[[Path | str, float], None]]:
    """Takes what is being read and the part done. With no terminal, logs now and then."""
    from rich import progress as bars

    console = output.console(stderr=True)
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, last_logged = bar.add_task("", total=1), time.monotonic()

    def show(subject: Path | str, done: float) -> None:
        nonlocal last_logged
        label = output.text(f"reading {subject.name if isinstance(subject, Path) else subject}")
        if console.is_terminal:
            bar.update(task, description=label.plain, completed=done)
            bar.start()
        elif time.monotonic() - last_logged > _LOG_SECONDS:
            last_logged = time.monotonic()
            console.print(f"{label.plain}: {done:.0%}", soft_wrap=True)

    try:
        yield show
    finally:
        if console.is_terminal:
            bar.stop()
