"""Checkpoints on disk: reading, verifying, rewriting and keeping them. Needs no TensorFlow."""
