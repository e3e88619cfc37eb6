"""Checks of plain arguments."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

from replaysvc.errors import SpecError
from replaysvc.specs.messages import likely_fix

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class UnknownOption(SpecError, TypeError):
    """A keyword that the call does not take. It is a TypeError too, as Python's own would be."""


def require_count(value: Any, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise SpecError(f"{name} is {value!r}, expected a whole number from {least}")


def require_seconds(value: Any, name: str) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
        raise SpecError(f"{name} must be a number of seconds or None, not {value!r}")


def require_known(
    keywords: Iterable[str], known: Collection[str], fixes: Mapping[str, str] | None = None
) -> None:
    for name in keywords:
        if name not in known:
            fix = fixes[name] if fixes and name in fixes else likely_fix(name, known)
            raise UnknownOption(f"there is no option {name!r}: {fix}")


def checks_keywords(
    *option_types: type, fixes: Mapping[str, str] | None = None
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Makes a function answer a mistyped keyword with the one that was probably meant.

    The function takes its own parameters, and the keys of the given TypedDicts. `fixes` says
    what to do instead of a keyword that belongs to another call.
    """

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        parameters = inspect.signature(function).parameters.values()
        known = [p.name for p in parameters if p.kind != p.VAR_KEYWORD and p.name != "self"]
        known += [key for options in option_types for key in options.__annotations__]

        @functools.wraps(function)
        def checked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            require_known(keywords, known, fixes)
            return function(*arguments, **keywords)

        return checked

    return decorate
