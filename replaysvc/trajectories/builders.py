"""Builds items from stored columns and row spans, for adders and for views."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaysvc.config import items
from replaysvc.config.items import Row
from replaysvc.config.kinds import Episode, NStep, Sequence
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import Step
from replaysvc.trajectories.returns import n_step_returns
from replaysvc.trajectories.windows import Ints

PaddingFn: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Any]

# The leaves of a `Row` are columns 0, 1, 2 and so on. These flags describe each row as well.
START_OF_EPISODE, MASK, IS_LAST = -1, -2, -3


class Columns(Protocol):
    """Stored rows. A step index names a row, and the index after it names the next one."""

    zero_row: int  # all zeros, for padding

    def rows(self, indices: Ints) -> Ints:
        """Where the rows with these step indices are stored."""

    def read(self, column: int, rows: Ints) -> NDArray[Any]:
        """A copy of a column's values, shaped [*rows.shape, ...]."""


class Field(NamedTuple):
    """What one leaf of an item is made from."""

    column: int | None  # None for an n-step reward or discount
    rows: Literal["first", "next", "all"]  # "next" is the row after a transition's steps


class Builder(abc.ABC):
    spec: Nest
    fields: list[Field]
    # The rows that an item is padded to, or None where it keeps its own length.
    width: int | None = None

    def __init__(self, spec: Nest) -> None:
        self.spec = spec
        # By column, the padding value, for columns that are not padded with zeros.
        self.padding: dict[int, NDArray[Any]] = {}
        self.nest = nests.builder(spec)

    @abc.abstractmethod
    def leaves(
        self, source: Columns, start: Ints, length: Ints, skip: Collection[int] = (), lead: Any = 0
    ) -> Any:
        """An array [items, ...] for each field, or None where its column is in `skip`.

        `lead` counts the rows of padding that come before each item's `length` real ones.
        """

    def batch(self, source: Columns, start: Ints, length: Ints, lead: Any = 0) -> Nest:
        """The items as one nest of arrays, padded to the longest where their length is open."""
        return self.nest(self.leaves(source, start, length, lead=lead))

    def each(self, source: Columns, start: Ints, length: Ints, lead: Any = 0) -> list[Nest]:
        """The items as a list of nests. Items of open length are not padded."""
        is_open = [self.width is None and field.rows == "all" for field in self.fields]
        leaves = list(zip(self.leaves(source, start, length, lead=lead), is_open, strict=True))
        return [
            self.nest([leaf[i, :rows] if trim else leaf[i, ...] for leaf, trim in leaves])
            for i, rows in enumerate((lead + length).tolist())
        ]


class Returns:
    """Computes the reward leaves, then the discount leaves, of n-step transitions."""

    def __init__(self, row: Row, kind: NStep) -> None:
        columns, spec, leaves = row.numbered(), items.spec_of(kind, row), nests.leaves(row)
        terms = items.return_terms(columns.reward, columns.discount, kind.discount)
        results = spec.reward, spec.discount
        self._terms = list(zip(*map(nests.leaves, (*terms, *results)), strict=True))
        self.leaf_count = 2 * len(self._terms)
        # The usual case needs no casts and no broadcasting: all are scalars of one wide type.
        types = {(x.shape, x.dtype) for x in nests.leaves(results)}
        types |= {(leaves[c].shape, leaves[c].dtype) for c in nests.leaves(terms[:2])}
        self.is_plain = len(self._terms) == 1 and types in ({((), np.dtype(x))} for x in "fd")
        if self.is_plain:
            reward, discount, agent_discount, _, leaf = self._terms[0]
            self._plain_terms = reward, discount, agent_discount.astype(leaf.dtype)

    def __call__(self, read: Callable[[int], NDArray[Any]], is_inside: NDArray[Any]) -> list[Any]:
        """`read` gives a column as [steps, transitions, ...], like `is_inside`."""
        if self.is_plain:
            reward, discount, agent_discount = self._plain_terms
            terms: Any = read(reward), read(discount), agent_discount, is_inside
            return list(n_step_returns(*terms))
        pairs = [_returns(read(r), read(d), is_inside, *rest) for r, d, *rest in self._terms]
        return [pair[part] for part in (0, 1) for pair in pairs]


class TransitionBuilder(Builder):
    def __init__(self, row: Row, kind: NStep) -> None:
        super().__init__(items.spec_of(kind, row))
        columns, self._returns = row.numbered(), Returns(row, kind)
        before_returns = nests.leaves((columns.observation, columns.action))
        self._returns_at = len(before_returns)
        self.fields = [
            *(Field(column, "first") for column in before_returns),
            *[Field(None, "first")] * self._returns.leaf_count,
            *(Field(column, "next") for column in nests.leaves(columns.observation)),
            *(Field(column, "first") for column in nests.leaves(columns.extras)),
        ]

    def leaves(
        self, source: Columns, start: Ints, length: Ints, skip: Collection[int] = (), lead: Any = 0
    ) -> Any:
        offsets = np.arange(length.max())[:, None]
        is_inside = offsets < length
        steps = source.rows(start + offsets * is_inside)
        rows = {"first": steps[0], "next": source.rows(start + length)}
        leaves = [
            None if column is None or column in skip else source.read(column, rows[which])
            for column, which in self.fields
        ]
        returns = self._returns(lambda column: source.read(column, steps), is_inside)
        leaves[self._returns_at : self._returns_at + len(returns)] = returns
        return leaves


