"""A buffer as the place that adders write to, and how it learns the type of a step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from replaysvc.adders.recording import AdderStats, Recording, step_writer
from replaysvc.buffer.column_storage import choose_storage
from replaysvc.buffer.store import Store
from replaysvc.config import documents, limits
from replaysvc.config.items import Row
from replaysvc.config.model import Environment, has_specs
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import as_array
from replaysvc.specs.differences import require_same
from replaysvc.specs.messages import Faults, likely_fix
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.steps.block import Layout
from replaysvc.steps.writer import Tick

if TYPE_CHECKING:
    from replaysvc.adders.watching.origins import Origin

_FLOAT = np.dtype("float32")


class BufferDestination:
    """Implements `Destination`. What was not declared comes from the first step."""

    origin: Origin | None = None
    last_flush_seconds = 0.0

    def __init__(
        self,
        store: Store,
        environment: Any,
        extras: Nest,
        frame_stack_axis: Any,
        strict: bool = False,
    ) -> None:
        self.store, self.strict, self._axis = store, strict, frame_stack_axis
        self.environment, self.extras = None, None if extras is None else _read(extras, "extras")
        if environment is not None:
            read = Environment.from_specs if has_specs(environment) else Environment.model_validate
            declared = read(environment)
            observation = _with_stacks(declared.observation, frame_stack_axis)
            self.environment = declared.model_copy(update={"observation": observation})
        known = self.known_row()
        max_size, _, compress, path = store.settings
        choose_storage(known and Layout(known), max_size, compress, path)  # raises if it cannot fit

    def known_row(self) -> Row | None:
        """The type of a step, as far as it is known."""
        if self.store.ring is not None:
            return self.store.ring.layout.row
        extras = () if self.extras is None else self.extras
        return Row(**dict(self.environment), extras=extras) if self.environment else None

    def refuse_after_fork(self) -> None:
        pass

    def declared_row(self) -> Row | None:
        return self.known_row() if self.store.ring is not None or self.extras is not None else None

    def observation_type(self, observation: Nest, batch: tuple[int, ...]) -> Nest:
        if self.environment:
            return self.environment.observation
        return _with_stacks(_type_of(observation, "observation", batch), self._axis)

    def row_type(self, observation_type: Nest, step: Row, batch: tuple[int, ...]) -> Row:
        if row := self.declared_row():
            return row
        extras = _type_of(step.extras, "extras", batch) if self.extras is None else self.extras
        if self.environment:
            return Row(**dict(self.environment), extras=extras)

        def real(values: Nest, name: str) -> Nest:
            # A first reward of 0 must not make the column an integer one.
            found = Leaf((), _FLOAT) if values is None else _type_of(values, name, batch)
            return nests.map_leaves(lambda leaf: Leaf(leaf.shape, _FLOAT), found)

        numbers = real(step.reward, "reward"), real(step.discount, "discount")
        return Row(observation_type, _type_of(step.action, "action", batch), *numbers, extras)

    def row_like(self, offered: Row) -> Row:
        """For a buffer with no steps: the declared types, and for the rest those offered."""
        extras = _read(offered.extras, "extras") if self.extras is None else self.extras
        if self.environment:
            return Row(**dict(self.environment), extras=extras)
        reward, discount = nests.map_leaves(lambda leaf: Leaf(leaf.shape, _FLOAT), offered[2:4])
        observation = _with_stacks(_read(offered.observation, "observation"), self._axis)
        return Row(observation, _read(offered.action, "action"), reward, discount, extras)

    def start(self, row: Row, batch: tuple[int, ...], mode: str) -> BufferRecording:
        return BufferRecording(self.store, Layout(row), batch, mode, self.strict)

    def with_strict(self, strict: bool) -> BufferDestination:
        return BufferDestination(self.store, strict=strict, **self.document())

    def document(self) -> dict[str, Any]:
        """The constructor's arguments, as plain data."""
        if (row := self.known_row()) is None:
            extras = None if self.extras is None else documents.nest_to_document(self.extras)
            return {"environment": None, "extras": extras, "frame_stack_axis": self._axis}
        parts = {name: documents.nest_to_document(part) for name, part in row._asdict().items()}
        extras = parts.pop("extras")
        if self.store.ring is None and self.extras is None:
            extras = None  # the first step may yet bring some
        return {"environment": parts, "extras": extras, "frame_stack_axis": None}

    def __reduce__(self) -> NoReturn:
        raise ReplayError("a buffer's adder works in its own process: for others, serve a table")


