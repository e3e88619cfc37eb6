"""Draws items from one table of one server, through restarts and broken links."""

from __future__ import annotations

import math
import queue
import time

from replaysvc.config.kinds import Episode, Sequence
from replaysvc.errors import ReplayError, log
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest
from replaysvc.wire.codec.decode import RawItem
from replaysvc.wire.codec.responses import ResponseReader
from replaysvc.wire.control.used_up import UsedUpReporter
from replaysvc.wire.generated.reverb_pb2 import SampleRequest
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.channel import Unreachable
from replaysvc.wire.rpc.connection import Connection
from replaysvc.wire.rpc.retry import POLL_SECONDS, Backoff, WaitReason
from replaysvc.wire.rpc.shards import require_same_items
from replaysvc.wire.rpc.stream import Stream
from replaysvc.wire.tables import TableInfo

ARRIVING_SLOWLY = WaitReason("items are arriving, but slowly", healthy=True)
# A request outlives its sampler, so where it would consume items it must expire soon. But as it
# expires, Reverb discards the responses that it has yet to write, whose items have left the table.
# So such requests go one at a time, are small, and last until all but their last item can be sent.
_CONSUMING_REQUEST_SECONDS = 0.2
_CONSUMING_REQUEST_BYTES = 256 << 10
_SOCKET_BUFFER_BYTES = 32 << 10  # written at once on any link
# A sample carries whole chunks, which it may share with this many other items, and its info.
_ITEMS_A_CHUNK, _INFO_BYTES = 8, 256


