"""Checks of a replay.yaml against an environment, a server, a checkpoint or an older file."""