class BufferRecording(Recording):
    """Commits an adder's ticks to a buffer. The first commit fixes the buffer's type of step."""

    def __init__(
        self, store: Store, layout: Layout, batch: tuple[int, ...], mode: str, strict: bool
    ) -> None:
        super().__init__(step_writer(layout, batch, mode, strict))
        self._store = store

    def commit(self, tick: Tick) -> None:
        layout = self.writer.layout
        require_same(self._store.start(layout).layout.row, layout.row, "it has other steps")
        # Later calls go straight to the store, which saves a twentieth of an `add`.
        self.commit = functools.partial(self._store.commit, self.writer)  # type: ignore[method-assign]
        self._store.commit(self.writer, tick)

    def flush(self, timeout: float | None) -> None:
        """Every step is in the buffer already."""

    def close(self, timeout: float | None) -> None:
        self.is_closed = True
        self._store.close(self.writer)

    def shut_down(self, timeout: float) -> None:
        self.is_closed = True
        self._store.abandoned.append(self.writer)

    def stats(self) -> AdderStats:
        steps = self.writer.ticks[-1].steps
        return AdderStats(steps, items_sent=steps, items_acknowledged=steps)


def _read(document: Any, name: str, stacks: bool = False) -> Nest:
    faults = Faults()
    with faults.under(name):
        nest = documents.nest_from_document(document, stacks=stacks)
    faults.raise_any()
    return nest


def _type_of(value: Any, name: str, batch: tuple[int, ...]) -> Nest:
    """One environment's type, inferred from an example. A list is an array, a tuple a nest."""

    def walk(part: Any, label: str, depth: int) -> Nest:
        is_text = isinstance(part, str | bytes) or _holds_text(part, is_batch=bool(batch))
        entries = None if is_text or isinstance(part, list) else nests.children(part)
        if entries is not None and depth <= limits.MAX_NEST_DEPTH:
            parts = {k: walk(x, nests.child_label(label, part, k), depth + 1) for k, x in entries}
            if isinstance(part, Mapping):
                return parts
            return part._make(parts.values()) if nests.is_named_tuple(part) else (*parts.values(),)
        array = np.array(part, object) if is_text else as_array(part, label)
        if array.shape[: len(batch)] != batch:
            raise SpecError(
                f"{label} has shape {array.shape}, expected {batch[0]} rows: one for each"
            )
        return Leaf(array.shape[len(batch) :], array.dtype)

    return _read(() if value is None and name == "extras" else walk(value, name, 0), name)


def _holds_text(value: Any, is_batch: bool) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SUTO" and all(isinstance(x, str | bytes) for x in value.flat)
    # Gymnasium's vector environments give their members' texts as a tuple.
    is_sequence = type(value) is list or (is_batch and type(value) is tuple)
    return is_sequence and len(value) > 0 and all(isinstance(x, str | bytes) for x in value)


def _with_stacks(observation: Nest, axis: Any) -> Nest:
    """`axis` is None, one for every leaf, or a mapping like the observation's with some keys."""

    def mark(spec: Nest, own: Any) -> Nest:
        if not isinstance(own, Mapping):
            return nests.map_leaves(lambda x: dataclasses.replace(x, frame_stack_axis=own), spec)
        keys = list(spec) if isinstance(spec, Mapping) else []
        for key in own:
            if key not in keys:
                fix = likely_fix(key, keys) if keys else "the observation is not a mapping"
                raise SpecError(f"frame_stack_axis names {key!r}: {fix}")
        return {key: mark(spec[key], own[key]) if key in own else spec[key] for key in keys}

    return observation if axis is None else _read(mark(observation, axis), "observation", True)
