"""Checks a configuration against what came before it: a checkpoint, or an older file."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import re
from pathlib import Path

from replaysvc.checkpoints import reading, recovery
from replaysvc.checks.findings import Finding, from_change
from replaysvc.config import changes
from replaysvc.config.loading import LoadedFile
from replaysvc.config.model import Config
from replaysvc.steps.disk import DamagedFile, FileProgress

_ACCEPT = re.compile(r"#\s*accept:(.*)", re.IGNORECASE)
_HOW_TO_ACCEPT = "to accept an intended change, copy its message into the file after `# accept:`"


def check_against(file: LoadedFile, older: LoadedFile) -> list[Finding]:
    """Every change, as an error if it breaks anyone and no new comment of the file accepts it."""
    # Comments that the older file has too accepted earlier changes, so they accept nothing now.
    comments = list(_accepting_comments(file) - _accepting_comments(older))
    findings, unused = [], set(comments)
    for change in changes.compare(older.config, file.config):
        finding = from_change(change, "error" if change.breaks else "note", change.verdict)
        if accepting := [text for text in comments if _quotes(text, finding)]:
            unused.difference_update(accepting)
            message = f"{finding.message}, accepted"
            finding = dataclasses.replace(finding, severity="note", message=message)
        findings.append(finding)
    if any(finding.severity == "error" for finding in findings):
        findings.append(Finding(_HOW_TO_ACCEPT, severity="note"))
    stray = (f"`# accept: {text}` matches no change" for text in sorted(unused))
    return findings + [Finding(message, severity="warning") for message in stray]


def _accepting_comments(file: LoadedFile) -> collections.Counter[str]:
    return collections.Counter(" ".join(text.split()) for text in _ACCEPT.findall(file.text))


def _quotes(comment: str, finding: Finding) -> bool:
    """Whether a comment has a change's table and message. The verdict in brackets is optional."""
    message = re.escape(" ".join(finding.message.rpartition(" (")[0].split()))
    found = re.search(rf"(?:^|: ){message}(?: \(|$)", comment)
    return bool(
        found and (finding.table is None or repr(finding.table) in comment[: found.start()])
    )


def check_checkpoint(
    config: Config, folder: str | os.PathLike[str], progress: FileProgress | None = None
) -> list[Finding]:
    """Checks that a server could restore the folder, with its journal. As a server does, it passes
    over damaged generations.
    """
    path = Path(folder)
    bases = [newest := reading.newest_checkpoint(path, progress)]
    if newest and newest.path != path and reading.GENERATION.match(newest.path.name):
        bases = [reading.Checkpoint(each, progress) for each in reading.generations(path)]
    damage = []
    for base in bases:
        try:
            with contextlib.ExitStack() as files:
                stored, losses = recovery.with_journal(path, base, files, progress)
                found = stored.changes_to(config)
        except DamagedFile as error:
            damage.append(str(error))
            continue
        warnings = [f"{text}: an older one would load" for text in damage] + losses
        compared = f"{stored.path} and the journal" if base and stored is not base else stored.path
        return [
            *(Finding(text, severity="warning") for text in warnings),
            *map(_restore_finding, found),
            Finding(f"compared with {compared}", severity="note"),
        ]
    return [Finding(text) for text in damage]


def _restore_finding(change: changes.Change) -> Finding:
    if change.breaks_stored_data:
        return from_change(change, "error", "the stored items would not be restored")
    return from_change(change, "note", "the stored items are kept")
