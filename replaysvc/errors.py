"""The errors that replaysvc raises on purpose, and the log for what it cannot raise."""

import logging

log = logging.getLogger("replaysvc")


class ReplayError(Exception):
    """The base of every replaysvc error."""


class SpecError(ReplayError, ValueError):
    """A value, a call or a configuration does not fit what was declared."""


class ReplayTimeout(ReplayError, TimeoutError):
    """A wait ran out. The adder or iterator that raised it still works."""
