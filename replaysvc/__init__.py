"""Experience replay for reinforcement learning, on Reverb."""

import importlib
from typing import TYPE_CHECKING, Any

from replaysvc import moved
from replaysvc.errors import ReplayError, ReplayTimeout, SpecError

if TYPE_CHECKING:
    from replaysvc import adders, datasets, views
    from replaysvc import formats as formats
    from replaysvc import gym as gym
    from replaysvc import testing as testing
    from replaysvc.client import Client, connect
    from replaysvc.config.loading import dump as dump_config
    from replaysvc.config.loading import load as load_config
    from replaysvc.config.model import Config
    from replaysvc.datasets.offline.saved import SavedReplay, SavedTable, open_checkpoint
    from replaysvc.server.embedded import RunningServer, Server, serve
    from replaysvc.server.reverb_tables import config_from_tables
    from replaysvc.specs.samples import Ragged, ReplaySample, SampleInfo, Step, Transition
    from replaysvc.weights import Weights
    from replaysvc.wire.actors import ActorInfo
    from replaysvc.wire.tables import TableInfo

__all__ = [
    "ActorInfo",
    "Client",
    "Config",
    "Ragged",
    "ReplayError",
    "ReplaySample",
    "ReplayTimeout",
    "RunningServer",
    "SampleInfo",
    "SavedReplay",
    "SavedTable",
    "Server",
    "SpecError",
    "Step",
    "TableInfo",
    "Transition",
    "Weights",
    "adders",
    "config_from_tables",
    "connect",
    "datasets",
    "dump_config",
    "load_config",
    "open_checkpoint",
    "serve",
    "views",
]

# Imported on first use: actors, the engine, the command line and pytest each need only a part.
_ON_USE = {
    "ActorInfo": "wire.actors:ActorInfo",
    "Client": "client:Client",
    "Config": "config.model:Config",
    "Ragged": "specs.samples:Ragged",
    "ReplaySample": "specs.samples:ReplaySample",
    "RunningServer": "server.embedded:RunningServer",
    "SampleInfo": "specs.samples:SampleInfo",
    "SavedReplay": "datasets.offline.saved:SavedReplay",
    "SavedTable": "datasets.offline.saved:SavedTable",
    "Server": "server.embedded:Server",
    "Step": "specs.samples:Step",
    "TableInfo": "wire.tables:TableInfo",
    "Transition": "specs.samples:Transition",
    "Weights": "weights:Weights",
    "adders": "adders",
    "config_from_tables": "server.reverb_tables:config_from_tables",
    "connect": "client:connect",
    "datasets": "datasets",
    "dump_config": "config.loading:dump",
    "formats": "formats",
    "gym": "gym",
    "load_config": "config.loading:load",
    "open_checkpoint": "datasets.offline.saved:open_checkpoint",
    "serve": "server.embedded:serve",
    "testing": "testing",
    "views": "views",
}

moved.install()


def __getattr__(name: str) -> Any:
    if name not in _ON_USE:
        raise AttributeError(f"module 'replaysvc' has no attribute {name!r}")
    path, _, attribute = _ON_USE[name].partition(":")
    module = importlib.import_module(f"replaysvc.{path}")
    value = globals()[name] = getattr(module, attribute) if attribute else module
    return value


def __dir__() -> list[str]:
    return __all__
