"""What a learner receives. The class and field names are Reverb's and Acme's."""

from typing import Any, NamedTuple

import numpy as np

from replaysvc.specs.nests import Leaf, named_tuple


class Transition(NamedTuple):
    """An item of an n-step table."""

    observation: Any
    action: Any
    reward: Any
    discount: Any
    next_observation: Any
    extras: Any = ()


class Step(NamedTuple):
    """An item of a sequence or episode table. Time is the first dimension of its arrays."""

    observation: Any
    action: Any
    reward: Any
    discount: Any
    start_of_episode: Any
    extras: Any = ()


class SampleInfo(NamedTuple):
    """How each item of a sample was chosen."""

    key: Any
    probability: Any
    table_size: Any
    priority: Any
    times_sampled: Any


class ReplaySample(NamedTuple):
    info: SampleInfo
    data: Any


INFO_SPEC = SampleInfo(
    key=Leaf((), np.dtype("uint64")),
    probability=Leaf((), np.dtype("float64")),
    table_size=Leaf((), np.dtype("int64")),
    priority=Leaf((), np.dtype("float64")),
    times_sampled=Leaf((), np.dtype("int32")),
)


def named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    """Our own class where the name and fields are its own, else one made for them."""
    for own in (Transition, Step):
        if (name, fields) == (own.__name__, own._fields):
            return own
    return named_tuple(name, fields)
