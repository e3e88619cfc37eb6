"""A `Buffer` that a server keeps filled."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from typing_extensions import Self

from replaysvc.adders.adder import Adder
from replaysvc.adders.destination import ServerDestination
from replaysvc.adders.options import AdderOptions, make_plan
from replaysvc.adders.vector import VectorAdder
from replaysvc.buffer import saving
from replaysvc.buffer.buffer import Buffer
from replaysvc.buffer.default_adder import DefaultAdder
from replaysvc.buffer.destination import BufferDestination
from replaysvc.buffer.readers import Choice
from replaysvc.buffer.store import Store
from replaysvc.datasets.step_tables.copy_reader import CopyReader
from replaysvc.datasets.step_tables.local_store import CopyOptions
from replaysvc.datasets.step_tables.table_copy import TableCopy, copy_of
from replaysvc.specs.arguments import require_count
from replaysvc.specs.samples import ReplaySample
from replaysvc.steps.calls import AutoresetMode
from replaysvc.views import View
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo


class TableBuffer(Buffer):
    """Made by `Client.buffer`. What it adds goes to the table, and from there to every learner.

    `sample` waits for steps, and for the table's rate limiter. Priorities, `update` and `delete`
    change only this client's copy. Like a client it pickles as an address, with no steps.
    """

    def __init__(
        self,
        shards: Shards,
        table: TableInfo,
        seed: int | None,
        adder: DefaultAdder,
        options: CopyOptions,
        name: str | None,
    ) -> None:
        self._shards, self._table, self._options, self._name = shards, table, options, name
        self._random, self._target = np.random.default_rng(seed), self._server_table(strict=False)
        self._adder, self._adding, self._viewers = adder, threading.Lock(), {}
        seconds = self._target.last_flush_seconds
        weakref.finalize(self, adder.shut_down, seconds).atexit = False
        if options != CopyOptions() and self._copy.options.resume and seed is None:
            head, _ = saving.read_head(self._copy.options.resume)
            self._random.bit_generator.state = head.document["random"]

    @functools.cached_property
    def _copy(self) -> TableCopy:
        """The client's copy of the table, made on first read so that an actor fetches nothing."""
        return copy_of(self._shards, self._table, self._options)

    @functools.cached_property
    def _reader(self) -> CopyReader:
        return CopyReader(self._shards, self._copy, self._name)

    @functools.cached_property
    def _store(self) -> Store:  # type: ignore[override]
        return self._copy.store

    @functools.cached_property
    def _destination(self) -> BufferDestination:  # type: ignore[override]
        return BufferDestination(self._store, None, None, None)

    @property
    def steps_missed(self) -> int:
        """How many steps the table evicted before this copy had fetched them."""
        return self._copy.steps_missed

    def sync(self) -> None:
        """Returns once the copy has all that the server had at the call."""
        self._copy.sync()

    def flush(self, timeout: float | None = None) -> None:
        """Returns once the server has every step of `add`."""
        self._adder.flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Ends the episodes of `add`, as truncated, and flushes. The copy stays with its client."""
        with self._adding:
            self._adder.close(timeout)
        self._close_reader()

    def adder(self, *, strict: bool = False) -> Adder:
        return Adder(self._server_table(strict))

    def vector_adder(
        self, num_envs: int, *, autoreset_mode: AutoresetMode = "next_step", strict: bool = False
    ) -> VectorAdder:
        return VectorAdder(self._server_table(strict), num_envs, autoreset_mode)

    def can_sample(self, size: int = 1, *, view: View[Any] | None = None) -> bool:
        require_count(size, "size")
        found = self._viewer(Choice(view))
        return found is not None and self._copy.can_draw([found[0].needs], int(size))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._adder.shut_down(1.0)
            self._close_reader()

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._adder.document(), self._options._replace(resume=None)._asdict()
        state = self._random.bit_generator.state
        return reopen, (self._shards, self._table.name, *settings, self._name, state)

    def __repr__(self) -> str:
        return f"<replaysvc.Buffer of {self._table.name!r} at {self._shards.name}>"

    def _server_table(self, strict: bool) -> ServerDestination:
        options = AdderOptions(strict=strict, name=self._name)
        return ServerDestination(make_plan(self._shards, {self._table.name: None}, options))

    def _close_reader(self) -> None:
        """Ends the learner's reports. Sampling after `close` starts a new reader."""
        if reader := vars(self).pop("_reader", None):
            reader.close()

    def _current(self) -> Store:
        self._copy.catch_up()
        return self._store

    def _draw(
        self, size: int, choice: Choice, random: Any = None, is_closed: Callable[[], bool] = bool
    ) -> ReplaySample:
        found = self._viewer(choice)
        assert found
        viewer, choose_extras = found
        return choose_extras(self._reader.draw(viewer, size, random or self._random, is_closed))

    def _head(self) -> saving.Head:
        document, arrays = super()._head()
        # Leave out the state of `add`, whose open episodes are in the server's table.
        left_out = self._adder.arrays()
        own = {name: array for name, array in arrays.items() if name not in left_out}
        return saving.Head({**document, "copy": self._copy.document()}, own)


def reopen(
    shards: Shards, table: str, adding: Any, options: Any, name: str | None, state: Any
) -> TableBuffer:
    """Rebuilds a pickled `TableBuffer`. Pickles refer to this function by name, so keep it."""
    adder = DefaultAdder(**adding)
    buffer = TableBuffer(shards, shards.table(table), None, adder, CopyOptions(), name)
    # Set afterwards, so that an actor makes no copy.
    buffer._options, buffer._random.bit_generator.state = CopyOptions(**options), state
    return buffer
