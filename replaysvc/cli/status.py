"""replaysvc status"""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table

from replaysvc.cli import options, output
from replaysvc.config.memory import format_bytes
from replaysvc.errors import ReplayTimeout
from replaysvc.server.events import timestamp
from replaysvc.server.watching import summary
from replaysvc.wire.actors import (
    ActorInfo,
    LearnerInfo,
    Member,
    actors_of,
    by_concern,
    count_states,
    learners_of,
)
from replaysvc.wire.control.questions import NotKept, ask
from replaysvc.wire.rpc.connection import call_with_retries
from replaysvc.wire.rpc.retry import REFRESH_SECONDS, Wait
from replaysvc.wire.rpc.server_info import ServerInfo
from replaysvc.wire.rpc.shards import Shards

_JSON_VERSION = 1
_MOST_LISTED = 20
_STATE_STYLES = {"silent": "red", "waiting": "yellow", "idle": "yellow"}


def command(
    address: options.Address,
    watch: Annotated[bool, typer.Option("--watch", help="Update every second.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    timeout: options.Timeout = options.ANSWER_SECONDS,
    ca: options.Ca = None,
    cert: options.Cert = None,
    key: options.Key = None,
) -> None:
    """Show a server's tables, actors, learners and checkpoints. Works on stock Reverb too."""
    if re.match(r"[^:]+:\d+\s*,", address):
        raise typer.BadParameter("status shows one server: run it for each shard")
    shards = Shards([address], timeout, options.tls(ca, cert, key))
    terminal = output.console()
    reports = _watch(shards, timeout) if watch else [_fetch_report(shards, timeout)[1]]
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


def _fetch_report(shards: Shards, timeout: float) -> tuple[ServerInfo, dict[str, Any]]:
    """The server's info, and a report of it as plain data."""
    (connection,) = shards.connections
    wait = Wait(f"no status from {connection.address}", timeout)
    view = call_with_retries(
        lambda: connection.fetch_info(wait.attempt_seconds, fresh_status=True), wait
    )
    report = {
        "version": _JSON_VERSION,
        "address": view.address,
        "server": view.status and summary.of_server(view.status),
        "tables": {name: summary.of_table(each, view.status) for name, each in view.tables.items()},
        "actors": None,
        "learners": None,
    }
    try:
        (answer,) = ask(shards)
        actors, learners = actors_of(answer.adders), learners_of(answer.readers)
        report["actors"] = {name: summary.of_member(x) for name, x in actors.items()}
        report["learners"] = {name: summary.of_member(x) for name, x in learners.items()}
    except NotKept:
        pass
    except ReplayTimeout as error:  # the engine may serve while its supervisor is stuck
        report["actors_error"] = str(error)
    return view, report


def _watch(shards: Shards, timeout: float) -> Iterator[dict[str, Any]]:
    """Yields reports with rates. Once a server has answered, its outages do not end the watch."""
    earlier, earlier_at = None, 0.0
    while True:
        try:
            view, report = _fetch_report(shards, timeout)
        except ReplayTimeout as error:
            if earlier is None:
                raise
            yield {"version": _JSON_VERSION, "address": shards.name, "error": str(error)}
            continue
        now = view.status_asked_at
        if earlier and earlier.identity == view.identity:
            for name, table in report["tables"].items():
                for count in ("inserts", "samples"):
                    before = getattr(earlier.tables[name], count)
                    more = max(0, table[count] - before)
                    table[f"{count}_per_second"] = more / (now - earlier_at)
        yield report
        earlier, earlier_at = view, now
        time.sleep(REFRESH_SECONDS)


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
    return Group(*lines, "", grid, *_member_parts(report))


def _member_parts(report: dict[str, Any]) -> Iterator[RenderableType]:
    if "actors_error" in report:
        yield from ("", output.text(f"actors and learners: {report['actors_error']}", "red"))
    if actors := report["actors"]:
        yield from _listing("actor", [ActorInfo(**x) for x in actors.values()], _actor_cells)
    if learners := report["learners"]:
        members = [LearnerInfo(**x) for x in learners.values()]
        yield from _listing("learner", members, _learner_cells)


def _actor_cells(actor: ActorInfo) -> dict[str, str]:
    return {
        "steps": f"{actor.steps:,}",
        "steps/s": summary.rate(actor.steps_per_second),
        "episodes": f"{actor.episodes:,}",
        "return": "-" if actor.mean_return is None else f"{actor.mean_return:,.5g}",
        "length": "-" if actor.mean_length is None else f"{actor.mean_length:,.5g}",
        "version": str(actor.policy_version),
    }


def _learner_cells(learner: LearnerInfo) -> dict[str, str]:
    return {
        "tables": ", ".join(learner.tables),
        "samples": f"{learner.samples:,}",
        "samples/s": summary.rate(learner.samples_per_second),
        "waiting": f"{learner.waiting_share:.0%}",
        "behind": "-" if learner.steps_behind is None else f"{learner.steps_behind:,}",
    }


def _listing(
    role: str, members: list[Member], cells_of: Callable[[Member], dict[str, str]]
) -> Iterator[RenderableType]:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    grid.add_column(role, overflow="fold")
    grid.add_column("state")
    for heading in (*cells_of(members[0]), "last seen"):
        grid.add_column(heading, justify="right", no_wrap=heading != "tables", overflow="fold")
    for member in by_concern(members)[:_MOST_LISTED]:
        grid.add_row(
            output.text(member.name),
            output.text(member.state, _STATE_STYLES.get(member.state, "")),
            *map(output.text, cells_of(member).values()),
            f"{summary.duration(time.time() - member.last_seen)} ago",
        )
    counts = ", ".join(f"{n:,} {state}" for state, n in count_states(members).items())
    yield from ("", f"{role}s: {counts}", grid)
    if len(members) > _MOST_LISTED:
        yield f"and {len(members) - _MOST_LISTED:,} more, which --json lists"


def _limiter_state(table: dict[str, Any]) -> str:
    states = []
    for side, seconds in table["blocked"].items():
        state = f"blocks {side}"
        if side == "samples" and table["size"] < table["min_size"]:
            state += f" until size {table['min_size']:,}"
        states.append(state if seconds is None else f"{state} ({summary.duration(seconds)})")
    return "; ".join(states) or "open"


def _server_lines(address: str, server: dict[str, Any] | None) -> Iterator[tuple[str, str]]:
    """Yields the lines above the list of tables, each with its style."""
    if server is None:
        yield f"{address}: a stock Reverb server", "bold"
        return
    yield (
        f"{address}: up {summary.duration(server['uptime_seconds'])}, {server['start']} start",
        "bold",
    )
    used, limit = (format_bytes(server[key]) for key in ("memory_bytes", "memory_limit_bytes"))
    yield f"memory: {used} of {limit}", ""
    yield f"restarts: {server['crashes']} after a crash, {server['repairs']} for a repair", ""
    if (loss := server["last_loss"]) and "unjournaled_items" in loss:
        at, others = timestamp(loss["until"]), loss["unjournaled_items"]
        but = f", but up to {others:,} items were not in it" if others else ""
        yield f"last crash: recovered from the journal at {at}{but}", "yellow" if others else ""
    elif loss:
        after = f"after {timestamp(loss['after'])} and " if loss["after"] else ""
        yield f"last loss: what came {after}before {timestamp(loss['until'])}", "yellow"
    for name, weights in server["weights"].items():
        state = "none published yet"
        if weights["version"]:
            size, age = format_bytes(weights["bytes"]), summary.duration(weights["age_seconds"])
            state = f"version {weights['version']:,}, {size}, {age} old"
        yield f"weights {name!r}: {state}", ""
    if journal := server["journal"]:
        size, lag = format_bytes(journal["bytes"]), journal["lag_seconds"]
        yield f"journal: {size}, {lag:.1f} s behind, {journal['syncs']:,} syncs", ""
        if journal["error"]:
            yield f"the journal cannot be written: {journal['error']}", "red"
    if server["log_error"]:
        yield f"the log of steps cannot be written: {server['log_error']}", "red"
    saves = server["checkpoints"]
    if saves is None:
        yield "checkpoints: none, nothing is kept", ""
        return
    parts = [f"{saves['saved']} saved", f"{saves['failures']} failed"]
    if saves["age_seconds"] is not None:
        parts.append(f"newest {summary.duration(saves['age_seconds'])} old")
        parts.append(format_bytes(saves["bytes"]))
    if saves["duration_seconds"] is not None:
        parts.append(f"took {saves['duration_seconds']:.1f} s")
    if saves["in_progress"]:
        parts.append("saving now")
    yield f"checkpoints: {', '.join(parts)}", ""
    if saves["error"]:
        yield f"the last save failed: {saves['error']}", "red"
