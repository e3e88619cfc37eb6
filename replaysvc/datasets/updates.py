"""A learner's changes to items that it has sampled: new priorities, and deletions."""

from __future__ import annotations

import functools
import itertools
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from replaysvc.batches.keys import as_keys, is_tracing, run_or_trace, with_priorities
from replaysvc.buffer.editing import checked_update
from replaysvc.config.sampling import Prioritized
from replaysvc.datasets.step_tables.table_copy import copies_of
from replaysvc.errors import ReplayTimeout, SpecError
from replaysvc.lifecycle import refuse_after_fork
from replaysvc.specs.arrays import as_array
from replaysvc.steps.log_records import Header, Kind, encode_deletion, encode_update
from replaysvc.wire.control import step_log
from replaysvc.wire.control.clear import clear_table
from replaysvc.wire.mutator import MAX_PENDING_UPDATES, Mutation, Mutator
from replaysvc.wire.peers import peers_of
from replaysvc.wire.priorities import checked_priorities
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.retry import Wait
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo


class Updates:
    """Sends each change to every shard of the named tables. Only the key's holder applies it."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._mutators = [Mutator(watcher) for watcher in shards.watchers.values()]
        self._tables: dict[str, TableInfo] = {}

    def update(self, tables: str | Iterable[str], keys: Any, priorities: Any) -> Any:
        if is_tracing():
            tables = [table.name for table in self._named(tables)]
        return run_or_trace(functools.partial(self._submit, tables), keys, priorities)

    def delete(self, tables: str | Iterable[str], keys: Any) -> None:
        checked = as_keys(_this_hosts_rows(keys)[0]).ravel()
        for table in self._named(tables):
            if table.has_steps:
                self._log(table, Kind.DELETE, encode_deletion(checked))
            else:
                make = functools.partial(Mutation, table.name, checked, None)
                self._enqueue(len(checked), make, is_delete=True)

    def overwrite(self, name: str, keys: Any, reward: Any, discount: Any, extras: Any) -> None:
        (table,) = self._named([name])
        if not (table.declaration and table.has_steps):
            raise SpecError(f"update is for step tables, and {name!r} holds items, which are fixed")
        edit = checked_update(table.declaration.row, keys, reward, discount, extras)
        self._log(table, Kind.UPDATE, encode_update(edit))

    def clear(self, name: str) -> None:
        if (table := self._shards.table(name)).has_steps:
            self._log(table, Kind.CLEAR, b"")
        else:
            clear_table(self._shards, name)

    def withdraw(self, tables: str | Iterable[str]) -> None:
        """Has this process's readers drop what they have read ahead."""
        for table in self._named(tables):
            for reader in peers_of(table.name).readers_of(self._shards.identities):
                reader.forget(table.name)

    def flush(self, timeout: float | None = None, *, every_shard: bool = False) -> None:
        """Waits for the changes made before the call, and for no later ones.

        Unless `every_shard` is set, a lost shard is skipped, and gets them when it returns.
        """
        refuse_after_fork()
        self._wait_for_backlog(0, self._shards.timeout if timeout is None else timeout, every_shard)
        self._raise_errors()

    def shut_down(self, timeout: float) -> None:
        wait = Wait("", timeout)
        for mutator in self._mutators:
            mutator.shut_down(max(0.0, wait.remaining))

    def close(self) -> None:
        for mutator in self._mutators:
            mutator.close()

    def _log(self, table: TableInfo, kind: Kind, payload: bytes) -> None:
        """Returns once every shard's log has the record."""
        refuse_after_fork()
        header = Header(kind, writer=secrets.randbits(63) | 1 << 63, sequence=1)
        try:
            for connection in self._shards.connections:
                wait = Wait(
                    f"no answer to a change of {table.name!r} from {connection.address}",
                    self._shards.timeout,
                )
                step_log.submit(
                    connection, table.name, header.writer, header.pack() + payload, wait
                )
        finally:
            peers_of(table.name).changes += 1

    def _prioritize_copies(self, named: list[TableInfo], keys: Any, priorities: Any) -> None:
        """Sets priorities in this process's copies of step tables. Uniform tables are skipped."""
        is_prioritized = [isinstance(table.sampler, Prioritized) for table in named]
        if all(table.has_steps for table in named) and not any(is_prioritized):
            raise SpecError(
                f"table {named[0].name!r} samples uniformly: for priorities, give it `sampler: "
                f"{{prioritized: 0.6}}`"
            )
        for table in (x for x in itertools.compress(named, is_prioritized) if x.has_steps):
            if not (copies := copies_of(self._shards, table.name)):
                raise SpecError(
                    f"the priorities of {table.name!r} belong to a learner's copy of it, and this "
                    "process has none: update them where the table is sampled"
                )
            for copy in copies:
                copy.store.update_priorities(*with_priorities(keys, priorities))

    def _submit(self, tables: str | Iterable[str], keys: Any, priorities: Any) -> None:
        named = self._named(tables)
        if not hasattr(priorities, "shape"):
            priorities = as_array(priorities, "priorities")
        keys, priorities = _this_hosts_rows(keys, priorities)
        if any(table.has_steps for table in named):
            self._prioritize_copies(named, keys, priorities)
            if not (named := [table for table in named if not table.has_steps]):
                return
        is_on_device = _is_computing(keys) or _is_computing(priorities)
        read_keys, read_priorities = _snapshot(keys), _snapshot(priorities)
        makers = [
            functools.cache(lambda t=table: _update_of(t, read_keys(), read_priorities()))
            for table in named
        ]
        if not is_on_device:  # otherwise they are checked later, so as not to stall the device
            for make in makers:
                make()
        for make in makers:
            self._enqueue(int(np.prod(tuple(priorities.shape))), make)

    def _enqueue(self, size: int, make: Callable[[], Mutation], is_delete: bool = False) -> None:
        refuse_after_fork()
        if size:
            for mutator in self._mutators:
                mutator.submit(size, make, is_delete)
        self._raise_errors()
        self._raise_if_unreachable()
        if any(mutator.backlog > MAX_PENDING_UPDATES for mutator in self._mutators):
            self._wait_for_backlog(MAX_PENDING_UPDATES, self._shards.timeout, every_shard=False)

    def _wait_for_backlog(self, keys: int, timeout: float | None, every_shard: bool) -> None:
        """Waits until at most `keys` of those submitted so far are left for each shard."""
        wait = Wait("", timeout)
        for mutator, submitted in [(each, each.submitted) for each in self._mutators]:
            address = mutator.connection.address
            wait.missing = f"no answer to priority updates from {address}"

            def may_skip(mutator: Mutator = mutator) -> bool:
                is_any_up = any(each.down_seconds is None for each in self._mutators)
                return not every_shard and is_any_up and mutator.down_seconds is not None

            if not mutator.wait_for(submitted - keys, wait, may_skip):
                self._shards.note_missing(address, mutator.failure)
                if mutator.backlog > 2 * MAX_PENDING_UPDATES:
                    mutator.drop_updates()

    def _raise_if_unreachable(self) -> None:
        limit = self._shards.timeout or retry.UNREACHABLE_SECONDS
        if all((mutator.down_seconds or 0) > limit for mutator in self._mutators):
            raise ReplayTimeout(
                f"no answer to priority updates from {self._shards.name} in {limit:g} s: "
                f"{self._mutators[0].wait_reason.reason}. They are kept, and sent when it returns."
            )

    def _raise_errors(self) -> None:
        # Each shard meets the same bad update, and it is raised once.
        if errors := [error for mutator in self._mutators if (error := mutator.take_error())]:
            raise errors[0]

    def _named(self, tables: str | Iterable[str]) -> list[TableInfo]:
        names = [tables] if isinstance(tables, str) else list(tables)
        if isinstance(tables, Mapping):
            names = [name for name in names if tables[name]]
        for name in names:
            if name not in self._tables:
                self._tables[name] = self._shards.table(name)
        return [self._tables[name] for name in names]


