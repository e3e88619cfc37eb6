"""A server's status, actors and learners as plain data, for `replaysvc status` and for the page."""

from __future__ import annotations

import math
from typing import Any

from replaysvc.config.sampling import Prioritized
from replaysvc.wire.actors import ActorInfo, LearnerInfo
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.tables import TableInfo


def of_server(status: Status) -> dict[str, Any]:
    saves, loss, now = status.checkpoints, status.last_loss, status.published_at
    checkpoints = {
        "path": saves.last_path or None,
        "age_seconds": now - saves.last_taken_at if saves.last_taken_at else None,
        "duration_seconds": saves.last_seconds if saves.saved else None,
        "bytes": saves.last_bytes,
        "in_progress": bool(saves.saving_since),
        "saved": saves.saved,
        "failures": saves.failures,
        "error": saves.last_error or None,
    }
    weights = {
        name: {
            "version": each.version,
            "bytes": each.bytes,
            "age_seconds": max(0, now - each.published_at) if each.version else None,
        }
        for name, each in sorted(status.weights.items())
    }
    journal = {
        "bytes": status.journal.bytes,
        "max_bytes": status.journal.max_bytes,
        "lag_seconds": status.journal.lag_seconds,
        "syncs": status.journal.syncs,
        "last_sync_seconds": status.journal.last_sync_seconds,
        "error": status.journal.error or None,
    }
    last_loss: dict[str, Any] = {"after": loss.after or None, "until": loss.until}
    if loss.recovered:
        last_loss["unjournaled_items"] = loss.unjournaled_items
    return {
        "uptime_seconds": now - status.started_at,
        "start": Status.Start.Name(status.start).lower(),
        "restored_from": status.restored_from or None,
        "last_loss": last_loss if loss.until else None,
        "crashes": status.crashes,
        "repairs": status.repairs,
        "memory_bytes": status.memory_bytes,
        "memory_limit_bytes": status.memory_limit_bytes,
        "checkpoints": checkpoints if status.HasField("checkpoints") else None,
        "journal": journal if status.HasField("journal") else None,
        "log_error": status.log_error or None,
        "weights": weights,
    }


def of_table(table: TableInfo, status: Status | None) -> dict[str, Any]:
    blocked: dict[str, float | None] = {}
    for side, allowed in (("inserts", table.inserts_allowed), ("samples", table.samples_allowed)):
        if not allowed:
            since = getattr(status, f"{side}_blocked_since").get(table.name) if status else None
            blocked[side] = max(0, status.published_at - since) if status and since else None
    sampler = table.sampler
    return {
        "size": table.size,
        "max_size": table.max_size,
        "min_size": table.limiter.min_size,
        "inserts": table.inserts,
        "samples": table.samples,
        "sampler": f"prioritized {sampler.prioritized:g}"
        if isinstance(sampler, Prioritized)
        else sampler,
        # What the limiter would not let through, and for how many seconds where that is known.
        "blocked": blocked,
    }


def of_member(member: ActorInfo | LearnerInfo) -> dict[str, Any]:
    return {**vars(member), "tables": list(member.tables)}


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{math.floor(seconds / length)} {unit}"
    return f"{max(0, seconds):.0f} s"
