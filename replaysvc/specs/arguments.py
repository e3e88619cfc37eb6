"""Checks of plain arguments."""

from typing import Any

from replaysvc.errors import SpecError


def require_count(value: Any, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise SpecError(f"{name} is {value!r}, expected a whole number from {least}")
