"""A progress bar for reading a checkpoint or a dataset."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from replaysvc.cli import output
from replaysvc.progress import PROGRESS_SECONDS, progress_bar


@contextlib.contextmanager
def reading_progress() -> Iterator[Callable[[Path | str, float], None]]:
    """Yields a function of what is being read and the part done. It draws a bar, or else logs.

    Meanwhile, warnings are printed above the bar.
    """
    console, last_logged = output.console(stderr=True), time.monotonic()

    def show(subject: Path | str, done: float) -> None:
        nonlocal last_logged
        label = output.text(f"reading {subject.name if isinstance(subject, Path) else subject}")
        show_bar(label.plain, done)
        if not console.is_terminal and time.monotonic() - last_logged > PROGRESS_SECONDS:
            last_logged = time.monotonic()
            console.print(f"{label.plain}: {done:.0%}", soft_wrap=True)

    class Warnings(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            console.print(output.text(f"warning: {record.getMessage()}"), soft_wrap=True)

    log, handler = logging.getLogger("replaysvc"), Warnings(logging.WARNING)
    log.addHandler(handler)
    log.propagate, propagated = False, log.propagate  # TFDS gives the root logger a handler
    try:
        with progress_bar(console) as show_bar:
            yield show
    finally:
        log.removeHandler(handler)
        log.propagate = propagated
