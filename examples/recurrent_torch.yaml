environment:
  observation: {shape: [5], dtype: float32}
  action: {shape: [], dtype: int64, minimum: 0, maximum: 3}

tables:
  sequences:
    # Episodes have 4 to 10 rows. Each is padded to 10, and the mask tells which rows are real.
    sequence: {length: 10, period: 10, end_of_episode: zero_pad, mask: true}
    max_size: 2000
