"""Commits calls, and sends blocks to `wire/writer`: `items` and `steps`, by the kind of table."""
