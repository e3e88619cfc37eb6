"""The sizes by which adders lay items out in chunks, and from which memory is estimated."""

# A column with smaller rows travels inside each item. Others are stored once, on a track.
LARGE_ROW_BYTES = 1024
# A column also goes on a track where overlapping windows would repeat more than this.
MAX_REPEATED_BYTES = 4096
INLINE_CHUNK_ITEMS, INLINE_CHUNK_BYTES = 8, 8192
# An offset must fit the one byte that the fast encoder gives it.
INLINE_CHUNK_ROWS = 128
TRANSITION_CHUNK_ROWS, TRANSITION_CHUNK_BYTES = 8, 32 << 10
SEQUENCE_CHUNK_BYTES = 144 << 10
