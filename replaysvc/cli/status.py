"""replaysvc status"""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table

from replaysvc.cli import options, output
from replaysvc.config.memory import format_bytes
from replaysvc.config.model import Prioritized
from replaysvc.errors import ReplayTimeout
from replaysvc.server.logs import timestamp
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.rpc.connection import Connection, ServerInfo, call_with_retries
from replaysvc.wire.rpc.retry import Wait
from replaysvc.wire.tables import TableInfo, in_steps

_JSON_VERSION = 1
_WATCH_SECONDS = 1.0


def command(
    address: options.Address,
    watch: Annotated[bool, typer.Option("--watch", help="Update every second.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    timeout: options.Timeout = options.ANSWER_SECONDS,
    ca: options.Ca = None,
    cert: options.Cert = None,
    key: options.Key = None,
) -> None:
    """Show a server's tables, checkpoints and memory. Works on stock Reverb servers too."""
    connection = Connection(address, options.tls(ca, cert, key))
    terminal = output.console()
    reports = _watch(connection, timeout) if watch else [_report(_look(connection, timeout))]
    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            for report in reports:
                print(json.dumps(report), flush=True)
        elif watch and terminal.is_terminal:
            with Live(console=terminal, auto_refresh=False) as live:
                for report in reports:
                    live.update(_render(report), refresh=True)
        else:
            if not terminal.is_terminal:
                terminal.width = 400  # a file or a pipe has no width to wrap at
            for report in reports:
                terminal.print(_render(report))


def _look(connection: Connection, timeout: float) -> ServerInfo:
    wait = Wait(f"no status from {connection.address}", timeout)
    return call_with_retries(
        lambda: connection.fetch_info(wait.attempt_seconds, fresh_status=True), wait
    )


def _watch(connection: Connection, timeout: float) -> Iterator[dict[str, Any]]:
    """Reports with rates. Once a server has answered, the watch outlasts its outages."""
    earlier, earlier_at = None, 0.0
    while True:
        try:
            view, now = _look(connection, timeout), time.monotonic()
        except ReplayTimeout as error:
            if earlier is None:
                raise
            yield {"version": _JSON_VERSION, "address": connection.address, "error": str(error)}
            continue
        report = _report(view)
        if earlier and earlier.identity == view.identity:
            for name, table in report["tables"].items():
                for count in ("inserts", "samples"):
                    gained = max(0, table[count] - getattr(earlier.tables[name], count))
                    table[f"{count}_per_second"] = gained / (now - earlier_at)
        yield report
        earlier, earlier_at = view, now
        time.sleep(_WATCH_SECONDS)


def _report(view: ServerInfo) -> dict[str, Any]:
    return {
        "version": _JSON_VERSION,
        "address": view.address,
        "server": view.status and _server_report(view.status),
        "tables": {name: _table_report(table, view.status) for name, table in view.tables.items()},
    }


def _server_report(status: Status) -> dict[str, Any]:
    saves, loss, now = status.checkpoints, status.last_loss, status.published_at
    checkpoints = {
        "path": saves.last_path or None,
        "age_seconds": now - saves.last_taken_at if saves.last_taken_at else None,
        "duration_seconds": saves.last_seconds if saves.saved else None,
        "bytes": saves.last_bytes,
        "in_progress": bool(saves.saving_since),
        "saved": saves.saved,
        "failures": saves.failures,
        "error": saves.last_error or None,
    }
    return {
        "uptime_seconds": now - status.started_at,
        "start": Status.Start.Name(status.start).lower(),
        "restored_from": status.restored_from or None,
        "last_loss": {"after": loss.after or None, "until": loss.until} if loss.until else None,
        "crashes": status.crashes,
        "repairs": status.repairs,
        "memory_bytes": status.memory_bytes,
        "memory_limit_bytes": status.memory_limit_bytes,
        "checkpoints": checkpoints if status.HasField("checkpoints") else None,
    }


def _table_report(table: TableInfo, status: Status | None) -> dict[str, Any]:
    blocked: dict[str, float | None] = {}
    for side, allowed in (("inserts", table.inserts_allowed), ("samples", table.samples_allowed)):
        if not allowed:
            since = getattr(status, f"{side}_blocked_since").get(table.name) if status else None
            blocked[side] = max(0, status.published_at - since) if status and since else None
    sampler, table = table.sampler, in_steps(table)
    return {
        "size": table.size,
        "max_size": table.max_size,
        "min_size": table.limiter.min_size,
        "inserts": table.inserts,
        "samples": table.samples,
        "sampler": f"prioritized {sampler.prioritized:g}"
        if isinstance(sampler, Prioritized)
        else sampler,
        # What the limiter would not let through, and for how many seconds where that is known.
        "blocked": blocked,
    }


def _render(report: dict[str, Any]) -> RenderableType:
    if "error" in report:
        return output.text(report["error"], "red")
    has_rates = any("inserts_per_second" in table for table in report["tables"].values())
    grid = Table(box=None, pad_edge=False, header_style="bold")
    grid.add_column("table", overflow="fold")
    grid.add_column("sampler")
    for heading in ("size", "max size", "inserts", "samples", *("in/s", "out/s") * has_rates):
        grid.add_column(heading, justify="right", no_wrap=True)
    grid.add_column("limiter")
    counts = ("size", "max_size", "inserts", "samples")
    rates = ("inserts_per_second", "samples_per_second") * has_rates
    for name, table in report["tables"].items():
        numbers = (f"{table[key]:,.0f}" for key in (*counts, *rates))
        limiter = output.text(_limiter_state(table), "yellow" if table["blocked"] else "")
        grid.add_row(output.text(name), table["sampler"], *numbers, limiter)
    lines = (output.text(*line) for line in _server_lines(report["address"], report["server"]))
    return Group(*lines, "", grid)


def _limiter_state(table: dict[str, Any]) -> str:
    states = []
    for side, seconds in table["blocked"].items():
        state = f"blocks {side}"
        if side == "samples" and table["size"] < table["min_size"]:
            state += f" until size {table['min_size']:,}"
        states.append(state if seconds is None else f"{state} ({_duration(seconds)})")
    return "; ".join(states) or "open"


def _server_lines(address: str, server: dict[str, Any] | None) -> Iterator[tuple[str, str]]:
    """Each line with its style."""
    if server is None:
        yield f"{address}: a stock Reverb server", "bold"
        return
    yield f"{address}: up {_duration(server['uptime_seconds'])}, {server['start']} start", "bold"
    used, limit = (format_bytes(server[key]) for key in ("memory_bytes", "memory_limit_bytes"))
    yield f"memory: {used} of {limit}", ""
    yield f"restarts: {server['crashes']} after a crash, {server['repairs']} for a repair", ""
    if loss := server["last_loss"]:
        after = f"after {timestamp(loss['after'])} and " if loss["after"] else ""
        yield f"last loss: what came {after}before {timestamp(loss['until'])}", "yellow"
    saves = server["checkpoints"]
    if saves is None:
        yield "checkpoints: none, nothing is kept", ""
        return
    parts = [f"{saves['saved']} saved", f"{saves['failures']} failed"]
    if saves["age_seconds"] is not None:
        parts.append(f"newest {_duration(saves['age_seconds'])} old")
        parts.append(format_bytes(saves["bytes"]))
    if saves["duration_seconds"] is not None:
        parts.append(f"took {saves['duration_seconds']:.1f} s")
    if saves["in_progress"]:
        parts.append("saving now")
    yield f"checkpoints: {', '.join(parts)}", ""
    if saves["error"]:
        yield f"the last save failed: {saves['error']}", "red"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{math.floor(seconds / length)} {unit}"
    return f"{max(0, seconds):.0f} s"
