"""The type of a table's items, derived from its kind and from the type of a step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replaysvc.config.kinds import Episode, Kind, NStep, Sequence, Steps
from replaysvc.specs import nests
from replaysvc.specs.messages import FieldError, likely_fix
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Step, Transition, step_class

FLAG = Leaf((), np.dtype(bool))
MASK_KEYS = ("is_last", "mask")
ACTOR, POLICY_VERSION = "actor", "policy_version"
# The extras that `origin` adds. They are int32, since JAX would narrow int64.
ORIGIN = dict.fromkeys((ACTOR, POLICY_VERSION), Leaf((), np.dtype("int32")))


class Row(NamedTuple):
    """A nest for each part of one step: of leaves, of column numbers, or of values."""

    observation: Nest
    action: Nest
    reward: Nest
    discount: Nest
    extras: Nest

    def numbered(self) -> Row:
        """Each leaf's column: its position in flattening order."""
        columns: Row = nests.builder(self)(range(len(nests.leaves(self))))
        return columns


def with_origin(extras: Nest) -> dict[str, Any]:
    if not isinstance(extras, Mapping) and nests.children(extras) != []:
        raise FieldError("is kept in extras, so extras must be a mapping or absent")
    for key in ORIGIN:
        if key in extras:
            raise FieldError(f"needs the key {key!r} of extras: rename that field")
    return {**dict(extras), **ORIGIN}


def spec_of(kind: Kind, step: Row) -> Nest:
    extras = step.extras
    if isinstance(kind, Steps):  # read with no view, it gives one-step transitions
        kind = NStep(steps=1, discount=1.0)
    if isinstance(kind, NStep):
        reward, discount = _return_specs(step, kind.discount)
        return Transition(step.observation, step.action, reward, discount, step.observation, extras)
    row = Step(*step[:4], FLAG, with_mask(extras, FLAG, FLAG) if kind.mask else extras)
    length = None if isinstance(kind, Episode) or kind.end_of_episode == "truncate" else kind.length
    window: Step = nests.map_leaves(lambda leaf: leaf.with_leading(length), row)
    if isinstance(kind, Sequence) and kind.first_row_only:
        for name in kind.first_row_only:
            if not isinstance(extras, Mapping) or name not in extras:
                keys = list(extras) if isinstance(extras, Mapping) else []
                fix = likely_fix(name, keys) if keys else "declare extras as a mapping that has it"
                raise FieldError(f"{name!r} is not a key of extras: {fix}", ("first_row_only",))
        untimed = {name: extras[name] for name in kind.first_row_only}
        return step_class(untimed)(*window[:-1], {**window.extras, **untimed})
    return window


def with_mask(extras: Nest, mask: Any, is_last: Any) -> dict[str, Any]:
    if not isinstance(extras, Mapping):
        if nests.children(extras) != []:
            raise FieldError("is kept in extras, so extras must be a mapping or absent", ("mask",))
        extras = {}
    for key in MASK_KEYS:
        if key in extras:
            raise FieldError(f"needs the key {key!r} of extras: rename that field", ("mask",))
    return {**extras, "is_last": is_last, "mask": mask}


def return_terms(reward: Nest, discount: Nest, agent_discount: Any) -> list[Nest]:
    """The reward, the discount and the agent's discount (as arrays), under one structure."""

    def as_arrays(value: Any, models: list[Nest]) -> Any:
        # A list of discounts goes with a tuple of rewards, or else with one array's elements.
        parts = [dict(entries) for entries in map(nests.children, models) if entries is not None]
        if isinstance(value, Mapping):
            return {k: as_arrays(v, [p.get(k) for p in parts]) for k, v in value.items()}
        if isinstance(value, tuple) and parts:
            return tuple(as_arrays(v, [p.get(i) for p in parts]) for i, v in enumerate(value))
        try:
            return np.asarray(value, np.float64)
        except (TypeError, ValueError):
            raise FieldError("must be nested like the rewards", ("discount",)) from None

    return nests.broadcast_structures(
        {
            "reward": reward,
            "discount": discount,
            "n_step.discount": as_arrays(agent_discount, [reward, discount]),
        }
    )


def _return_specs(step: Row, agent_discount: Any) -> tuple[Nest, Nest]:
    def combined(*terms: Any) -> Leaf:
        *typed, _ = terms
        try:
            shape = np.broadcast_shapes(*(term.shape for term in terms))
        except ValueError:
            shapes = ", ".join(str(list(term.shape)) for term in terms)
            message = f"the shapes of the reward and the discounts do not broadcast: {shapes}"
            raise FieldError(message, ("discount",)) from None
        try:
            dtype = np.result_type(*(leaf.dtype for leaf in typed))
        except TypeError:  # bfloat16 has no common type with some
            dtype = np.dtype("float32")
        return Leaf(shape, np.dtype("float32") if dtype.kind in "biu" else dtype)

    rewards, discounts, agent = return_terms(step.reward, step.discount, agent_discount)
    return (
        nests.map_leaves(combined, rewards, discounts, agent),
        nests.map_leaves(combined, discounts, agent),
    )


def stored_spec(item: Nest) -> Nest:
    """An item as Reverb holds it, which is the table's signature.

    A frame stack is stored as its frames: k of them in a transition, and in a sequence as many as
    its rows need. A list or a JPEG is stored as one string.
    """

    def stored(leaf: Leaf) -> Leaf:
        axis = leaf.frame_stack_axis
        if axis is None:
            return Leaf(leaf.encoded.shape, leaf.encoded.dtype)
        frame = leaf.shape[:axis] + leaf.shape[axis + 1 :]
        shape = (None, *frame[1:]) if isinstance(item, Step) else (leaf.shape[axis], *frame)
        return Leaf(shape, leaf.dtype)

    return nests.map_leaves(stored, item)
