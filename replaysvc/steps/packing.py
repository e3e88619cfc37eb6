"""Checks the values of one call of `add`, and copies them.

A packed leaf is its array's bytes, or an array of strings. Nothing changes it afterwards, so calls
share it, and other threads read it with no lock.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaysvc.columns import checking
from replaysvc.columns.checking import Store
from replaysvc.config import limits
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf
from replaysvc.steps.block import Layout
from replaysvc.trajectories.frames import ShiftCheck
from replaysvc.trajectories.windows import Flags

# The packed leaves of a nest, in order.
Packed: TypeAlias = Sequence[Any]


class Packer:
    """For one thread at a time. `batch` is () for one environment, and else their number.

    Attributes:
        pack: For each part of a step, a function that appends a value's leaves to a list.
        alive: The discounts of a step in which nothing terminated.
    """

    def __init__(self, layout: Layout, batch: tuple[int, ...], strict: bool = False) -> None:
        self.layout, self.batch, self._strict = layout, batch, strict
        self._state = _State()
        parts = layout.row._asdict().items()
        self.pack = Row(*(checking.nest_store(x, name, self._leaf_packer) for name, x in parts))
        self.pack_next = checking.nest_store(
            layout.row.observation, "next_observation", self._leaf_packer
        )
        self.observation_leaves = layout.last_leaves[: layout.observation_count]
        # For each column that is a frame stack, the check that consecutive stacks overlap.
        self.stacks = {
            column: ShiftCheck(leaf, label, math.prod(batch))
            for column, (label, leaf) in enumerate(nests.labelled_leaves(layout.row))
            if leaf.frame_stack_axis is not None and leaf.nbytes
        }
        self.alive = self.discounts(np.zeros(batch, bool))

    def ignore(self, environments: Flags | bool) -> None:
        """From now on, the values of these environments do not count, and may be anything."""
        self._state.is_ignored = environments

    @property
    def string_bytes(self) -> int:
        """The total size of the strings packed so far, which no spec can predict."""
        return self._state.string_bytes

    def flags(self, values: ArrayLike, label: str) -> Flags:
        if type(values) is np.ndarray and values.dtype == bool and values.shape == self.batch:
            return values
        return checking.cast(values, np.dtype(bool), self.batch, label)

    def discounts(self, terminated: Flags) -> Packed:
        """0 where `terminated`, and 1 elsewhere."""
        return [
            (~terminated).astype(leaf.dtype).repeat(math.prod(leaf.fixed_shape)).tobytes()
            for leaf in nests.leaves(self.layout.row.discount)
        ]

    def arrays(self, observation: Packed) -> list[NDArray[Any]]:
        """An observation's leaves, with a row for each environment."""
        rows = math.prod(self.batch)
        pairs = zip(observation, self.observation_leaves, strict=True)
        return [unpack([packed], leaf, rows) for packed, leaf in pairs]

    def is_plainly(self, value: Any, observation: Packed) -> bool:
        """Whether a value is one array that would pack as this observation. It copies nothing."""
        leaf = self.layout.row.observation
        return (
            type(value) is np.ndarray
            and type(leaf) is Leaf
            and type(observation[0]) is bytes
            and (value.dtype, value.shape) == (leaf.dtype, self.batch + leaf.shape)
            and value.flags.c_contiguous
            and value.dtype.kind in "biuf"
            and observation[0].startswith(value.data)
        )

    def differs(self, observation: Packed, other: Packed) -> Flags:
        """Flags the environments whose observations differ. Bits are compared, so NaN == NaN."""
        found = np.zeros(math.prod(self.batch), bool)
        for ours, theirs in zip(observation, other, strict=True):
            if type(ours) is not bytes:
                found |= (ours != theirs).reshape(len(found), -1).any(axis=1)
            elif ours != theirs:
                row = f"V{len(ours) // len(found)}"
                found |= np.frombuffer(ours, row) != np.frombuffer(theirs, row)
        return found.reshape(self.batch)

    def merged(self, is_new: Flags, new: Packed, old: Packed | None) -> Packed:
        """An observation with `new` for the environments in `is_new`, and `old` for the rest."""
        if old is None or is_new.all():
            return new
        arrays = [array.copy() for array in self.arrays(old)]
        for array, source in zip(arrays, self.arrays(new), strict=True):
            array[is_new] = source[is_new]
        return list(map(packed_array, arrays))

    def with_final_observations(self, observation: Packed, ended: Flags, info: Any) -> Packed:
        """A copy in which the `ended` environments have their `info["final_obs"]` instead."""
        if not info or "final_obs" not in info:
            raise SpecError("an episode ended, so under same_step `info` must hold 'final_obs'")
        arrays = [array.copy() for array in self.arrays(observation)]
        remaining = iter(arrays)

        def store_leaf(leaf: Leaf, label: str) -> Store:
            array, encode = next(remaining), checking.encoder(leaf, label, (), self._strict)

            def store(value: Any, env: int) -> None:
                array[env] = encode(value, False)[()]

            return store

        store = checking.nest_store(self.layout.row.observation, "observation", store_leaf)
        for env in np.flatnonzero(ended).tolist():
            store(info["final_obs"][env], env)
        return list(map(packed_array, arrays))

    def require_shifted(self, before: Packed, after: Packed, stepped: Flags | bool = True) -> None:
        for column, check in self.stacks.items():
            check(before[column], after[column], stepped)

    def _leaf_packer(self, leaf: Leaf, label: str) -> Store:
        return _leaf_packer(leaf, label, self.batch, self._strict, self._state)


