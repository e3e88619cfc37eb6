"""Checks a configuration against what came before it: a checkpoint, or an older file."""

from __future__ import annotations

import os
from pathlib import Path

from replaysvc.checkpoints import reading
from replaysvc.checkpoints.records import DamagedCheckpoint, Progress
from replaysvc.checks.findings import Finding, from_change
from replaysvc.config import changes
from replaysvc.config.model import Config


def check_against(config: Config, older: Config) -> list[Finding]:
    """Every change, as an error if it breaks anyone."""
    return [
        from_change(change, "error" if change.breaks else "note", change.verdict)
        for change in changes.compare(older, config)
    ]


def check_checkpoint(
    config: Config, folder: str | os.PathLike[str], progress: Progress | None = None
) -> list[Finding]:
    """Would a server restore the folder? Like one, this passes over damaged generations."""
    newest = reading.find_checkpoint(folder)
    is_generation = newest.path != Path(folder) and reading.GENERATION.match(newest.path.name)
    damage = []
    for path in reading.generations(Path(folder)) if is_generation else [newest.path]:
        checkpoint = reading.Checkpoint(path, progress)
        try:
            checkpoint.verify()
            found = checkpoint.changes_to(config)
        except DamagedCheckpoint as error:
            damage.append(str(error))
            continue
        return [
            *(Finding(f"{text}: an older one would load", severity="warning") for text in damage),
            *map(_restore_finding, found),
            Finding(f"compared with {path}", severity="note"),
        ]
    return [Finding(text) for text in damage]


def _restore_finding(change: changes.Change) -> Finding:
    if change.breaks_stored_data:
        return from_change(change, "error", "the stored items would not be restored")
    return from_change(change, "note", "the stored items are kept")
