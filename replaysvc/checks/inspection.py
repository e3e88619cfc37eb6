"""What a checkpoint holds, as plain data and as text."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from replaysvc.checkpoints.reading import DATA_FILES
from replaysvc.config.memory import format_bytes
from replaysvc.datasets.offline.saved import SavedReplay, SavedTable
from replaysvc.datasets.offline.statistics import Summary
from replaysvc.errors import SpecError
from replaysvc.server.logs import printable, timestamp
from replaysvc.specs import nests

JSON_VERSION = 1
_BINS = 10
_BAR_WIDTH = 30


def inspect(saved: SavedReplay) -> dict[str, Any]:
    """Decodes every item. The result is valid JSON: it holds no NaN."""
    return {
        "version": JSON_VERSION,
        "path": str(saved.path),
        "taken_at": timestamp(saved.taken_at),
        "bytes_on_disk": sum((saved.path / name).stat().st_size for name in DATA_FILES),
        "tables": {name: _table(saved, table) for name, table in saved.tables.items()},
    }


def _table(saved: SavedReplay, table: SavedTable) -> dict[str, Any]:
    contents = saved.contents(table.name)
    document = {
        "items": table.size,
        "unit": "steps" if table.declaration and table.declaration.steps else "items",
        "max_size": table.max_size,
        "inserts": table.inserts,
        "samples": table.samples,
        "bytes": contents.stored_bytes,
        "episodes": contents.episodes,
        "priorities": _histogram(contents.priorities),
        "fields": {},
        "problem": None,
    }
    if table.spec is not None:
        try:
            document["fields"] = dict(_fields(table.spec, saved.statistics(table.name)))
        except SpecError as error:  # Reverb stores items that do not fit their signature
            document["problem"] = str(error)
    return document


def _fields(spec: nests.Nest, statistics: nests.Nest) -> Iterator[tuple[str, dict[str, Any]]]:
    pairs = zip(nests.labelled_leaves(spec), nests.labelled_leaves(statistics), strict=True)
    for (label, leaf), (_, field) in pairs:
        summary = field.summary() if field else Summary(None, None, None, None, 0, 0)
        numbers = {
            k: x if x is None or math.isfinite(x) else None for k, x in summary._asdict().items()
        }
        yield label or "the item", {"type": str(leaf), **numbers}


def _histogram(priorities: np.ndarray[Any, Any]) -> dict[str, Any]:
    """Equal bins, or equal ratios where positive priorities span more than two powers of ten."""
    finite = priorities[np.isfinite(priorities)]
    edges, counts = np.empty(0), np.empty(0, int)
    if len(finite):
        low, high = finite.min(), finite.max()
        shares = np.linspace(0, 1, _BINS + 1)[1:-1]
        if 0 < low < high / 100:
            inner = np.exp(np.log(low) * (1 - shares) + np.log(high) * shares)
        else:
            inner = low * (1 - shares) + high * shares
        edges = np.array([low, *np.unique(inner[(low < inner) & (inner < high)]), high])
        counts = np.histogram(finite, edges)[0]
    others = len(priorities) - len(finite)
    return {"edges": edges.tolist(), "counts": counts.tolist(), "not_finite": others}


def as_text(document: dict[str, Any]) -> str:
    size = format_bytes(document["bytes_on_disk"])
    lines = [f"{document['path']}: verified, taken at {document['taken_at']}, {size} on disk"]
    for name, table in document["tables"].items():
        lines += [
            "",
            f"table {name!r}: {table['items']:,} of {table['max_size']:,} {table['unit']}, "
            f"{format_bytes(table['bytes'])}, {table['episodes']:,} episodes",
        ]
        if table["items"]:
            lines += _field_lines(table)
        if table["items"] and table["unit"] == "items":
            lines += ["", *_histogram_lines(table["priorities"])]
    return "\n".join(map(printable, lines))


def _field_lines(table: dict[str, Any]) -> list[str]:
    if table["problem"]:
        return [f"  error: {table['problem']}"]
    rows = [["field", "type", "minimum", "maximum", "mean", "deviation", "NaN", "infinite"]]
    for label, field in table["fields"].items():
        rows.append([label, field["type"], *(_number(field[key]) for key in Summary._fields)])
    return _aligned(rows, left=2)


def _histogram_lines(histogram: dict[str, Any]) -> list[str]:
    counts = [*histogram["counts"]]
    labels = [
        _number(low) if low == high else f"{_number(low)} to {_number(high)}"
        for low, high in itertools.pairwise(histogram["edges"])
    ]
    if histogram["not_finite"]:
        labels, counts = [*labels, "not finite"], [*counts, histogram["not_finite"]]
    rows = [["priority", "items"], *([x, _number(n)] for x, n in zip(labels, counts, strict=True))]
    bars = ["", *("#" * math.ceil(_BAR_WIDTH * count / max(counts)) for count in counts)]
    return [f"{x}  {bar}".rstrip() for x, bar in zip(_aligned(rows, left=1), bars, strict=True)]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The first `left` columns are text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"  {{:{'<' if i < left else '>'}{width}}}" for i, width in enumerate(widths)]
    return ["".join(formats).format(*row) for row in rows]
