"""A learner's changes to items that it has sampled: new priorities, and deletions."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaysvc.errors import ReplayTimeout, SpecError
from replaysvc.lifecycle import refuse_after_fork
from replaysvc.specs.arrays import as_array
from replaysvc.wire.priorities import MAX_PENDING_UPDATES, Mutation, Mutator, checked_priorities
from replaysvc.wire.rpc import retry
from replaysvc.wire.rpc.retry import Wait
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo


class Updates:
    """Keys are random, so a change goes to every table and shard named, and only its owner acts."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._mutators = [Mutator(connection) for connection in shards.connections]
        self._tables: dict[str, TableInfo] = {}

    def update(self, tables: str | Iterable[str], keys: Any, priorities: Any) -> Any:
        tf = sys.modules.get("tensorflow")
        if tf is not None and hasattr(tf, "executing_eagerly") and not tf.executing_eagerly():
            as_written = tf.autograph.experimental.do_not_convert
            return as_written(self._update_op)(tf, tables, keys, priorities)
        return self._submit(tables, keys, priorities)

    def delete(self, tables: str | Iterable[str], keys: Any) -> None:
        checked = _as_keys(keys)
        for table in self._named(tables):
            self._enqueue(len(checked), functools.partial(Mutation, table.name, checked, None))

    def flush(self, timeout: float | None) -> None:
        refuse_after_fork()
        self._wait_for_backlog(0, self._shards.timeout if timeout is None else timeout)
        self._raise_errors()

    def shut_down(self, timeout: float) -> None:
        for mutator in self._mutators:
            mutator.shut_down(timeout)

    def _update_op(self, tf: Any, tables: str | Iterable[str], keys: Any, priorities: Any) -> Any:
        names = [table.name for table in self._named(tables)]
        submit = functools.partial(self._submit, names)
        return tf.numpy_function(submit, [keys, priorities], [], name="update_priorities")

    def _submit(self, tables: str | Iterable[str], keys: Any, priorities: Any) -> None:
        named = self._named(tables)
        if not hasattr(priorities, "shape"):
            priorities = as_array(priorities, "priorities")
        is_on_device = _is_computing(keys) or _is_computing(priorities)
        read_keys, read_priorities = _snapshot(keys), _snapshot(priorities)
        makers = [
            functools.cache(lambda t=table: _update_of(t, read_keys(), read_priorities()))
            for table in named
        ]
        if not is_on_device:  # otherwise the step that computes them runs on
            for make in makers:
                make()
        for make in makers:
            self._enqueue(int(np.prod(tuple(priorities.shape))), make)

    def _enqueue(self, size: int, make: Callable[[], Mutation]) -> None:
        refuse_after_fork()
        if size:
            for mutator in self._mutators:
                mutator.submit(size, make)
        self._raise_errors()
        self._raise_if_unreachable()
        self._wait_for_backlog(MAX_PENDING_UPDATES, self._shards.timeout)

    def _wait_for_backlog(self, keys: int, timeout: float | None) -> None:
        wait = Wait(f"no answer to priority updates from {self._shards.name}", timeout)
        for mutator in self._mutators:
            others = [other for other in self._mutators if other is not mutator]
            is_spare = any(other.down_since is None for other in others)
            mutator.wait_for_backlog(keys, wait, skip_if_down=is_spare)
        # A lost shard gets its updates when it returns, unless too many have piled up.
        for mutator in self._mutators:
            if mutator.pending_keys > 2 * MAX_PENDING_UPDATES:
                mutator.discard()

    def _raise_if_unreachable(self) -> None:
        limit = self._shards.timeout or retry.UNREACHABLE_SECONDS
        now = time.monotonic()
        if all(m.down_since and now - m.down_since > limit for m in self._mutators):
            raise ReplayTimeout(
                f"no answer to priority updates from {self._shards.name} in {limit:g} s: "
                f"{self._mutators[0].wait_reason.reason}. They are kept, and sent when it returns."
            )

    def _raise_errors(self) -> None:
        errors = [mutator.errors.popleft() for mutator in self._mutators if mutator.errors]
        if errors:
            raise errors[0]

    def _named(self, tables: str | Iterable[str]) -> list[TableInfo]:
        names = [tables] if isinstance(tables, str) else list(tables)
        if isinstance(tables, Mapping):
            names = [name for name in names if tables[name]]
        for name in names:
            if name not in self._tables:
                self._tables[name] = self._shards.table(name)
        return [self._tables[name] for name in names]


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
    values = as_array(priorities, "priorities")
    flat_keys = _as_keys(keys)
    if values.size != len(flat_keys):
        raise SpecError(f"there are {len(flat_keys)} keys, but priorities has shape {values.shape}")
    return Mutation(table.name, flat_keys, checked_priorities(values.ravel(), table))


def _as_keys(keys: Any) -> NDArray[np.uint64]:
    """A flat copy. PyTorch holds keys as int64, and JAX as pairs of uint32."""
    if isinstance(keys, list | tuple):
        try:
            # NumPy would make floats of a list with keys on both sides of 2**63.
            return np.array([key.__index__() % 2**64 for key in keys], np.uint64)
        except (AttributeError, TypeError):
            pass
    array = as_array(keys, "keys")
    if array.dtype == np.uint32 and array.ndim > 1 and array.shape[-1] == 2:
        return array.astype("<u4", order="C").view("<u8").ravel()
    if array.dtype not in (np.uint64, np.int64):
        raise SpecError(
            f"keys are {array.dtype.name}, which has lost some of their 64 bits: pass "
            "`sample.info.key` as it came"
        )
    return array.astype(np.uint64).ravel()
