tables:
  steps:
    steps: {}
    max_size: 400
    environment:
      observation:
        frames:
          shape:
          - 2
          - 3
          dtype: int32
          frame_stack_axis: -1
        text:
          dtype: string
        wide:
          shape:
          - 300
          dtype: int32
      action:
        dtype: int32
    rate_limit:
      min_size: 2
