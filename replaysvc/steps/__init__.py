"""A block of steps: how a writer makes one, its bytes, and the record files that hold blocks."""
