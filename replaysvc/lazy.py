"""Public names that are imported on first use.

Actors, learners, the engine, the command line and pytest each need only a part of the package, and
a `Buffer` needs no gRPC.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def on_first_use(package: str, places: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`. A place is a module of replaysvc, or "module:name"."""

    def find(name: str) -> Any:
        if name not in places:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        path, _, attribute = places[name].partition(":")
        module = importlib.import_module(f"replaysvc.{path}")
        value = getattr(module, attribute) if attribute else module
        setattr(sys.modules[package], name, value)
        return value

    return find
