"""Draws items from one table of one server, through restarts and broken links."""

from __future__ import annotations

import queue
import time

from replaysvc.errors import ReplayError
from replaysvc.specs.nests import Nest
from replaysvc.wire.codec.decode import Record
from replaysvc.wire.codec.responses import ResponseReader
from replaysvc.wire.generated.reverb_pb2 import SampleRequest
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.channel import Unreachable
from replaysvc.wire.rpc.connection import Connection, ServerInfo
from replaysvc.wire.rpc.retry import log
from replaysvc.wire.rpc.shards import require_same_items
from replaysvc.wire.rpc.stream import Stream
from replaysvc.wire.tables import TableInfo

POLL_SECONDS = 0.05
_FIRST_PROBE_SECONDS = 0.05
_PROBE_SECONDS = 0.5
# A request outlives its sampler, so where it would eat items it must expire soon.
_CONSUMING_REQUEST_MS = 200


class Sampler:
    """For one thread. `poll` never waits long; its caller decides when to give up."""

    def __init__(self, connection: Connection, table: TableInfo, signature: Nest) -> None:
        self.wait_reason = retry.NO_ANSWER_YET
        self.records: list[Record] = []
        # Items that broken streams may have taken from a table which sampling consumes.
        self.maybe_lost = 0
        self._connection, self._table = connection, table
        self._consumes = table.max_times_sampled > 0
        self._reader = ResponseReader(signature)
        self._stream: Stream | None = None
        self._responses: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._errors: list[ReplayError] = []
        self._requested = 0
        self._quiet_since = self._probe_at = time.monotonic()

    def poll(self, count: int, ahead: int = 0, patience: float = POLL_SECONDS) -> bool:
        """Works towards `count` records, asking for up to `ahead` more. True once it has them."""
        deadline = time.monotonic() + patience
        try:
            while True:
                if self._errors:
                    raise self._errors.pop(0)
                self._request(count, ahead)
                if len(self.records) >= count:
                    return True
                if not self._receive(count, deadline):
                    return False
        except Unreachable as error:
            self.wait_reason = retry.unreachable(error)
            time.sleep(patience)
            return False

    def take(self, count: int) -> list[Record]:
        taken = self.records[:count]
        del self.records[:count]
        return taken

    def close(self) -> int:
        """Returns how many items it took from the table, or may have, and never handed over."""
        unused, self.records = len(self.records) + self._requested, []
        self._disconnect()
        return unused

    def _request(self, count: int, ahead: int) -> None:
        coming = len(self.records) + self._requested
        wanted = count + ahead - coming
        # A request has a fixed cost, so the read-ahead is topped up by thirds.
        if wanted <= 0 or (coming >= count and wanted < ahead // 3):
            return
        stream = self._stream or self._connect()
        if self._consumes and not ahead:
            wanted = self._deliverable(stream, wanted)
        if wanted and not (stream.error or stream.is_closed):
            request = SampleRequest(table=self._table.name, num_samples=wanted)
            if self._consumes:
                request.rate_limiter_timeout.milliseconds = _CONSUMING_REQUEST_MS
            if not self._requested:
                self._note_progress()
            stream.send(request.SerializeToString())
            self._requested += wanted
            time.sleep(0)  # gRPC's thread needs the GIL to send, before we decode for a while

    def _deliverable(self, stream: Stream, wanted: int) -> int:
        """Leaves items in the table until the batch can be whole, so giving up loses none."""
        table = self._diagnose(stream.probe(), wanted)
        if table.samples_allowed >= wanted:
            return wanted
        # A batch that the table can never hold at once has to be gathered in parts.
        is_stuck = not table.inserts_allowed or table.size >= table.max_size
        return int(table.samples_allowed) if is_stuck else 0

    def _receive(self, count: int, deadline: float) -> bool:
        """Takes in one response. False when the time is up."""
        now = time.monotonic()
        pause = deadline - now
        if not self._requested:  # the table is looked at again, ever less often
            pause = min(pause, max(0.0005, (now - self._quiet_since) / 4))
        try:
            response = self._responses.get(timeout=max(0.0, pause))
        except queue.Empty:
            if self._stream and self._requested and time.monotonic() >= self._probe_at:
                self._diagnose(self._stream.probe(), count - len(self.records))
                self._probe_at = time.monotonic() + _PROBE_SECONDS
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
        self.records += [result for result in results if type(result) is tuple]
        self._errors += [result for result in results if isinstance(result, ReplayError)]
        self._note_progress()
        self.wait_reason = retry.NO_ANSWER_YET
        return True

    def _diagnose(self, view: ServerInfo, wanted: int) -> TableInfo:
        table = view.table(self._table.name)
        self.wait_reason = retry.why_no_samples(table, wanted)
        return table

    def _note_progress(self) -> None:
        self._quiet_since = time.monotonic()
        self._probe_at = self._quiet_since + _FIRST_PROBE_SECONDS

    def _connect(self) -> Stream:
        self._responses = queue.SimpleQueue()
        stream = Stream(self._connection, "SampleStream", self._responses.put)
        try:
            require_same_items(self._table, stream.view)
        except ReplayError:
            stream.close()
            raise
        self._diagnose(stream.view, 1)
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
        self._stream, self._requested = None, 0
