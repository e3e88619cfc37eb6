"""`Buffer`: a replay buffer in the learner's own process."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from replaysvc.adders.adder import Adder
from replaysvc.adders.vector import VectorAdder
from replaysvc.batches.extras import ExtrasChoice
from replaysvc.batches.keys import as_keys, run_or_trace, with_priorities
from replaysvc.buffer import editing, listing, saving
from replaysvc.buffer.default_adder import DefaultAdder
from replaysvc.buffer.destination import BufferDestination
from replaysvc.buffer.listing import Episode
from replaysvc.buffer.readers import Choice, Readable
from replaysvc.buffer.store import Settings, Store
from replaysvc.buffer.viewers import Viewer, Windows, viewer_for
from replaysvc.config import limits, values
from replaysvc.config.items import Row
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs.arguments import require_count
from replaysvc.specs.nests import Nest
from replaysvc.specs.samples import Data, ReplaySample, Step
from replaysvc.steps.block import Layout
from replaysvc.steps.calls import AutoresetMode
from replaysvc.steps.disk import DamagedFile
from replaysvc.steps.encoding import MalformedBlock
from replaysvc.steps.log_records import Edit
from replaysvc.views import View, Window

if TYPE_CHECKING:
    import tensorflow as tf

_Path: TypeAlias = str | os.PathLike[str]

_MOST_VIEWERS = 64


class Buffer(Readable):
    """Holds the newest steps, each once. What a sample is, is chosen when it is drawn.

    Threads may share it. A call that is refused changes nothing, and Ctrl-C leaves a step whole or
    absent. It pickles.

    Args:
        max_size: In steps. The oldest goes first.
        environment: The types of a step: a Gymnasium or dm_env environment, or what `Config` takes.
            By default, those of the first `add`, with float32 rewards.
        extras: The types of the extras. By default, those of the first `add`.
        num_envs: `add` then takes a row for each of this many environments or agents. By default,
            that of a vector `environment`.
        autoreset_mode: How those start their next episode. By default, a vector `environment`'s, or
            else "next_step".
        frame_stack_axis: The observation is the last few frames along this axis, oldest first, and
            each frame is stored once. A mapping names some of the observation's keys.
        priority_exponent: Steps are drawn in proportion to their priorities to this power. A new
            step gets the largest priority so far.
        seed: The same calls then give the same batches, apart from their keys.
        compress: Whether arrays of 1 KiB a step or more are compressed. By default, only if the
            buffer would otherwise take over half of the memory.
        path: A folder in which to keep the columns, for a buffer beyond memory. The files have no
            names, and go with the buffer.
    """

    def __init__(
        self,
        max_size: int,
        *,
        environment: Any = None,
        extras: Nest = None,
        num_envs: int | None = None,
        autoreset_mode: AutoresetMode | None = None,
        frame_stack_axis: int | Mapping[str, Any] | None = None,
        priority_exponent: float | None = None,
        seed: int | None = None,
        compress: bool | None = None,
        path: _Path | None = None,
    ) -> None:
        settings = read_settings(max_size, priority_exponent, compress, path)
        require_count(0 if seed is None else seed, "seed", least=0)
        self._store, self._random = Store(settings), np.random.default_rng(seed)
        self._destination = BufferDestination(self._store, environment, extras, frame_stack_axis)
        self._target: Any = self._destination  # where `add` writes; `TableBuffer` uses a server
        self._adder = DefaultAdder.like(environment, num_envs, autoreset_mode)
        self._adding = threading.Lock()
        self._viewers: dict[Any, tuple[Viewer, ExtrasChoice]] = {}

    @property
    def max_size(self) -> int:
        return self._store.settings.max_size

    @property
    def priority_exponent(self) -> float | None:
        return self._store.settings.priority_exponent

    def add(
        self,
        observation: Nest,
        action: Nest,
        reward: Nest,
        next_observation: Nest,
        terminated: ArrayLike,
        truncated: ArrayLike,
        info: Mapping[str, Any] | None = None,
        *,
        extras: Nest = (),
        mask: ArrayLike | None = None,
    ) -> None:
        """Records one step, or with `num_envs` one of each environment. It copies what it is given.

        Args:
            observation: If it is not the last `next_observation`, that episode is kept as a
                truncated one, and this step starts another.
            action: What the agent did. `reward`, `next_observation`, `terminated` and `truncated`
                are what the environment's `step` gave for it.
            info: Under "same_step", its `final_obs` holds an episode's last observation. Without
                it, `next_observation` must.
            extras: Whatever else is kept with each step, such as a log-probability.
            mask: Which environments or agents stepped. The values of the others may be anything.
        """
        step = (
            observation,
            action,
            reward,
            next_observation,
            terminated,
            truncated,
            info,
            extras,
            mask,
        )
        with self._adding:
            if recording := self._adder.running:
                recording.commit(recording.writer.transition(*step))
            else:
                self._adder.add(self._target, step)

    def reset(self) -> None:
        """Ends the episodes that `add` has open, as truncated. Call it after resetting by hand."""
        with self._adding:
            self._adder.reset()

    def adder(self, *, strict: bool = False) -> Adder:
        """An adder for one environment or agent. Several may be open.

        Args:
            strict: Also refuses NaN anywhere, and values outside their declared bounds.
        """
        return Adder(self._destination.with_strict(strict))

    def vector_adder(
        self, num_envs: int, *, autoreset_mode: AutoresetMode = "next_step", strict: bool = False
    ) -> VectorAdder:
        """An adder that takes one step of many environments in each call."""
        return VectorAdder(self._destination.with_strict(strict), num_envs, autoreset_mode)

    def __len__(self) -> int:
        """The number of steps held."""
        return len(self._current())

    def can_sample(self, size: int = 1, *, view: View[Any] | None = None) -> bool:
        """Whether `sample` would give a batch at once."""
        require_count(size, "size")
        found = self._viewer(Choice(view))
        return found is not None and self._store.can_draw(found[0].needs)

    def sample(
        self,
        size: int,
        *,
        view: View[Data] | None = None,
        pad_lists: bool = False,
        extras: Iterable[str] | None = None,
    ) -> ReplaySample[Data]:
        """A batch of independent draws, as NumPy arrays that belong to the caller.

        Args:
            size: The first dimension of every array.
            view: What a sample is. By default, a one-step `Transition`.
            pad_lists: Pads lists to their `max_length`, and not to the batch's longest.
            extras: The names of the extras to deliver. By default, all.

        Raises:
            ReplayError: If there is no step that the view can start at.
        """
        require_count(size, "size")
        return self._draw(int(size), Choice.of(view, pad_lists, extras))

    def update_priorities(self, keys: ArrayLike, priorities: ArrayLike) -> tf.Operation | None:
        """Works in a `tf.function`. Like all calls that take keys, it skips 0 and evicted ones.

        Args:
            keys: A sample's `info.key`, as it came.
            priorities: One for each key, or one for each window, which goes to all its rows. A
                step with a priority of 0 is not drawn.
        """
        return run_or_trace(self._update_priorities, keys, priorities)

    def update(
        self, keys: ArrayLike, *, reward: Nest = None, discount: Nest = None, extras: Nest = None
    ) -> None:
        """Overwrites stored values, each with the keys' shape before its own.

        An episode's last row has no reward or discount, and takes only extras.

        Args:
            extras: All of them, or a mapping with some.
        """
        if row := self._destination.known_row():
            editing.apply(self._store, editing.checked_update(row, keys, reward, discount, extras))

    def delete(self, keys: ArrayLike) -> None:
        """Removes the episodes that hold these keys."""
        editing.apply(self._store, Edit(as_keys(keys).ravel()))

    def episodes(self) -> list[Episode]:
        """The episodes that the buffer holds, in the order in which they began."""
        with self._current().lock:
            ring = self._store.settle()
            return listing.episodes(ring) if ring else []

    def get(self, keys: ArrayLike, *, pad_lists: bool = False) -> Step:
        """These rows, shaped like the keys. `extras["mask"]` is false for a row that is gone."""
        wanted = np.atleast_1d(as_keys(keys)).view(np.int64)
        viewer = Windows(self._row(), Window(1), pad_lists)
        with self._current().lock:
            ring = self._store.start(Layout(self._row()))
            self._store.settle()
            gathered = viewer.read(ring, ring.find(wanted))
        step: Step = viewer.build(gathered)
        return step

    def scan(
        self, size: int, *, view: View[Data] | None = None, pad_lists: bool = False
    ) -> Iterator[ReplaySample[Data]]:
        """One pass, with each step once, episode by episode. The last batch may be short."""
        require_count(size, "size")
        found = self._viewer(Choice(view, pad_lists))
        return listing.scan(self._current(), found[0], int(size)) if found else iter(())

    def statistics(self) -> Nest:
        """A `Transition` with the `FieldStatistics` of each field; None for strings."""
        return listing.statistics(self._current(), viewer_for(self._row(), None))

    def save(self, folder: _Path) -> None:
        """Writes everything, atomically. Over an earlier save, it writes only what has changed."""
        with self._current().lock:
            saving.save(Path(folder).expanduser(), self._store.settle(), self._head())

    @classmethod
    def load(
        cls,
        folder: _Path,
        *,
        num_envs: int | None = None,
        autoreset_mode: AutoresetMode | None = None,
        compress: bool | None = None,
        path: _Path | None = None,
    ) -> Buffer:
        """The buffer that was saved there. `add` goes on with its episodes, or starts new ones.

        The arguments replace the saved ones. A buffer that had a `path` keeps its columns in
        `folder`, unless it is given another.
        """
        folder = Path(folder).expanduser()
        with reading_errors(folder):
            head, pages = saving.read_head(folder)
            settings = dict(head.document["settings"], compress=compress, path=path)
            if compress is None:
                settings["compress"] = head.document["settings"]["compress"]
            if path is None and head.document["settings"]["path"]:
                settings["path"] = folder
            head.document["settings"] = settings
            buffer = _rebuilt(head, pages, saving.read_pages(folder, pages))
        buffer._adder = buffer._adder.with_settings(num_envs, autoreset_mode)
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        with self._current().lock:
            ring = self._store.settle()
            pages, head = saving.pages_of(ring), copy.deepcopy(self._head())
            encoded = [] if ring is None else list(saving.encoded_pages(ring, pages))
        return unpickle, (saving.FORMAT_VERSION, *head, [tuple(page) for page in pages], encoded)

    def __repr__(self) -> str:
        return f"<replaysvc.Buffer with {len(self):,} of {self.max_size:,} steps>"

    def _current(self) -> Store:
        """The store, up to date. `TableBuffer` overrides this to fetch new steps first."""
        return self._store

    def _row(self) -> Row:
        row = self._destination.known_row()
        if row is None:
            raise ReplayError("the buffer is empty, and has no types yet")
        return row

    def _viewer(self, choice: Choice) -> tuple[Viewer, ExtrasChoice] | None:
        """The cached viewer and choice of extras. None while the type of a step is not known."""
        try:
            found = self._viewers.get(key := choice)
        except TypeError:  # a view with a nest of discounts has no hash
            found = self._viewers.get(key := repr(choice))  # type: ignore[assignment]
        if found is None and (row := self._destination.known_row()):
            viewer = viewer_for(row, choice.view, choice.pad_lists)
            found = viewer, ExtrasChoice(viewer.item, choice.extras)
            if self._store.ring is not None:  # cache only once the first step has fixed the extras
                self._viewers = {} if len(self._viewers) >= _MOST_VIEWERS else self._viewers
                self._viewers[key] = found
        if found and found[0].is_of_several_steps:
            self._adder.require_episodes(self._store)
        return found

    def _spec(self, size: int, choice: Choice) -> ReplaySample | None:
        found = self._viewer(choice)
        return found and found[1](found[0].spec(size))

    def _draw(
        self, size: int, choice: Choice, random: Any = None, is_closed: Callable[[], bool] = bool
    ) -> ReplaySample:
        if found := self._viewer(choice):
            viewer, choose_extras = found
            if sample := self._store.draw(viewer, size, random or self._random):
                return choose_extras(sample)
        why = self._store.why_nothing(found[0].needs) if found else "it is empty"
        raise ReplayError(f"the buffer has nothing to sample: {why}. can_sample tells beforehand")

    def _update_priorities(self, keys: Any, priorities: Any) -> None:
        if self.priority_exponent is None:
            raise SpecError(
                "this buffer samples uniformly: for priorities, give it a priority_exponent, or "
                "give its table `sampler: {prioritized: 0.6}`"
            )
        self._store.update_priorities(*with_priorities(keys, priorities))

    def _head(self) -> saving.Head:
        """The state to save besides the steps. The caller has locked and settled the store."""
        ring, destination = self._store.ring, self._destination
        document, arrays = ({}, {}) if ring is None else saving.ring_state(ring)
        path = self._store.settings.path
        settings = self._store.settings._asdict() | {"path": path and str(path)}
        document |= {
            "settings": settings | destination.document() | self._adder.document(),
            "random": self._random.bit_generator.state,
            "has_steps": ring is not None,
        }
        return saving.Head(document, arrays | self._adder.arrays())

    def _restore(
        self, head: saving.Head, pages: list[saving.Page], encoded: Iterable[bytes]
    ) -> None:
        self._random.bit_generator.state = head.document["random"]
        if head.document["has_steps"]:
            saving.restore(self._store.start(Layout(self._row())), head, pages, encoded)


def read_settings(max_size: Any, exponent: Any, compress: Any, path: _Path | None) -> Settings:
    def read(name: str, value: Any, reader: Callable[[Any], Any]) -> Any:
        try:
            return None if value is None and name != "max_size" else reader(value)
        except SpecError as error:
            raise SpecError(f"{name} {error}") from None

    return Settings(
        read("max_size", max_size, lambda value: values.whole(value, 1, limits.MAX_INT32)),
        read("priority_exponent", exponent, lambda value: values.finite(value, zero=True)),
        read("compress", compress, values.flag),
        None if path is None else Path(path).expanduser().absolute(),
    )


@contextlib.contextmanager
def reading_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except MalformedBlock as error:
        raise DamagedFile(folder, f"is damaged: {error}") from None
    except OSError as error:
        raise ReplayError(f"the buffer in {folder} cannot be read: {error}") from None


def _rebuilt(head: saving.Head, pages: list[saving.Page], encoded: Iterable[bytes]) -> Buffer:
    buffer = Buffer(**head.document["settings"])
    buffer._restore(head, pages, encoded)
    buffer._adder.resume(buffer._destination, head.arrays)
    return buffer


def unpickle(version: int, document: Any, arrays: Any, pages: Any, encoded: list[bytes]) -> Buffer:
    """Rebuilds a pickled `Buffer`. Pickles refer to this function, so do not move or rename it."""
    if version > saving.FORMAT_VERSION:
        raise ReplayError(f"the buffer was pickled in format {version}: upgrade replaysvc")
    return _rebuilt(saving.Head(document, arrays), [saving.Page(*page) for page in pages], encoded)
