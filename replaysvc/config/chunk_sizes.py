"""The sizes by which adders lay items out in chunks, and from which memory is estimated."""

from replaysvc.specs.nests import Leaf

# A column with smaller rows is stored inside each item. A larger one is shared between items.
LARGE_ROW_BYTES = 1024
# A column is also shared where overlapping windows would repeat more than this.
MAX_REPEATED_BYTES = 4096
TRANSITION_CHUNK_ROWS, TRANSITION_CHUNK_BYTES = 8, 32 << 10
SEQUENCE_CHUNK_BYTES = 144 << 10
_INLINE_CHUNK_ITEMS, _INLINE_CHUNK_BYTES = 8, 8192
# An offset must fit the one byte that the fast encoder gives it.
_INLINE_CHUNK_ROWS = 128


def is_large(leaf: Leaf) -> bool:
    """Whether the column is stored apart. Strings always are, since they may have any size."""
    has_strings = leaf.encoded.dtype.hasobject
    return has_strings or leaf.frame_stack_axis is not None or leaf.nbytes >= LARGE_ROW_BYTES


def inline_items(item_bytes: int, rows: int) -> int:
    """How many items share one chunk of inline columns."""
    fitting = min(_INLINE_CHUNK_BYTES // max(1, item_bytes), _INLINE_CHUNK_ROWS // max(1, rows))
    return max(1, min(fitting, _INLINE_CHUNK_ITEMS))
