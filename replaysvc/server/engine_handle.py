"""The supervisor's hold on one engine process."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import queue
import re
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from replaysvc.config.model import Config
from replaysvc.errors import ReplayError
from replaysvc.server import children, logs
from replaysvc.wire.codec import schema

# Relative to the engine's folder: Reverb reads the path as a glob, and deletes what matches.
_SAVES = "unpublished"
_TICK_SECONDS = 0.05

# The only signs that Reverb gives of these faults are lines in its log.
_WORKER_DIED = "worker encountered a fatal error"
_INFINITE_SUM = re.compile(r"has approximation error -?(inf|nan)")
_DRAW_MISSED = "Target weight should be smaller than picked weight"
_CHUNKS_READ = re.compile(r"(\d+) records have been read so far")
# Rounding makes a draw miss once in a long while. In a ruined table most draws do.
_MISSES, _MISSES_WITHIN_SECONDS = 8, 60


class EngineDied(ReplayError):
    """The engine's process ended."""


class EngineRefused(ReplayError):
    """Reverb answered a command with an error."""


class Engine:
    def __init__(self, folder: Path) -> None:
        self.saves = folder / _SAVES
        # What has gone wrong inside Reverb that only a new engine can mend.
        self.fault: str | None = None
        self.table_died = False
        self.chunks_read = 0
        self._killed_because: str | None = None
        self._last_lines: collections.deque[str] = collections.deque(maxlen=8)
        self._misses: collections.deque[float] = collections.deque(maxlen=_MISSES)
        self._answers: queue.SimpleQueue[str] = queue.SimpleQueue()
        # The engine dies with the thread that starts it, so this must be the main one.
        self._process = children.start("replaysvc.server.engine", folder)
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
        loopback: bool,
        checkpoint: Path | None,
        waiting: Callable[[], None],
    ) -> None:
        declared = [schema.encode_table(*entry) for entry in config.tables.items()]
        tables = [*declared, *schema.reserved_tables()]
        plan = {
            "supervisor_pid": os.getpid(),
            "port": port,
            "loopback": loopback,
            "tables": [table.SerializeToString().hex() for table in tables],
            "saves": _SAVES,
            "restore": checkpoint and str(checkpoint),
        }
        self.command(plan, waiting)

    def command(self, message: Any, waiting: Callable[[], None]) -> None:
        """Returns when the engine has done it, and calls `waiting` often until then."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=self._process.stdin, flush=True)
        while True:
            try:
                answer = json.loads(self._answers.get(timeout=_TICK_SECONDS))
                break
            except queue.Empty:
                self.require_alive()
                waiting()
        if "error" in answer:
            raise EngineRefused(answer["error"][:1000])

    def require_alive(self) -> None:
        code = self._process.poll()
        if code is None:
            return
        for reader in self._readers:
            reader.join()
        if not self._answers.empty():
            return  # its last words come first
        if code != -signal.SIGKILL:
            for line in self._last_lines:
                logs.error("engine_output", f"engine: {line}")
        raise EngineDied(f"the engine {self._killed_because or children.describe_exit(code)}")

    def thaw(self) -> None:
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
            self._answers.put(line)

    def _read_log(self) -> None:
        for line in self._process.stderr or ():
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
        if _DRAW_MISSED in line:
            self._misses.append(now := time.monotonic())
            if len(self._misses) == _MISSES and now - self._misses[0] < _MISSES_WITHIN_SECONDS:
                return "priorities that are all zero, or infinite, have ruined a table's sampling"
        return None
