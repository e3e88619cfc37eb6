"""connect(): a thin front for the adders and the datasets."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from replaysvc.adders import Adder, VectorAdder, acme, insert
from replaysvc.adders.priorities import Priority, priorities_by_table
from replaysvc.datasets.iterator import Batches
from replaysvc.datasets.reading import plan_reading
from replaysvc.datasets.updates import Updates
from replaysvc.lifecycle import is_forked
from replaysvc.wire import local
from replaysvc.wire.checkpoint import save_checkpoint
from replaysvc.wire.rpc.channel import Tls
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo, combined

_Path: TypeAlias = str | os.PathLike[str]
# A table's name, or names with their shares of each batch.
_Tables: TypeAlias = str | Mapping[str, float]
_Priorities: TypeAlias = Priority | Mapping[str, Priority]


def connect(
    address: str | Sequence[str],
    timeout: float | None = None,
    *,
    ca: _Path | None = None,
    cert: _Path | None = None,
    key: _Path | None = None,
) -> Client:
    """A client of the server at `host:port`, or of a list of shards. It connects on first use.

    `timeout` bounds every wait, in seconds. Without it a rate limiter is waited for without end,
    and an unreachable server for two minutes. The paths of PEM files turn on TLS.
    """
    paths = [None if path is None else os.fspath(path) for path in (ca, cert, key)]
    return Client(Shards(address, timeout, Tls(*paths) if any(paths) else None))


class Client:
    """Made by `connect`. It pickles, and threads may share it."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._updates = Updates(shards)

    @property
    def server_address(self) -> str:
        return self._shards.name

    def tables(self) -> dict[str, TableInfo]:
        """Each table's settings and counts, summed over the shards that answer."""
        views = self._shards.fetch_info()
        return {name: combined([v.table(name) for v in views]) for name in views[0].tables}

    def adder(
        self, table: str | Sequence[str], *, priority: _Priorities = None, **options: Any
    ) -> Adder:
        """An adder of the kind that the table declares. Several tables can share one."""
        priorities = priorities_by_table(table, options.pop("priority_fns", priority))
        return acme.adder_for(self, priorities, options)

    def vector_adder(
        self,
        table: str | Sequence[str],
        num_envs: int,
        *,
        autoreset_mode: Any = "next_step",
        priority: _Priorities = None,
        **options: Any,
    ) -> VectorAdder:
        """An adder that takes one step of many environments in each call."""
        priorities = priorities_by_table(table, options.pop("priority_fns", priority))
        return VectorAdder(acme.make_plan(self, priorities, options), num_envs, autoreset_mode)

    def insert(self, table: str, items: Any, priorities: Any = None) -> None:
        """Writes a batch of ready-made items, and returns once the server holds them."""
        insert.insert(self._shards, table, items, priorities)

    def batches(
        self,
        table: _Tables,
        batch_size: int,
        *,
        read_ahead: int | None = None,
        pad_to: int | None = None,
        mask: bool = False,
        expect: Any = None,
    ) -> Batches:
        """An endless iterator of `ReplaySample`s of NumPy arrays."""
        options: dict[str, Any] = {
            "read_ahead": read_ahead,
            "pad_to": pad_to,
            "mask": mask,
            "expect": expect,
        }
        return Batches(plan_reading(self._shards, table, batch_size, **options))

    def dataset(
        self,
        table: _Tables,
        batch_size: int,
        *,
        device: str | None = None,
        scale_images: bool = False,
        **options: Any,
    ) -> Any:
        """`batches` as a `tf.data.Dataset`, staged on a device if one is named."""
        from replaysvc.datasets.tf import devices
        from replaysvc.datasets.tf.dataset import explaining_timeouts, reading_dataset

        reading = plan_reading(self._shards, table, batch_size, **options)
        ahead = reading.read_ahead > 0
        staged = devices.stage(reading_dataset(reading), device, scale_images, read_ahead=ahead)
        return explaining_timeouts(staged)

    def distributed_dataset(
        self,
        strategy: Any,
        table: _Tables,
        global_batch_size: int,
        *,
        scale_images: bool = False,
        **options: Any,
    ) -> Any:
        """A dataset for a `tf.distribute` strategy, with the batch split over its replicas."""
        from replaysvc.datasets.tf import devices
        from replaysvc.datasets.tf.dataset import reading_dataset

        whole = plan_reading(self._shards, table, global_batch_size, **options)

        def part(size: int) -> Any:
            return reading_dataset(dataclasses.replace(whole, batch_size=size))

        ahead = whole.read_ahead > 0
        return devices.distribute(strategy, part, global_batch_size, scale_images, read_ahead=ahead)

    def jax_batches(
        self,
        table: _Tables,
        batch_size: int,
        *,
        sharding: Any = None,
        image_dtype: Any = None,
        **options: Any,
    ) -> Any:
        """`batches` as JAX arrays, on a device or a sharding."""
        from replaysvc.datasets.jax import JaxBatches

        batches = self.batches(table, batch_size, **options)
        ahead = options.get("read_ahead") != 0
        return JaxBatches(batches, sharding=sharding, image_dtype=image_dtype, read_ahead=ahead)

    def torch_dataset(
        self,
        table: _Tables,
        batch_size: int,
        *,
        device: Any = None,
        image_dtype: Any = None,
        **options: Any,
    ) -> Any:
        """`batches` as a PyTorch `IterableDataset`."""
        from replaysvc.datasets.torch import TorchDataset

        open_batches = functools.partial(self.batches, table, batch_size, **options)
        return TorchDataset(open_batches, device=device, image_dtype=image_dtype)

    def can_sample(self, table: str, count: int = 1) -> bool:
        """Whether the table would give this many samples without waiting for another process."""
        return local.can_sample(self._shards, table, count)

    def can_insert(self, table: str, count: int = 1) -> bool:
        """Whether the table would take this many items on top of this process's unsent ones."""
        return local.can_insert(self._shards, table, count)

    def update_priorities(self, table: str | Iterable[str], keys: Any, priorities: Any) -> Any:
        """Checks the whole batch, then sends it in the background. Works in `tf.function`.

        For a mixture, pass the same mapping as to `batches`.
        """
        return self._updates.update(table, keys, priorities)

    def delete(self, table: str | Iterable[str], keys: Any) -> None:
        """Removes items, and returns once they are gone."""
        self._updates.delete(table, keys)
        self.flush()

    def mutate_priorities(
        self,
        table: str,
        updates: Mapping[int, float] | None = None,
        deletes: Sequence[int] | None = None,
    ) -> None:
        """As `reverb.Client.mutate_priorities`: it returns once the changes are applied."""
        if updates:
            self._updates.update(table, list(updates), list(updates.values()))
        if deletes is not None:
            self._updates.delete(table, deletes)
        self.flush()

    def clear(self, table: str) -> None:
        """Removes every item of a table, on every shard, and resets its limiter."""
        self._shards.clear(table)

    def flush(self, timeout: float | None = None) -> None:
        """Returns once earlier priority updates are applied, and raises their errors."""
        self._updates.flush(timeout)

    def checkpoint(self) -> str:
        """Has the server save now. Returns the path on the server; for shards, one a line."""
        self.flush()
        timeout = self._shards.timeout
        return "\n".join(save_checkpoint(c, timeout) for c in self._shards.connections)

    def close(self) -> None:
        """Flushes priority updates. Adders and iterators have connections of their own."""
        if not is_forked():
            self.flush()
            self._shards.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif not is_forked():
            self._updates.shut_down(1.0)
            self._shards.close()

    def __reduce__(self) -> tuple[type[Client], tuple[Shards]]:
        return Client, (self._shards,)

    def __repr__(self) -> str:
        return f"<replaysvc.Client of {self.server_address}>"
