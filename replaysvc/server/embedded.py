"""`serve`: a server in child processes of the caller's."""

from __future__ import annotations

import atexit
import collections
import contextlib
import dataclasses
import json
import logging
import os
import signal
import threading
from collections.abc import Iterable
from typing import Any, Literal

from replaysvc import lifecycle
from replaysvc.config import loading
from replaysvc.config.model import Config, has_specs
from replaysvc.errors import ReplayError, SpecError
from replaysvc.server import events, processes
from replaysvc.server.install import runtime
from replaysvc.server.reverb_tables import config_from_tables
from replaysvc.server.settings import Settings


@dataclasses.dataclass(frozen=True)
class Server:
    """Where a running server is reached."""

    address: str
    admin_address: str


class RunningServer(Server):
    """A server that runs until it is closed or this process ends, even with no reference to it.

    Attributes:
        address: What `connect` takes.
        admin_address: Where /healthz, /readyz and /metrics are.
    """

    def __init__(self, config: Config, settings: Settings) -> None:
        runtime.find_or_install()  # here, so that the caller sees progress and can interrupt it
        self._child = _Child(config, settings)
        try:
            server = self._child.wait_until_serving()
        except BaseException:
            self._child.stop()
            raise
        super().__init__(server.address, server.admin_address)
        atexit.register(self._stop_at_exit)

    def close(self) -> None:
        """Stops the server, after a final save if it has a `data_dir`.

        Raises `ReplayError` if the server or that save failed. Closing twice is harmless.
        """
        self._stop()
        self._child.raise_if_failed()

    def __enter__(self) -> RunningServer:
        return self

    def __reduce__(self) -> tuple[type[Server], tuple[str, str]]:
        """Another process gets the addresses, and cannot stop the server."""
        return Server, (self.address, self.admin_address)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop()
        if kind is None:  # the block's own exception matters more
            self._child.raise_if_failed()

    def __repr__(self) -> str:
        return f"<replaysvc server at {self.address}>"

    def _stop(self) -> None:
        self._child.stop()
        atexit.unregister(self._stop_at_exit)

    def _stop_at_exit(self) -> None:
        lifecycle.shut_down_all()  # adders that are still open flush first
        self._child.stop()


def serve(
    config: loading.ConfigSource | Any,
    *,
    port: int = 0,
    admin_port: int = 0,
    listen: Literal["loopback", "all"] = "loopback",
    data_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: float = Settings.checkpoint_every,
    keep_checkpoints: int = Settings.keep_checkpoints,
    journal: bool | None = Settings.journal,
    journal_limit: float = Settings.journal_limit,
    seed_from: str | os.PathLike[str] | None = None,
    allow_discard: Iterable[str] = (),
    hang_timeout: float = Settings.hang_timeout,
) -> RunningServer:
    """Starts a server in child processes, and returns once it serves at its `address`.

    It runs until `close()`, the end of a `with` block, or the end of this process, and saves then
    if it has a `data_dir`. Its log goes to the logger "replaysvc.server".

    Args:
        config: The path of a replay.yaml, what one holds, or a list of `reverb.Table`s. An
            environment gives one step table, "steps", of a million steps.
        port: For clients. 0 is any free port.
        admin_port: For /healthz, /readyz and /metrics. 0 is any free port.
        listen: Who can reach both ports: this machine, or anyone.
        data_dir: Where checkpoints and the journal are kept. Without it nothing is kept.
        checkpoint_every: Seconds between saves. 0 is no timer.
        keep_checkpoints: How many generations to keep.
        journal: Syncs each write to `data_dir`, so that a crash loses nothing that was flushed.
            On by default with a `data_dir`.
        journal_limit: A save starts once the journal has grown by this many MiB.
        seed_from: A checkpoint, ours or Reverb's, to load if `data_dir` has none.
        allow_discard: Tables whose stored items may be dropped if they no longer fit.
        hang_timeout: Seconds after which a silent engine is restarted.
    """
    settings = Settings(
        port=port,
        admin_port=admin_port,
        listen=listen,
        data_dir=None if data_dir is None else os.path.abspath(data_dir),
        checkpoint_every=checkpoint_every,
        keep_checkpoints=keep_checkpoints,
        journal=journal,
        journal_limit=journal_limit,
        seed_from=None if seed_from is None else os.path.abspath(seed_from),
        allow_discard=(allow_discard,) if isinstance(allow_discard, str) else tuple(allow_discard),
        hang_timeout=hang_timeout,
    )
    if isinstance(config, list | tuple):
        config = config_from_tables(config)
    elif has_specs(config):
        config = {"environment": config, "tables": {"steps": {"steps": {}, "max_size": 1_000_000}}}
    return RunningServer(loading.config_from(config), settings)


class _Child:
    """The supervisor's process. Its JSON log tells how it is doing.

    A separate process keeps gRPC out of the caller's, which can then still fork. A separate session
    keeps a terminal's or a notebook's interrupt away from the supervisor.
    """

    def __init__(self, config: Config, settings: Settings) -> None:
        self._owner = os.getpid()
        self._server: Server | None = None
        self._failure: ReplayError | None = None
        self._other_output: collections.deque[str] = collections.deque(maxlen=20)
        self._serving_or_ended = threading.Event()
        self._process = processes.start_supervisor()
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()
        plan = {
            "parent_pid": self._owner,
            "config": config.to_document(),
            "settings": dataclasses.asdict(settings),
        }
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            print(json.dumps(plan), file=pipe)

    def wait_until_serving(self) -> Server:
        self._serving_or_ended.wait()
        if self._server is None:
            self.stop()
            self.raise_if_failed()
            raise ReplayError("the server was stopped as it started")
        return self._server

    def stop(self) -> None:
        if os.getpid() != self._owner:  # a forked child must not stop its parent's server
            return
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        self._process.wait()
        self._relay.join()
        self._process.__exit__(None, None, None)

    def raise_if_failed(self) -> None:
        if code := self._process.returncode:
            output = "".join(self._other_output)
            ending = f"the server {processes.describe_exit(code)}\n{output}".rstrip()
            raise self._failure or ReplayError(ending)

    def _relay_log(self) -> None:
        # Reopens the pipe, as a fork would inherit the lock of Popen's file object while held.
        assert self._process.stderr
        with open(self._process.stderr.fileno(), "rb", buffering=0, closefd=False) as pipe:
            for line in pipe:
                self._relay_line(line.decode(errors="replace"))
        self._serving_or_ended.set()

    def _relay_line(self, line: str) -> None:
        try:
            entry = json.loads(line)
            level = logging.getLevelName(entry["level"].upper())
        except (ValueError, TypeError, KeyError):
            self._other_output.append(line)
            return
        if entry["event"] == "failed":
            self._failure = (SpecError if entry["bad_input"] else ReplayError)(entry["error"])
            if self._server is None:
                return  # the caller is about to get it as an exception
        events.log(level, entry["event"], entry["message"], entry)
        if entry["event"] == "serving":
            self._server = Server(f"localhost:{entry['port']}", f"localhost:{entry['admin_port']}")
            self._serving_or_ended.set()
