"""The three kinds of adder, with Acme's constructors."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from replaysvc.adders.adder import Adder
from replaysvc.adders.cutters import PaddingFn
from replaysvc.adders.options import options_from
from replaysvc.adders.priorities import Priority
from replaysvc.adders.recorder import Plan
from replaysvc.adders.tables import target_for
from replaysvc.config import items, model
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Nest
from replaysvc.wire.rpc.shards import shards_of

DEFAULT_PRIORITY_TABLE = "priority_table"
_Kind = TypeVar("_Kind", model.NStep, model.Sequence, model.Episode)


class EndBehavior(enum.Enum):
    """What an episode's end adds to its windows.

    With rows 1 to 6, a length of 3 and a period of 2, `1 2 3` and `3 4 5` are written, and then:

        WRITE     4 5 6
        ZERO_PAD  5 6 0
        TRUNCATE  5 6
        CONTINUE  5 6 F    F is the next episode's first row
    """

    WRITE = "write"
    CONTINUE = "continue"
    ZERO_PAD = "zero_pad"
    TRUNCATE = "truncate"


def make_plan(
    client: Any,
    priorities: Mapping[str, Priority] | None,
    options: Mapping[str, Any],
    padding_fn: PaddingFn | None = None,
) -> Plan:
    shards = shards_of(client)
    settings = options_from(options)
    home = shards.next_home() if settings.shard is None else settings.shard
    if home >= len(shards.connections):
        raise SpecError(f"shard is {home}, but the client has {len(shards.connections)} servers")
    return Plan(
        shards, dict(priorities or {DEFAULT_PRIORITY_TABLE: None}), settings, home, padding_fn
    )


class NStepTransitionAdder(Adder):
    """Writes transitions over up to `n_step` steps."""

    def __init__(
        self,
        client: Any,
        n_step: int,
        discount: Any,
        *,
        priority_fns: Mapping[str, Priority] | None = None,
        short_starts: bool | None = None,
        **options: Any,
    ) -> None:
        kind = _kind(model.NStep, steps=n_step, discount=discount, short_starts=short_starts)
        super().__init__(make_plan(client, priority_fns, options), kind)
        self.n_step = n_step

    @classmethod
    def signature(cls, environment_spec: Any, extras_spec: Nest = ()) -> Nest:
        """The `tf.TensorSpec`s for a `reverb.Table` of these items."""
        return _signature(model.NStep(steps=1, discount=1.0), environment_spec, extras_spec, None)


class SequenceAdder(Adder):
    """Writes windows of `sequence_length` rows that start every `period` rows."""

    def __init__(
        self,
        client: Any,
        sequence_length: int,
        period: int,
        *,
        priority_fns: Mapping[str, Priority] | None = None,
        end_of_episode_behavior: EndBehavior | str | None = None,
        mask: bool | None = None,
        first_row_only: Sequence[str] | None = None,
        chunk_length: int | None = None,
        pad_end_of_episode: bool | None = None,
        break_end_of_episode: bool | None = None,
        validate_items: bool = True,
        get_signature_timeout_ms: int | None = None,
        **options: Any,
    ) -> None:
        # Chunks are laid out for us, checking is always on, and the client has the timeout.
        del chunk_length, validate_items, get_signature_timeout_ms
        kind = _kind(
            model.Sequence,
            length=sequence_length,
            period=period,
            end_of_episode=_ending(
                end_of_episode_behavior, pad_end_of_episode, break_end_of_episode
            ),
            mask=mask,
            first_row_only=first_row_only,
        )
        super().__init__(make_plan(client, priority_fns, options), kind)

    @classmethod
    def signature(
        cls, environment_spec: Any, extras_spec: Nest = (), sequence_length: int | None = None
    ) -> Nest:
        """The `tf.TensorSpec`s for a `reverb.Table` of these items."""
        return _signature(
            model.Episode(max_length=2), environment_spec, extras_spec, sequence_length
        )


class EpisodeAdder(Adder):
    """Writes whole episodes of up to `max_sequence_length` rows."""

    def __init__(
        self,
        client: Any,
        max_sequence_length: int,
        delta_encoded: bool = False,
        priority_fns: Mapping[str, Priority] | None = None,
        max_in_flight_items: int | None = None,
        padding_fn: PaddingFn | None = None,
        chunk_length: int | None = None,
        *,
        mask: bool | None = None,
        **options: Any,
    ) -> None:
        del chunk_length  # chunks are laid out for us
        options.update(delta_encoded=delta_encoded, max_in_flight_items=max_in_flight_items)
        kind = _kind(model.Episode, max_length=max_sequence_length, mask=mask)
        super().__init__(make_plan(client, priority_fns, options, padding_fn), kind)

    @classmethod
    def signature(
        cls, environment_spec: Any, extras_spec: Nest = (), sequence_length: int | None = None
    ) -> Nest:
        """The `tf.TensorSpec`s for a `reverb.Table` of these items."""
        return SequenceAdder.signature(environment_spec, extras_spec, sequence_length)


def adder_for(client: Any, priorities: Mapping[str, Priority], options: dict[str, Any]) -> Adder:
    """The adder that declared tables ask for. Tables of different kinds share a plain Adder."""
    shards = shards_of(client)
    kind, *others = (target_for(shards.table(name), None).kind for name in priorities)
    if any(other != kind for other in others):
        return Adder(make_plan(client, priorities, options), None)
    options = {"priority_fns": priorities, **options}
    if isinstance(kind, model.NStep):
        return NStepTransitionAdder(client, kind.steps, kind.discount, **options)
    if isinstance(kind, model.Sequence):
        return SequenceAdder(client, kind.length, kind.period, **options)
    return EpisodeAdder(client, kind.max_length, **options)


def _kind(cls: type[_Kind], **settings: Any) -> _Kind:
    """Settings left at None follow the table's declaration."""
    return cls(**{name: value for name, value in settings.items() if value is not None})


def _ending(behavior: Any, pad: bool | None, stop: bool | None) -> str | None:
    if pad is None and stop is None:
        # By name, so that Acme's own EndBehavior works too.
        return None if behavior is None else str(getattr(behavior, "name", behavior)).lower()
    if behavior is not None:
        raise SpecError(
            "end_of_episode_behavior replaces pad_end_of_episode and break_end_of_episode: give "
            "only the one or the others"
        )
    if stop is None or stop:
        return "zero_pad" if pad is None or pad else "truncate"
    if pad:
        raise SpecError("pad_end_of_episode needs break_end_of_episode: a continued window is full")
    return "continue"


def _signature(
    kind: model.Kind, environment_spec: Any, extras_spec: Nest, length: int | None
) -> Nest:
    import tensorflow as tf
    import tree

    def leaves_in_place(specs: Nest) -> Nest:
        return () if specs is None else nests.map_leaves(nests.leaves_from, specs)

    names = ("observation", "action", "reward", "discount")
    parts = {name: leaves_in_place(getattr(environment_spec, f"{name}s")) for name in names}
    spec = items.spec_of(
        kind, model.Environment.model_construct(**parts), leaves_in_place(extras_spec)
    )

    def tensor_spec(path: tuple[Any, ...], leaf: nests.Leaf) -> Any:
        shape = leaf.shape if isinstance(kind, model.NStep) else (length, *leaf.shape[1:])
        return tf.TensorSpec(shape, tf.as_dtype(leaf.dtype), name="/".join(map(str, path)))

    return tree.map_structure_with_path(tensor_spec, spec)
