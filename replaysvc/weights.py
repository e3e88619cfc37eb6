"""Weights that a learner publishes and actors fetch, through the replay server."""

from __future__ import annotations

import contextlib
import functools
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from replaysvc.errors import ReplayError
from replaysvc.specs.arguments import checks_keywords, require_count, require_seconds
from replaysvc.specs.nests import Nest
from replaysvc.wire.codec import weights as codec
from replaysvc.wire.inflight import Block
from replaysvc.wire.rpc import retry, watchdog
from replaysvc.wire.rpc.channel import Channel
from replaysvc.wire.rpc.connection import Connection, call_with_retries
from replaysvc.wire.rpc.retry import Wait, WaitReason, log
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.rpc.tasks import Task
from replaysvc.wire.versions import Versions
from replaysvc.wire.weights import WeightsTables, make_chunks
from replaysvc.wire.writer import Writer

_Result = TypeVar("_Result")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.05
# How long `publish` waits to see whether a missing shard is back.
_PATIENCE_SECONDS = 0.25
# Not the module's generator, which users seed.
_choose = random.SystemRandom().choice


class Weights:
    """Made by `Client.weights`. It pickles, and threads may share it."""

    def __init__(self, shards: Shards, name: str) -> None:
        self._shards, self._name = shards, name
        self._label = f"weights {name!r} at {shards.name}"
        self._tables, self._versions = WeightsTables(name), Versions(shards, name)
        self._noting = threading.RLock()
        # By shard: a version that it announces and does not hold. A checkpoint can fall between.
        self._absent: dict[Connection, int] = {}
        self._has_warned = False

    def publish(self, values: Nest) -> int:
        """Stores a new version on every shard that answers.

        Args:
            values: A nest of arrays from any framework, of up to 1 GiB. It is copied.

        Returns:
            The version: 1, 2, 3 and so on.
        """
        chunks = make_chunks(codec.encode(values))
        claim, wait = secrets.randbits(64), self._wait()

        def claim_version() -> tuple[int, list[Connection]]:
            found = self._versions.fetch_once(_PATIENCE_SECONDS)
            after = max(self._seen, *found.values())
            first = min(found, key=self._shards.connections.index)  # as other publishers choose
            version = _watched(first, lambda c: self._tables.claim_version(c, after, claim))
            return version, list(found)

        version, connections = call_with_retries(claim_version, wait, self._shards.connections)
        self._upload(self._tables.blocks(chunks, version), connections)
        self._note(version)
        return version

    @checks_keywords()
    def latest(self, newer_than: int | None = None) -> tuple[int, Nest] | None:
        """The newest version and its values as NumPy arrays, or None if there is nothing new.

        It is never older than one that this client has fetched or published.

        Args:
            newer_than: The version that the caller has.
        """
        return self._fetch(newer_than, self._wait())[1]

    @checks_keywords()
    def wait(self, newer_than: int | None = None, timeout: float | None = None) -> tuple[int, Nest]:
        """As `latest`, but waits until there is something new.

        Args:
            newer_than: The version that the caller has.
            timeout: Seconds until `ReplayTimeout`. By default, the client's timeout.
        """
        require_seconds(timeout, "timeout")
        wait = Wait(f"no new {self._label}", self._shards.timeout if timeout is None else timeout)
        pause = _FIRST_PAUSE_SECONDS
        while True:
            newest, found = self._fetch(newer_than, wait)
            if found:
                return found
            reason = f"the newest is version {newest}" if newest else "none has been published"
            wait.check_deadline(WaitReason(reason, healthy=True))
            time.sleep(min(pause, max(0.0, wait.remaining)))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def __reduce__(self) -> tuple[type[Weights], tuple[Shards, str]]:
        return Weights, (self._shards, self._name)

    def __repr__(self) -> str:
        return f"<replaysvc {self._label}>"

    @property
    def _seen(self) -> int:
        return self._shards.weight_versions.get(self._name, 0)

    def _note(self, version: int) -> None:
        with self._noting:
            self._shards.weight_versions[self._name] = max(self._seen, version)

    def _fetch(self, newer_than: int | None, wait: Wait) -> tuple[int, tuple[int, Nest] | None]:
        """The newest version that a shard has, and the weights if they are new enough."""
        if newer_than is not None:
            require_count(newer_than, "newer_than", least=-1)
        seen = self._seen
        oldest = max(1, seen, int(newer_than or 0) + 1)
        downloads: list[Connection] = []

        def fetch() -> tuple[int, tuple[int, Nest] | None]:
            found = self._versions.fetch_once().items()
            held = {c: version - (self._absent.get(c) == version) for c, version in found}
            if (newest := max(held.values())) < oldest:
                return newest, None
            shard = _choose([each for each in held if held[each] == newest])
            downloads.append(own := shard.another())
            version, content = _watched(own, self._tables.download)
            if version < newest:
                self._absent[shard] = newest
            return version, (version, codec.decode(content)) if version >= oldest else None

        try:
            newest, found = call_with_retries(fetch, wait, downloads)
        finally:
            for connection in downloads:  # which also ends one that was given up
                connection.close()
        if found:
            self._note(newest)
        elif newest < seen and not self._has_warned:
            self._has_warned = True
            message = "%s are back at version %d, after a crash; this client keeps to %d or newer"
            log.warning(message, self._label, newest, seen)
        return newest, found

    def _upload(self, blocks: Iterable[Block], connections: list[Connection]) -> None:
        """Returns once one shard has the blocks, and each of the others has them or is missing."""
        with contextlib.ExitStack() as stack:
            tasks = {}
            for connection in connections:
                shard = Shards(connection.address, self._shards.timeout, connection.tls)
                writer = Writer(shard, [], label=f"weights {self._name!r}")
                stack.callback(writer.close)
                tasks[connection] = Task(functools.partial(_send, writer, blocks, shard.timeout))
            is_stored = False
            while tasks:
                for connection, task in list(tasks.items()):
                    try:
                        if task.wait(retry.FAIR_CHANCE_SECONDS):
                            task.result()
                            is_stored = True
                        elif not is_stored or connection in self._versions.fetch(self._wait()):
                            continue
                    except ReplayError as error:
                        if len(tasks) == 1 and not is_stored:
                            raise
                        self._shards.note_missing(connection.address, error)
                    del tasks[connection]

    def _wait(self) -> Wait:
        return Wait(f"no answer for {self._label}", self._shards.timeout)


def _watched(connection: Connection, action: Callable[[Channel], _Result]) -> _Result:
    def watched(channel: Channel) -> _Result:
        with watchdog.watching(channel, connection.silence_limit):
            return action(channel)

    return connection.attempt(watched)


def _send(writer: Writer, blocks: Iterable[Block], timeout: float | None) -> None:
    in_flight = writer.in_flight
    for block in blocks:
        writer.send(block)
        writer.wait_until(lambda: in_flight.acknowledged == in_flight.total_items, timeout, "")
