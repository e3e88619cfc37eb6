"""Where a column's rows are kept: in an array, compressed, or in a file."""

from __future__ import annotations

import collections
import contextlib
import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import cramjam
import numpy as np
from numpy.typing import NDArray

from replaysvc.columns.array_pool import ArrayPool
from replaysvc.config.chunk_sizes import LARGE_ROW_BYTES
from replaysvc.config.machine import memory_limit
from replaysvc.config.memory import format_bytes
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.nests import Leaf
from replaysvc.steps.block import Layout
from replaysvc.trajectories.windows import Ints

# Bytes that the ring keeps for each step besides its columns: link, episode and position.
INDEX_BYTES = 12
# The best compression ratio to assume when checking that a buffer can fit.
_BEST_RATIO = 12
_ROWS_A_KEY_FRAME = 256
_HUGE_BYTES = 2 << 20
_BYTES = Leaf((), nests.STRING)


class Rows(Protocol):
    """A fixed number of rows of one type, which are zeros at first. For one thread at a time."""

    @property
    def variable_bytes(self) -> int:
        """The memory taken by compressed rows, which no spec says."""

    def take(self, rows: Ints) -> NDArray[Any]:
        """A new array, shaped [*rows.shape, ...]. An index past the end gives the last row."""

    def put(self, rows: Ints | slice, values: NDArray[Any]) -> None: ...

    def put_packed(self, row: int, packed: Any) -> None:
        """Takes one row as `steps.packing` gives it."""


