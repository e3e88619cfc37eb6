"""Transitions from a batch of sequences: pure functions for the arrays of any framework.

`sequences` is a sample's `data`: a `Step` of [B, T, ...] arrays. Row t holds the observation o[t],
the action a[t] taken from it, and the reward r[t] and discount d[t] that followed. T rows give
T - 1 transitions, some of which are padding or span two episodes, so each function also returns
`valid`, a boolean [B, T - 1] to weight the loss with.

A batch of a table that declares its sequences knows which of its extras have no time dimension. For
any other, such as one of a `signature` or one built by hand, name those in `first_row_only`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
import tree

from replaysvc.batches.arrays import Arrays, arrays_for
from replaysvc.config import items
from replaysvc.config.kinds import NStep
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.arrays import Array
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Step, Transition, untimed_parts
from replaysvc.trajectories.returns import n_step_returns

_Options = ParamSpec("_Options")
_Result = TypeVar("_Result")


class SarsaTransition(NamedTuple):
    """A one-step transition, with the action that followed it."""

    observation: Any
    action: Any
    reward: Any
    discount: Any
    next_observation: Any
    next_action: Any
    extras: Any = ()


def _on_sequences(
    function: Callable[Concatenate[Step, _Options], _Result],
) -> Callable[Concatenate[Step, _Options], _Result]:
    @functools.wraps(function)
    def checked(sequences: Step, /, *args: _Options.args, **kwargs: _Options.kwargs) -> _Result:
        if not hasattr(sequences, "start_of_episode"):
            got = type(sequences).__name__
            raise SpecError(f"expected the `data` of a sample of sequences, got a {got}")
        arrays = arrays_for(sequences.start_of_episode)
        if len(sequences.start_of_episode.shape) != 2:
            shape = tuple(sequences.start_of_episode.shape)
            raise SpecError(f"start_of_episode has shape {shape}, expected (batch, time)")
        sequences = tree.traverse(_strings_as_array, sequences)
        return arrays.run(functools.partial(function, sequences, *args, **kwargs))

    return checked


def _strings_as_array(node: Any) -> Any:
    """Turns the nested lists of bytes in a PyTorch batch into an array. None for other nodes."""
    first = node
    while isinstance(first, list) and first:
        first = first[0]
    return np.array(node, object) if isinstance(first, bytes) else None


@_on_sequences
def valid_transitions(sequences: Step) -> Array:
    """Whether row t + 1 holds the outcome of a real action in row t, as a boolean [B, T - 1].

    With a mask in `extras` this is exact. Without one, a row with zero action, reward and discount
    before a row of zeros counts as an episode's end or as padding. That also leaves out a real
    last step whose action, reward and final observation are all zero.
    """
    return _has_action(sequences)[:, :-1]


@_on_sequences
def one_step_transitions(
    sequences: Step, *, first_row_only: Collection[str] = ()
) -> tuple[Transition, Array]:
    """(o[t], a[t], r[t], d[t], o[t+1]) for each t, and `valid`."""
    timed = Step(*sequences[:-1], _timed_extras(sequences, first_row_only))
    now = _rows(timed, slice(None, -1))
    after = _rows(sequences.observation, slice(1, None))
    extras = now.extras
    if isinstance(extras, Mapping):
        extras = {key: value for key, value in extras.items() if key not in items.MASK_KEYS} or ()
    transitions = Transition(now.observation, now.action, now.reward, now.discount, after, extras)
    return transitions, valid_transitions(sequences)


@_on_sequences
def sarsa_transitions(
    sequences: Step, *, first_row_only: Collection[str] = ()
) -> tuple[SarsaTransition, Array]:
    """(o[t], a[t], r[t], d[t], o[t+1], a[t+1]) for each t, and `valid`.

    No action follows an episode's last step. After a termination the target does not need one, as
    d[t] = 0. After a truncation it does, so that step is not valid.
    """
    transitions, valid = one_step_transitions(sequences, first_row_only=first_row_only)
    next_action = _rows(sequences.action, slice(1, None))
    has_target = _has_action(sequences)[:, 1:] | _is_zero(sequences, sequences.discount)[:, :-1]
    return SarsaTransition(**transitions._asdict(), next_action=next_action), valid & has_target


@_on_sequences
def n_step_transitions(
    sequences: Step, steps: int, discount: float | Nest, *, first_row_only: Collection[str] = ()
) -> tuple[Transition, Array]:
    """What an n-step table would hold for each t, and `valid`.

    With the agent's discount g, and m = `steps` or as many as the episode and the window have left:

        reward           = r[t] + g d[t] r[t+1] + ... + g^(m-1) d[t]...d[t+m-2] r[t+m-1]
        discount         = g^(m-1) d[t]...d[t+m-1]      (the learner applies g once more)
        next_observation = o[t+m]

    Rewards 1, 10, 100 with g = 0.5 give 31, and a discount of 0.25. Rewards, discounts and g may
    be nests, and broadcast.
    """
    spec, kind = _n_step_spec(sequences, steps, discount)
    first, valid = one_step_transitions(sequences, first_row_only=first_row_only)
    arrays = arrays_for(valid)

    def ahead(array: Any) -> list[Any]:
        """For each k below `steps`, the array with row t + k in place of row t."""
        return list(
            itertools.accumulate(range(kind.steps - 1), lambda a, _: _following(a), initial=array)
        )

    is_inside = list(itertools.accumulate(ahead(valid), operator.and_))

    def spread(leaf: Leaf, array: Any) -> Any:
        """Broadcasts each row of `array` to the type of `leaf`."""
        rows = _with_row_rank(arrays.cast(array, leaf.dtype), len(leaf.shape))
        return rows * arrays.cast(np.ones(leaf.fixed_shape), leaf.dtype)

    def returns(leaf: Leaf, r: Any, d: Any, g: Any) -> tuple[Any, Any]:
        inside = [_with_row_rank(each, len(leaf.shape)) for each in is_inside]
        r, d, g = spread(leaf, r), spread(leaf, d), arrays.cast(g, leaf.dtype)
        return n_step_returns(ahead(r), ahead(d), g, inside, arrays.where)

    r, d, g = items.return_terms(first.reward, first.discount, kind.discount)
    end_rows = arrays.row_numbers(valid) + 1 + sum(arrays.cast(x, "int32") for x in is_inside[1:])
    return first._replace(
        reward=nests.map_leaves(lambda *terms: returns(*terms)[0], spec.reward, r, d, g),
        discount=nests.map_leaves(
            lambda leaf, d, g: returns(leaf, d, d, g)[1], spec.discount, d, g
        ),
        next_observation=nests.map_leaves(
            lambda array: _arrays_of(array, arrays).take_rows(array, end_rows),
            sequences.observation,
        ),
    ), valid


@_on_sequences
def split_burn_in(
    sequences: Step, length: int, state: str, *, first_row_only: Collection[str] | None = None
) -> tuple[Nest, Step, Step]:
    """The state at the first real row, rows [0, length) to warm it up on, and the rest to learn on.

    `state` is the key of `extras` that holds it. Neither part keeps the extras without time.
    """
    rows = sequences.start_of_episode.shape[1]
    if length < 0 or (rows is not None and length >= rows):
        raise SpecError(f"a burn-in must leave some of the {rows} rows, and {length} does not")
    _check_extra(sequences, state)
    initial = sequences.extras[state]
    timed = Step(*sequences[:-1], _timed_extras(sequences, first_row_only or ()))
    if state in timed.extras:
        is_known = first_row_only is not None or untimed_parts(sequences)
        if not is_known and {len(x.shape) for x in nests.leaves(initial)} == {2}:
            raise SpecError(
                f"extras[{state!r}] may be one state of width {rows}, or a number for each row: "
                f"pass first_row_only=[{state!r}] for the one, and first_row_only=[] for the other"
            )
        initial = _first_real_row(sequences, initial)
    return initial, _rows(timed, slice(None, length)), _rows(timed, slice(length, None))


def _first_real_row(sequences: Step, nest: Nest) -> Nest:
    if {*items.MASK_KEYS} <= {*sequences.extras}:
        arrays = arrays_for(sequences.start_of_episode)
        first = arrays.first_true(sequences.extras["mask"])
        nest = nests.map_leaves(lambda x: _arrays_of(x, arrays).take_rows(x, first), nest)
    return _rows(nest, 0)


def _has_action(sequences: Step) -> Any:
    """Whether each row holds a real action, as [B, T]. Final observations and padding do not."""
    extras = sequences.extras if isinstance(sequences.extras, Mapping) else {}
    if "mask" in extras and "is_last" in extras:
        return extras["mask"] & ~extras["is_last"]
    filler = _is_zero(sequences, (sequences.action, sequences.reward, sequences.discount))
    if len(getattr(extras.get("mask"), "shape", ())) == 2:  # a `mask` of another rank is user data
        padding = ~extras["mask"]
    else:
        padding = filler & _is_zero(sequences, sequences.observation)
    ends = filler[:, :-1] & (padding | sequences.start_of_episode)[:, 1:]
    return ~arrays_for(filler).join(ends, filler[:, -1:])


def _is_zero(sequences: Step, nest: Nest) -> Any:
    arrays = arrays_for(sequences.start_of_episode)
    everywhere = ~arrays.zeros_like(sequences.start_of_episode)
    zeros = (arrays.cast(_arrays_of(x, arrays).is_zero(x), bool) for x in nests.leaves(nest))
    return functools.reduce(operator.and_, zeros, everywhere)


def _arrays_of(array: Any, usual: Arrays) -> Arrays:
    is_host_text = isinstance(array, np.ndarray) and array.dtype.hasobject
    return arrays_for(array) if is_host_text else usual


def _rows(nest: Nest, rows: int | slice) -> Nest:
    return nests.map_leaves(lambda array: array[:, rows], nest)


def _following(array: Any) -> Any:
    """Row t + 1 in place of row t, and zeros at the end."""
    arrays = arrays_for(array)
    return arrays.join(array[:, 1:], arrays.zeros_like(array[:, :1]))


def _with_row_rank(array: Any, rank: int) -> Any:
    """Adds dimensions after batch and time, so that rows broadcast as they would alone."""
    return array[(slice(None), slice(None), *[None] * (rank + 2 - len(array.shape)))]


def _check_extra(sequences: Step, key: str) -> None:
    keys = list(sequences.extras) if isinstance(sequences.extras, Mapping) else []
    if key not in keys:
        raise SpecError(f"{key!r} is not a key of extras, which has {keys}")


def _timed_extras(sequences: Step, first_row_only: Collection[str]) -> Nest:
    extras = sequences.extras
    if "observation" in (untimed := untimed_parts(sequences)):
        raise SpecError(
            "these windows keep only their first observation, so they hold no transition"
        )
    first_row_only = {*first_row_only, *(key for key in untimed if key in extras)}
    for key in first_row_only:
        _check_extra(sequences, key)
    if first_row_only:
        extras = {key: value for key, value in extras.items() if key not in first_row_only}
    rows = sequences.start_of_episode.shape[1]
    for label, array in nests.labelled_leaves(extras, "extras"):
        if len(array.shape) < 2 or array.shape[1] != rows:
            raise SpecError(f"{label} has no time dimension: name its key in first_row_only")
    return extras


def _n_step_spec(sequences: Step, steps: int, discount: Any) -> tuple[Any, NStep]:
    """The item type and the settings of the n-step table that these sequences could have fed."""
    kind = NStep(steps=steps, discount=discount)
    reward, discount = nests.map_leaves(
        lambda leaf: Leaf(leaf.shape[2:], leaf.dtype),
        nests.leaves_from((sequences.reward, sequences.discount)),
    )
    return items.spec_of(kind, items.Row((), (), reward, discount, ())), kind
