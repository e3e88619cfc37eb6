"""What a checkpoint or a live server holds, as plain data and as text."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from replaysvc.batches.statistics import FieldSurvey, Summary, hides_padding
from replaysvc.config.items import ACTOR
from replaysvc.config.memory import format_bytes
from replaysvc.datasets.offline.saved import SavedReplay, SavedTable, statistics_of
from replaysvc.datasets.peek import NoCopies, RecentItems
from replaysvc.errors import SpecError
from replaysvc.server.events import printable, timestamp
from replaysvc.server.watching.peek_cache import MAX_ITEMS
from replaysvc.server.watching.summary import duration
from replaysvc.specs import nests
from replaysvc.specs.messages import counted
from replaysvc.wire.actors import fetch_actors
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo

JSON_VERSION = 1
_BINS = 10
_BAR_WIDTH = 30
_MOST_STEPS = 32_768


def inspect(saved: SavedReplay) -> dict[str, Any]:
    """Decodes every item. The result is valid JSON: it holds no NaN."""
    return {
        "version": JSON_VERSION,
        "path": str(saved.path),
        "taken_at": timestamp(saved.taken_at),
        "bytes_on_disk": saved.bytes_on_disk,
        "journal": {"entries": saved.journal_entries, "losses": list(saved.journal_losses)},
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
        "counts_padding": hides_padding(table.declaration),
        "problem": None,
    }
    if table.spec is not None:
        try:
            document["fields"] = dict(_fields(table.spec, statistics_of(saved, table.name)))
        except SpecError as error:  # Reverb stores items that do not fit their signature
            document["problem"] = str(error)
    return document


def inspect_server(shards: Shards) -> dict[str, Any]:
    """Statistics like those of `inspect`, from the servers' copies of recent items."""
    names = {actor.id: name for name, actor in fetch_actors(shards).items()}
    tables = {name: _live_table(shards, x, names) for name, x in shards.combined_tables().items()}
    return {"version": JSON_VERSION, "address": shards.name, "tables": tables}


def _live_table(shards: Shards, table: TableInfo, names: Mapping[int, str]) -> dict[str, Any]:
    document: dict[str, Any] = {
        "items": table.size,
        "unit": "steps" if table.has_steps else "items",
        "max_size": table.max_size,
        "inserts": table.inserts,
        "samples": table.samples,
        "examined": 0,
        "age_seconds": None,
        "fields": {},
        "counts_padding": hides_padding(table.declaration),
        "nans_by_actor": None,
        "note": None,
        "problem": None,
    }
    if table.spec is None:
        return {**document, "note": "it has no signature, so its items cannot be decoded"}
    survey = FieldSurvey(table.spec, table.declaration)
    nans = _NansByActor() if table.declaration and table.declaration.origin else None
    try:
        recent = RecentItems(shards, table.name, _MOST_STEPS if table.has_steps else MAX_ITEMS)
        for batch in recent.batches():
            survey.add(batch)
            document["examined"] += len(nests.leaves(batch)[0])
            if nans:
                nans.add(batch)
    except NoCopies as error:
        return {**document, "note": str(error)}
    except SpecError as error:
        return {**document, "problem": str(error)}
    return {
        **document,
        "age_seconds": recent.age_seconds,
        "fields": dict(_fields(table.spec, survey.result())),
        "nans_by_actor": nans and nans.result(names),
    }


class _NansByActor:
    def __init__(self) -> None:
        self._examined = collections.Counter[int]()
        self._spoilt = collections.Counter[int]()
        self._fields: dict[int, dict[str, None]] = collections.defaultdict(dict)

    def add(self, batch: nests.Nest) -> None:
        extras = batch["extras"] if isinstance(batch, Mapping) else batch.extras
        actors = extras[ACTOR].reshape(len(extras[ACTOR]), -1).max(axis=1)  # padding is 0
        is_spoilt = np.zeros(len(actors), bool)
        for label, values in nests.labelled_leaves(batch):
            has_nan = (values != values).any(axis=tuple(range(1, values.ndim)))
            is_spoilt |= has_nan
            for actor in set(actors[has_nan].tolist()):
                self._fields[actor][label] = None
        self._examined.update(actors.tolist())
        self._spoilt.update(actors[is_spoilt].tolist())

    def result(self, names: Mapping[int, str]) -> list[dict[str, Any]]:
        """Each actor that sent a NaN, the worst first. One that is no longer listed has no name."""
        return [
            {
                "actor": names.get(actor),
                "id": actor,
                "with_nan": count,
                "examined": self._examined[actor],
                "fields": list(self._fields[actor]),
            }
            for actor, count in self._spoilt.most_common()
        ]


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
    if entries := document["journal"]["entries"]:
        lines.append(f"with {entries:,} later entries of the journal")
    lines += [f"error: {loss}" for loss in document["journal"]["losses"]]
    for name, table in document["tables"].items():
        lines += [
            "",
            f"table {name!r}: {table['items']:,} of {table['max_size']:,} {table['unit']}, "
            f"{format_bytes(table['bytes'])}, {counted(table['episodes'], 'episode')}",
        ]
        if table["items"]:
            lines += _field_lines(table)
        if table["items"] and table["unit"] == "items":
            lines += ["", *_histogram_lines(table["priorities"])]
    return "\n".join(map(printable, lines))


def server_as_text(document: dict[str, Any]) -> str:
    lines = [f"{document['address']}: statistics of copies of recent items"]
    for name, table in document["tables"].items():
        heading = f"table {name!r}: {table['items']:,} of {table['max_size']:,} {table['unit']}"
        if table["examined"]:
            age = duration(table["age_seconds"])
            heading += f"; {table['examined']:,} examined, the newest {age} old"
        lines += ["", heading]
        if table["note"]:
            lines.append(f"  {table['note']}")
        if table["examined"] or table["problem"]:
            lines += _field_lines(table)
        if table["nans_by_actor"]:
            lines += ["", *_nan_lines(table)]
    return "\n".join(map(printable, lines))


def _nan_lines(table: dict[str, Any]) -> list[str]:
    rows = [["NaN from", "in", f"{table['unit']} with NaN", "examined"]]
    for each in table["nans_by_actor"]:
        name, fields = each["actor"] or f"id {each['id']}", ", ".join(each["fields"])
        rows.append([name, fields, _number(each["with_nan"]), _number(each["examined"])])
    return _aligned(rows, left=2)


def _field_lines(table: dict[str, Any]) -> list[str]:
    if table["problem"]:
        return [f"  error: {table['problem']}"]
    rows = [["field", "type", "minimum", "maximum", "mean", "deviation", "NaN", "infinite"]]
    for label, field in table["fields"].items():
        rows.append([label, field["type"], *(_number(field[key]) for key in Summary._fields)])
    caveat = "  these figures include padding, since the table has no `mask: true`"
    return _aligned(rows, left=2) + [caveat] * table["counts_padding"]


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
    """Lines of a text table. The first `left` columns align left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"  {{:{'<' if i < left else '>'}{width}}}" for i, width in enumerate(widths)]
    return ["".join(formats).format(*row) for row in rows]
