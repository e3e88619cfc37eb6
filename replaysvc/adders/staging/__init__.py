"""Checks the values of a step, copies them, and commits them, for the items of item tables."""
