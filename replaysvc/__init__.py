"""Experience replay for reinforcement learning, on Reverb."""

import importlib
from typing import TYPE_CHECKING, Any

from replaysvc import adders, datasets
from replaysvc.client import Client, connect
from replaysvc.errors import ReplayError, ReplayTimeout, SpecError
from replaysvc.specs.model import Config
from replaysvc.specs.samples import ReplaySample, SampleInfo, Step, Transition

if TYPE_CHECKING:
    from replaysvc.datasets.offline import open_checkpoint
    from replaysvc.server import serve
    from replaysvc.server.reverb_tables import config_from_tables
    from replaysvc.specs.loading import dump as dump_config
    from replaysvc.specs.loading import load as load_config

__all__ = [
    "Client",
    "Config",
    "ReplayError",
    "ReplaySample",
    "ReplayTimeout",
    "SampleInfo",
    "SpecError",
    "Step",
    "Transition",
    "adders",
    "config_from_tables",
    "connect",
    "datasets",
    "dump_config",
    "load_config",
    "open_checkpoint",
    "serve",
]

# What an actor has no use for is imported on first use.
_ON_USE = {
    "config_from_tables": ("replaysvc.server.reverb_tables", "config_from_tables"),
    "dump_config": ("replaysvc.specs.loading", "dump"),
    "load_config": ("replaysvc.specs.loading", "load"),
    "open_checkpoint": ("replaysvc.datasets.offline", "open_checkpoint"),
    "serve": ("replaysvc.server", "serve"),
}


def __getattr__(name: str) -> Any:
    if name not in _ON_USE:
        raise AttributeError(f"module 'replaysvc' has no attribute {name!r}")
    module, attribute = _ON_USE[name]
    return getattr(importlib.import_module(module), attribute)
