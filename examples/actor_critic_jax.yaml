environment:
  observation: {shape: [4], dtype: float32}
  action: {shape: [], dtype: int64, minimum: 0, maximum: 1}
extras:
  log_prob: {shape: [], dtype: float32}

tables:
  rollouts:
    # Windows share a row, so each step is in exactly one. They run on across episodes.
    sequence: {length: 21, period: 20, end_of_episode: continue, mask: true}
    max_size: 64
    queue: true
