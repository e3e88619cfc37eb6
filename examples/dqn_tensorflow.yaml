environment:
  observation: {shape: [4], dtype: float32}
  action: {shape: [], dtype: int64, minimum: 0, maximum: 1}

tables:
  transitions:
    n_step: {steps: 5, discount: 0.99}
    max_size: 100_000
    sampler: {prioritized: 0.6}
