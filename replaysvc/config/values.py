"""Single settings, read as people type them."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np

from replaysvc.config import limits
from replaysvc.specs.messages import FieldError, likely_fix, shown

_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}([, ][0-9]{3})+")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def number(value: Any) -> int | float:
    """Any number but NaN. Integers stay exact."""
    if isinstance(value, str):
        for parse in (int, float):
            with contextlib.suppress(ValueError):
                return number(parse(value))
    elif not isinstance(value, bool | np.bool_) and getattr(value, "shape", ()) == ():
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if not math.isnan(value):
                return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise FieldError(f"must be a number such as 5, 0.25 or 1e6, not {shown(value)}")


def whole(value: Any, least: int, most: int) -> int:
    if isinstance(value, str) and _THOUSANDS.fullmatch(value):
        value = re.sub("[, ]", "", value)
    count = number(value)
    if not least <= count <= most:
        limit = f"at least {least}" if count < least else f"at most {most:,}"
        raise FieldError(f"must be {limit}, not {shown(count)}")
    if count != int(count):
        raise FieldError(f"must be a whole number, not {count}")
    return int(count)


def finite(value: Any, *, zero: bool) -> float:
    """A finite number above zero, or at it where `zero` allows."""
    real = float(number(value))
    if math.isinf(real) or real < 0 or (real == 0 and not zero):
        least = "0 or more" if zero else "above 0"
        raise FieldError(f"must be a finite number, {least}, not {real:g}")
    return real


def flag(value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str) and value.lower() in _FLAGS:
        return _FLAGS[value.lower()]
    raise FieldError(f"must be true or false, not {shown(value)}")


def choice(value: Any, known: Collection[str]) -> str:
    """One of `known`, in any case and with hyphens or spaces for underscores."""
    if not isinstance(value, str):
        raise FieldError(f"must be one of {', '.join(known)}, not {shown(value)}")
    word = re.sub("[- ]", "_", unicodedata.normalize("NFKC", value).strip().lower())
    if word not in known:
        raise FieldError(f"{shown(value)} is unknown: {likely_fix(word, known)}")
    return word


def name(value: Any) -> str:
    """The name of a table or of a field."""
    if not isinstance(value, str):
        raise FieldError(f"a name must be a string, not {shown(value)}")
    if not (value.isprintable() and 0 < len(value) <= limits.MAX_NAME_LENGTH):
        raise FieldError(f"a name must be 1 to {limits.MAX_NAME_LENGTH} printable characters")
    return str(value)
