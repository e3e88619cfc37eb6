"""A client's copy of a step table, and when it may be sampled."""

from __future__ import annotations

import contextlib
import functools
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replaysvc import lifecycle
from replaysvc.buffer.selectors import Needs
from replaysvc.buffer.viewers import Viewer
from replaysvc.datasets.step_tables.follower import Declared, Follower
from replaysvc.datasets.step_tables.local_store import CopyOptions, LocalStore
from replaysvc.datasets.step_tables.rate_limit import RateLimit
from replaysvc.errors import ReplayTimeout, SpecError
from replaysvc.notifier import Notifier
from replaysvc.progress import progress_bar
from replaysvc.specs.samples import ReplaySample
from replaysvc.wire.generated.steps_pb2 import Follow
from replaysvc.wire.peers import Sender, peers_of, process_id
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.retry import POLL_SECONDS, Wait, WaitReason
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo

# A hint for timeouts. tf.data draws on its own threads, so a self-deadlock cannot be detected.
_ONLY_WRITER = ". Only this process adds: if one thread does both, ask can_sample first"
_copies: lifecycle.Registry[TableCopy] = lifecycle.Registry()
_making = threading.RLock()


def copy_of(shards: Shards, table: TableInfo, options: CopyOptions = CopyOptions()) -> TableCopy:  # noqa: B008
    """The client's only copy of a step table, which the first call creates."""
    with _making:
        copy: TableCopy | None = shards.copies.get(table.name)
        if copy is None or copy.table.declaration != table.declaration:
            copy = shards.copies[table.name] = TableCopy(shards, table, options)
    for name, was, now in zip(options._fields, copy.options, options, strict=True):
        if now not in (None, was):
            raise SpecError(
                f"this client's copy of {table.name!r} has {name}={was!r}, not {now!r}: call "
                "buffer() before any other reader, or connect again for a second copy"
            )
    return copy


def copies_of(shards: Shards, name: str) -> list[TableCopy]:
    """The client's copy, or else those that other clients in this process have."""
    if own := shards.copies.get(name):
        return [own]
    return [x for x in _copies if x.table.name == name and x.identities & shards.identities]


