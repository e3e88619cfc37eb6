"""Steps in, items out. The names and constructors are those of `acme.adders.reverb`."""

from replaysvc.adders.acme import (
    DEFAULT_PRIORITY_TABLE,
    EndBehavior,
    EpisodeAdder,
    NStepTransitionAdder,
    SequenceAdder,
)
from replaysvc.adders.adder import Adder
from replaysvc.adders.base import AdderStats
from replaysvc.adders.options import AdderOptions
from replaysvc.adders.priorities import BlockPriority
from replaysvc.adders.vector import VectorAdder
from replaysvc.specs.samples import Step

__all__ = [
    "DEFAULT_PRIORITY_TABLE",
    "Adder",
    "AdderOptions",
    "AdderStats",
    "BlockPriority",
    "EndBehavior",
    "EpisodeAdder",
    "NStepTransitionAdder",
    "SequenceAdder",
    "Step",
    "VectorAdder",
]
