"""Weights that a learner publishes and actors fetch, through the replay server."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import secrets
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import ReplayError
from replaysvc.specs.arguments import require_count, require_seconds
from replaysvc.specs.conversion import converted_like
from replaysvc.specs.nests import Nest
from replaysvc.wire.codec import weights as codec
from replaysvc.wire.generated.weights_pb2 import WeightsHead
from replaysvc.wire.held_weights import last_lost, newest
from replaysvc.wire.inflight import EncodedBlock
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.connection import Connection, call_with_retries
from replaysvc.wire.rpc.retry import Wait, WaitReason
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.rpc.tasks import Task
from replaysvc.wire.weight_tables import WeightsTables, make_chunks
from replaysvc.wire.weight_versions import Versions
from replaysvc.wire.writer import Writer

# How long `publish` waits to see whether a missing shard is back.
_PATIENCE_SECONDS = 0.25
# Chooses a shard. The `random` module's own generator is left alone, since users seed it.
_choose = random.SystemRandom().choice


class Weights:
    """Made by `Client.weights`. It pickles, and threads may share it."""

    def __init__(self, shards: Shards, name: str) -> None:
        self._shards, self._name = shards, name
        self._label = f"weights {name!r} at {shards.name}"
        self._tables, self._held = WeightsTables(name), shards.held_weights
        self._heads = Versions(shards, name, with_claims=False)
        self._claims = Versions(shards, name, with_claims=True)
        # By shard: a version that it announces but lacks, as a checkpoint fell between the two.
        self._absent: dict[Connection, WeightsHead] = {}

    def publish(self, values: Nest) -> int:
        """Stores a new version on every shard that answers.

        Args:
            values: Mappings, lists, tuples, named tuples and dataclasses, over any framework's
                arrays, JAX's random keys, numbers and None. Not float8, sparse, lazy or meta
                tensors. At most 1 GiB, 100,000 parts and 32 levels. It is copied, and publishing
                takes about three times its size in memory.

        Returns:
            The version: 1, 2, 3 and so on.
        """
        chunks = make_chunks(codec.encode(values))
        claim, wait = secrets.randbits(64), self._wait()

        def claim_version() -> tuple[WeightsHead, list[Connection]]:
            found = self._claims.fetch_once(_PATIENCE_SECONDS)
            heads = [*self._held.of_each_epoch(self._name), *(x.head for x in found.values())]
            last, in_use = newest(*heads), [*heads, *(x.claim.stamped for x in found.values())]
            after = max(each.version for each in in_use)
            first = min(found, key=self._shards.connections.index)  # as other publishers choose
            version = first.watched(lambda c: self._tables.claim_version(c, after, claim))
            epoch = max(last.epoch, *(x.claim.epoch for x in found.values()))
            head = WeightsHead(
                version=version,
                body_version=version,
                bytes=sum(size for _, size, _ in chunks),
                epoch=epoch,
                continues=last.continues if epoch == last.epoch else last.version,
                last_lost=last_lost(last, in_use),
            )
            head.last_lost = last_lost(head, in_use)
            return head, list(found)

        head, connections = call_with_retries(claim_version, wait, self._shards.connections)
        self._upload(self._tables.blocks(chunks, head), connections)
        self._held.note_published(self._name, head)
        return head.version

    def latest(
        self, newer_than: int | None = None, *, like: Nest = None
    ) -> tuple[int, Nest] | None:
        """The newest version and its values, or None if there is nothing new.

        They are never older than those that this client has fetched or published. If a crash lost
        those, the next to be published count as new, although their number may be lower.

        Args:
            newer_than: The version that the caller has.
            like: An example, such as a model's `state_dict()`. The values come in its structure
                and types, and on its devices. Without it, they are NumPy arrays.
        """
        return self._fetch(newer_than, like, self._wait())[1]

    def wait(
        self, newer_than: int | None = None, timeout: float | None = None, *, like: Nest = None
    ) -> tuple[int, Nest]:
        """As `latest`, but waits until there is something new. It asks at least every 50 ms.

        Args:
            newer_than: The version that the caller has.
            timeout: Seconds until `ReplayTimeout`. By default, the client's timeout.
            like: As for `latest`.
        """
        require_seconds(timeout, "timeout")
        wait = Wait(f"no new {self._label}", self._shards.timeout if timeout is None else timeout)
        for _ in retry.polling(shortest=0.004):
            version, found = self._fetch(newer_than, like, wait)
            if found:
                break
            reason = f"the newest is version {version}" if version else "none has been published"
            wait.check_deadline(WaitReason(reason, healthy=True))
        assert found
        return found

    def __reduce__(self) -> tuple[type[Weights], tuple[Shards, str]]:
        return Weights, (self._shards, self._name)

    def __repr__(self) -> str:
        return f"<replaysvc {self._label}>"

    def _fetch(
        self, newer_than: int | None, like: Nest, wait: Wait
    ) -> tuple[int, tuple[int, Nest] | None]:
        """The newest version that a shard has, and the weights if they are new enough."""
        if newer_than is not None:
            require_count(newer_than, "newer_than", least=-1)
        after, own = max(0, int(newer_than or 0)), self._held.in_use(self._name)
        seen = newest(*self._held.of_each_epoch(self._name))
        downloads: list[Connection] = []

        def is_new(head: WeightsHead) -> bool:
            replaces_lost = head.epoch > own.epoch and 0 < head.version <= own.version
            return newest(head, seen) is head and (head.version > after or replaces_lost)

        def fetch() -> tuple[WeightsHead, NDArray[np.uint8] | None]:
            found = self._heads.fetch_once()
            heads = {c: self._as_stored(c, x.head) for c, x in found.items()}
            if not is_new(head := newest(*heads.values())):
                return head, None
            shard = _choose([each for each in heads if newest(heads[each], head) is heads[each]])
            downloads.append(connection := shard.another())
            version, content = connection.watched(self._tables.download)
            if version < _body_version(head):
                self._absent[shard] = found[shard].head
            if version != _body_version(head):
                head = _numbered(head, version)
            return head, content if is_new(head) else None

        try:
            head, content = call_with_retries(fetch, wait, downloads)
        finally:
            for connection in downloads:  # which also ends one that was given up
                connection.close()
        if content is None:
            return head.version, None
        values = codec.decode(content)
        values = values if like is None else converted_like(like, values, "weights")
        self._held.note_fetched(self._name, head, replaces_one=after > 0)
        return head.version, (head.version, values)

    def _as_stored(self, shard: Connection, head: WeightsHead) -> WeightsHead:
        return _numbered(head, head.version - 1) if self._absent.get(shard) == head else head

    def _upload(self, blocks: Iterable[EncodedBlock], connections: list[Connection]) -> None:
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
                        elif not is_stored or connection in self._claims.fetch(self._wait()):
                            continue
                    except ReplayError as error:
                        if len(tasks) == 1 and not is_stored:
                            raise
                        self._shards.note_missing(connection.address, error)
                    del tasks[connection]

    def _wait(self) -> Wait:
        return Wait(f"no answer for {self._label}", self._shards.timeout)


def _body_version(head: WeightsHead) -> int:
    return head.body_version or head.version


def _numbered(head: WeightsHead, version: int) -> WeightsHead:
    """The head of another version of the same epoch."""
    other = copy.copy(head)
    other.version = other.body_version = version
    return other


def _send(writer: Writer, blocks: Iterable[EncodedBlock], timeout: float | None) -> None:
    in_flight = writer.in_flight
    for block in blocks:
        writer.send(block)
        writer.wait_until(lambda: in_flight.acknowledged == in_flight.total_items, timeout, "")