class TableCopy:
    """A local store that follows a step table while anything refers to it. Threads may share it.

    Attributes:
        viewers: The viewers of the open readers.
        wait_reason: Why a caller last had to wait.
    """

    def __init__(self, shards: Shards, table: TableInfo, options: CopyOptions) -> None:
        self.table, self.viewers = table, lifecycle.Registry[Viewer]()
        self.wait_reason = retry.NO_ANSWER_YET
        self._label, self._timeout = f"{table.name!r} at {shards.name}", shards.timeout
        self._local = local = LocalStore(table, options, len(shards.connections), self._label)
        self.store, self.options = local.store, local.options
        self._peers, self._changed = peers_of(table.name), Notifier()
        self._spending = threading.Lock()
        # `Peers.changes` (this process's flushes and edits) when followers were last asked to sync.
        self._changes, self._is_current = self._peers.changes, False
        self._has_steps, self._has_passed_ratio = bool(options.resume), False
        # How many steps this thread's adders had recorded when the copy last waited for them.
        self._settled_steps = 0
        declared, (rank, world) = Declared(table), local.part
        self._followers: list[Follower] = []
        for connection, cursor in zip(shards.connections, local.cursors, strict=True):
            request = Follow(
                table=table.name,
                follower=secrets.randbits(64),
                process=process_id(),
                cursor=cursor,
                most_steps=self.store.settings.max_size * world,
                rank=rank,
                world=world,
            )
            self._followers.append(
                Follower(connection.another(), declared, request, local.applier, self._changed)
            )
        self._limit = RateLimit(declared, self._followers, self.store)
        for follower in self._followers:
            # Registered before the start, so that Ctrl-C cannot leave the thread running for ever.
            weakref.finalize(self, follower.close).atexit = False
            follower.start()
        _copies.add(self)
        self._peers.note_sampling(self)
        lifecycle.shut_down_at_exit(self)

    @property
    def identities(self) -> set[int]:
        return {x.connection.latest.identity for x in self._followers if x.connection.latest}

    @property
    def steps_missed(self) -> int:
        return sum(follower.missed for follower in self._followers)

    @property
    def steps_behind(self) -> int:
        """How many steps it has yet to fetch, as of each shard's latest delivery."""
        return sum(max(0, x.counts.inserts - x.cursor.inserts) for x in self._followers)

    @property
    def has_uncounted_samples(self) -> bool:
        return any(each.uncounted_samples > 0 for each in self._followers)

    def document(self) -> dict[str, Any]:
        return self._local.document([follower.cursor for follower in self._followers])

    def sync(self, every_shard: bool = True) -> None:
        """Waits for all that the servers have now."""
        self._ask_to_sync()
        self.catch_up(every_shard=every_shard)

    def catch_up(self, is_closed: Callable[[], bool] = bool, every_shard: bool = False) -> None:
        """Waits for the table's steps at first, and later for this process's own changes."""
        lifecycle.refuse_after_fork()
        if self._changes != self._peers.changes:
            self._ask_to_sync()
        if self._is_current and not every_shard:
            return
        requests, began = self._sync_requests(), time.monotonic()
        why_behind = functools.partial(self._why_behind, requests, every_shard)
        with contextlib.ExitStack() as stack:
            wait, show = Wait(f"no copy of {self._label}", self._timeout), None
            while not self._changed.wait_for(lambda: not why_behind(), POLL_SECONDS):
                if is_closed():
                    raise StopIteration
                if reason := why_behind():
                    self.wait_reason = reason
                    wait.check_deadline(reason)
                is_long = time.monotonic() - began > retry.REFRESH_SECONDS
                if is_long and 0 < (done := self._part_fetched()) < 1:
                    show = show or stack.enter_context(progress_bar())
                    show(f"fetching {self.table.name}", done)
        self._is_current = requests == self._sync_requests()

    def can_draw(self, needs: Sequence[Needs], size: int) -> bool:
        """Whether a batch can be drawn, counting this thread's added steps that are in flight."""
        self.note_sampling()
        self._limit.ask_for(size)
        self.catch_up()
        if not self._obstacle(needs, size):
            return True
        own = self._own_senders(threading.get_ident())
        unsettled = sum(sender.steps for sender in own) - self._settled_steps
        if self._are_only_writers(own) and 0 < unsettled < self._limit.steps_short(size):
            return False
        self._settle(own)
        return not self._obstacle(needs, size)

    def draw(
        self, viewer: Viewer, size: int, random: np.random.Generator, is_closed: Callable[[], bool]
    ) -> ReplaySample:
        """Draws once steps and the rate limit allow. Raises StopIteration once `is_closed`."""
        wait = Wait(f"no batch from {self._label}", self._timeout)
        while True:
            self.catch_up(is_closed)
            if sample := self.draw_for(threading.get_ident(), viewer, size, random, is_closed):
                return sample
            self.wait_reason = self.await_steps(viewer, size)
            wait.check_deadline(self.wait_reason)
            if is_closed():
                raise StopIteration

    def draw_for(
        self,
        thread: int | None,
        viewer: Viewer,
        size: int,
        random: np.random.Generator,
        is_closed: Callable[[], bool] = bool,
    ) -> ReplaySample | None:
        """Tries to draw, and again once `thread`'s steps arrive. None means the last to sample."""
        if sample := self.try_drawing(viewer, size, random):
            return sample
        if not (own := self._own_senders(thread or self._peers.sampling_thread)):
            return None
        is_settled = sum(sender.steps for sender in own) == self._settled_steps
        if self._is_current and not (is_settled or self._has_passed_ratio):
            self._settle(own, is_closed)
        return self.try_drawing(viewer, size, random, may_pass=self._are_only_writers(own))

    def note_sampling(self) -> None:
        """Marks the calling thread as the sampler, so that its adders never wait for the ratio."""
        if self._limit.has_ratio:
            self._peers.note_sampling(self)

    def try_drawing(
        self, viewer: Viewer, size: int, random: np.random.Generator, may_pass: bool = False
    ) -> ReplaySample | None:
        """A batch, or None at once. `may_pass` ignores the ratio, when no other writer exists."""
        self._limit.ask_for(size)
        if self._changes != self._peers.changes:
            self._ask_to_sync()
        if not self._is_current:
            requests = self._sync_requests()
            if self._why_behind(requests, every_shard=False):
                return None
            self._is_current = requests == self._sync_requests()
        for follower in self._followers:
            if failure := follower.failure:
                raise type(failure)(*failure.args)
        if self._limit.is_below_min_size:
            return None
        with self._spending:
            is_short = self._limit.lacks_credit(size)
            if is_short and not may_pass:
                return None
            if sample := self.store.draw(viewer, size, random):
                if is_short:
                    self._has_passed_ratio = True
                    self._peers.warn_of_passing_the_ratio(self.table.name, "samples")
                self._limit.spend(size)
        return sample

    def await_steps(self, viewer: Viewer, size: int) -> WaitReason:
        """Waits a short while for `try_drawing` to work, and says why it may not."""

        def obstacle() -> WaitReason | None:
            behind = self._why_behind(self._sync_requests(), every_shard=False)
            return behind or self._obstacle([viewer.needs], size)

        self._changed.wait_for(lambda: not obstacle(), POLL_SECONDS)
        if not (reason := obstacle()):
            return WaitReason("other readers take its samples", healthy=True)
        for sender in (senders := self._peers.senders_to(self.identities)):
            sender.send_now()
        if self._limit.has_ratio and self._are_only_writers(senders):
            reason = reason._replace(reason=reason.reason + _ONLY_WRITER)
        outages = [follower.outage for follower in self._followers]
        return outages[0] if all(outages) and outages[0] else reason

    def shut_down(self, timeout: float) -> None:
        """Stops the followers, and waits briefly for them to report the last samples."""
        for follower in self._followers:
            follower.close()
        self._changed.wait_for(lambda: all(x.has_ended for x in self._followers), min(timeout, 1.0))

    def _sync_requests(self) -> list[int]:
        return [follower.sync for follower in self._followers]

    def _ask_to_sync(self) -> None:
        changes = self._peers.changes
        # This process changed the table since the last sync, so some shard must be back up.
        is_back = changes != self._changes and all(x.outage for x in self._followers)
        for follower in self._followers:
            if is_back:
                follower.retry()
            follower.sync += 1
            follower.wake()
        self._is_current, self._changes = False, changes

    def _why_behind(self, requests: list[int], every_shard: bool) -> WaitReason | None:
        """Why the copy is not in sync, or None. Once it has steps, it skips unreachable shards."""
        pairs = zip(self._followers, requests, strict=True)
        behind = [follower for follower, request in pairs if not follower.has_synced(request)]
        self._has_steps |= len(behind) < len(requests)
        for follower in behind:
            if failure := follower.failure:
                raise type(failure)(*failure.args)
            if follower.outage and (every_shard or not self._has_steps):
                return follower.outage
        if all(follower.outage for follower in behind):
            return None
        return WaitReason(f"it has fetched {self._part_fetched():.0%} of the table", healthy=True)

    def _part_fetched(self) -> float:
        size = sum(follower.counts.size for follower in self._followers)
        return min(1, max(0, 1 - self.steps_behind / size)) if size else 0

    def _obstacle(self, needs: Sequence[Needs], size: int) -> WaitReason | None:
        if self._limit.is_below_min_size:
            return self._limit.why_too_small(size)
        for each in needs:
            if not self.store.can_draw(each):
                why = self.store.why_nothing(each)
                if self._local.part[1] > 1 and not len(self.store):
                    why = f"no environment that has added steps is in part={self._local.part}"
                return WaitReason(why, healthy=True)
        return self._limit.why_no_credit(size) if self._limit.lacks_credit(size) else None

    def _own_senders(self, thread: int) -> list[Sender]:
        senders = self._peers.senders_to(self.identities)
        return [sender for sender in senders if sender.thread == thread]

    def _are_only_writers(self, senders: list[Sender]) -> bool:
        """Whether these senders are the only writers to the shards that are reachable."""
        counts = [follower.counts.writers for follower in self._followers if not follower.outage]
        return bool(counts) and len(senders) >= max(1, sum(counts))

    def _settle(self, senders: list[Sender], is_closed: Callable[[], bool] = bool) -> None:
        """Has these senders deliver their steps, and waits until the copy has fetched them."""
        self._settled_steps = sum(sender.steps for sender in senders)
        if not all(follower.outage for follower in self._followers):
            for sender in senders:
                with contextlib.suppress(ReplayTimeout):
                    sender.deliver(retry.ATTEMPT_SECONDS)
        self._ask_to_sync()
        self.catch_up(is_closed)
