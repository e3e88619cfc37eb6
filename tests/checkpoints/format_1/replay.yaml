tables:
  queue:
    signature:
      shape: []
      dtype: int64
    max_size: 5
    queue: true
  steps:
    sequence:
      length: 1
      period: 1
    environment:
      observation:
        shape: []
        dtype: int64
      action:
        shape: []
        dtype: int32
        minimum: 0
        maximum: 3
    max_size: 10
    sampler:
      prioritized: 0.5
