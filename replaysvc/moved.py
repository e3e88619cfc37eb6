"""Lets pickles from earlier releases load. They name each class by the module that it was in."""

from __future__ import annotations

import importlib
import importlib.machinery
import sys
import types
from typing import Any

# An old module, and where what it held is now.
_MODULES = {
    "adders.kinds": "adders.acme",
    "adders.prioritizing": "adders.priorities",
    "adders.recorder": "adders.options",
    "adders.single": "adders.adder",
    "datasets.offline_spool": "datasets.offline.spool",
    "datasets.offline_statistics": "datasets.offline.statistics",
    "specs.faults": "specs.messages",
    "specs.loading": "config.loading",
    "specs.model": "config.model",
    "wire.channel": "wire.rpc.channel",
    "wire.connection": "wire.rpc.connection",
    "wire.shards": "wire.rpc.shards",
}


class _Finder:
    """Python asks it for a module last, once no file of that name has been found."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        package, _dot, module = name.partition(".")
        is_moved = package == "replaysvc" and module in _MODULES
        return importlib.machinery.ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, old: types.ModuleType) -> None:
        new = _MODULES[old.__name__.partition(".")[2]]
        sys.modules[old.__name__] = importlib.import_module(f"replaysvc.{new}")


def install() -> None:
    sys.meta_path.append(_Finder())