def _this_hosts_rows(*arrays: Any) -> Sequence[Any]:
    """Of JAX arrays that are split over several hosts, each host can read only its own rows."""
    split = [array for array in arrays if _is_split_over_hosts(array)]
    if not split:
        return arrays
    from replaysvc.batches.jax import LocalRows

    is_whole = [np.shape(array)[:1] == split[0].shape[:1] for array in arrays]
    return [
        LocalRows(array, like=split[0]) if whole else array
        for array, whole in zip(arrays, is_whole, strict=True)
    ]


def _is_split_over_hosts(array: Any) -> bool:
    return not getattr(array, "is_fully_addressable", True) and not array.is_fully_replicated


def _is_computing(array: Any) -> bool:
    """Whether reading an array would wait for an accelerator."""
    if hasattr(array, "is_ready"):  # JAX
        return not array.is_ready()
    return bool(getattr(array, "is_cuda", False))


def _snapshot(array: Any) -> Callable[[], Any]:
    """Lets another thread read the array later, whatever the caller does to it meanwhile."""
    if not getattr(array, "is_cuda", False):
        if hasattr(array, "detach"):  # PyTorch
            array = array.detach().clone()
        elif isinstance(array, np.ndarray | list):
            array = array.copy()
        return lambda: array
    # Only the caller's stream is known to come after the work that computes the tensor.
    cuda = sys.modules["torch"].cuda
    on_host, copied = array.detach().to("cpu", non_blocking=True), cuda.Event(blocking=True)
    copied.record(cuda.current_stream(array.device))

    def read() -> Any:
        copied.synchronize()
        return on_host

    return read


def _update_of(table: TableInfo, keys: Any, priorities: Any) -> Mutation:
    flat_keys, values = with_priorities(keys, priorities)
    is_key = flat_keys != 0  # a mixture with windows pads its items' keys
    return Mutation(table.name, flat_keys[is_key], checked_priorities(values, table)[is_key])
