environment:
  observation: {shape: [17], dtype: float32}
  action: {shape: [6], dtype: float32, minimum: -1, maximum: 1}

tables:
  steps:
    steps: {}
    max_size: 1_000_000
  transitions:
    n_step: {steps: 5, discount: 0.99}
    max_size: 1_000_000
    sampler: {prioritized: 0.6}
  sequences:
    sequence: {length: 80, period: 40, end_of_episode: zero_pad, mask: true}
    max_size: 100_000
  rollouts:
    episode: {max_length: 1001}
    max_size: 64
    queue: true
