"""A saved table's steps, put into a buffer's store in temporary files."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from replaysvc.buffer import listing
from replaysvc.buffer.replaying import Replayer
from replaysvc.buffer.store import Settings, Store
from replaysvc.columns import NestDecoder
from replaysvc.config import items
from replaysvc.config.items import Row
from replaysvc.config.model import Table
from replaysvc.specs import nests
from replaysvc.steps.block import Layout
from replaysvc.steps.log import Record


class Episode(NamedTuple):
    """As much of an episode as the table holds in one piece."""

    rows: Row  # columns of `steps + 1` rows. Only the observation of the last row counts
    steps: int
    has_start: bool
    has_end: bool


def on_disk(max_size: int) -> Settings:
    return Settings(max(1, max_size), compress=True, path=Path(tempfile.gettempdir()))


def replayed(
    table: Table, records: Iterable[Record], oldest: int, most_steps: int
) -> tuple[Store, int]:
    """Also returns the log's size in bytes."""
    store, size = Store(on_disk(most_steps)), 0

    def measured(record: Record) -> Record:
        nonlocal size
        size += len(record.payload)
        return record

    Replayer(store, Layout(items.row_of(table))).apply(map(measured, records), oldest)
    return store, size


def stored_episodes(store: Store, progress: Callable[[float], None]) -> Iterator[Episode]:
    """In the order in which they began. Only one of them is in memory."""
    if not (ring := store.ring):
        return
    row, listed = ring.layout.row, listing.episodes(ring)
    build, decode, columns = (
        nests.builder(row),
        NestDecoder(row, pad_lists=True),
        nests.leaves(ring.layout.columns),
    )
    for index, episode in enumerate(listed, 1):
        with store.lock:
            leaves = ring.read(columns, ring.find(episode.keys.view(np.int64)))
        yield Episode(
            decode(build(leaves)), episode.length, episode.has_start, episode.ending != "open"
        )
        progress(index / len(listed))
