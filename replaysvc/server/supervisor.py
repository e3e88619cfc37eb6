"""Keeps an engine serving: restores, saves, and replaces it when it crashes or breaks."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from replaysvc.checkpoints.data_directory import DataDirectory
from replaysvc.config.model import Config, Table
from replaysvc.config.sampling import Prioritized
from replaysvc.errors import ReplayError
from replaysvc.server import events, ports, refusals
from replaysvc.server.control import announcements, messages
from replaysvc.server.control.publisher import Publisher
from replaysvc.server.engine_handle import Engine, EngineDied, EngineRefused
from replaysvc.server.settings import Settings
from replaysvc.server.storage.journal import Journal
from replaysvc.server.storage.restoring import Restored, Restorer
from replaysvc.server.storage.saving import SaveAbandoned, SaveFailed, Saver, is_finished
from replaysvc.server.storage.step_tables import StepLogs
from replaysvc.server.watching import admin
from replaysvc.server.watching.state import ServerState
from replaysvc.wire.rpc.retry import POLL_SECONDS

# After an engine has served this long, the counts of crashes and repairs in a row start again.
_STEADY_SECONDS = 60
_MAX_CRASHES_IN_A_ROW = 5
_STOCK_RECONNECT_SECONDS = 15
# The journal asks for a save again only this long after one that failed.
_RETRY_SECONDS = 10
_NOTHING_IS_KEPT = "this server keeps nothing: start it with --data-dir"


class _Stopped(Exception):
    """A stop came while there was nothing to save."""


class Stop:
    """Set by SIGTERM, SIGINT and SIGHUP. A second signal does not cut the final save short."""

    def __init__(self) -> None:
        self.requested = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self.request)

    def request(self, *_: object) -> None:
        self.requested = True

    def check(self) -> None:
        if self.requested:
            raise _Stopped


def run(config: Config, settings: Settings, stop: Stop) -> None:
    """Serves until a stop is requested. Must run in the main thread."""
    # While a save is verified, the journal's thread would wait 5 ms for the GIL after every call.
    sys.setswitchinterval(0.0005)
    try:
        with contextlib.suppress(_Stopped), contextlib.ExitStack() as stack:
            _start_supervisor(config, settings, stop, stack).run()
    except OSError as error:
        raise ReplayError(f"the server cannot go on: {error}") from None
    events.info("stopped", "stopped")


def _start_supervisor(
    config: Config, settings: Settings, stop: Stop, stack: contextlib.ExitStack
) -> _Supervisor:
    """Takes the ports and the data directory, which `stack` releases."""
    config = config.without_retired_keys()
    state = ServerState(config, settings)
    port = stack.enter_context(ports.bind(settings.port, loopback=False)).getsockname()[1]
    folder = settings.data_dir or stack.enter_context(
        tempfile.TemporaryDirectory(prefix="replaysvc-", ignore_cleanup_errors=True)
    )
    store = stack.enter_context(DataDirectory.locked(Path(folder).absolute()))
    admin_port = stack.enter_context(admin.serving(state, settings))
    announcements.announce_settings(settings, state)
    supervisor = _Supervisor(config, settings, stop, state, store, port, admin_port)
    stack.callback(supervisor.recreate_temporary_folder)  # the store expects it as it closes
    return supervisor


class _Supervisor:
    def __init__(
        self,
        config: Config,
        settings: Settings,
        stop: Stop,
        state: ServerState,
        store: DataDirectory,
        port: int,
        admin_port: int,
    ) -> None:
        self._config = config
        self._settings = settings
        self._stop = stop
        self._state = state
        self._store = store
        self._port = port
        self._admin_port = admin_port
        self._step_logs = StepLogs(config, settings, store, state)
        self._restorer = Restorer(config, settings, store, self._step_logs, port, stop.check)
        self._saver = Saver(config, settings, store, self._step_logs, state)
        self._checkpoint_requests: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._journal = Journal(config, settings, store, state) if settings.has_journal else None
        # The save in progress, and the requests that wait for it.
        self._saving: tuple[Future[Path], list[int]] | None = None
        self._retry_at = -math.inf
        self._serving_since: float | None = None
        self._has_served = False
        self._last_save = time.monotonic()
        self._crashes_in_a_row = 0
        self._repairs_in_a_row = 0

    def run(self) -> None:
        while not self._stop.requested:
            try:
                self._run_one_engine()
            except EngineDied as death:
                self._after_crash(death)

    def recreate_temporary_folder(self) -> None:
        """A server with no data directory works in /tmp, which systems clean while it runs."""
        if self._settings.data_dir:
            return
        path = self._store.path
        path.mkdir(0o700, parents=True, exist_ok=True)
        if path.lstat().st_uid != os.geteuid():
            raise ReplayError(f"the temporary folder {path} now belongs to another user")
        self._store.scratch.mkdir(parents=True, exist_ok=True)
        if self._has_served and not self._store.has_served:
            self._store.note_serving(False)  # or the next start would not report what a crash lost

    def _run_one_engine(self) -> None:
        self.recreate_temporary_folder()
        self._serving_since, self._state.unavailable = None, "restoring"
        restored = self._restorer.restore()
        with contextlib.closing(restored.engine) as engine:
            announcements.announce_start(restored, self._store, self._state)
            if restored.checkpoint and restored.checkpoint.manifest and not restored.is_seed:
                self._saver.note_newest(restored.checkpoint.path, restored.checkpoint.manifest)
            self._store.note_serving(self._settings.has_journal)
            if self._journal:
                self._journal.begin_run(restored.own_taken_at)
            try:
                engine.command("open", self._saver.watchdog(engine))
            except EngineRefused as error:
                raise ReplayError(f"cannot listen on port {self._port}: {error}") from None
            self._serve(engine, restored)
            if not self._stop.requested:
                self._repair(engine)
            elif self._settings.data_dir:
                self._state.unavailable = "stopping"
                events.info("stopping", "stopping: clients are cut off, and everything is saved")
                self._save_everything(engine, "on stopping")
        if engine.table_died and self._repairs_in_a_row > 1 and not self._stop.requested:
            self._refuse_bad_writers()

    def _serve(self, engine: Engine, restored: Restored) -> None:
        """Returns when it is time to stop, or to repair."""
        state = self._state
        with contextlib.ExitStack() as stack:
            if self._journal:
                stack.enter_context(self._journal.draining(engine))
            stack.enter_context(self._step_logs.serving(engine))
            publisher = Publisher(state, self._step_logs, engine, self._settings.hang_timeout)
            stack.callback(publisher.close)
            reader = messages.MessageReader(
                state, self._step_logs, engine.private_address, self._checkpoint_requests
            )
            stack.callback(reader.close)
            stack.callback(self._end_save)
            while not publisher.has_published:
                engine.require_alive()
                time.sleep(0.005)
            self._serving_since, self._has_served, state.unavailable = time.monotonic(), True, None
            announcements.announce_serving(self._config, self._port, self._admin_port, engine.pid)
            is_unsaved = restored.is_seed or restored.discarded or restored.used_journal
            if is_unsaved and self._settings.data_dir:
                self._start_save(engine, "on starting")
            # A client that keeps sending bad priorities must not keep the server down.
            next_repair = time.monotonic() + min(2 ** max(0, self._repairs_in_a_row - 1) - 1, 30)
            while not self._stop.requested:
                engine.require_alive()
                if engine.fault and time.monotonic() >= next_repair:
                    return
                if self._saving and self._saving[0].done():
                    self._end_save()
                if not self._saving and (reason := self._reason_to_save(engine)):
                    self._start_save(engine, reason)
                if self._journal:
                    self._journal.report()
                time.sleep(POLL_SECONDS)

    def _reason_to_save(self, engine: Engine) -> str | None:
        if not self._checkpoint_requests.empty():
            return "on request"
        if any(map(is_finished, engine.saves.glob("*"))):
            return "for a stock client"
        if self._journal and self._journal.wants_save and time.monotonic() >= self._retry_at:
            return "to shorten the journal"
        period = (self._settings.data_dir and self._settings.checkpoint_every) or math.inf
        return "on the timer" if time.monotonic() - self._last_save >= period else None

    def _start_save(self, engine: Engine, reason: str) -> None:
        # A request that comes during this save waits for the next, which has its sender's items.
        pending = self._checkpoint_requests
        request_ids = [pending.get() for _ in range(pending.qsize())]
        if not self._settings.data_dir:
            shutil.rmtree(engine.saves, ignore_errors=True)
            events.warning(
                "checkpoint_refused", f"a checkpoint was asked for, but {_NOTHING_IS_KEPT}"
            )
            messages.reply(self._state, request_ids, error=_NOTHING_IS_KEPT)
            return
        self._saving = self._saver.start(engine, self._journal, reason), request_ids

    def _end_save(self) -> None:
        """Ends any save in progress, and replies. With no journal, the save must finish."""
        if not self._saving:
            return
        (save, request_ids), self._saving = self._saving, None
        if self._journal:
            self._saver.abandon(save)
        try:
            path = save.result()
        except SaveAbandoned:
            pass  # clients ask the next engine again
        except (SaveFailed, EngineDied) as error:
            messages.reply(self._state, request_ids, error=str(error))
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        else:
            messages.reply(self._state, request_ids, result=events.printable(str(path)))
        self._last_save = time.monotonic()

    def _save_everything(self, engine: Engine, reason: str) -> None:
        self.recreate_temporary_folder()
        engine.resume()
        engine.command("seal", self._saver.watchdog(engine))
        self._store.note_saved_all(self._saver.save(engine, self._journal, reason))

    def _repair(self, engine: Engine) -> None:
        """Moves the data to a new engine: loading rebuilds what a bad priority has broken."""
        fault = self._state.unavailable = f"repairing: {engine.fault}"
        events.error("repairing", f"{fault}. The engine is restarted with its data")
        self._repairs_in_a_row = 1 + (0 if self._ran_steadily() else self._repairs_in_a_row)
        with self._state.edit() as status:
            status.repairs += 1
        try:
            self._save_everything(engine, "for the repair")
        except (SaveFailed, EngineRefused, OSError):
            events.error("repair_failed", "its data cannot be saved: using the last checkpoint")

    def _refuse_bad_writers(self) -> None:
        deadline = time.monotonic() + _STOCK_RECONNECT_SECONDS

        def refused(writer: str, problem: str) -> None:
            nonlocal deadline
            deadline = min(deadline, time.monotonic() + 1)
            events.error("writer_refused", f"refused the writer at {writer}: {problem}")

        events.warning("refusing", "a table died again: waiting for the writer that resends to it")
        host = "127.0.0.1" if self._settings.listen == "loopback" else "[::]"
        tables = [name for name, table in self._config.tables.items() if _is_prioritized(table)]
        with refusals.refusing_bad_priorities(f"{host}:{self._port}", tables, refused):
            self._wait_until(lambda: deadline)

    def _after_crash(self, death: EngineDied) -> None:
        if self._stop.requested:
            if self._settings.data_dir and self._serving_since is not None:
                raise ReplayError(f"{death} before the final checkpoint was made")
            return
        if not self._has_served:
            raise ReplayError(f"{death} as it started")
        self._crashes_in_a_row = 1 + (0 if self._ran_steadily() else self._crashes_in_a_row)
        if self._crashes_in_a_row >= _MAX_CRASHES_IN_A_ROW:
            count = self._crashes_in_a_row
            raise ReplayError(f"{death}: giving up on a crash loop, {count} crashes in a row")
        delay = 0.25 * 2 ** (self._crashes_in_a_row - 1)
        self._state.unavailable = "restarting after a crash"
        with self._state.edit() as status:
            status.crashes += 1
        events.error("crashed", f"{death}: restarting it in {delay:g} s", delay=delay)
        restart_at = time.monotonic() + delay
        self._wait_until(lambda: restart_at)

    def _ran_steadily(self) -> bool:
        since = self._serving_since
        return since is not None and time.monotonic() - since > _STEADY_SECONDS

    def _wait_until(self, deadline: Callable[[], float]) -> None:
        while time.monotonic() < deadline() and not self._stop.requested:
            time.sleep(POLL_SECONDS)


def _is_prioritized(table: Table) -> bool:
    return isinstance(table.sampler, Prioritized) or isinstance(table.remover, Prioritized)
