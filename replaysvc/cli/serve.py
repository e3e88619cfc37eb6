"""replaysvc serve"""

from __future__ import annotations

import enum
from typing import Annotated, Any

import typer

from replaysvc.cli import ending_on_ctrl_c, output
from replaysvc.config import loading
from replaysvc.errors import ReplayError
from replaysvc.server import events
from replaysvc.server.install import runtime
from replaysvc.server.settings import Settings


class Listen(enum.Enum):
    LOOPBACK = "loopback"
    ALL = "all"


class LogFormat(enum.Enum):
    PLAIN = "plain"
    JSON = "json"


def _flag(name: str, meaning: str, metavar: str | None = None) -> Any:
    variable = f"REPLAYSVC_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=meaning, metavar=metavar)


def command(
    file: Annotated[
        str, typer.Argument(metavar="FILE", envvar="REPLAYSVC_CONFIG", help="The replay.yaml.")
    ],
    port: Annotated[int, _flag("port", "For clients. 0 is any free port.", "PORT")] = Settings.port,
    admin_port: Annotated[
        int, _flag("admin-port", "For /healthz, /readyz and /metrics. 0 is any free port.", "PORT")
    ] = Settings.admin_port,
    listen: Annotated[
        Listen, _flag("listen", "Who can reach both ports: this machine, or anyone.")
    ] = Listen.LOOPBACK,
    data_dir: Annotated[
        str | None, _flag("data-dir", "Keep the data here. Without it nothing is kept.", "DIR")
    ] = None,
    checkpoint_every: Annotated[
        float, _flag("checkpoint-every", "The pause between saves. 0 is no timer.", "SECONDS")
    ] = Settings.checkpoint_every,
    keep_checkpoints: Annotated[
        int, _flag("keep-checkpoints", "How many generations to keep.", "N")
    ] = Settings.keep_checkpoints,
    journal: Annotated[
        bool | None,
        typer.Option(
            "--journal/--no-journal",
            envvar="REPLAYSVC_JOURNAL",
            help="Sync each write, so that no crash loses it. On by default with --data-dir.",
        ),
    ] = Settings.journal,
    journal_limit: Annotated[
        float, _flag("journal-limit", "Save once the journal has grown by this much.", "MIB")
    ] = Settings.journal_limit,
    seed_from: Annotated[
        str | None,
        _flag("seed-from", "A checkpoint, ours or Reverb's, to load if there is no other.", "DIR"),
    ] = None,
    allow_discard: Annotated[
        list[str] | None,
        _flag("allow-discard", "Drop this table's items if they no longer fit. Repeats.", "TABLE"),
    ] = None,
    hang_timeout: Annotated[
        float, _flag("hang-timeout", "Restart an engine that is silent for this long.", "SECONDS")
    ] = Settings.hang_timeout,
    log_format: Annotated[LogFormat, _flag("log-format", "Of the log, on stderr.")] = (
        LogFormat.PLAIN
    ),
) -> None:
    """Run a server for the tables that FILE declares."""
    events.write_to_stderr(as_json=log_format is LogFormat.JSON)
    try:
        settings = Settings(
            port=port,
            admin_port=admin_port,
            listen=listen.value,
            data_dir=data_dir,
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
            journal=journal,
            journal_limit=journal_limit,
            seed_from=seed_from,
            allow_discard=tuple(allow_discard or ()),
            hang_timeout=hang_timeout,
        )
        config = loading.load(file)
        runtime.find_or_install(events.installing)  # now, while Ctrl-C can still interrupt it
        with ending_on_ctrl_c():
            from replaysvc.server import supervisor
        supervisor.run(config, settings, supervisor.Stop())
    except ReplayError as error:
        if log_format is LogFormat.PLAIN:
            raise
        events.failure(error)
        raise typer.Exit(output.exit_status(error)) from None
