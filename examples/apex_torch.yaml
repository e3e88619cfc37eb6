environment:
  observation: {shape: [4], dtype: float32}
  action: {shape: [], dtype: int64, minimum: 0, maximum: 1}

weights: [policy]

tables:
  transitions:
    n_step: {steps: 3, discount: 0.99}
    max_size: 100_000
    sampler: {prioritized: 0.6}
    # Keeps the actors and the learner in step, whichever is the faster.
    rate_limit: {min_size: 1_000, samples_per_insert: 16, error_buffer: 4_096}
    origin: policy
