environment:
  observation: {shape: [5], dtype: float32}
  action: {shape: [], dtype: int64, minimum: 0, maximum: 3}
extras:
  core_state: {shape: [32], dtype: float32}

tables:
  sequences:
    # A burn-in of 2 rows, 6 steps to learn from, and the row after them. Without the padding at
    # the start, an episode's first 2 steps would be in no loss.
    sequence: {length: 9, period: 6, pad_start: 2, first_row_only: [core_state]}
    max_size: 2000
