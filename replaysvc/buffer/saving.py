"""A buffer in a folder, or in a pickle.

    buffer.rec      JSON: the settings, the types, the random state and the list of pages. Then an
                    .npz: the priorities, the episodes that have ended, and a writer's state
    steps-*.rec     a page: a stretch of the ring's steps, as one block

Each is a record file. A page is written under a new name, and `buffer.rec` is renamed into place
last, so a folder holds the old buffer or the new. A page that has not changed is not written again.
"""

from __future__ import annotations

import io
import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.buffer.episode_slots import CLOSED, ENDED
from replaysvc.buffer.ring import Ring
from replaysvc.errors import ReplayError
from replaysvc.steps import encoding, records
from replaysvc.steps.block import Block, last_steps, numbers_in, spans_of
from replaysvc.steps.disk import DamagedFile, sync
from replaysvc.trajectories.windows import Ints

FORMAT_VERSION = 1
HEAD = "buffer.rec"
_FORMAT = records.Format("buffer", FORMAT_VERSION)
_OUR_FILE = re.compile(r"(steps|next)-[0-9a-f]{16}\.rec")


class Page(NamedTuple):
    number: int
    first_id: int
    stop_id: int
    stamp: int  # changes whenever the page's content does
    file: str = ""
    size: int = 0


class Head(NamedTuple):
    """The part of a save that is not the steps themselves."""

    document: dict[str, Any]
    arrays: dict[str, NDArray[Any]]


