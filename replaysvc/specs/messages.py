"""Mistakes in a configuration: where each is, and its likely fix."""

from __future__ import annotations

import contextlib
import difflib
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs.nests import Path

_MAX_LISTED = 50


class Fault(NamedTuple):
    path: Path
    message: str

    def __str__(self) -> str:
        where = "".join(map(_path_part, self.path)).removeprefix(".")
        return f"{where}: {self.message}" if where else self.message


class FieldError(SpecError):
    """One or more mistakes, with paths counted from the value that was being read."""

    def __init__(self, message: str, path: Path = ()) -> None:
        self.faults = [Fault(path, message)]
        super().__init__(str(self.faults[0]))

    @classmethod
    def of(cls, faults: list[Fault]) -> FieldError:
        error = cls(listed(faults))
        error.faults = faults
        return error


class Faults:
    """Gathers mistakes, so that all are reported at once."""

    def __init__(self) -> None:
        self._found: list[Fault] = []

    def add(self, message: str, *path: str | int) -> None:
        self._found.append(Fault(path, message))

    @contextlib.contextmanager
    def under(self, *path: str | int) -> Iterator[None]:
        """Notes a SpecError of the block as a mistake below `path`, and carries on."""
        try:
            yield
        except FieldError as error:
            self._found += [Fault((*path, *inner), message) for inner, message in error.faults]
        except SpecError as error:
            self.add(str(error), *path)

    def raise_any(self) -> None:
        if self._found:
            raise FieldError.of(self._found) from None


def listed(mistakes: Collection[object]) -> str:
    lines = [str(mistake) for mistake, _ in zip(mistakes, range(_MAX_LISTED), strict=False)]
    more = len(mistakes) - len(lines)
    return "\n".join([*lines, f"and {more} more"] if more else lines)


def closest(word: object, known: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    typed = str(word)[:100].lower()
    matches = difflib.get_close_matches(typed, by_lower_case, n=1, cutoff=0.7)
    matches = matches or [name for name in by_lower_case if typed[2:] and name.startswith(typed)]
    return by_lower_case[matches[0]] if matches else None


def likely_fix(word: object, known: Collection[str]) -> str:
    match = closest(word, known)
    return f"did you mean {match!r}?" if match else f"use one of {', '.join(known)}"


def unknown_key(key: object, known: Collection[str]) -> str:
    text = str(key)
    if ":" in text or "=" in text:
        return "unknown key: write a colon and a space between a key and its value"
    if text.endswith(")"):
        return "unknown key: write a shape in square brackets, such as [84, 84, 4]"
    if text.isdigit():
        return "unknown key: a comma ends a value here, so write numbers like 1_000 and 0.5"
    return f"unknown key: {likely_fix(key, known)}"


def shown(value: Any) -> str:
    """A value for a message: short, on one line and in YAML's words."""
    if value is None:
        return "empty"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return "a mapping"
    return "a list" if isinstance(value, list | tuple) else reprlib.repr(value)


def _path_part(key: str | int) -> str:
    is_plain = isinstance(key, str) and key.replace("-", "_").isidentifier() and len(key) < 80
    return f".{key}" if is_plain else f"[{reprlib.repr(key)}]"


def cause_of(error: Exception) -> str:
    if isinstance(error, ReplayError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
