"""Opening a dataset of any format."""

from __future__ import annotations

from typing import get_args

from replaysvc.errors import SpecError
from replaysvc.formats.common import LastStep, Source, explained, parse_name
from replaysvc.progress import Progress


def open_source(dataset: str, split: str | None, last_step: LastStep, progress: Progress) -> Source:
    kind, place = parse_name(dataset)
    if last_step not in get_args(LastStep):
        raise SpecError(f"last_step is {last_step!r}, expected 'auto', 'keep' or 'drop'")
    if kind != "rlds" and last_step != "auto":
        raise SpecError("only an RLDS dataset has a choice about its last steps")
    if kind == "minari" and split is not None:
        raise SpecError("a Minari dataset has no splits")
    source: Source
    with explained(dataset, "read"):
        if kind == "minari":
            from replaysvc.formats.minari import MinariSource

            source = MinariSource(place)
        elif kind == "lerobot":
            from replaysvc.formats.lerobot import LeRobotSource

            source = LeRobotSource(place, split)
        else:
            from replaysvc.formats.rlds import RldsSource

            source = RldsSource(place, split, last_step, progress)
    if not any(source.lengths.values()):
        raise SpecError("; ".join([f"{dataset} holds no steps", *source.notes]))
    return source