def _returns(
    rewards: NDArray[Any],
    discounts: NDArray[Any],
    is_inside: NDArray[Any],
    agent_discount: NDArray[Any],
    reward_type: Leaf,
    discount_type: Leaf,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The n-step reward and discount, in the given types, from [steps, transitions, ...] arrays."""

    def aligned(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        ones = (1,) * (len(reward_type.shape) + 2 - values.ndim)
        return values.reshape(values.shape[:2] + ones + values.shape[2:]).astype(dtype, copy=False)

    def typed(values: NDArray[Any], leaf: Leaf) -> NDArray[Any]:
        ones = (1,) * (len(reward_type.shape) - len(leaf.shape))
        result = np.empty((len(values), *ones, *leaf.fixed_shape), leaf.dtype)
        result[...] = values
        return result.reshape(len(values), *leaf.fixed_shape)

    # Half-precision returns are summed in float32, and rounded once.
    wide, narrow = (
        leaf.dtype if leaf.dtype.itemsize >= 4 else np.dtype("float32")
        for leaf in (reward_type, discount_type)
    )
    reward, discount = n_step_returns(
        list(aligned(rewards, wide)),
        list(aligned(discounts, narrow)),
        agent_discount.astype(narrow),
        list(aligned(is_inside, is_inside.dtype)),
    )
    return typed(reward, reward_type), typed(discount, discount_type)


class WindowBuilder(Builder):
    """Sequences and episodes. The columns in `untimed` give only their first row."""

    def __init__(
        self, row: Row, spec: Step, width: int | None, mask: bool, untimed: Collection[int]
    ) -> None:
        super().__init__(spec)
        self.width = width
        columns = row.numbered()
        extras = items.with_mask(columns.extras, MASK, IS_LAST) if mask else columns.extras
        flat = nests.leaves(Step(*columns[:4], START_OF_EPISODE, extras))
        self.fields = [Field(column, "first" if column in untimed else "all") for column in flat]

    def leaves(
        self, source: Columns, start: Ints, length: Ints, skip: Collection[int] = (), lead: Any = 0
    ) -> Any:
        leaves = read_windows(source, self.fields, start, length, self.width, skip, lead)
        for (column, _), leaf in zip(self.fields, leaves, strict=True):
            if column in self.padding and leaf is not None:
                leaf[np.arange(leaf.shape[1]) >= length[:, None]] = self.padding[column]
        return leaves


def read_windows(
    source: Columns,
    fields: Iterable[Field],
    start: Ints,
    length: Ints,
    width: int | None,
    skip: Collection[int],
    lead: Any = 0,
) -> list[NDArray[Any] | None]:
    """Each field as [items, width, ...], with zeros before and after an item's real rows."""
    offsets = np.arange(width or (lead + length).max()) - np.reshape(lead, (-1, 1))
    is_real: NDArray[Any] = (offsets >= 0) & (offsets < length[:, None])
    window = np.where(is_real, source.rows(start[:, None] + offsets), source.zero_row)

    def read(column: int | None, rows: str) -> NDArray[Any] | None:
        if column is None or column in skip:
            return None
        if column == MASK:
            return is_real
        return source.read(column, window if rows == "all" else source.rows(start))

    return [read(*field) for field in fields]


def builder_for(
    row: Row, kind: NStep | Sequence | Episode, padding_fn: PaddingFn | None = None
) -> Builder:
    if isinstance(kind, NStep):
        return TransitionBuilder(row, kind)
    spec = items.spec_of(kind, row)
    if isinstance(kind, Sequence):
        untimed = nests.leaves([row.numbered().extras[name] for name in kind.first_row_only])
        width = None if kind.end_of_episode == "truncate" else kind.length
        return WindowBuilder(row, spec, width, kind.mask, untimed)
    builder = WindowBuilder(row, spec, kind.max_length if padding_fn else None, kind.mask, ())
    for column, leaf in enumerate(nests.leaves(row) if padding_fn else ()):
        assert padding_fn
        if leaf.frame_stack_axis is not None:
            raise SpecError("padding_fn cannot pad a frame stack: pad when sampling instead")
        if not leaf.encoded.dtype.hasobject:  # text, lists and images are padded with nothing
            value = padding_fn(leaf.fixed_shape, leaf.dtype)
            builder.padding[column] = np.asarray(value, leaf.dtype)
    return builder
