"""What the supervisor's threads know, in the form in which it is published."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from replaysvc.config.machine import memory_limit
from replaysvc.config.model import Config
from replaysvc.server import resources
from replaysvc.server.settings import Settings
from replaysvc.server.watching.history import History
from replaysvc.server.watching.memory_estimate import MemoryEstimate
from replaysvc.server.watching.peek_cache import Copies
from replaysvc.server.watching.roster import Roster
from replaysvc.server.watching.table_counters import TableCounters
from replaysvc.wire import declarations
from replaysvc.wire.actors import ActorInfo, LearnerInfo, actors_of, by_concern, learners_of
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.rpc import messages
from replaysvc.wire.tables import TableInfo


class ServerState:
    def __init__(self, config: Config, settings: Settings) -> None:
        self.declarations, self.weight_names = config.tables, config.weights
        # The last that an engine reported. Replaced whole, never changed.
        self.tables: dict[str, TableInfo] = {}
        # Why clients are not being served; None while they are.
        self.unavailable: str | None = "starting"
        self.open_files = resources.OpenFiles()
        # Why new clients are refused while the connected ones are served; None if they are not.
        self.refusing_clients: str | None = None
        self.engine_is_saving = False
        self.adders, self.readers = Roster(config.tables), Roster(config.tables)
        self.copies = Copies(config.tables)
        self.history, self.table_counters = History(), TableCounters()
        self.memory_estimate = MemoryEstimate(config, settings)
        self.created_at = time.time()
        self.changed = threading.Event()
        self._lock = threading.Lock()
        self._status = Status(
            version=messages.STATUS_VERSION,
            memory_limit_bytes=memory_limit(),
        )
        declarations.publish(config.to_document()["tables"], self._status)
        if settings.data_dir:
            self._status.checkpoints.every_seconds = settings.checkpoint_every

    @property
    def not_ready(self) -> str | None:
        """The reason that /readyz gives; None if a new client would be served."""
        return self.unavailable or self.refusing_clients

    def actors(self) -> list[ActorInfo]:
        return by_concern(actors_of(self.adders.reports()).values())

    def learners(self) -> list[LearnerInfo]:
        return by_concern(learners_of(self.readers.reports()).values())

    @contextlib.contextmanager
    def edit(self, *, announce: bool = True) -> Iterator[Status]:
        with self._lock:
            # A message's memory only grows as it is edited, so each edit starts from a copy.
            self._status = Status.FromString(self._status.SerializeToString())
            yield self._status
        if announce:
            self.changed.set()

    def read(self) -> Status:
        with self._lock:
            return Status.FromString(self._status.SerializeToString())