def pages_of(ring: Ring | None) -> list[Page]:
    if ring is None or not ring.count:
        return []
    size = ring.page_steps
    numbers = range(ring.oldest // size, -(-ring.count // size))
    bounds = ((n, max(n * size, ring.oldest), min(n * size + size, ring.count)) for n in numbers)
    return [Page(*each, ring.stamps.get(each[0], ring.first_stamp)) for each in bounds]


def ring_state(ring: Ring) -> Head:
    """The ring's state that its pages do not hold: episode ends, deletions and priorities."""
    episodes, held = ring.episodes, min(ring.count, ring.capacity)
    is_used = np.ones(len(episodes.length), bool)
    is_used[[0, *episodes.free]] = False
    numbers = ring.step_keys(episodes.newest) >> 1
    arrays = {
        "ended": numbers[is_used & (episodes.state == ENDED)],
        "closed": numbers[is_used & (episodes.state == CLOSED)],
        "deleted": spans_of(ring.step_keys(np.flatnonzero(ring.episode[:held] == 0)) >> 1),
    }
    if ring.priorities is not None:
        arrays["priorities"] = ring.priorities[:held]
    return Head({"max_priority": ring.max_priority}, arrays)


def encoded_pages(ring: Ring, pages: Iterable[Page]) -> Iterator[bytes]:
    earlier = None
    for page in pages:
        earlier = _earlier_rows(ring) if earlier is None else earlier
        yield encoding.encode(_block_of(ring, ring.rows_from(page.first_id, page.stop_id), earlier))


def restore(ring: Ring, head: Head, pages: list[Page], encoded: Iterable[bytes]) -> None:
    """Fills a new ring so that each step is in the row that it had.

    A page that was kept from an earlier save may begin with steps that are evicted again here.
    """
    ring.count = pages[0].first_id if pages else 0
    for page, content in zip(pages, encoded, strict=True):
        block = encoding.decode([content], ring.layout)
        if ring.count + len(block.run) != page.stop_id:
            raise encoding.MalformedBlock(
                f"page {page.number} does not hold the steps that it should"
            )
        ring.append(block)
    ring.end_episodes(head.arrays["ended"], head.arrays["closed"])
    ring.delete(ring.slots(ring.find(numbers_in(head.arrays["deleted"]) << 1)))
    # Only full pages keep their stamps. A partial one may grow, so the next save rewrites it.
    ring.stamps = {
        x.number: x.stamp for x in pages if x.stop_id == (x.number + 1) * ring.page_steps
    }
    ring.max_priority = head.document["max_priority"]
    if ring.priorities is not None and "priorities" in head.arrays:
        ring.priorities[: len(head.arrays["priorities"])] = head.arrays["priorities"]


def save(folder: Path, ring: Ring | None, head: Head) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            before = read_head(folder)[1]
        except DamagedFile:
            before = []
        kept = {(x.number, x.stop_id, x.stamp): x for x in before if _is_intact(folder, x)}
        pages = [kept.get((x.number, x.stop_id, x.stamp), x) for x in pages_of(ring)]
        try:
            _write(folder, ring, head, pages)
        finally:
            _remove_unused(folder)
    except OSError as error:
        raise ReplayError(f"the buffer cannot be saved in {folder}: {error}") from None


def read_head(folder: Path) -> tuple[Head, list[Page]]:
    text, packed = records.read_file(folder / HEAD, _FORMAT, 2)
    document = json.loads(text)
    pages = [Page(*page) for page in document.pop("pages")]
    if not all(_OUR_FILE.fullmatch(page.file) for page in pages):
        raise DamagedFile(folder / HEAD, "names a file that is no page")
    return Head(document, dict(np.load(io.BytesIO(packed), allow_pickle=False))), pages


def read_pages(
    folder: Path, pages: list[Page], progress: Callable[[float], None] = lambda done: None
) -> Iterator[bytes]:
    for index, page in enumerate(pages):
        yield records.read_file(folder / page.file, _FORMAT, 1)[0]
        progress((index + 1) / len(pages))


def _write(folder: Path, ring: Ring | None, head: Head, pages: list[Page]) -> None:
    changed = [index for index, page in enumerate(pages) if not page.file]
    contents = encoded_pages(ring, [pages[i] for i in changed]) if ring is not None else []
    for index, content in zip(changed, contents, strict=True):
        name = f"steps-{secrets.token_hex(8)}.rec"
        size = records.write_file(folder / name, _FORMAT, [content])
        pages[index] = pages[index]._replace(file=name, size=size)
    np.savez(packed := io.BytesIO(), **head.arrays)
    text = json.dumps({**head.document, "pages": pages}).encode()
    draft = folder / f"next-{secrets.token_hex(8)}.rec"
    records.write_file(draft, _FORMAT, [text, packed.getvalue()])
    sync(folder)
    draft.replace(folder / HEAD)
    sync(folder)
    sync(folder.resolve().parent)


def _remove_unused(folder: Path) -> None:
    """Deletes our files that the head does not name, including those left by a failed save."""
    try:
        used = {page.file for page in read_head(folder)[1]}
    except DamagedFile:
        used = set()
    for path in folder.iterdir():
        if _OUR_FILE.fullmatch(path.name) and path.name not in used:
            path.unlink()


def _is_intact(folder: Path, page: Page) -> bool:
    return (folder / page.file).is_file() and (folder / page.file).stat().st_size == page.size


def _earlier_rows(ring: Ring) -> Ints:
    """For each step, the row of its environment's step before it, or else padding."""
    padding, held = ring.capacity, min(ring.count, ring.capacity)
    later = ring.link[:held].copy()
    later[later > padding] = ring.link[later[later > padding]]
    earlier = np.full(padding + 1, padding, later.dtype)
    earlier[later] = np.arange(held, dtype=later.dtype)
    return earlier


def _block_of(ring: Ring, rows: Ints, earlier: Ints) -> Block:
    """These rows as a block. Deleted steps keep their places, as one run of zeros."""
    slots, first, run = np.unique(ring.episode[rows], return_index=True, return_inverse=True)
    is_held, padding = slots > 0, ring.capacity
    stored = np.where(is_held[run], rows, padding)
    before = np.where(is_held, earlier[rows[first]], padding).astype(np.int64)
    last_rows = ring.link[stored[last_steps(run, len(slots))]]
    columns, observations = ring.layout.last_columns, ring.layout.observation_count
    return Block(
        spans=spans_of(ring.step_keys(rows) >> 1),
        run=run.astype(np.int32),
        columns=[column.take(stored) for column in ring.columns],
        environment=np.zeros(len(slots), np.int64),
        previous=(ring.step_keys(before) >> 1) * (before < padding),
        starts_episode=is_held & (ring.position[rows[first]] == 0),
        last_rows=[
            *ring.read(columns[:observations], last_rows),
            *ring.read(columns[observations:], np.maximum(last_rows, padding)),
        ],
    )
