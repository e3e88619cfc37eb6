"""The state in Prometheus's text format."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from replaysvc.server.resources import OpenFiles
from replaysvc.server.watching.roster import Totals
from replaysvc.server.watching.state import ServerState
from replaysvc.wire.actors import ActorState, LearnerState, Member, count_states
from replaysvc.wire.generated.control_pb2 import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Only this many actors, and as many learners, have series of their own. The silent ones come first.
_MOST_NAMED = 64
_MEMBER_FIELDS = {
    "waiting_share": "Of the last seconds, the part that it waited for the server.",
    "last_seen_seconds": "Since its last report.",
    "silent": "1 while it is silent.",
}
_ACTOR_FIELDS = {
    "steps_per_second": "Over the last few seconds.",
    "mean_return": "Of its recent episodes.",
    "mean_length": "Of its recent episodes.",
    "policy_version": "What it stamps on its steps.",
}
_LEARNER_FIELDS = {
    "samples_per_second": "Over the last few seconds.",
    "steps_behind": "In the logs of its step tables, and not yet fetched.",
}


def render(state: ServerState) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StateCollector(state))
    return generate_latest(registry)


class _StateCollector(Collector):
    def __init__(self, state: ServerState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        status, now = self._state.read(), time.time()
        yield _gauge("ready", "1 while a new client would be served.", not self._state.not_ready)
        yield from _open_file_metrics(self._state.open_files)
        yield from _server_metrics(status)
        yield from _table_metrics(self._state, status, now)
        yield from _episode_metrics(self._state.adders.totals)
        actors, learners = self._state.actors(), self._state.learners()
        yield from _member_metrics("actor", actors, get_args(ActorState), _ACTOR_FIELDS)
        yield from _member_metrics("learner", learners, get_args(LearnerState), _LEARNER_FIELDS)
        yield from _weights_metrics(status, now)
        yield from _journal_metrics(status.journal, status.log_error)
        if status.HasField("checkpoints"):
            yield from _checkpoint_metrics(status.checkpoints, now, self._state.created_at)


def _server_metrics(status: Status) -> Iterator[Metric]:
    yield _gauge("memory_bytes", "Resident memory of engine and supervisor.", status.memory_bytes)
    yield _gauge("memory_limit_bytes", "The container's or machine's.", status.memory_limit_bytes)
    yield _gauge("engine_start_time_seconds", "When this engine began to serve.", status.started_at)
    yield _gauge(
        "last_loss_time_seconds",
        "When the server last started without all its data; 0 if never, or if a journal had it.",
        0 if status.last_loss.recovered else status.last_loss.until,
    )
    yield _gauge(
        "last_recovery_time_seconds",
        "When the server last recovered from its journal; 0 if never, or if it lost data since.",
        status.last_loss.until if status.last_loss.recovered else 0,
    )
    yield _gauge(
        "unjournaled_items",
        "At most this many items were in the tables and not in the journal at the last crash.",
        status.last_loss.unjournaled_items,
    )
    restarts = CounterMetricFamily(
        "replaysvc_engine_restarts", "Engines that the supervisor replaced.", labels=["cause"]
    )
    restarts.add_metric(["crash"], status.crashes)
    restarts.add_metric(["repair"], status.repairs)
    yield restarts


def _open_file_metrics(files: OpenFiles) -> Iterator[Metric]:
    yield _gauge("open_files", "Of the engine: one for each connection, and a few.", files.count)
    yield _gauge("open_files_limit", "The engine's limit.", files.limit)
    yield CounterMetricFamily(
        "replaysvc_connections_refused", "By this engine, for lack of open files.", files.refused
    )


def _table_metrics(state: ServerState, status: Status, now: float) -> Iterator[Metric]:
    tables = state.tables
    sizes = {name: table.size for name, table in tables.items()}
    max_sizes = {name: table.max_size for name, table in tables.items()}
    for kind, field, meaning, values in (
        (GaugeMetricFamily, "size", "Items in the table; for a step table, steps.", sizes),
        (GaugeMetricFamily, "max_size", "Items that the table can hold.", max_sizes),
        (CounterMetricFamily, "inserts", "Items inserted.", state.table_counters.inserts),
        (CounterMetricFamily, "samples", "Items sampled.", state.table_counters.samples),
    ):
        family = kind(f"replaysvc_table_{field}", meaning, labels=["table"])
        for name in tables:
            family.add_metric([name], values[name])
        yield family
    blocked = GaugeMetricFamily(
        "replaysvc_table_blocked_seconds",
        "For how long the limiter has let no such operation through; 0 if it would.",
        labels=["table", "operation"],
    )
    for operation, since in (
        ("insert", status.inserts_blocked_since),
        ("sample", status.samples_blocked_since),
    ):
        for name in tables:
            blocked.add_metric([name, operation], max(0, now - since.get(name, now)))
    yield blocked


def _episode_metrics(totals: Totals) -> Iterator[Metric]:
    yield CounterMetricFamily("replaysvc_steps", "That all actors have reported.", totals.steps)
    yield CounterMetricFamily("replaysvc_episodes", "With a finite return.", totals.episodes)
    # One sum would fall with each negative return, which Prometheus takes for a restart.
    yield CounterMetricFamily("replaysvc_return_rises", "Of the sum of returns.", totals.rises)
    yield CounterMetricFamily("replaysvc_return_falls", "Of the sum of returns.", totals.falls)


def _member_metrics(
    role: str, members: Sequence[Member], states: Sequence[str], fields: dict[str, str]
) -> Iterator[Metric]:
    counts, now = count_states(members), time.time()
    by_state = GaugeMetricFamily(f"replaysvc_{role}s", "How many in each state.", labels=["state"])
    for state in states:
        by_state.add_metric([state], counts[state])
    yield by_state
    families = {
        field: GaugeMetricFamily(f"replaysvc_{role}_{field}", meaning, labels=[role])
        for field, meaning in (fields | _MEMBER_FIELDS).items()
    }
    # The order ignores `waiting`, or a series would come and go with that state.
    named = sorted(members, key=lambda x: (x.state != "silent", x.state == "closed", x.name))
    for member in named[:_MOST_NAMED]:
        age, is_silent = max(0, now - member.last_seen), member.state == "silent"
        values = {**vars(member), "last_seen_seconds": age, "silent": is_silent}
        for field, family in families.items():
            if values[field] is not None:
                family.add_metric([member.name], float(values[field]))
    yield from families.values()


def _weights_metrics(status: Status, now: float) -> Iterator[Metric]:
    version, size, age = (
        GaugeMetricFamily(f"replaysvc_weights_{field}", meaning, labels=["weights"])
        for field, meaning in (
            ("version", "The newest; 0 before any."),
            ("bytes", "Of the newest version."),
            ("age_seconds", "Since the newest version came."),
        )
    )
    for name, weights in sorted(status.weights.items()):
        version.add_metric([name], weights.version)
        size.add_metric([name], weights.bytes)
        if weights.version:
            age.add_metric([name], max(0, now - weights.published_at))
    yield from (version, size, age)


def _journal_metrics(journal: Status.Journal, log_error: str) -> Iterator[Metric]:
    yield _gauge("journal_bytes", "On disk.", journal.bytes)
    yield _gauge("journal_max_bytes", "This much more leads to a checkpoint.", journal.max_bytes)
    yield _gauge("journal_lag_seconds", "Age of the oldest unsynced write.", journal.lag_seconds)
    yield _gauge("journal_sync_seconds", "Of the last sync.", journal.last_sync_seconds)
    yield _gauge(
        "journal_failing",
        "1 while it, or a step table's log, cannot be written.",
        bool(journal.error or log_error),
    )
    yield CounterMetricFamily("replaysvc_journal_syncs", "Syncs to disk.", journal.syncs)


def _checkpoint_metrics(
    checkpoints: Status.Checkpoints, now: float, started_at: float
) -> Iterator[Metric]:
    yield _gauge(
        "checkpoint_age_seconds",
        "Since the newest checkpoint was taken, or with none since the server started.",
        now - (checkpoints.last_taken_at or started_at),
    )
    yield _gauge("checkpoint_interval_seconds", "0 with no timer.", checkpoints.every_seconds)
    yield _gauge("checkpoint_duration_seconds", "Of the last save.", checkpoints.last_seconds)
    yield _gauge("checkpoint_bytes", "Of the newest checkpoint.", checkpoints.last_bytes)
    yield _gauge("checkpoint_in_progress", "1 during a save.", bool(checkpoints.saving_since))
    yield CounterMetricFamily("replaysvc_checkpoints", "Saves published.", checkpoints.saved)
    yield CounterMetricFamily(
        "replaysvc_checkpoint_failures", "Saves that failed.", checkpoints.failures
    )


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"replaysvc_{name}", meaning, float(value))
