environment:
  observation:
    achieved_goal: {shape: [16], dtype: float32}
    desired_goal: {shape: [16], dtype: float32}
  action: {shape: [], dtype: int64, minimum: 0, maximum: 15}

tables:
  steps:
    # A new goal comes from within max_window rows, and an episode has up to 17.
    steps: {max_window: 17}
    max_size: 200_000
