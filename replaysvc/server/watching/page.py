"""The live page: its files, and the data that its script fetches. It holds no item's values."""

from __future__ import annotations

import importlib.resources
import itertools
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from replaysvc.server.watching import summary
from replaysvc.server.watching.diagnosis import STOPPED_SECONDS, Snapshot, diagnose
from replaysvc.server.watching.history import Point
from replaysvc.server.watching.state import ServerState
from replaysvc.wire.actors import count_states

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    "/uplot.css": ("uplot/uPlot.min.css", "text/css"),
    "/uplot.js": ("uplot/uPlot.iife.min.js", "text/javascript"),
}
_LISTED = 200  # actors, and as many learners
# A rate is taken over at least this long, since items and episodes come in bursts.
_SMOOTH_SECONDS = 4.5


def static_file(path: str) -> tuple[str, bytes] | None:
    """The content type and bytes of the file at this URL path, or None if there is none."""
    if path not in _FILES:
        return None
    name, kind = _FILES[path]
    file = importlib.resources.files(__package__) / f"static/{name}"
    return f"{kind}; charset=utf-8", file.read_bytes()


def render(state: ServerState, whole_run: bool) -> bytes:
    seen, history = _snapshot(state), state.history
    tables = [
        {
            "name": name,
            "unit": "steps" if table.has_steps else "items",
            **summary.of_table(table, seen.status),
            **seen.flows[name]._asdict(),
        }
        for name, table in sorted(seen.tables.items())
    ]
    points = list(history.recent.copy())
    if whole_run and len(points) == history.recent.maxlen:
        points = history.whole.copy()
    document = {
        "now": seen.now,
        "is_serving": not seen.unavailable,
        "findings": [finding._asdict() for finding in diagnose(seen)],
        "server": summary.of_server(seen.status),
        "tables": tables,
        "steps_per_second": sum(actor.steps_per_second for actor in seen.actors),
        "actors": [summary.of_member(actor) for actor in seen.actors[:_LISTED]],
        "learners": [summary.of_member(learner) for learner in seen.learners[:_LISTED]],
        "states": {"actors": count_states(seen.actors), "learners": count_states(seen.learners)},
        "history": _series(points),
    }
    return json.dumps(document).encode()


def _snapshot(state: ServerState) -> Snapshot:
    flows, unavailable = state.history.flows, state.unavailable
    if not unavailable and state.history.age_seconds > STOPPED_SECONDS:
        unavailable = "saving a checkpoint" if state.engine_is_saving else "the engine is slow"
    return Snapshot(
        now=time.time(),
        status=state.read(),
        tables={name: table for name, table in state.tables.items() if name in flows},
        flows=flows,
        actors=state.actors(),
        learners=state.learners(),
        unavailable=unavailable,
        refusing_clients=state.refusing_clients,
        has_unlisted=state.adders.is_full or state.readers.is_full,
    )


def _series(points: Sequence[Point]) -> dict[str, Any]:
    spans, first = [], 0
    for point in points[1:]:
        while point.at - points[first + 1].at >= _SMOOTH_SECONDS:
            first += 1
        spans.append((points[first], point))

    def rates(count: Callable[[Point], float]) -> list[float]:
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
        "steps": rates(lambda point: point.steps),
        "returns": list(itertools.starmap(mean_return, spans)),
        "memory": [point.memory_bytes for _, point in spans],
    }
