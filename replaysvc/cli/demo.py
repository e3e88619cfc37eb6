"""replaysvc demo"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from replaysvc.cli import output
from replaysvc.server.install import runtime

if TYPE_CHECKING:
    from replaysvc.demo.training import Report

_WIDTH = 40
_LEVELS = "▁▂▃▄▅▆▇█"


def command(
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How long to train.")] = 4000,
) -> None:
    """Watch a learner master a small game, fed by actors through a replay server."""
    runtime.find_or_install()
    from replaysvc.demo import training

    console = output.console()
    console.print("replaysvc demo: learning to catch a falling ball", style="bold")
    console.print(f"{training.ACTORS} actor processes -> replay server -> learner\n")
    is_live = console.is_interactive and console.encoding.startswith("utf")
    live = Live(Spinner("dots", "Starting the server and the actors"), console=console)
    reports: list[Report] = []

    def show(report: Report) -> None:
        reports.append(report)
        if is_live:
            live.update(_dashboard(reports, steps))
        elif len(reports) == 1 or _tenth(report, steps) > _tenth(reports[-2], steps):
            console.print(
                f"step {report.steps:>5}  catches {report.caught:>4.0%}  "
                f"{report.items:>7,} transitions in replay"
            )

    try:
        if is_live:
            live.start(refresh=True)
        training.train(steps, show)
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    finally:
        live.stop()
    first, last = reports[0], reports[-1]
    console.print(
        f"\nIn {last.seconds:.0f} s the agent went from catching {first.caught:.0%} of the balls "
        f"to {last.caught:.0%}.\nThe actors added {last.items:,} transitions, and the learner "
        f"sampled {last.steps * training.BATCH_SIZE:,}.\n"
        "For an environment of your own: replaysvc init --env NAME"
    )


def _tenth(report: Report, steps: int) -> int:
    """Which tenth of the run the report is from. Without a terminal, each gets one line."""
    return report.steps * 10 // steps


def _dashboard(reports: list[Report], steps: int) -> RenderableType:
    latest = reports[-1]
    columns = {min(report.steps * _WIDTH // steps, _WIDTH - 1): report for report in reports}
    curve = "".join(_LEVELS[round(r.caught * (len(_LEVELS) - 1))] for r in columns.values())
    grid = Table.grid(padding=(0, 2))
    bar = ProgressBar(total=steps, completed=latest.steps, width=_WIDTH)
    grid.add_row("Training", bar, f"{latest.steps:,} of {steps:,} steps")
    grid.add_row("Catches", Text(curve, "green"), Text(f"{latest.caught:.0%}", "bold"))
    grid.add_row("Replay", f"{latest.items:,} transitions", f"{latest.seconds:.0f} s")
    return grid
