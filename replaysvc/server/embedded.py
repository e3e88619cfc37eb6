"""`serve`: a server for the length of a `with` block."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import logging
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from replaysvc.config import loading
from replaysvc.config.model import Config
from replaysvc.errors import ReplayError, SpecError
from replaysvc.server import children, logs
from replaysvc.server.reverb_tables import config_from_tables
from replaysvc.server.settings import Settings, require_server_support


@dataclasses.dataclass(frozen=True)
class Server:
    """Where a running server is reached."""

    address: str
    admin_address: str


@contextlib.contextmanager
def serve(
    config: loading.ConfigSource | list[Any] | tuple[Any, ...],
    *,
    port: int = 0,
    admin_port: int = 0,
    listen: Literal["loopback", "all"] = "loopback",
    data_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: float = Settings.checkpoint_every,
    keep_checkpoints: int = Settings.keep_checkpoints,
    seed_from: str | os.PathLike[str] | None = None,
    allow_discard: Iterable[str] = (),
    hang_timeout: float = Settings.hang_timeout,
) -> Iterator[Server]:
    """Runs a server in child processes, by default on a free port, and gives its `address`.

    `config` is the path of a replay.yaml, what one holds, or a list of `reverb.Table`s. The other
    arguments are the flags of `replaysvc serve`. With a `data_dir`, the server saves as the block
    ends, and also if this process dies. Its log goes to the logger "replaysvc.server".
    """
    settings = Settings(
        port=port,
        admin_port=admin_port,
        listen=listen,
        data_dir=None if data_dir is None else os.path.abspath(data_dir),
        checkpoint_every=checkpoint_every,
        keep_checkpoints=keep_checkpoints,
        seed_from=None if seed_from is None else os.path.abspath(seed_from),
        allow_discard=(allow_discard,) if isinstance(allow_discard, str) else tuple(allow_discard),
        hang_timeout=hang_timeout,
    )
    if isinstance(config, list | tuple):
        config = config_from_tables(config)
    model = loading.config_from(config)
    require_server_support()
    child = _Child(model, settings)
    try:
        yield child.wait_until_serving()
    finally:
        child.stop()
    child.raise_if_failed()


class _Child:
    """A supervisor, whose JSON log tells how it is doing.

    Its own process keeps gRPC out of this one, which can therefore still fork. Its own session
    keeps a terminal's or a notebook's interrupt away from it.
    """

    def __init__(self, config: Config, settings: Settings) -> None:
        self._owner = os.getpid()
        self._server: Server | None = None
        self._failure: ReplayError | None = None
        self._other_output: collections.deque[str] = collections.deque(maxlen=20)
        self._settled = threading.Event()
        self._process = children.start("replaysvc.server.child", Path("/"), own_session=True)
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
        self._settled.wait()
        if self._server is None:
            self.stop()
            self.raise_if_failed()
            raise ReplayError("the server was stopped as it started")
        return self._server

    def stop(self) -> None:
        if os.getpid() != self._owner:  # a fork that leaves the block must not stop the server
            return
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)
        self._process.wait()
        self._relay.join()
        self._process.__exit__(None, None, None)

    def raise_if_failed(self) -> None:
        if code := self._process.returncode:
            output = "".join(self._other_output)
            ending = f"the server {children.describe_exit(code)}\n{output}".rstrip()
            raise self._failure or ReplayError(ending)

    def _relay_log(self) -> None:
        # Not the pipe's own file object, whose lock a fork would inherit while it is held.
        assert self._process.stderr
        with open(self._process.stderr.fileno(), "rb", buffering=0, closefd=False) as pipe:
            for line in pipe:
                self._relay_line(line.decode(errors="replace"))
        self._settled.set()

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
        logs.log(level, entry["event"], entry["message"], entry)
        if entry["event"] == "serving":
            self._server = Server(f"localhost:{entry['port']}", f"localhost:{entry['admin_port']}")
            self._settled.set()
