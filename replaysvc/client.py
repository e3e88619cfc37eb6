"""`connect`: a thin front for the adders and the datasets."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from numpy.typing import ArrayLike, DTypeLike
from typing_extensions import Self, Unpack

from replaysvc.adders import Adder, VectorAdder, acme, insert
from replaysvc.adders.destination import ServerDestination
from replaysvc.adders.options import AdderOptions, make_plan, require_name
from replaysvc.adders.staging.priorities import Priority, priorities_by_table
from replaysvc.batches.iterator import Batches
from replaysvc.batches.options import ReadOptions, check_options
from replaysvc.buffer.default_adder import DefaultAdder
from replaysvc.datasets.peek import RecentItems
from replaysvc.datasets.plan import Tables, can_sample, plan_reading, shares_of
from replaysvc.datasets.step_tables.local_store import CopyOptions, read_part
from replaysvc.datasets.step_tables.table_buffer import TableBuffer
from replaysvc.datasets.updates import Updates
from replaysvc.errors import SpecError
from replaysvc.lifecycle import is_forked
from replaysvc.specs.arguments import require_count, require_known
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import Data, ReplaySample
from replaysvc.steps.calls import AutoresetMode
from replaysvc.views import View
from replaysvc.watching import reports
from replaysvc.weights import Weights
from replaysvc.wire import limiter
from replaysvc.wire.actors import ActorInfo, LearnerInfo, fetch_actors, fetch_learners
from replaysvc.wire.control.checkpoint import save_checkpoint
from replaysvc.wire.peers import peers_of
from replaysvc.wire.rpc.channel import Tls
from replaysvc.wire.rpc.shards import Shards
from replaysvc.wire.tables import TableInfo

if TYPE_CHECKING:
    import jax
    import tensorflow as tf
    import torch

    from replaysvc.batches.jax import JaxBatches
    from replaysvc.batches.torch import TorchDataset

_Path: TypeAlias = str | os.PathLike[str]
_Priorities: TypeAlias = Priority | Mapping[str, Priority]

_MOST_ITERATORS = 8


class _Server(Protocol):
    @property
    def address(self) -> str: ...


class _TableAdderOptions(AdderOptions, acme.KindOptions, total=False):
    pass


def connect(
    address: str | Sequence[str] | _Server,
    timeout: float | None = None,
    *,
    ca: _Path | None = None,
    cert: _Path | None = None,
    key: _Path | None = None,
) -> Client:
    """A client of one server, or of several shards. It connects on first use.

    Args:
        address: `host:port`, a list of those for shards, or what `serve` gave.
        timeout: Seconds that any wait may take. Without it, a rate limiter is waited for without
            end, and an unreachable server for two minutes.
        ca: The PEM file of the authority to trust. Any of these three paths turns on TLS.
        cert: This client's certificate.
        key: That certificate's key.
    """
    paths = [None if path is None else os.fspath(path) for path in (ca, cert, key)]
    return Client(
        Shards(
            getattr(address, "address", address),  # type: ignore[arg-type]
            timeout,
            Tls(*paths) if any(paths) else None,
        )
    )


class Client:
    """Made by `connect`. It pickles, and threads may share it."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._updates = Updates(shards)
        self._weights: dict[str, Weights] = {}
        self._iterators: dict[str, Batches[Any]] = {}  # those that `sample` keeps open

    @property
    def server_address(self) -> str:
        """The address given to `connect`; for shards, all of them with commas between."""
        return self._shards.name

    def tables(self) -> dict[str, TableInfo]:
        """Each table's settings and counts, summed over the shards that answer."""
        self._report_samples()
        return self._shards.combined_tables()

    def actors(self) -> dict[str, ActorInfo]:
        """Who adds to the servers, by name. What other processes say is up to two seconds old."""
        reports.send_now(self._shards.connections)
        return fetch_actors(self._shards)

    def learners(self) -> dict[str, LearnerInfo]:
        """Who samples from the servers, by name. As fresh as `actors`."""
        reports.send_now(self._shards.connections)
        return fetch_learners(self._shards)

    def peek(
        self, table: str, n: int = 16, *, view: View[Data] | None = None, mask: bool = False
    ) -> Data:
        """Up to `n` recent items, oldest first, like a batch's `data`. It consumes nothing.

        They are copies, which adders and `insert` make of some of the items that they send. An
        empty table with no copies gives arrays of length 0, and any other a `ReplayError`.

        Args:
            table: Its name.
            n: The most items; for a step table, samples.
            view: As for `batches`, as is `mask`.
        """
        require_count(n, "n")
        reports.send_now(self._shards.connections)
        newest: Data = RecentItems(self._shards, table, int(n), view, mask).newest()
        return newest

    def adder(
        self,
        table: str | Sequence[str],
        *,
        priority: _Priorities = None,
        **options: Unpack[_TableAdderOptions],
    ) -> Adder:
        """An adder of the kind that the table declares.

        Args:
            table: A name, or several whose tables share an environment.
            priority: For new items: a number (1 by default), "max", a function of one item, a
                `BlockPriority`, or a mapping with one of those for each table.
            **options: See `AdderOptions`. The keywords of the kind's own constructor work too.
        """
        require_known(options, _TableAdderOptions.__annotations__)
        if priority is not None and "priority_fns" in options:
            raise SpecError("priority_fns is Acme's name for priority: give only one of them")
        priorities = priorities_by_table(table, options.pop("priority_fns", priority))
        return acme.adder_for(self._shards, priorities, options)

    def vector_adder(
        self,
        table: str | Sequence[str],
        num_envs: int,
        *,
        autoreset_mode: AutoresetMode = "next_step",
        priority: _Priorities = None,
        **options: Unpack[AdderOptions],
    ) -> VectorAdder:
        """An adder that takes one step of many environments in each call.

        Args:
            table: As for `adder`, as are `priority` and `options`.
            num_envs: How many environments, up to 65,536.
            autoreset_mode: How they start their next episode, in Gymnasium's terms.
        """
        plan = make_plan(self._shards, priorities_by_table(table, priority), options)
        return VectorAdder(ServerDestination(plan), num_envs, autoreset_mode)

    def insert(
        self,
        table: str,
        items: Nest,
        priorities: ArrayLike | Literal["max"] | None = None,
        *,
        lengths: ArrayLike | None = None,
    ) -> None:
        """Writes ready-made items, and returns once the server holds them.

        Args:
            table: Its name.
            items: A nest like a batch's `data`. Values are checked and cast as adders do.
            priorities: One for all, one for each, or "max". By default, 1.
            lengths: The rows of items of open length, for all or for each. The rest is padding.
        """
        insert.insert(self._shards, table, items, priorities, lengths)

    def buffer(
        self,
        table: str,
        *,
        seed: int | None = None,
        num_envs: int | None = None,
        autoreset_mode: AutoresetMode = "next_step",
        part: tuple[int, int] | None = None,
        max_size: int | None = None,
        compress: bool | None = None,
        path: _Path | None = None,
        resume: _Path | None = None,
        name: str | None = None,
    ) -> TableBuffer:
        """A `Buffer` that the server keeps filled with a step table. What it adds goes there.

        A client's buffers and readers share one copy of a table. The first of them creates it.

        Args:
            table: Its name.
            seed: As for `Buffer`, as are `num_envs`, `autoreset_mode`, `compress` and `path`.
            part: (rank, world). It gets the environments of one of `world` learners.
            max_size: The copy's size. By default the table's, over all shards, divided by `world`.
            resume: The folder of an earlier `save`. Only what came since is fetched.
            name: What `actors()` and `learners()` list it as. By default, "host:pid".
        """
        require_count(0 if seed is None else seed, "seed", least=0)
        adder, found = DefaultAdder(num_envs, autoreset_mode), self._shards.table(table)
        if not found.has_steps:
            raise SpecError(
                f"table {table!r} holds items. A buffer needs a table with `steps: {{}}`"
            )
        folders = [None if x is None else Path(x).expanduser().absolute() for x in (path, resume)]
        options = CopyOptions(max_size, compress, folders[0], read_part(part), folders[1])
        return TableBuffer(self._shards, found, seed, adder, options, name)

    def sample(
        self,
        table: Tables,
        batch_size: int,
        *,
        view: View[Data] | None = None,
        **options: Unpack[ReadOptions],
    ) -> ReplaySample[Data]:
        """The next batch of `batches` with these arguments. The client keeps that iterator open."""
        key = repr((table, batch_size, view, options))
        batches = self._iterators.pop(key, None) or self.batches(
            table, batch_size, view=view, **options
        )
        self._iterators = dict([*self._iterators.items(), (key, batches)][-_MOST_ITERATORS:])
        return next(batches)

    def batches(
        self,
        table: Tables,
        batch_size: int,
        *,
        view: View[Data] | None = None,
        **options: Unpack[ReadOptions],
    ) -> Batches[Data]:
        """An endless iterator of `ReplaySample`s of NumPy arrays.

        Args:
            table: A name, or a mapping of names to their shares of each batch.
            batch_size: The first dimension of every array.
            view: What a sample of a step table is. By default, a one-step `Transition`.
            **options: See `ReadOptions`.
        """
        return Batches(plan_reading(self._shards, table, batch_size, view, options))

    def dataset(
        self,
        table: Tables,
        batch_size: int,
        *,
        view: View[object] | None = None,
        device: str | None = None,
        scale_images: bool = False,
        **options: Unpack[ReadOptions],
    ) -> tf.data.Dataset:
        """`batches` as a `tf.data.Dataset` with static shapes.

        Args:
            device: Such as "GPU:0". Batches are copied there ahead of their use.
            scale_images: Casts uint8 images to Keras's compute type, from 0 to 1, on the device.
        """
        from replaysvc.batches.tf.devices import dataset_on

        plan = plan_reading(self._shards, table, batch_size, view, options)
        return dataset_on(plan, device, scale_images)

    def distributed_dataset(
        self,
        strategy: tf.distribute.Strategy,
        table: Tables,
        global_batch_size: int,
        *,
        view: View[object] | None = None,
        scale_images: bool = False,
        **options: Unpack[ReadOptions],
    ) -> tf.distribute.DistributedDataset:
        """`dataset` for a `tf.distribute` strategy.

        Args:
            strategy: Each of its replicas gets an equal part of the batch.
            global_batch_size: The size of all the parts together.
        """
        from replaysvc.batches.tf import dataset, devices

        whole = plan_reading(self._shards, table, global_batch_size, view, options)

        def part(size: int) -> tf.data.Dataset:
            return dataset.dataset_of(whole._replace(batch_size=size))

        return devices.distribute(
            strategy, part, global_batch_size, scale_images, read_ahead=whole.reads_ahead
        )

    def jax_batches(
        self,
        table: Tables,
        batch_size: int,
        *,
        view: View[Data] | None = None,
        sharding: jax.sharding.Sharding | jax.Device | None = None,
        image_dtype: DTypeLike | None = None,
        **options: Unpack[ReadOptions],
    ) -> JaxBatches[Data]:
        """`batches` as JAX arrays.

        Args:
            sharding: A device or a sharding. By default, JAX's default device.
            image_dtype: Casts uint8 images to this type, from 0 to 1, on the device.
        """
        from replaysvc.batches.jax import JaxBatches

        plan = plan_reading(self._shards, table, batch_size, view, options)
        return JaxBatches(plan, sharding, image_dtype)

    def torch_dataset(
        self,
        table: Tables,
        batch_size: int,
        *,
        view: View[Data] | None = None,
        device: torch.device | str | int | None = None,
        image_dtype: torch.dtype | None = None,
        **options: Unpack[ReadOptions],
    ) -> TorchDataset[Data]:
        """`batches` as a PyTorch `IterableDataset`. It connects when it is iterated over.

        Args:
            device: Where the tensors go. By default, the CPU.
            image_dtype: Casts uint8 images to this type, from 0 to 1, on the device.
        """
        from replaysvc.batches.torch import TorchDataset

        check_options(batch_size, options)
        plan = functools.partial(plan_reading, self._shards, table, batch_size, view, options)
        return TorchDataset(plan, device, image_dtype)

    def weights(self, name: str) -> Weights:
        """The place where a learner publishes a policy's weights, and actors fetch them.

        Args:
            name: One of `weights` in replay.yaml.
        """
        require_name(name, "name")
        return self._weights.setdefault(name, Weights(self._shards, name))

    def can_sample(self, table: Tables, count: int = 1, *, view: View[Any] | None = None) -> bool:
        """Whether `count` samples would come without waiting for another process.

        Args:
            table: As given to `batches`.
            view: For a step table. By default, those of all this client's open readers of it.
        """
        require_count(count, "count", least=0)
        counts = {name: math.ceil(count * share - 1e-9) for name, share in shares_of(table).items()}
        return all(can_sample(self._shards, *each, view) for each in counts.items())

    def can_insert(self, table: str, count: int = 1) -> bool:
        """Whether the table would take `count` items on top of this process's unsent ones."""
        return limiter.can_insert(self._shards, table, count)

    def update_priorities(
        self, table: str | Iterable[str], keys: ArrayLike, priorities: ArrayLike
    ) -> tf.Operation | None:
        """Checks the whole batch, then sends it in the background. Works in `tf.function`.

        Args:
            table: As given to `batches`.
            keys: A sample's `info.key`, as it came.
            priorities: One for each key, from any framework.
        """
        return self._updates.update(table, keys, priorities)

    def delete(self, table: str | Iterable[str], keys: ArrayLike) -> None:
        """Removes these items, or a step table's episodes that hold these keys."""
        tables = table if isinstance(table, str | Mapping) else list(table)
        self._updates.delete(tables, keys)
        self._updates.flush(every_shard=True)
        self._updates.withdraw(tables)

    def update(
        self,
        table: str,
        keys: ArrayLike,
        *,
        reward: Nest = None,
        discount: Nest = None,
        extras: Nest = None,
    ) -> None:
        """As `Buffer.update`, but in a step table itself, so that every learner sees it."""
        self._updates.overwrite(table, keys, reward, discount, extras)
        self._updates.withdraw(table)

    def mutate_priorities(
        self,
        table: str,
        updates: Mapping[int, float] | None = None,
        deletes: Sequence[int] | None = None,
    ) -> None:
        """As `reverb.Client.mutate_priorities`: it returns once the changes are applied.

        Args:
            table: Its name.
            updates: New priorities, by key.
            deletes: The keys of items to remove.
        """
        if updates:
            self._updates.update(table, list(updates), list(updates.values()))
        if deletes is not None and len(deletes):
            self.delete(table, deletes)
        self._updates.flush()

    def clear(self, table: str) -> None:
        """Removes every item of a table, on every shard, and resets its limiter.

        This process's iterators forget what they have read ahead, except from a queue, and except
        what tf.data holds for a `prefetch` or a device.
        """
        reports.send_now(self._shards.connections)  # or copies of cleared items would come later
        self._report_samples()  # or they would count against the new limiter
        self._updates.clear(table)
        self._updates.withdraw(table)

    def flush(self, timeout: float | None = None) -> None:
        """Returns once earlier priority updates are applied, and raises their errors.

        Args:
            timeout: Seconds until `ReplayTimeout`. By default, the client's timeout.
        """
        self._updates.flush(timeout)

    def checkpoint(self) -> str:
        """Has the server save what it holds, with all that this process's adders can send.

        Returns:
            The path on the server; for shards, one a line.
        """
        self._updates.flush(every_shard=True)
        timeout = self._shards.timeout
        for name in self._shards.fetch_info()[0].tables:
            for sender in peers_of(name).senders_to(self._shards.identities):
                sender.deliver(timeout)
        return "\n".join(save_checkpoint(c, timeout) for c in self._shards.connections)

    def close(self) -> None:
        """Flushes priority updates. Adders and iterators have connections of their own."""
        if not is_forked():
            self._updates.flush(every_shard=True)
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif not is_forked():
            self._updates.shut_down(1.0)
            self._release()

    def _report_samples(self) -> None:
        """Tells the servers now, and not within a second, what was drawn from step tables."""
        for copy in self._shards.copies.copy().values():
            if copy.has_uncounted_samples:
                copy.sync(every_shard=False)

    def _release(self) -> None:
        iterators, self._iterators = self._iterators, {}
        for batches in iterators.values():
            batches.close()
        self._updates.close()
        self._shards.close()

    def __reduce__(self) -> tuple[type[Client], tuple[Shards]]:
        return Client, (self._shards,)

    def __repr__(self) -> str:
        return f"<replaysvc.Client of {self.server_address}>"
