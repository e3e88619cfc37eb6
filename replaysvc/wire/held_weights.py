"""Which versions of weights a client's threads have fetched or published."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from replaysvc.wire.generated.weights_pb2 import WeightsHead

NO_WEIGHTS = WeightsHead()


def newest(*heads: WeightsHead) -> WeightsHead:
    """The head with the highest epoch, and then version. Of equal ones, the first."""
    return max(heads, key=lambda head: (head.epoch, head.version))


def last_lost(head: WeightsHead, others: Iterable[WeightsHead]) -> int:
    """The highest number that was given to weights which `head` does not descend from, or 0."""
    lost = (x.version for x in others if x.epoch < head.epoch and x.version > head.continues)
    return max([head.last_lost, *lost])


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.heads: dict[str, WeightsHead] = {}
        self.adds_steps = False


class HeldWeights:
    """The versions of weights that one client holds, by name, for stamping on steps."""

    def __init__(self) -> None:
        self._thread, self._noting = _ThreadState(), threading.RLock()
        self._by_epoch: dict[str, dict[float, WeightsHead]] = {}
        self._fetched: dict[str, WeightsHead] = {}
        self._refreshed: dict[str, WeightsHead] = {}

    @property
    def names(self) -> list[str]:
        return list(self._by_epoch)

    def of_each_epoch(self, name: str) -> list[WeightsHead]:
        """For each epoch (a run of a server), the newest head that any thread has held."""
        return [NO_WEIGHTS, *self._by_epoch.get(name, {}).copy().values()]

    def note_published(self, name: str, head: WeightsHead) -> None:
        with self._noting:
            held = self._by_epoch.setdefault(name, {})
            held[head.epoch] = newest(head, held.get(head.epoch, head))
        self._thread.heads[name] = head

    def note_fetched(self, name: str, head: WeightsHead, replaces_one: bool) -> None:
        """Notes a fetch. Adding threads follow a thread that refreshes weights but never adds."""
        if (replaces_one or name in self._thread.heads) and not self._thread.adds_steps:
            self._refreshed[name] = head
        self._fetched[name] = head
        self.note_published(name, head)

    def note_step(self) -> None:
        self._thread.adds_steps = True

    def in_use(self, name: str) -> WeightsHead:
        """The head of the weights that the calling thread acts with."""
        own = self._thread.heads.get(name)
        if own is None:
            return self._fetched.get(name) or newest(*self.of_each_epoch(name))
        return newest(own, self._refreshed[name]) if name in self._refreshed else own