class Storage(NamedTuple):
    """How one buffer keeps its columns."""

    compress: bool
    path: Path | None

    def array(self, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        """Zeros, which take no memory until they are written to."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self.path is None or not size:
            return _in_memory(shape, np.dtype(dtype), size)
        with _naming(self.path), tempfile.TemporaryFile(dir=self.path) as file:
            if hasattr(os, "posix_fallocate"):  # a full disk under a mapping would kill the process
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))

    def rows(self, leaf: Leaf, count: int) -> Rows:
        if leaf.dtype.hasobject and self.path:
            return _FileStrings(leaf, count, self.path)
        if _is_large(leaf) and (self.compress or self.path):
            return _RowsAsStrings(leaf, self.rows(_BYTES, count), count, self.compress)
        return _ArrayRows(leaf, self.array((count, *leaf.fixed_shape), leaf.dtype))


def _in_memory(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    """Zeros. A large array asks for huge pages, on which random rows are found sooner."""
    if size < _HUGE_BYTES or dtype.hasobject or not hasattr(mmap, "MADV_HUGEPAGE"):
        return nests.zeros(shape, dtype)
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(error) from None
    with contextlib.suppress(OSError):  # the kernel may have none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def choose_storage(
    layout: Layout | None, max_size: int, compress: bool | None, path: Path | None
) -> Storage:
    """Raises SpecError if the buffer cannot fit. With no layout, it assumes 16-byte steps."""
    leaves = layout.leaves if layout else [Leaf((4,), np.dtype("float32"))]
    large = max_size * sum(leaf.nbytes for leaf in leaves if _is_large(leaf))
    # Lists are seldom at their longest.
    strings = max_size * sum(leaf.nbytes for leaf in leaves if leaf.dtype.hasobject) // 8
    small = max_size * sum(x.nbytes for x in leaves if not (x.dtype.hasobject or _is_large(x)))
    rest = small + strings + max_size * INDEX_BYTES
    if path:
        with _naming(path):
            path.mkdir(parents=True, exist_ok=True)
            room, place = shutil.disk_usage(path).free, f"{path} has"
    else:
        room, place = memory_limit(), "this process may use"
    if compress is None:
        compress = large + rest > room // 2
    if (needed := rest + large // (_BEST_RATIO if compress else 1)) > room:
        fixes = ["compress=True"] * (large > rest and not compress)
        fixes += ["a larger disk" if path else "path= a folder on a large disk"]
        raise SpecError(
            f"max_size is {max_size:,}, which takes at least {format_bytes(needed)}, and {place} "
            f"{format_bytes(room)}: lower it, or use {' or '.join(fixes)}"
        )
    return Storage(compress, path)


class _ArrayRows:
    variable_bytes = 0

    def __init__(self, leaf: Leaf, array: NDArray[Any]) -> None:
        self._array, self._size = array, leaf.nbytes
        self._raw = None if leaf.dtype.hasobject else array.reshape(-1).view(np.uint8).data
        self._pool = ArrayPool() if _is_large(leaf) else None

    def take(self, rows: Ints) -> NDArray[Any]:
        array, pool = self._array, self._pool
        if pool is None:
            return array.take(rows, 0, None, "clip")
        return array.take(rows, 0, pool.empty(rows.shape + array.shape[1:], array.dtype), "clip")

    def put(self, rows: Ints | slice, values: NDArray[Any]) -> None:
        self._array[rows] = values

    def put_packed(self, row: int, packed: Any) -> None:
        if self._raw is None:
            self._array[row : row + 1] = packed.reshape(1, *self._array.shape[1:])
        else:
            self._raw[row * self._size : (row + 1) * self._size] = packed


class _RowsAsStrings:
    """Each row is one string: its bytes, or LZ4 of their XOR with a recent row, the key frame.

    Nearby frames are alike, so the XOR compresses well, and a row needs only its key frame.
    """

    def __init__(self, leaf: Leaf, strings: Rows, count: int, compress: bool) -> None:
        self.variable_bytes = 0
        self._leaf, self._strings, self._pool = leaf, strings, ArrayPool()
        # Each row's key frame, which is freed with the last row that refers to it.
        self._key_frames = np.full(count, None, object) if compress else None
        self._sizes = np.zeros(count, np.int32) if isinstance(strings, _ArrayRows) else None
        self._key_frame, self._uses_left = np.zeros(0, np.uint8), 0

    def take(self, rows: Ints) -> NDArray[Any]:
        leaf, flat = self._leaf, rows.ravel()
        batch = self._pool.empty((len(flat), leaf.nbytes), np.dtype(np.uint8))
        strings = self._strings.take(flat).tolist()
        key_frames = None if self._key_frames is None else self._key_frames.take(flat, mode="clip")
        for index, (string, row) in enumerate(zip(strings, batch, strict=True)):
            if not string:
                row[...] = 0
            elif key_frames is None:
                row.data[:] = string
            else:
                cramjam.lz4.decompress_block_into(string, row)
                row ^= key_frames[index]
        return batch.view(leaf.dtype).reshape(*rows.shape, *leaf.fixed_shape)

    def put(self, rows: Ints | slice, values: NDArray[Any]) -> None:
        flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        strings = np.empty(len(values), object)
        key_frames = np.empty(len(values), object)
        for index, row in enumerate(flat.reshape(len(values), self._leaf.nbytes)):
            if self._key_frames is None:
                strings[index] = row.tobytes()
                continue
            if not self._uses_left:
                self._key_frame, self._uses_left = row.copy(), _ROWS_A_KEY_FRAME
            self._uses_left -= 1
            strings[index] = bytes(cramjam.lz4.compress_block(row ^ self._key_frame))
            key_frames[index] = self._key_frame
        self._strings.put(rows, strings)
        if self._key_frames is not None:
            self._key_frames[rows] = key_frames
        if self._sizes is not None:
            before, self._sizes[rows] = int(self._sizes[rows].sum()), list(map(len, strings))
            self.variable_bytes += int(self._sizes[rows].sum()) - before

    def put_packed(self, row: int, packed: Any) -> None:
        self.put(slice(row, row + 1), np.frombuffer(packed, np.uint8)[None])


class _FileStrings:
    """Strings in a file with no name, which the system removes however the process ends.

    The file is read and written, and not mapped, so none of it counts as this process's memory.
    A string's place is used again for a later one of about its size.
    """

    variable_bytes = 0

    def __init__(self, leaf: Leaf, count: int, folder: Path) -> None:
        self._folder = folder
        with _naming(folder):
            self._file: IO[bytes] = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, _close, self._file)
        # An offset and a length for each string.
        self._places = np.zeros((count, *leaf.fixed_shape, 2), np.int64)
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        self._end = 0

    def take(self, rows: Ints) -> NDArray[Any]:
        places, strings = self._places.take(rows, 0, mode="clip"), []
        with _naming(self._folder):
            for offset, length in places.reshape(-1, 2).tolist():
                self._file.seek(offset)
                strings.append(self._file.read(length))
        return np.array(strings, object).reshape(places.shape[:-1])

    def put(self, rows: Ints | slice, values: NDArray[Any]) -> None:
        # Old places are freed last, so a failed write leaves every row as it was.
        with _naming(self._folder):
            places = [(self._write(string), len(string)) for string in values.flat]
            self._file.flush()
        old = set(map(tuple, self._places[rows].reshape(-1, 2).tolist()))
        self._places[rows] = np.reshape(places, (*values.shape, 2))
        for offset, length in old:
            if length:
                self._free[_rounded_up(length)].append(offset)

    def put_packed(self, row: int, packed: Any) -> None:
        self.put(slice(row, row + 1), packed.reshape(1, *self._places.shape[1:-1]))

    def _write(self, string: bytes) -> int:
        free = self._free[room := _rounded_up(len(string))]
        offset = free.pop() if free else self._end
        self._end = max(self._end, offset + room)
        self._file.seek(offset)
        self._file.write(string)
        return offset


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # closing flushes, and data that a full disk refused is moot
        file.close()


def _rounded_up(size: int) -> int:
    """Rounds a size up to one of 16 sizes for each power of two, so freed places can be reused."""
    step = 1 << max(0, size.bit_length() - 5)
    return -(-size // step) * step


def _is_large(leaf: Leaf) -> bool:
    return leaf.nbytes >= LARGE_ROW_BYTES and not leaf.dtype.hasobject


@contextlib.contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReplayError(f"the buffer cannot keep its columns in {folder}: {error}") from None
