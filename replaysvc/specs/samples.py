"""What a learner receives. The class and field names are Reverb's and Acme's."""

import functools
from collections.abc import Iterable
from typing import Any, Generic, cast

import numpy as np
from typing_extensions import NamedTuple, TypeVar

from replaysvc.specs.nests import Leaf, named_tuple

Data = TypeVar("Data", default=Any, covariant=True)


class Transition(NamedTuple):
    """An action and what came of it, over one step or several.

    Attributes:
        observation: Where the action was taken.
        action: The first action.
        reward: The discounted sum of the steps' rewards.
        discount: What `next_observation`'s value counts for, before the agent's discount is applied
            once more. 0 after a termination.
        next_observation: Where the last step led.
        extras: The first step's extras.
    """

    observation: Any
    action: Any
    reward: Any
    discount: Any
    next_observation: Any
    extras: Any = ()


class Step(NamedTuple):
    """Consecutive rows of experience. Time is the first dimension of an item's arrays.

    Attributes:
        observation: An episode's last row holds its final observation, and zeros elsewhere.
        action: The action taken from that observation.
        reward: What followed the action.
        discount: The environment's own, which is 0 after a termination.
        start_of_episode: Whether the row is its episode's first.
        extras: The action's extras, and `mask` and `is_last` where those are asked for.
    """

    observation: Any
    action: Any
    reward: Any
    discount: Any
    start_of_episode: Any
    extras: Any = ()


class Ragged(NamedTuple):
    """Lists of differing lengths: what a leaf with a `max_length` is read as.

    Attributes:
        values: The lists, padded with zeros to the longest of them, or to `max_length`.
        lengths: Each list's length, as int32, shaped like `values` up to the open dimension.
    """

    values: Any
    lengths: Any


class SampleInfo(NamedTuple):
    """How each item of a sample was chosen.

    Attributes:
        key: Names the item for `update_priorities` and `delete`. uint64.
        probability: The chance that one draw gave this item. float64.
        table_size: How many items there were to choose from. int64.
        priority: The item's priority when it was drawn. float64.
        times_sampled: How often it has been drawn, this time included. int32. 0 from a step table.
    """

    key: Any
    probability: Any
    table_size: Any
    priority: Any
    times_sampled: Any


class ReplaySample(NamedTuple, Generic[Data]):
    """A batch. Every array has the batch as its first dimension.

    Attributes:
        info: How each item was chosen.
        data: The items: a `Transition`, a `Step`, or a nest like the table's signature.
    """

    info: SampleInfo
    data: Data


INFO_SPEC = SampleInfo(
    key=Leaf((), np.dtype("uint64")),
    probability=Leaf((), np.dtype("float64")),
    table_size=Leaf((), np.dtype("int64")),
    priority=Leaf((), np.dtype("float64")),
    times_sampled=Leaf((), np.dtype("int32")),
)


def named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    """`Transition` or `Step` if the name and fields match one, or else a class made for them."""
    for own in (Transition, Step):
        if (name, fields) == (own.__name__, own._fields):
            return own
    return named_tuple(name, fields)


def step_class(first_row_only: Iterable[str]) -> type[Step]:
    """`Step`, or a subclass that names the parts which have no time dimension.

    No array's shape can tell that, and a class is what every framework keeps of a nest.
    """
    names = tuple(sorted(first_row_only))
    return _step_class(names) if names else Step


def untimed_parts(data: object) -> tuple[str, ...]:
    """The `first_row_only` of the table or the view that a batch came from."""
    return getattr(type(data), "_first_row_only", ())


@functools.cache
def _step_class(names: tuple[str, ...]) -> type[Step]:
    def reduce(step: Step) -> tuple[Any, ...]:
        return _unpickle_step, (names, tuple(step))

    members = {"__slots__": (), "__reduce__": reduce, "_first_row_only": names}
    made: Any = _LikeANamedTuple(Step.__name__, (Step,), members)
    return cast(type[Step], made)


class _LikeANamedTuple(type):
    """dm-tree and tf.nest match named tuples by name only if their base class is `tuple`."""

    __base__ = property(lambda cls: tuple)  # type: ignore[misc]


def _unpickle_step(names: tuple[str, ...], values: tuple[Any, ...]) -> Step:
    return _step_class(names)(*values)
