"""The live page: its files, and the data that its script fetches. It holds no item's values."""

from __future__ import annotations

import importlib.resources
import itertools
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from replaysvc.server.watching import summary
from replaysvc.server.watching.diagnosis import diagnose
from replaysvc.server.watching.history import Point
from replaysvc.server.watching.state import ServerState
from replaysvc.wire.actors import REPORT_SECONDS, by_concern, count_states

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    "/uplot.css": ("uplot/uPlot.min.css", "text/css"),
    "/uplot.js": ("uplot/uPlot.iife.min.js", "text/javascript"),
}
_LISTED_ACTORS = 200
# A rate is taken over at least this long, since items and reports come in bursts.
_SMOOTH_SECONDS = 2 * REPORT_SECONDS - 0.5


def static_file(path: str) -> tuple[str, bytes] | None:
    """Its type and content."""
    if path not in _FILES:
        return None
    name, kind = _FILES[path]
    file = importlib.resources.files(__package__) / f"static/{name}"
    return f"{kind}; charset=utf-8", file.read_bytes()


def render(state: ServerState, whole_run: bool) -> bytes:
    status, history = state.read(), state.history
    actors, flows = by_concern(state.roster.actors().values()), history.flows
    tables = [
        {
            "name": name,
            "unit": "steps" if table.has_steps else "items",
            **summary.of_table(table, status),
            **flows[name]._asdict(),
        }
        for name, table in sorted(state.tables.items())
        if name in flows
    ]
    points = list(history.recent.copy())
    if whole_run and len(points) == history.recent.maxlen:
        points = history.whole.copy()
    document = {
        "now": time.time(),
        "findings": [finding._asdict() for finding in diagnose(state, status, actors)],
        "server": summary.of_server(status),
        "tables": tables,
        "actor_counts": count_states(actors),
        "steps_per_second": sum(actor.steps_per_second for actor in actors),
        "actors": [summary.of_actor(actor) for actor in actors[:_LISTED_ACTORS]],
        "history": _series(points),
    }
    return json.dumps(document).encode()


def _series(points: Sequence[Point]) -> dict[str, Any]:
    spans, first = [], 0
    for point in points[1:]:
        while point.at - points[first + 1].at >= _SMOOTH_SECONDS:
            first += 1
        spans.append((points[first], point))

    def rates(count: Callable[[Point], int]) -> list[float]:
        # A count falls when a table is cleared, or restored from a checkpoint.
        return [round(max(0, count(b) - count(a)) / (b.at - a.at), 2) for a, b in spans]

    def table(name: str) -> dict[str, Any]:
        return {
            "size": [point.tables[name].size for _, point in spans],
            "inserts": rates(lambda point: point.tables[name].inserts),
            "samples": rates(lambda point: point.tables[name].samples),
        }

    def mean_return(a: Point, b: Point) -> float | None:
        episodes = b.actors.episodes - a.actors.episodes
        return b.actors.returns / episodes - a.actors.returns / episodes if episodes else None

    to_unix = time.time() - time.monotonic()
    return {
        "time": [round(point.at + to_unix, 2) for _, point in spans],
        "tables": [table(name) for point in points[:1] for name in point.tables],
        "steps": rates(lambda point: point.actors.steps),
        "returns": list(itertools.starmap(mean_return, spans)),
        "memory": [point.memory_bytes for _, point in spans],
    }
