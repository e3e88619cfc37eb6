"""The writers and readers of one table that are in this process, so that none waits for another.

A thread that adds and then samples would otherwise wait for its own adder's `max_delay`, or under
a rate limiter for itself.
"""

from __future__ import annotations

import functools
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from replaysvc.errors import log
from replaysvc.lifecycle import Registry


class Located(Protocol):
    @property
    def identities(self) -> set[int]:
        """The identities of its servers' engines. Empty once it is closed."""


class Sender(Located, Protocol):
    """An adder. `thread` is the one that last added."""

    thread: int

    @property
    def steps(self) -> int:
        """How many steps the adder has recorded."""

    def on_the_way(self, table: str) -> int:
        """An upper bound on the finished items, or the steps, that its server has yet to count."""

    def send_now(self) -> None:
        """Sends all that it can. Does not wait."""

    def deliver(self, timeout: float | None) -> None:
        """Sends all that it can, and waits for whatever no limiter holds back."""


class Reader(Located, Protocol):
    """An open iterator of items."""

    def forget(self, table: str) -> None:
        """Drops all that it has fetched from this table."""


class Peers:
    """This process's adders and readers of the tables that have one name, on any servers.

    Attributes:
        changes: Counts the flushes and edits, after which a follower fetches before it draws.
    """

    def __init__(self) -> None:
        self.senders, self.readers = Registry[Sender](), Registry[Reader]()
        self.changes = 0
        self._sampler: tuple[int, Callable[[], Located | None]] = (0, lambda: None)
        self._warned: Callable[[], Located | None] = lambda: None

    def senders_to(self, servers: set[int]) -> list[Sender]:
        return [each for each in self.senders if each.identities & servers]

    def readers_of(self, servers: set[int]) -> list[Reader]:
        return [each for each in self.readers if each.identities & servers]

    def note_sampling(self, source: Located) -> None:
        """The calling thread samples the table, or is about to, for as long as `source` is open."""
        self._sampler = threading.get_ident(), weakref.ref(source)

    @property
    def sampling_thread(self) -> int:
        return self._sampler[0]

    def is_sampler(self, identities: set[int]) -> bool:
        """Whether the calling thread is the one that last sampled the table on these servers."""
        thread, source = self._sampler[0], self._sampler[1]()
        return thread == threading.get_ident() and bool(source and source.identities & identities)

    def warn_of_passing_the_ratio(self, table: str, verb: str) -> None:
        """Warns once for each sampler, since lagging server counts would repeat the warning."""
        if self._warned() is not self._sampler[1]():
            self._warned = self._sampler[1]
            log.warning(
                "table %r: this thread %s more than its samples_per_insert allows. It both adds "
                "and samples, so it is not held back. To keep the ratio, sample while can_sample "
                "is true",
                table,
                verb,
            )


_by_name: dict[str, Peers] = {}


def peers_of(table: str) -> Peers:
    return _by_name.get(table) or _by_name.setdefault(table, Peers())


def process_id() -> int:
    """Random, and so unlike that of a process on any other machine."""
    return _random_id(os.getpid())


@functools.cache
def _random_id(pid: int) -> int:
    return secrets.randbits(64)
