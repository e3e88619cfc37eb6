"""Who waits for whom and why, in words."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from replaysvc.config.memory import format_bytes
from replaysvc.server.watching.history import Flow
from replaysvc.server.watching.roster import MAX_ADDERS
from replaysvc.server.watching.state import ServerState
from replaysvc.server.watching.summary import duration
from replaysvc.wire.actors import MISSING_SECONDS, ActorInfo
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.rpc import retry
from replaysvc.wire.tables import TableInfo

Level: TypeAlias = Literal["stalled", "warning", "note"]
_LEVELS: tuple[Level, ...] = ("stalled", "warning", "note")
# A count that has not moved for this long has stopped.
_STOPPED_SECONDS = 5.0
_JOURNAL_LAG_SECONDS = 5.0
_NEARLY_FULL = 0.9


class Finding(NamedTuple):
    level: Level
    headline: str
    detail: str


def diagnose(state: ServerState, status: Status, actors: Sequence[ActorInfo]) -> list[Finding]:
    """The gravest first, and of equally grave ones the cause before its effects."""
    if state.unavailable:
        detail = f"It is not serving: {state.unavailable}. Clients go on when it is back."
        return [Finding("stalled", "Everyone waits for the server", detail)]
    writers = collections.defaultdict(list)
    for actor in actors:
        for name in actor.tables:
            writers[name].append(actor)
    flows, is_held = (
        state.history.flows,
        status.journal.error or status.journal.is_full or status.log_error,
    )
    tables = [table for table in state.tables.values() if table.name in flows]
    # A table that takes nothing starves the others that its actors write to.
    tables.sort(key=lambda table: (table.inserts_allowed > 0, table.name))
    findings = [
        *_of_server(state, status),
        *(x for t in tables if not is_held for x in _of_table(t, flows[t.name], writers[t.name])),
        *_of_actors(actors, status),
    ]
    return sorted(findings, key=lambda finding: _LEVELS.index(finding.level))


def _of_server(state: ServerState, status: Status) -> Iterator[Finding]:
    journal, used, limit = status.journal, status.memory_bytes, status.memory_limit_bytes
    if error := journal.error or status.log_error:
        detail = f"The journal cannot be written: {error}."
        yield Finding("stalled", "Actors wait for the disk", detail)
    elif journal.is_full:
        detail = "The journal is full until a save ends: raise --journal-limit."
        yield Finding("warning", "Actors wait for a checkpoint", detail)
    elif journal.lag_seconds > _JOURNAL_LAG_SECONDS:
        detail = f"The journal is {duration(journal.lag_seconds)} behind."
        yield Finding("warning", "The disk does not keep up", detail)
    if state.refusing_clients:
        yield Finding("stalled", "New clients cannot connect", _sentence(state.refusing_clients))
    if error := status.checkpoints.last_error:
        yield Finding("warning", "The last checkpoint failed", _sentence(error))
    if used > _NEARLY_FULL * limit:
        detail = (
            f"The server holds {format_bytes(used)} of {format_bytes(limit)}: lower a max_size."
        )
        yield Finding("warning", "Memory is nearly full", detail)
    if state.roster.is_full:
        detail = f"The list holds {MAX_ADDERS:,} adders. The others add as usual."
        yield Finding("note", "Some actors are not listed", detail)


def _of_table(table: TableInfo, flow: Flow, actors: Sequence[ActorInfo]) -> Iterator[Finding]:
    name = repr(table.name)
    no_inserts, no_samples = flow.seconds_without_insert, flow.seconds_without_sample
    waiting = sum(actor.state == "waiting" for actor in actors)
    is_filling = table.size < table.limiter.min_size
    if not (table.inserts or actors):
        yield Finding("note", f"Nothing has been added to {name}", "No actor writes to it yet.")
    elif no_samples >= _STOPPED_SECONDS and (why := retry.why_no_inserts(table)):
        since = f"for {duration(no_samples)}" if table.samples else "yet"
        detail = f"Nothing has sampled {name} {since}. {_sentence(why.reason)}"
        yield Finding("stalled", "Actors wait for the learner", detail)
    elif no_inserts >= _STOPPED_SECONDS and table.inserts_allowed:
        detail = f"Nothing has been added to {name} for {duration(no_inserts)}. {_why_idle(actors)}"
        # A long episode is no fault, and nor is a table that was filled once and for all.
        is_stepping = any(x.state == "adding" and x.steps_per_second for x in actors)
        if is_filling or (table.is_rate_limited and no_samples >= _STOPPED_SECONDS):
            level: Level = "note" if is_stepping else "stalled"
            yield Finding(level, "The learner waits for actors", f"{detail} {_supply(table)}")
        else:
            level = "note" if is_stepping or not actors else "warning"
            yield Finding(level, f"{name} gets no new data", detail)
    elif is_filling and not table.samples:
        detail, rate = _supply(table), flow.inserts_per_second
        if rate:
            detail += (
                f" That is about {duration((table.limiter.min_size - table.size) / rate)} away."
            )
        yield Finding("note", f"The learner waits for {name} to fill", detail)
    elif table.samples and no_samples >= 2 * _STOPPED_SECONDS and table.samples_allowed:
        detail = f"Nothing has sampled {name} for {duration(no_samples)}, though it has samples."
        yield Finding("warning", "The learner has stopped sampling", detail)
    elif waiting:
        detail = f"{waiting:,} of the {_count(actors)} of {name} spend most of their time waiting"
        if table.is_rate_limited and table.inserts_allowed <= table.samples_allowed:
            yield Finding("note", "The learner sets the pace", f"{detail} for it to be sampled.")
        elif not table.is_rate_limited:
            detail += ", though this table does not limit them: look at the server and the link."
            yield Finding("note", "Actors wait for the server", detail)
    elif table.is_rate_limited and table.samples_allowed < flow.samples_per_second / 2:
        detail = f"The learner takes from {name} all that its limiter allows."
        yield Finding("note", "Actors set the pace", detail)


def _why_idle(actors: Sequence[ActorInfo]) -> str:
    states = collections.Counter(actor.state for actor in actors)
    if not actors:
        return "No actor reports that it writes to it."
    if states["waiting"]:
        return "Its actors wait for the server: for another of their tables, or for the link."
    if any(actor.state == "adding" and actor.steps_per_second for actor in actors):
        return "Its actors take steps, but have not completed an item."
    if states["adding"]:
        return "Its actors are alive but take no steps: they are busy or stuck outside the adder."
    parts = (f"{count:,} {'went silent' if s == 'silent' else s}" for s, count in states.items())
    return f"Of its {_count(actors)}, {' and '.join(parts)}."


def _supply(table: TableInfo) -> str:
    if not table.samples_allowed:
        return _sentence(retry.why_no_samples(table, 1).reason)
    return (
        f"It has {table.samples_allowed:,.0f} samples to give, which is too few if a batch needs "
        "more."
    )


def _of_actors(actors: Sequence[ActorInfo], status: Status) -> Iterator[Finding]:
    silent = [actor for actor in actors if actor.state == "silent"]
    now = status.published_at
    if gone := [actor for actor in silent if now - actor.last_seen > MISSING_SECONDS / 2]:
        last = duration(now - max(actor.last_seen for actor in gone))
        detail = f"No report for {last} from {_names(gone)}: killed, frozen or cut off."
        yield Finding("warning", f"{_count(gone)} went silent", detail)
    if stuck := [actor for actor in silent if now - actor.last_seen <= MISSING_SECONDS / 2]:
        idle = duration(min(actor.idle_seconds for actor in stuck))
        detail = f"No step for {idle} from {_names(stuck)}, though the process is alive."
        yield Finding("warning", f"{_count(stuck)} stopped taking steps", detail)
    for name, weights in sorted(status.weights.items()):
        if not weights.version:
            detail = "An actor that waits for them cannot start."
            yield Finding("note", f"No weights are published as {name!r}", detail)


def _count(actors: Sequence[ActorInfo]) -> str:
    return "1 actor" if len(actors) == 1 else f"{len(actors):,} actors"


def _names(actors: Sequence[ActorInfo]) -> str:
    names = ", ".join(actor.name for actor in actors[:3])
    return names if len(actors) <= 3 else f"{names} and {len(actors) - 3:,} more"


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."
