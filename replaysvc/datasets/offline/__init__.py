"""Checkpoints as data, with no server."""
