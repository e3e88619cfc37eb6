"""Steps in, items out. The names and constructors are those of `acme.adders.reverb`."""

from typing import TYPE_CHECKING

from replaysvc.lazy import on_first_use

if TYPE_CHECKING:
    from replaysvc.adders.acme import (
        DEFAULT_PRIORITY_TABLE,
        EndBehavior,
        EpisodeAdder,
        NStepTransitionAdder,
        SequenceAdder,
    )
    from replaysvc.adders.adder import Adder
    from replaysvc.adders.options import AdderOptions
    from replaysvc.adders.recording import AdderStats
    from replaysvc.adders.staging.priorities import BlockPriority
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

__getattr__ = on_first_use(
    __name__,
    {
        "Adder": "adders.adder:Adder",
        "AdderOptions": "adders.options:AdderOptions",
        "AdderStats": "adders.recording:AdderStats",
        "BlockPriority": "adders.staging.priorities:BlockPriority",
        "DEFAULT_PRIORITY_TABLE": "adders.acme:DEFAULT_PRIORITY_TABLE",
        "EndBehavior": "adders.acme:EndBehavior",
        "EpisodeAdder": "adders.acme:EpisodeAdder",
        "NStepTransitionAdder": "adders.acme:NStepTransitionAdder",
        "SequenceAdder": "adders.acme:SequenceAdder",
        "Step": "specs.samples:Step",
        "VectorAdder": "adders.vector:VectorAdder",
    },
)
