"""The three kinds of adder, with Acme's constructors."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from typing_extensions import Unpack

from replaysvc.adders.adder import Adder
from replaysvc.adders.destination import ServerDestination
from replaysvc.adders.options import AdderOptions, FlowOptions, WritePlan, make_plan
from replaysvc.adders.staging.priorities import STEPS_TAKE_NO_PRIORITY, Priority
from replaysvc.adders.tables import target_for
from replaysvc.config import items, kinds
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arguments import require_known
from replaysvc.specs.nests import Nest
from replaysvc.trajectories.builders import PaddingFn
from replaysvc.wire.rpc.shards import Server, Shards, shards_of

DEFAULT_PRIORITY_TABLE = "priority_table"
_Kind = TypeVar("_Kind", kinds.NStep, kinds.Sequence, kinds.Episode)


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


class KindOptions(TypedDict, total=False):
    """What `Client.adder` passes on to the constructor for its table's kind."""

    priority_fns: Priority | Mapping[str, Priority]
    short_starts: bool | None
    end_of_episode_behavior: EndBehavior | str | None
    mask: bool | None
    first_row_only: Sequence[str] | None
    pad_start: int | None
    padding_fn: PaddingFn | None
    chunk_length: int | None
    pad_end_of_episode: bool | None
    break_end_of_episode: bool | None
    validate_items: bool
    get_signature_timeout_ms: int | None


def _plan(
    client: Server,
    priorities: Mapping[str, Priority] | None,
    options: AdderOptions,
    padding_fn: PaddingFn | None = None,
) -> WritePlan:
    priorities = priorities or {DEFAULT_PRIORITY_TABLE: None}
    return make_plan(shards_of(client), priorities, options, padding_fn)


class NStepTransitionAdder(Adder):
    """Writes transitions over up to `n_step` steps.

    Args:
        client: Our client, a `reverb.Client`, or one or more addresses.
        n_step: The most steps in a transition.
        discount: The agent's discount, or a nest of them like the rewards.
        priority_fns: The tables to write to, with the priority for each.
        short_starts: Whether an episode's start gives shorter transitions. None follows the table.
        **options: See `AdderOptions`.
    """

    def __init__(
        self,
        client: Server,
        n_step: int,
        discount: float | Nest,
        *,
        priority_fns: Mapping[str, Priority] | None = None,
        short_starts: bool | None = None,
        **options: Unpack[AdderOptions],
    ) -> None:
        kind = _kind(kinds.NStep, steps=n_step, discount=discount, short_starts=short_starts)
        super().__init__(ServerDestination(_plan(client, priority_fns, options), kind))
        self.n_step = n_step

    @classmethod
    def signature(cls, environment_spec: Any, extras_spec: Nest = ()) -> Nest:
        """The `tf.TensorSpec`s for a `reverb.Table` of these items."""
        return _signature(kinds.NStep(steps=1, discount=1.0), environment_spec, extras_spec, None)


class SequenceAdder(Adder):
    """Writes windows of `sequence_length` rows that start every `period` rows.

    `client`, `priority_fns` and `options` are as for `NStepTransitionAdder`. Settings left at None
    follow the table.

    Args:
        end_of_episode_behavior: What an episode's end adds. `pad_end_of_episode` and
            `break_end_of_episode` are Acme's older way to say so.
        mask: Adds `mask` and `is_last` to extras.
        first_row_only: Keys of extras that are kept for a window's first row only.
        pad_start: Rows of padding before each episode, for a burn-in. It turns on `mask`.
        chunk_length: Ignored, as in Acme. So are `validate_items` and `get_signature_timeout_ms`:
            checking is always on, and the client's `timeout` bounds every wait.
    """

    def __init__(
        self,
        client: Server,
        sequence_length: int,
        period: int,
        *,
        priority_fns: Mapping[str, Priority] | None = None,
        end_of_episode_behavior: EndBehavior | str | None = None,
        mask: bool | None = None,
        first_row_only: Sequence[str] | None = None,
        pad_start: int | None = None,
        chunk_length: int | None = None,
        pad_end_of_episode: bool | None = None,
        break_end_of_episode: bool | None = None,
        validate_items: bool = True,
        get_signature_timeout_ms: int | None = None,
        **options: Unpack[AdderOptions],
    ) -> None:
        # replaysvc chooses the chunks itself, always checks, and takes its client's timeout.
        del chunk_length, validate_items, get_signature_timeout_ms
        kind = _kind(
            kinds.Sequence,
            length=sequence_length,
            period=period,
            end_of_episode=_ending(
                end_of_episode_behavior, pad_end_of_episode, break_end_of_episode
            ),
            mask=mask,
            first_row_only=first_row_only,
            pad_start=pad_start,
        )
        super().__init__(ServerDestination(_plan(client, priority_fns, options), kind))

    @classmethod
    def signature(
        cls, environment_spec: Any, extras_spec: Nest = (), sequence_length: int | None = None
    ) -> Nest:
        """The `tf.TensorSpec`s for a `reverb.Table` of these items."""
        return _signature(
            kinds.Episode(max_length=2), environment_spec, extras_spec, sequence_length
        )


