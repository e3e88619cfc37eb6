"""From a table on a server or in a checkpoint, to batches."""

from typing import TYPE_CHECKING

from replaysvc.lazy import on_first_use

if TYPE_CHECKING:
    from replaysvc.batches.importance import importance_weights
    from replaysvc.batches.iterator import Batches
    from replaysvc.batches.jax import JaxBatches as JaxBatches
    from replaysvc.batches.options import ReadOptions
    from replaysvc.batches.statistics import FieldStatistics
    from replaysvc.batches.torch import TorchDataset as TorchDataset
    from replaysvc.batches.transitions import (
        SarsaTransition,
        n_step_transitions,
        one_step_transitions,
        sarsa_transitions,
        split_burn_in,
        valid_transitions,
    )
    from replaysvc.checkpoints.spool import Contents
    from replaysvc.datasets.acme import make_reverb_dataset
    from replaysvc.datasets.offline.passes import PassOptions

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

# `JaxBatches` and `TorchDataset` are public too, but not in `__all__`: each imports its framework.
__getattr__ = on_first_use(
    __name__,
    {
        "Batches": "batches.iterator:Batches",
        "Contents": "checkpoints.spool:Contents",
        "FieldStatistics": "batches.statistics:FieldStatistics",
        "JaxBatches": "batches.jax:JaxBatches",
        "PassOptions": "datasets.offline.passes:PassOptions",
        "ReadOptions": "batches.options:ReadOptions",
        "SarsaTransition": "batches.transitions:SarsaTransition",
        "TorchDataset": "batches.torch:TorchDataset",
        "importance_weights": "batches.importance:importance_weights",
        "make_reverb_dataset": "datasets.acme:make_reverb_dataset",
        "n_step_transitions": "batches.transitions:n_step_transitions",
        "one_step_transitions": "batches.transitions:one_step_transitions",
        "sarsa_transitions": "batches.transitions:sarsa_transitions",
        "split_burn_in": "batches.transitions:split_burn_in",
        "valid_transitions": "batches.transitions:valid_transitions",
    },
)
