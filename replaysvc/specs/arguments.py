"""Checks of plain arguments."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterable
from typing import Any

from replaysvc.errors import SpecError
from replaysvc.specs.messages import likely_fix

_TIMEOUT_FIX = "to limit the waits for a server, use connect(address, timeout=seconds)"


class UnknownOption(SpecError, TypeError):
    """A keyword that the call does not take. It is a TypeError too, as Python's own would be."""


def require_count(value: Any, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise SpecError(f"{name} is {value!r}, expected a whole number from {least}")


def require_seconds(value: Any, name: str) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise SpecError(f"{name} must be a number of seconds or None, not {value!r}")


def require_known(keywords: Iterable[str], known: Collection[str]) -> None:
    """Raises for an unknown keyword in `**options`, which Python does not check."""
    for name in keywords:
        if name not in known:
            fix = _TIMEOUT_FIX if name == "timeout" else likely_fix(name, known)
            raise UnknownOption(f"there is no option {name!r}: {fix}")
