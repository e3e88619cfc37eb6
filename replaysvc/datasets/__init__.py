"""Items in, batches out."""

from replaysvc.datasets.acme import make_reverb_dataset
from replaysvc.datasets.iterator import Batches
from replaysvc.datasets.transitions import (
    SarsaTransition,
    n_step_transitions,
    one_step_transitions,
    sarsa_transitions,
    split_burn_in,
    valid_transitions,
)
from replaysvc.datasets.weights import importance_weights

__all__ = [
    "Batches",
    "SarsaTransition",
    "importance_weights",
    "make_reverb_dataset",
    "n_step_transitions",
    "one_step_transitions",
    "sarsa_transitions",
    "split_burn_in",
    "valid_transitions",
]
