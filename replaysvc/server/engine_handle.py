"""Starts one engine process, sends it commands, and watches its log for faults."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import queue
import re
import secrets
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from replaysvc.config.model import Config
from replaysvc.errors import ReplayError
from replaysvc.server import events, processes
from replaysvc.server.engine import LOADED_LINE, PROTOCOL_VERSION
from replaysvc.server.install.runtime import Runtime
from replaysvc.server.resources import OpenFiles
from replaysvc.server.settings import Settings
from replaysvc.wire.codec import schema
from replaysvc.wire.control import journal
from replaysvc.wire.generated.reverb_pb2 import TableCheckpoint
from replaysvc.wire.reserved import item_tables, reserved_tables
from replaysvc.wire.rpc.retry import POLL_SECONDS

# Relative to the engine's folder: Reverb reads the path as a glob, and deletes what matches.
_SAVES = "unpublished"

# The only signs that Reverb gives of these faults are lines in its log.
_WORKER_DIED = "worker encountered a fatal error"
_INFINITE_SUM = re.compile(r"has approximation error -?(inf|nan)")
_DRAW_MISSED = re.compile(r"\(target_weight: (\S+) >= picked_weight:(\S+)\)")
_CHUNKS_READ = re.compile(r"(\d+) records have been read so far")
_ITEMS_LOADED = re.compile(r"(\d+) items have been successfully loaded from checkpoint")
# Rounding makes a draw miss once in a long while. In a ruined table most draws do.
_MISSES, _MISSES_WITHIN_SECONDS = 8, 60


class EngineDied(ReplayError):
    """The engine's process ended."""


class EngineRefused(ReplayError):
    """Reverb answered a command with an error."""


class Engine:
    def __init__(self, runtime: Runtime, folder: Path) -> None:
        self._runtime = runtime
        self._private_socket = f"replaysvc-{secrets.token_hex(16)}"
        # For the supervisor's own calls. It works even while the port refuses clients.
        self.private_address = f"unix-abstract:{self._private_socket}"
        self.saves = folder / _SAVES
        self.open_files = OpenFiles()
        # A fault inside Reverb that only a restart repairs.
        self.fault: str | None = None
        self.table_died = False
        self.chunks_read = self.items_loaded = 0
        self._has_logged_loading = threading.Event()
        self._killed_because: str | None = None
        self._last_lines: collections.deque[str] = collections.deque(maxlen=8)
        self._misses: collections.deque[float] = collections.deque(maxlen=_MISSES)
        self._answers: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
        # The engine dies with the thread that starts it, so this must be the main one.
        self._process = processes.start_engine(runtime.python, folder)
        self.pid = self._process.pid
        self._readers = [
            threading.Thread(target=target, daemon=True)
            for target in (self._read_answers, self._read_log)
        ]
        for reader in self._readers:
            reader.start()

    def load(
        self,
        config: Config,
        port: int,
        settings: Settings,
        checkpoint: Path | None,
        while_waiting: Callable[[], None],
    ) -> None:
        """Returns once the checkpoint is loaded. The port stays closed until "open"."""
        journal_tables = journal.TABLES if settings.has_journal else {}
        entries = {**item_tables(config), **reserved_tables(config), **journal_tables}.items()
        tables = [schema.encode_table(*entry) for entry in entries]
        plan = {
            "protocol": PROTOCOL_VERSION,
            "supervisor_pid": os.getpid(),
            "reverb_library": str(self._runtime.reverb_library),
            "tensorflow_library": str(self._runtime.tensorflow_library),
            "port": port,
            "loopback": settings.listen == "loopback",
            "tables": [_table_arguments(table) for table in tables],
            "private_socket": self._private_socket,
            "folder": str(self.saves.parent),
            "saves": _SAVES,
            "restore": checkpoint and str(checkpoint),
        }
        self.command(plan, while_waiting)
        while not self._has_logged_loading.wait(POLL_SECONDS):
            self.require_alive()

    def command(self, message: Any, while_waiting: Callable[[], None]) -> None:
        """Sends a command and waits for its answer, calling `while_waiting` often meanwhile."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=self._process.stdin, flush=True)
        while True:
            try:
                answer = self._answers.get(timeout=POLL_SECONDS)
                break
            except queue.Empty:
                self.require_alive()
                while_waiting()
        if "fatal" in answer:
            raise ReplayError(f"the engine cannot run: {answer['fatal']}")
        if "error" in answer:
            raise EngineRefused(answer["error"][:1000])

    def require_alive(self) -> None:
        code = self._process.poll()
        if code is None:
            return
        for reader in self._readers:
            reader.join()
        if not self._answers.empty():
            return  # `command` first reports the answer, which says why it ended
        if code != -signal.SIGKILL:
            lines, self._last_lines = self._last_lines, collections.deque()  # log them only once
            for line in lines:
                events.error("engine_output", f"engine: {line}")
        raise EngineDied(f"the engine {self._killed_because or processes.describe_exit(code)}")

    def resume(self) -> None:
        """Continues an engine that SIGSTOP has frozen."""
        self._process.send_signal(signal.SIGCONT)

    def kill(self, because: str | None = None) -> None:
        self._killed_because = because
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for reader in self._readers:
            reader.join()
        with contextlib.suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)

    def _read_answers(self) -> None:
        for line in self._process.stdout or ():
            message = json.loads(line)
            if "open_files" in message:
                self.open_files = OpenFiles(**message["open_files"])
            else:
                self._answers.put(message)

    def _read_log(self) -> None:
        for line in self._process.stderr or ():
            if line.rstrip().endswith(LOADED_LINE):
                self._has_logged_loading.set()
            elif match := _ITEMS_LOADED.search(line):
                self.items_loaded += int(match[1])
            self._last_lines.append(line.rstrip()[:500])
            if match := _CHUNKS_READ.search(line):
                self.chunks_read = int(match[1])
            self.table_died |= _WORKER_DIED in line
            self.fault = self.fault or self._fault_in(line)

    def _fault_in(self, line: str) -> str | None:
        if _WORKER_DIED in line:
            return f"a table stopped working: {line.partition(_WORKER_DIED)[2].strip(': ').strip()}"
        if _INFINITE_SUM.search(line):
            return "an infinite priority has ruined a table's sampling"
        # A miss by under a hundredth of the weight is rounding, and skews nothing.
        if (miss := _DRAW_MISSED.search(line)) and not float(miss[1]) < 1.01 * float(miss[2]):
            self._misses.append(now := time.monotonic())
            if len(self._misses) == _MISSES and now - self._misses[0] < _MISSES_WITHIN_SECONDS:
                return "priorities that are all zero, or infinite, have ruined a table's sampling"
        return None


def _table_arguments(table: TableCheckpoint) -> dict[str, Any]:
    """The table in JSON, as the engine has no protobuf library."""
    limiter, has_signature = table.rate_limiter, table.HasField("signature")
    return {
        "name": table.table_name,
        "sampler": table.sampler.SerializeToString().hex(),
        "remover": table.remover.SerializeToString().hex(),
        "max_size": table.max_size,
        "max_times_sampled": table.max_times_sampled,
        "rate_limiter": {
            "samples_per_insert": limiter.samples_per_insert,
            "min_size_to_sample": limiter.min_size_to_sample,
            "min_diff": limiter.min_diff,
            "max_diff": limiter.max_diff,
        },
        "signature": table.signature.SerializeToString().hex() if has_signature else None,
    }