class Sampler:
    """For one thread. `poll` never waits long; its caller decides when to give up."""

    def __init__(self, connection: Connection, table: TableInfo, signature: Nest) -> None:
        self.wait_reason = retry.NO_ANSWER_YET
        self.records: list[RawItem] = []
        # Items that broken streams may have taken from a table which sampling consumes.
        self.maybe_lost = 0
        self._connection, self._table = connection, table
        self._consumes = table.max_times_sampled > 0
        self._reader = ResponseReader(signature)
        self._stream: Stream | None = None
        self._responses: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._errors: list[ReplayError] = []
        self._requested = 0
        # Where sampling consumes: how many items the table was seen to have for us, and how large
        # one may be on the wire.
        self._available = 0
        self._item_bytes = _largest_item_bytes(table, signature) if self._consumes else 0
        self._has_measured_items = False
        # If the server has a journal: how many entries it had taken before the latest request.
        self._journal_entries: int | None = None
        self._reporter: UsedUpReporter | None = None
        self._backoff = Backoff()
        self._quiet_since = self._probe_at = time.monotonic()

    @property
    def items_held(self) -> int:
        """Items that have arrived or been asked for, and are not yet taken."""
        return len(self.records) + self._requested

    def poll(self, count: int, ahead: int = 0, patience: float = POLL_SECONDS) -> bool:
        """Works towards `count` records, asking for up to `ahead` more. True once it has them."""
        deadline, had = time.monotonic() + patience, len(self.records)
        if not self._stream and len(self.records) < count and self._backoff.remaining:
            time.sleep(min(patience, self._backoff.remaining))
            return False
        try:
            while True:
                if self._errors:
                    raise self._errors.pop(0)
                self._request(count, ahead)
                if len(self.records) >= count:
                    return True
                if not self._receive(count, deadline):
                    if len(self.records) > had and self.wait_reason is retry.NO_ANSWER_YET:
                        self.wait_reason = ARRIVING_SLOWLY
                    return False
        except Unreachable as error:
            self.wait_reason = retry.unreachable(error)
            self._backoff.note_failure()
            time.sleep(patience)
            return len(self.records) >= count

    def take(self, count: int) -> list[RawItem]:
        taken = self.records[:count]
        del self.records[:count]
        return taken

    def close(self) -> int:
        """Returns how many items it took from the table, or may have, and never handed over."""
        unused, self.records = self.items_held, []
        self._disconnect()
        if self._reporter:
            self._reporter.close()
        return unused

    def _request(self, count: int, ahead: int) -> None:
        if self._consumes:
            if not self._requested and len(self.records) < count:
                self._request_consuming(count - len(self.records), is_reading_ahead=ahead > 0)
            return
        wanted = count + ahead - self.items_held
        # A request has a fixed cost, so the read-ahead is topped up by thirds.
        if wanted > 0 and (self.items_held < count or wanted >= ahead // 3):
            self._send(self._stream or self._connect(), wanted)

    def _request_consuming(self, wanted: int, is_reading_ahead: bool) -> None:
        stream = self._stream or self._connect()
        if stream.error or stream.is_closed:
            return  # `_receive` is about to hear of it
        if not self._available and (table := self._probe(stream, wanted)):
            # Items stay in the table until the batch can be whole, so giving up loses none. But a
            # batch that the table can never hold at once has to be gathered in parts.
            is_stuck = not table.inserts_allowed or table.size >= table.max_size
            if table.samples_allowed >= wanted or is_stuck or is_reading_ahead:
                self._available = int(min(table.samples_allowed, wanted))
        item_bytes = self._item_bytes * (1 if self._has_measured_items else _ITEMS_A_CHUNK)
        if count := min(self._available, wanted, 1 + int(_CONSUMING_REQUEST_BYTES / item_bytes)):
            queued = (count - 1) * item_bytes - _SOCKET_BUFFER_BYTES if count > 1 else 0
            seconds = _CONSUMING_REQUEST_SECONDS + max(0, queued) / retry.SLOWEST_BYTES_A_SECOND
            self._available -= count
            self._send(stream, count, seconds)

    def _send(self, stream: Stream, count: int, seconds: float = 0) -> None:
        if stream.error or stream.is_closed:
            return
        request = SampleRequest(table=self._table.name, num_samples=count)
        request.rate_limiter_timeout.milliseconds = int(seconds * 1000)  # 0 never expires
        if not self._requested:
            self._note_progress()
        stream.send(request.SerializeToString())
        self._requested += count
        time.sleep(0)  # gRPC's thread needs the GIL to send, before we decode for a while

    def _receive(self, count: int, deadline: float) -> bool:
        """Takes in one response. False when the time is up."""
        now = time.monotonic()
        pause = deadline - now
        if not self._requested:  # poll the table again, at growing intervals
            pause = min(pause, max(0.0005, (now - self._quiet_since) / 4))
        try:
            response = self._responses.get(timeout=max(0.0, pause))
        except queue.Empty:
            if self._stream and self._requested and time.monotonic() >= self._probe_at:
                self._probe(self._stream, count - len(self.records))
                self._probe_at = time.monotonic() + retry.REFRESH_SECONDS / 2
            return time.monotonic() < deadline
        if response is None:
            self._end_stream()
            return time.monotonic() < deadline
        try:
            results = self._reader.read(response)
        except ReplayError:
            self._disconnect()
            raise
        self._requested -= len(results)
        if self._consumes and results:
            self._item_bytes = max(self._item_bytes, len(response) / len(results))
            self._has_measured_items = True
        records = [result for result in results if type(result) is tuple]
        self.records += records
        if self._consumes and self._journal_entries is not None:
            self._report_used_up(records, self._journal_entries)
        self._errors += [result for result in results if isinstance(result, ReplayError)]
        self._note_progress()
        self.wait_reason = retry.NO_ANSWER_YET
        return True

    def _report_used_up(self, records: list[RawItem], sent_after: int) -> None:
        if keys := [key for key, *_, uses, _ in records if uses >= self._table.max_times_sampled]:
            self._reporter = self._reporter or UsedUpReporter(self._connection, self._table.name)
            self._reporter.add(keys, sent_after)

    def _probe(self, stream: Stream, wanted: int) -> TableInfo | None:
        """Finds out why items are not coming. None if the server has yet to say."""
        server = stream.probe()
        table = server.table(self._table.name) if server else None
        if server and not self._requested:
            self._journal_entries = server.journal_entries
        if stream.link_reason:  # even a queue that looks empty: its items may be on their way
            self.wait_reason = stream.link_reason
        elif table:
            self.wait_reason = retry.why_no_samples(table, wanted)
        return table

    def _note_progress(self) -> None:
        self._quiet_since = time.monotonic()
        self._probe_at = self._quiet_since + POLL_SECONDS

    def _connect(self) -> Stream:
        self._responses = queue.SimpleQueue()
        stream = Stream(self._connection, "SampleStream", self._responses.put)
        try:
            require_same_items(self._table, stream.server)
        except ReplayError:
            stream.close()
            raise
        self.wait_reason = retry.why_no_samples(stream.server.table(self._table.name), 1)
        self._backoff.reset()
        self._reader.restart()
        self._stream = stream
        return stream

    def _end_stream(self) -> None:
        assert self._stream and self._stream.error
        error, expired, requested = self._stream.error, self._stream.expired, self._requested
        self._disconnect()
        if expired:
            return
        if self._consumes and requested:
            self.maybe_lost += requested
            log.warning(
                "the connection to %s broke while %d items of %r were asked for; any that the "
                "server had already sent are lost",
                *(self._connection.address, requested, self._table.name),
            )
        raise error

    def _disconnect(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream, self._requested, self._available = None, 0, 0


def _largest_item_bytes(table: TableInfo, signature: Nest) -> float:
    """An upper bound on an item's size, from the declaration. Infinite if there is none."""
    kind, rows = table.declaration and table.declaration.kind, math.inf
    if isinstance(kind, Sequence | Episode):
        rows = kind.length if isinstance(kind, Sequence) else kind.max_length
    size: float = _INFO_BYTES
    for leaf in nests.leaves(signature):
        if leaf.dtype == nests.STRING:
            return math.inf
        size += leaf.dtype.itemsize * math.prod(rows if n is None else n for n in leaf.shape)
    return size
