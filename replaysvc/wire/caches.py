"""Bounds a cache that stays a plain dict, since it is read for every sample."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def remember(cache: dict[_Key, _Value], key: _Key, value: _Value, most: int) -> _Value:
    if len(cache) >= most:
        cache.clear()
    cache[key] = value
    return value
