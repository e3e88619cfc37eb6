"""The store that holds a client's copy of a step table: a new one, or one from a save."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from replaysvc.buffer import saving
from replaysvc.buffer.buffer import read_settings, reading_errors
from replaysvc.buffer.log_applier import LogApplier
from replaysvc.buffer.store import Store
from replaysvc.config import documents, items, limits
from replaysvc.config.sampling import Prioritized
from replaysvc.errors import SpecError
from replaysvc.specs.differences import require_same
from replaysvc.steps.block import Layout
from replaysvc.wire.generated.steps_pb2 import Cursor
from replaysvc.wire.tables import TableInfo


class CopyOptions(NamedTuple):
    """As `Client.buffer` takes them."""

    max_size: int | None = None
    compress: bool | None = None
    path: Path | None = None
    part: tuple[int, int] | None = None
    resume: Path | None = None


def read_part(part: Any) -> tuple[int, int] | None:
    with contextlib.suppress(TypeError, ValueError):
        rank, world = map(operator.index, part)
        if 0 <= rank < world <= limits.MAX_INT32:
            return rank, world
    if part is not None:
        raise SpecError(f"part is {part!r}, expected (rank, world) with 0 <= rank < world")
    return None


class LocalStore:
    """Creates or resumes the `Store` of a step table's copy, and the `applier` that fills it.

    Attributes:
        options: The given options, completed by those of a resumed save.
        cursors: Where in each shard's log to begin.
    """

    def __init__(self, table: TableInfo, options: CopyOptions, shards: int, label: str) -> None:
        assert table.declaration
        self._table, self._layout = table, Layout(table.declaration.row)
        self.options, self.cursors = options, [Cursor() for _ in range(shards)]
        if options.resume:
            with reading_errors(options.resume):
                self._resume(options.resume, label)
        else:
            self._start(options.max_size, options.part or (0, 1))

    def document(self, cursors: Sequence[Cursor]) -> dict[str, Any]:
        """What `resume` needs besides the steps. The caller holds the store's lock."""
        return {
            "part": self.part,
            "cursors": [cursor.SerializeToString().hex() for cursor in cursors],
            "seen": list(self.applier.seen.items()),
        }

    def _start(self, max_size: int | None, part: Sequence[int]) -> None:
        self.part = part[0], part[1]
        sampler, options = self._table.sampler, self.options
        exponent = sampler.prioritized if isinstance(sampler, Prioritized) else None
        if max_size is None:
            share = math.ceil(self._table.max_size * len(self.cursors) / part[1])
            max_size = min(share, limits.MAX_INT32)
        self.store = Store(read_settings(max_size, exponent, options.compress, options.path))
        self.applier = LogApplier(self.store, self._layout, self.part)

    def _resume(self, folder: Path, label: str) -> None:
        head, pages = saving.read_head(folder)
        settings, saved = head.document["settings"], head.document.get("copy")
        if not saved:
            raise SpecError(f"{folder} holds a buffer that followed no table: use Buffer.load")
        fields = {**settings["environment"], "extras": settings["extras"]}
        nests = (documents.nest_from_document(fields[x], stacks=True) for x in items.Row._fields)
        require_same(
            self._layout.row, items.Row(*nests), f"{folder} holds other steps than {label}"
        )
        options = self.options
        for name, was in (("max_size", settings["max_size"]), ("part", tuple(saved["part"]))):
            if (now := getattr(options, name)) not in (None, was):
                raise SpecError(f"the copy in {folder} has {name}={was!r}, not {now!r}")
        self.options = options._replace(
            path=options.path or (folder if settings["path"] else None),
            compress=settings["compress"] if options.compress is None else options.compress,
        )
        self._start(settings["max_size"], saved["part"])
        ring = self.store.start(self._layout)
        saving.restore(ring, head, pages, saving.read_pages(folder, pages))
        self.applier.seen = dict(saved["seen"])
        # A shard that does not know the cursor resends everything, and `seen` drops the repeats.
        for cursor, text in zip(self.cursors, saved["cursors"], strict=False):
            cursor.ParseFromString(bytes.fromhex(text))