class EpisodeAdder(Adder):
    """Writes whole episodes of up to `max_sequence_length` rows.

    The other arguments are as for `SequenceAdder`.

    Args:
        padding_fn: Takes a shape and a dtype, and gives the value that pads each episode to the
            full length. Without it, episodes keep their own length.
    """

    def __init__(
        self,
        client: Server,
        max_sequence_length: int,
        delta_encoded: bool = False,
        priority_fns: Mapping[str, Priority] | None = None,
        max_in_flight_items: int | None = None,
        padding_fn: PaddingFn | None = None,
        chunk_length: int | None = None,
        *,
        mask: bool | None = None,
        **options: Unpack[FlowOptions],
    ) -> None:
        del chunk_length  # replaysvc chooses the chunks itself
        every: AdderOptions = {
            **options,
            "delta_encoded": delta_encoded,
            "max_in_flight_items": max_in_flight_items,
        }
        kind = _kind(kinds.Episode, max_length=max_sequence_length, mask=mask)
        super().__init__(ServerDestination(_plan(client, priority_fns, every, padding_fn), kind))

    @classmethod
    def signature(
        cls, environment_spec: Any, extras_spec: Nest = (), sequence_length: int | None = None
    ) -> Nest:
        """The `tf.TensorSpec`s for a `reverb.Table` of these items."""
        return SequenceAdder.signature(environment_spec, extras_spec, sequence_length)


def adder_for(shards: Shards, priorities: Mapping[str, Priority], options: Any) -> Adder:
    """The adder that declared tables ask for. Tables of different kinds share a plain Adder."""
    tables = [shards.table(name) for name in priorities]
    kind, *others = (target_for(table, None).kind for table in tables)
    for table in tables:
        if table.has_steps and priorities[table.name] not in (None, "max"):
            raise SpecError(STEPS_TAKE_NO_PRIORITY.format(table.name))
    if isinstance(kind, kinds.Steps) or any(other != kind for other in others):
        require_known(options, AdderOptions.__annotations__)
        return Adder(ServerDestination(make_plan(shards, priorities, options)))
    options = {"priority_fns": priorities, **options}
    if isinstance(kind, kinds.NStep):
        return NStepTransitionAdder(shards, kind.steps, kind.discount, **options)
    if isinstance(kind, kinds.Sequence):
        return SequenceAdder(shards, kind.length, kind.period, **options)
    return EpisodeAdder(shards, kind.max_length, **options)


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
    kind: kinds.Kind, environment_spec: Any, extras_spec: Nest, length: int | None
) -> Nest:
    import tensorflow as tf
    import tree

    def leaves_in_place(specs: Nest) -> Nest:
        return () if specs is None else nests.map_leaves(nests.leaves_from, specs)

    parts = [getattr(environment_spec, f"{name}s") for name in Row._fields[:4]]
    spec = items.spec_of(kind, Row(*map(leaves_in_place, [*parts, extras_spec])))

    def tensor_spec(path: tuple[Any, ...], leaf: nests.Leaf) -> Any:
        shape = leaf.shape if isinstance(kind, kinds.NStep) else (length, *leaf.shape[1:])
        return tf.TensorSpec(shape, tf.as_dtype(leaf.dtype), name="/".join(map(str, path)))

    return tree.map_structure_with_path(tensor_spec, spec)
