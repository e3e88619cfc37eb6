environment:
  observation: {shape: [4], dtype: float32}
  action: {shape: [], dtype: int64}

weights: [policy]

tables:
  steps:
    steps: {}
    max_size: 100_000
    sampler: {prioritized: 0.6}
    # As in dqn_torch.py: a batch of 128 for every two steps, whichever side is the faster.
    rate_limit: {min_size: 1_000, samples_per_insert: 64}
