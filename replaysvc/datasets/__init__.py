"""Items in, batches out: source, decode, view, batch, device."""

import importlib
from typing import TYPE_CHECKING

from replaysvc.datasets.acme import make_reverb_dataset
from replaysvc.datasets.iterator import Batches
from replaysvc.datasets.offline.saved import PassOptions
from replaysvc.datasets.offline.spool import Contents
from replaysvc.datasets.offline.statistics import FieldStatistics
from replaysvc.datasets.reading import ReadOptions
from replaysvc.datasets.transitions import (
    SarsaTransition,
    n_step_transitions,
    one_step_transitions,
    sarsa_transitions,
    split_burn_in,
    valid_transitions,
)
from replaysvc.datasets.weights import importance_weights

if TYPE_CHECKING:
    from replaysvc.datasets.jax import JaxBatches as JaxBatches
    from replaysvc.datasets.torch import TorchDataset as TorchDataset

__all__ = [
    "Batches",
    "Contents",
    "FieldStatistics",
    "PassOptions",
    "ReadOptions",
    "SarsaTransition",
    "importance_weights",
    "make_reverb_dataset",
    "n_step_transitions",
    "one_step_transitions",
    "sarsa_transitions",
    "split_burn_in",
    "valid_transitions",
]

# Public too, but not in `__all__`, since each imports its framework.
_ON_USE = {"JaxBatches": "jax", "TorchDataset": "torch"}


def __getattr__(name: str) -> object:
    if name not in _ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_USE[name]}"), name)
