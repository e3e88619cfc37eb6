"""Watches a serving engine, and publishes the status through it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import MutableMapping

from replaysvc.config.memory import format_bytes
from replaysvc.config.model import RESERVED_PREFIX
from replaysvc.errors import ReplayError
from replaysvc.server import events, resources
from replaysvc.server.control.weights import WeightsWatcher
from replaysvc.server.engine_handle import Engine
from replaysvc.server.storage.step_tables import StepLogs
from replaysvc.server.watching.diagnosis import NEARLY_FULL
from replaysvc.server.watching.state import ServerState
from replaysvc.wire.generated.reverb_pb2 import ServerInfoResponse
from replaysvc.wire.rpc import messages
from replaysvc.wire.rpc.channel import Channel
from replaysvc.wire.rpc.retry import ATTEMPT_SECONDS, REFRESH_SECONDS
from replaysvc.wire.tables import decode_table, with_counts

_MIN_PAUSE_SECONDS = 0.02
_RECOVERY_SECONDS = 2.5
_SILENT = "the engine does not answer"


class Publisher:
    def __init__(
        self, state: ServerState, step_logs: StepLogs, engine: Engine, hang_timeout: float
    ) -> None:
        self.has_published = False
        self._state, self._step_logs = state, step_logs
        self._engine = engine
        self._hang_timeout = hang_timeout
        self._weights = WeightsWatcher(state)
        self._silent_seconds = 0.0
        self._memory_was_high = False
        self._out_of_files_until = 0.0
        self._closed = False
        self._channel = Channel(engine.private_address)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._state.changed.set()
        self._channel.close()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            began = time.monotonic()
            self._state.changed.clear()
            self._check_open_files()
            try:
                self._weights.update(self._channel, ATTEMPT_SECONDS)
                self._publish()
                self._fetch_table_info()
            except ReplayError:
                self._handle_no_answer(time.monotonic() - began)
            else:
                self.has_published, self._silent_seconds = True, 0.0
                self._record_history()
            time.sleep(_MIN_PAUSE_SECONDS)
            if not self._closed:
                self._state.changed.wait(began + REFRESH_SECONDS - time.monotonic())
        self._channel.close()

    def _publish(self) -> None:
        memory = sum(map(resources.resident_bytes, (self._engine.pid, os.getpid())))
        with self._state.edit(announce=False) as status:
            status.published_at, status.memory_bytes = time.time(), memory
            message, limit = status.SerializeToString(), status.memory_limit_bytes
        self._state.memory_estimate.update(self._state.read())
        if memory > NEARLY_FULL * limit and not self._memory_was_high:
            self._memory_was_high = True
            events.warning(
                "memory_high",
                f"the server holds {format_bytes(memory)} of the {format_bytes(limit)} that it "
                "may: lower a table's max_size, or the system will kill the engine",
            )
        messages.post(self._channel, messages.STATUS_TABLE, message, ATTEMPT_SECONDS)

    def _fetch_table_info(self) -> None:
        info = ServerInfoResponse.FromString(self._channel.call("ServerInfo", b"", ATTEMPT_SECONDS))
        own = (table for table in info.table_info if not table.name.startswith(RESERVED_PREFIX))
        tables = {
            table.name: decode_table(table, self._state.declarations[table.name]) for table in own
        }
        for name, log in self._step_logs.tables.items():
            tables[name] = with_counts(log.table, log.counts())
        with self._state.edit(announce=False) as status:
            for name, now in tables.items():
                was = self._state.tables.get(name, now)
                if self.has_published:  # until then, `was` is an earlier engine's reading
                    self._state.table_counters.add(was, now)
                inserts_stuck = not now.inserts_allowed and now.inserts == was.inserts
                samples_stuck = not now.samples_allowed and now.samples == was.samples
                _track_blocked(status.inserts_blocked_since, name, inserts_stuck)
                _track_blocked(status.samples_blocked_since, name, samples_stuck)
        self._state.tables = tables
        if self._state.unavailable == _SILENT:
            self._state.unavailable = None

    def _record_history(self) -> None:
        state = self._state
        if state.history.is_due:
            state.adders.tick()
            state.readers.tick()
            state.history.record(
                state.tables, state.table_counters, state.adders, state.read().memory_bytes
            )

    def _check_open_files(self) -> None:
        state, files = self._state, self._engine.open_files
        # Clients that come and go at the limit would otherwise flip the state every second.
        if not files.free_for_clients or files.refused > state.open_files.refused:
            self._out_of_files_until = time.monotonic() + _RECOVERY_SECONDS
        state.open_files = files
        is_out_of_files = time.monotonic() < self._out_of_files_until
        if is_out_of_files and not state.refusing_clients:
            problem = (
                f"new connections are refused, as the engine is near its limit of {files.limit:,} "
                "open files: raise the hard limit (ulimit -Hn), or connect fewer clients"
            )
            events.error("refusing_clients", problem, limit=files.limit)
            state.refusing_clients = problem
        elif state.refusing_clients and not is_out_of_files:
            events.info("accepting_clients", "new connections are accepted again")
            state.refusing_clients = None

    def _handle_no_answer(self, seconds: float) -> None:
        if self._closed:
            return
        # A save stalls the tables for a while. `saving.StallWatchdog` detects a hang then.
        if not self._state.engine_is_saving:
            # Capped, so that waking a suspended machine does not count against the engine.
            self._silent_seconds += min(max(seconds, REFRESH_SECONDS), 2 * ATTEMPT_SECONDS)
        if self._silent_seconds > self._hang_timeout:
            self._engine.kill(f"gave no answer for {self._hang_timeout:g} s and was killed")
        elif self._silent_seconds > 2 * ATTEMPT_SECONDS and self._state.unavailable is None:
            self._state.unavailable = _SILENT
            events.warning("engine_silent", _SILENT)
        self._channel.close()
        self._channel = Channel(self._engine.private_address)


def _track_blocked(since: MutableMapping[str, float], table: str, blocked: bool) -> None:
    if not blocked:
        since.pop(table, None)
    elif table not in since:
        since[table] = time.time()