class _State:
    """State shared with the packing functions, so that they need no reference to the `Packer`."""

    is_ignored: Flags | bool = False
    string_bytes = 0


def unpack(parts: Sequence[Any], leaf: Leaf, rows: int) -> NDArray[Any]:
    """One leaf of several calls, as one array."""
    joined: NDArray[Any]
    if leaf.dtype.hasobject:
        joined = np.concatenate([part.ravel() for part in parts])
    else:
        joined = np.frombuffer(b"".join(parts), leaf.dtype)
    return joined.reshape(rows, *leaf.fixed_shape)


def packed_array(array: NDArray[Any]) -> Any:
    return array.reshape(-1) if array.dtype.hasobject else array.tobytes()


def _leaf_packer(
    leaf: Leaf, label: str, batch: tuple[int, ...], strict: bool, state: _State
) -> Store:
    dtype, shape = leaf.dtype, (*batch, *leaf.shape)
    encode = checking.encoder(leaf, label, batch, strict)

    def pack_strings(value: Any, packed: list[Any]) -> None:
        strings = encode(value, state.is_ignored)
        if (size := sum(map(len, strings.flat))) > limits.MAX_ITEM_BYTES:
            raise SpecError(f"{label} has {size:,} bytes, and the limit is 1 GiB a step")
        state.string_bytes += size
        packed.append(strings.reshape(-1))

    def pack_anything(value: Any, packed: list[Any]) -> None:
        packed.append(encode(value, state.is_ignored).tobytes())

    def pack_finite(value: Any, packed: list[Any]) -> None:
        # The sum of squares shows NaN, infinity or overflow. `pack_anything` handles those.
        is_plain = type(value) is np.ndarray and value.dtype.kind == "f" and value.shape == shape
        if is_plain and float(np.vdot(value, value)) < largest_square:
            packed.append(value.astype(dtype, copy=False).tobytes())
        else:
            pack_anything(value, packed)

    def pack_array(value: Any, packed: list[Any]) -> None:
        if type(value) is np.ndarray and value.dtype == dtype and value.shape == shape:
            packed.append(value.tobytes())
        else:
            pack_other(value, packed)

    def pack_scalar(value: Any, packed: list[Any]) -> None:
        if type(value) is np.ndarray and not value.shape:
            value = value[()]
        as_python = plain_types.get(type(value))
        # NaN fails the comparison too, and goes to `pack_anything`.
        if as_python and low <= (number := as_python(value)) <= high:
            packed.append(as_bytes(number))
        else:
            pack_anything(value, packed)

    if leaf.encoded.dtype.hasobject:
        return pack_strings
    if strict or dtype.kind not in "biuf":
        return pack_anything
    low, high, plain_types = checking.scalar_rule(dtype)
    as_bytes, largest_square = struct.Struct(dtype.char).pack, min(high, 1e150) ** 2
    pack_other = pack_finite if dtype.kind == "f" else pack_anything
    if not shape:
        return pack_scalar
    return pack_other if checking.must_be_finite(label) else pack_array
