"""Experience replay for reinforcement learning, on Reverb."""

from typing import TYPE_CHECKING

from replaysvc.errors import ReplayError, ReplayTimeout, SpecError
from replaysvc.lazy import on_first_use

if TYPE_CHECKING:
    from replaysvc import adders, datasets, views
    from replaysvc import formats as formats
    from replaysvc import gym as gym
    from replaysvc import testing as testing
    from replaysvc.buffer.buffer import Buffer
    from replaysvc.buffer.mixture import mix
    from replaysvc.client import Client, connect
    from replaysvc.config.loading import dump as dump_config
    from replaysvc.config.loading import load as load_config
    from replaysvc.config.model import Config
    from replaysvc.datasets.offline.saved import SavedReplay, SavedTable, open_checkpoint
    from replaysvc.server.embedded import RunningServer, Server, serve
    from replaysvc.server.reverb_tables import config_from_tables
    from replaysvc.specs.samples import Ragged, ReplaySample, SampleInfo, Step, Transition
    from replaysvc.weights import Weights
    from replaysvc.wire.actors import ActorInfo, LearnerInfo
    from replaysvc.wire.tables import TableInfo

__all__ = [
    "ActorInfo",
    "Buffer",
    "Client",
    "Config",
    "LearnerInfo",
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
    "mix",
    "open_checkpoint",
    "serve",
    "views",
]

_PLACES = {
    "ActorInfo": "wire.actors:ActorInfo",
    "Buffer": "buffer.buffer:Buffer",
    "Client": "client:Client",
    "Config": "config.model:Config",
    "LearnerInfo": "wire.actors:LearnerInfo",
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
    "mix": "buffer.mixture:mix",
    "open_checkpoint": "datasets.offline.saved:open_checkpoint",
    "serve": "server.embedded:serve",
    "testing": "testing",
    "views": "views",
}

__getattr__ = on_first_use(__name__, _PLACES)


def __dir__() -> list[str]:
    return __all__
