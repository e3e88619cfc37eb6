"""A ring's steps in the order of their episodes, for lists and for passes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaysvc.batches.statistics import FieldSurvey
from replaysvc.buffer.episode_slots import OPEN
from replaysvc.buffer.ring import Ring
from replaysvc.buffer.selectors import judge
from replaysvc.buffer.store import Store, info_of
from replaysvc.buffer.viewers import Viewer
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import ReplaySample
from replaysvc.trajectories.windows import Ints


class Episode(NamedTuple):
    """As much of an episode as a buffer holds.

    Attributes:
        keys: Of its rows: one for each step, and then one for the observation after the last.
        length: Its steps.
        total_reward: Its return: the sum of all its rewards, undiscounted.
        ending: "terminated" if its last discount is 0, "open" if it goes on, or else "truncated".
        has_start: Whether its first step is among these.
    """

    keys: NDArray[np.uint64]
    length: int
    total_reward: float
    ending: Literal["terminated", "truncated", "open"]
    has_start: bool


def by_episode(ring: Ring) -> Ints:
    """The rows of all the steps: episode by episode, in the order in which those began."""
    rows = ring.rows_from(ring.oldest, ring.count)
    rows = rows[ring.episode[rows] > 0]
    slots, first = ring.episode[rows], np.zeros(len(ring.episodes.length), np.int64)
    first[slots[::-1]] = np.arange(len(rows))[::-1]  # of repeated indices, NumPy assigns the last
    order: Ints = first[slots].argsort(kind="stable")
    return rows.take(order)


def room(store: Store) -> int:
    """How many steps can be added before one is evicted. Deleted steps leave gaps, not room."""
    with store.lock:
        if not (ring := store.settle()):
            return store.settings.max_size
        return ring.capacity - ring.count + int(ring.ids(by_episode(ring)[:1])[0])


def episodes(ring: Ring) -> list[Episode]:
    if not len(rows := by_episode(ring)):
        return []
    (starts,) = np.nonzero(np.diff(ring.episode[rows], prepend=0))
    stops = np.append(starts[1:], len(rows))
    last_steps, columns = rows[stops - 1], ring.layout.columns

    def summed(nest: Nest, at: Ints, function: Any) -> Any:
        arrays = ring.read_steps(nests.leaves(nest), at)
        return sum(function(x).reshape(len(at), -1).sum(1, dtype=np.float64) for x in arrays)

    returns = np.add.reduceat(summed(columns.reward, rows, np.real), starts)
    endings = np.where(summed(columns.discount, last_steps, np.abs), "truncated", "terminated")
    endings[ring.episodes.state[ring.episode[last_steps]] == OPEN] = "open"
    keys = np.insert(ring.step_keys(rows), stops, ring.step_keys(last_steps) + 1).view(np.uint64)
    fields = stops - starts, returns, endings, ring.position[rows[starts]] == 0
    own_keys = np.split(keys, (stops + np.arange(len(stops)) + 1)[:-1])
    return list(map(Episode, own_keys, *(field.tolist() for field in fields)))


def scan(
    store: Store, viewer: Viewer, size: int, seed: int | None = None, newest: int | None = None
) -> Iterator[ReplaySample]:
    """Yields each step once, skipping those that are removed meanwhile. `seed` shuffles them.

    An open episode counts as truncated at its newest step. With `newest`, it yields only that many
    of the newest steps, in order of arrival, and leaves out those whose view is not yet complete.
    """
    random = np.random.default_rng(seed or 0)
    with store.lock:
        if not (ring := store.settle()):
            return
        rows = by_episode(ring)
        is_whole = ring.steps_left(rows) >= viewer.needs.ended_steps
        ids = ring.ids(rows[is_whole if newest is None else judge(ring, rows, viewer.needs)[0]])
    if newest is not None:
        ids = np.sort(ids)[-newest:]
    if seed is not None:
        random.shuffle(ids)
    for start in range(0, len(ids), size):
        with store.lock:
            store.settle()
            own = ids[start : start + size]
            rows = own[own >= ring.oldest] % ring.capacity
            if not len(rows := rows[ring.episode[rows] > 0]):
                continue
            gathered = viewer.gather(ring, rows, random)
            info = info_of(ring, rows, gathered.keys, 1 / len(ids))
        yield ReplaySample(info, viewer.build(gathered))


def statistics(store: Store, viewer: Viewer) -> Nest:
    survey = FieldSurvey(viewer.item, None)
    for sample in scan(store, viewer, survey.batch_size):
        survey.add(sample.data)
    return survey.result()
