"""What the server says as it starts, in its log and in its status."""

from __future__ import annotations

import time

from replaysvc.checkpoints.data_directory import DataDirectory
from replaysvc.checkpoints.manifest import Manifest
from replaysvc.config.model import Config
from replaysvc.server import events
from replaysvc.server.settings import Settings
from replaysvc.server.storage.restoring import Restored
from replaysvc.server.watching.state import ServerState
from replaysvc.wire.generated.control_pb2 import Status

_KEPT_LOSSES = 32


def announce_settings(settings: Settings, state: ServerState) -> None:
    if settings.listen == "all":
        events.warning(
            "listening_on_all",
            "listening on every network interface, with no authentication or encryption: "
            "anyone who can reach the port can read, change and delete the data",
        )
    if settings.data_dir is None:
        events.info(
            "nothing_kept", "no --data-dir: nothing is kept when the server stops or crashes"
        )
    state.memory_estimate.update(state.read())


def announce_start(restored: Restored, store: DataDirectory, state: ServerState) -> None:
    """Logs and publishes whether the start is clean, and what data was lost."""
    checkpoint, manifest = restored.checkpoint, restored.manifest
    taken_at = checkpoint.taken_at if checkpoint else 0.0
    is_own = checkpoint is not None and not restored.is_seed
    if checkpoint and is_own and store.holds_everything(checkpoint.path):
        start = Status.CLEAN
    elif is_own or store.has_served or restored.used_journal:
        start = Status.UNCLEAN
    else:
        start = Status.FIRST
    now = time.time()
    loss = Status.Loss(after=taken_at, until=now)
    if store.was_journaled and restored.found_journal and not restored.journal_losses:
        loss.recovered, loss.unjournaled_items = True, restored.unjournaled_items
    with state.edit() as status:
        status.start, status.started_at, status.restored_from = start, now, taken_at
        status.ClearField("inserts_blocked_since")
        status.ClearField("samples_blocked_since")
        for name, priority in manifest.max_priorities.items() if manifest else ():
            if name not in restored.discarded:
                status.max_priorities[name] = max(status.max_priorities[name], priority)
        if start == Status.UNCLEAN:
            status.last_loss.CopyFrom(loss)
        elif is_own and manifest and manifest.last_loss:
            status.last_loss.CopyFrom(_saved_loss(manifest, manifest.last_loss))
        losses = _earlier_losses(manifest) if is_own and manifest else []
        if start != Status.CLEAN:
            loss.after = restored.own_taken_at
            losses.append(loss)
        if len(losses) > _KEPT_LOSSES:
            oldest = losses.pop(0)
            losses[0].after = min(oldest.after, losses[0].after)
            losses[0].recovered &= oldest.recovered
        status.ClearField("losses")
        status.losses.extend(losses)
    if start == Status.UNCLEAN:
        has_logs = any(table.has_steps for table in state.tables.values())  # logs outlast engines
        _log_loss(loss, taken_at, restored.used_journal, has_logs)
    elif checkpoint is None:
        events.info("first_start", "first start: the tables are empty")


def _log_loss(loss: Status.Loss, taken_at: float, used_journal: bool, has_logs: bool) -> None:
    since = f"the checkpoint of {events.timestamp(taken_at)}" if taken_at else "the first start"
    if loss.recovered:
        events.warning(
            "recovered",
            "unclean start: the journal has brought back every write that it had acknowledged. "
            f"Priority updates since {since} are lost. It lacked {loss.unjournaled_items:,} items "
            "when it last counted: living adders send theirs again, and those of stock "
            "Reverb clients are lost",
            after=taken_at,
            until=loss.until,
            unjournaled_items=loss.unjournaled_items,
        )
        return
    lost = (
        f"what came after {since} is lost"
        if taken_at
        else "there is no checkpoint, so all that the server held is lost"
    )
    kept = ["what the journal still has"] * used_journal + ["the step tables"] * has_logs
    lost += f", except for {' and '.join(kept)}" if kept else ""
    events.warning("data_lost", f"unclean start: {lost}", after=taken_at, until=loss.until)


def _earlier_losses(manifest: Manifest) -> list[Status.Loss]:
    # A manifest of release 0.1 has only `last_loss`.
    times = list(manifest.losses) or ([manifest.last_loss] if manifest.last_loss else [])
    return [_saved_loss(manifest, each) for each in times]


def _saved_loss(manifest: Manifest, times: tuple[float, float]) -> Status.Loss:
    after, until = times
    items = dict(manifest.recoveries).get(until)
    return Status.Loss(
        after=after, until=until, recovered=items is not None, unjournaled_items=items
    )


def announce_serving(config: Config, port: int, admin_port: int, engine_pid: int) -> None:
    events.info(
        "serving",
        f"serving {', '.join(map(repr, config.tables))} at localhost:{port}; "
        f"the page, health and metrics at http://localhost:{admin_port}",
        port=port,
        admin_port=admin_port,
        engine_pid=engine_pid,
    )
