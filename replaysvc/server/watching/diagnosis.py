"""Who waits for whom and why, in words. `diagnose` is a pure function of a `Snapshot`.

A finding says that somebody waits or has stopped only if they have reported. The tables' counts
say whether data moves, which also covers stock Reverb clients, since those send no reports.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, Literal, NamedTuple, TypeAlias, get_args

from replaysvc.config.memory import format_bytes
from replaysvc.server.watching.history import Flow
from replaysvc.server.watching.roster import MAX_LISTED
from replaysvc.server.watching.summary import duration, rate
from replaysvc.specs.messages import counted
from replaysvc.wire.actors import ActorInfo, LearnerInfo, Member
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.rpc import retry
from replaysvc.wire.tables import TableInfo

Level: TypeAlias = Literal["stalled", "warning", "fine", "note"]  # the gravest first
# A count that has not moved for this long has stopped, and a report this old is out of date.
STOPPED_SECONDS = 5.0
_LEARNER_LAG_SECONDS = 10.0
NEARLY_FULL = 0.9


class Snapshot(NamedTuple):
    now: float  # in Unix seconds
    status: Status
    tables: Mapping[str, TableInfo]
    flows: Mapping[str, Flow]  # with the same keys as `tables`
    actors: Sequence[ActorInfo]
    learners: Sequence[LearnerInfo]
    unavailable: str | None = None  # why the engine does not serve. All the above is then old
    refusing_clients: str | None = None
    has_unlisted: bool = False  # a roster is full


class Finding(NamedTuple):
    level: Level
    headline: str
    detail: str
    # A table that holds actors back starves the others that they write to, so it is named first.
    holds_actors: bool = False


def diagnose(seen: Snapshot) -> list[Finding]:
    """One or more findings: the gravest first, and among equals a cause before its effects."""
    if seen.unavailable:
        detail = f"It says: {seen.unavailable}. Clients go on when it is back. The rest is old."
        return [Finding("stalled", "The server is not serving", detail)]
    actors = _Side(seen.actors, "actor", seen.now)
    learners = _Side(seen.learners, "learner", seen.now)
    findings = list(_of_server(seen, actors))
    if not (seen.status.journal.error or seen.status.journal.is_full or seen.status.log_error):
        by_table = {
            name: _of_table(table, seen.flows[name], actors.of(name), learners.of(name))
            for name, table in sorted(seen.tables.items())
        }
        found = filter(None, by_table.values())
        findings += sorted(found, key=lambda each: not each.holds_actors)
        findings += _of_other_waits(seen, actors, learners)
        untroubled = {name for name, x in by_table.items() if not x or x.level == "note"}
        findings += _of_flow(seen, untroubled, learners)
    findings += _of_members(seen, actors, learners)
    quiet = Finding(
        "note", "Nothing has moved lately", "Actors and learners are at work on their own."
    )
    return sorted(findings, key=lambda finding: get_args(Level).index(finding.level)) or [quiet]


class _Side(Generic[Member]):
    """Actors or learners, sorted by what they are doing as far as anyone can know now."""

    def __init__(self, members: Sequence[Member], noun: str, now: float) -> None:
        self.all: Sequence[Member] = members
        self._noun, self._now = noun, now
        groups: dict[str, list[Member]] = collections.defaultdict(list)
        for member in members:
            groups[self._doing(member)].append(member)
        self.running: list[Member] = groups["running"]
        self.waiting: list[Member] = groups["waiting"]
        self.idle: list[Member] = groups["idle"]
        self.silent: list[Member] = groups["silent"]
        self.closed: list[Member] = groups["closed"]
        self.alive: list[Member] = [*self.running, *self.waiting, *self.idle]

    def of(self, table: str) -> _Side[Member]:
        return _Side([x for x in self.all if table in x.tables], self._noun, self._now)

    @property
    def has_failed(self) -> bool:
        """Whether any has stopped without closing."""
        return bool(self.idle or self.silent)

    def describe(self) -> str:
        """A sentence on what one table's actors or learners are doing."""
        unit = "steps" if self._noun == "actor" else "batches"
        groups = {
            ("is running", "are running"): self.running,
            ("is waiting", "are waiting"): self.waiting,
            (f"is alive but takes no {unit}", f"are alive but take no {unit}"): self.idle,
            ("has stopped reporting", "have stopped reporting"): self.silent,
            ("has closed", "have closed"): self.closed,
        }
        parts = [
            f"{_count(group, self._noun)} {verbs[len(group) > 1]}"
            for verbs, group in groups.items()
            if group
        ]
        return _sentence(", ".join(parts) or f"no {self._noun} reports that it uses this table")

    def _doing(self, member: Member) -> str:
        if member.state == "closed":
            return "closed"
        if self._now - member.last_seen > STOPPED_SECONDS:
            return "silent"
        if isinstance(member, ActorInfo) and member.state != "waiting":
            has_stopped = member.idle_seconds > STOPPED_SECONDS and not member.steps_per_second
            return "idle" if has_stopped else "running"
        return "running" if member.state == "sampling" else member.state


def _of_server(seen: Snapshot, actors: _Side[ActorInfo]) -> Iterator[Finding]:
    status, journal = seen.status, seen.status.journal
    if journal.error or status.log_error:
        headline = "Actors wait for the disk" if actors.waiting else "The disk takes no writes"
        errors = {"The journal": journal.error, "The log of steps": status.log_error}
        detail = " ".join(f"{file} cannot be written: {x}." for file, x in errors.items() if x)
        yield Finding("stalled", headline, detail)
    elif journal.is_full:
        headline = "Actors wait for a checkpoint" if actors.waiting else "The journal is full"
        detail = "The journal takes no more until a save ends: raise --journal-limit."
        yield Finding("warning", headline, detail)
    elif journal.lag_seconds > STOPPED_SECONDS:
        detail = f"The journal is {duration(journal.lag_seconds)} behind."
        yield Finding("warning", "The disk does not keep up", detail)
    if seen.refusing_clients:
        yield Finding("stalled", "New clients cannot connect", _sentence(seen.refusing_clients))
    if error := status.checkpoints.last_error:
        yield Finding("warning", "The last checkpoint failed", _sentence(error))
    if status.memory_bytes > NEARLY_FULL * status.memory_limit_bytes:
        used, limit = map(format_bytes, (status.memory_bytes, status.memory_limit_bytes))
        detail = f"The server holds {used} of {limit}: lower a max_size."
        yield Finding("warning", "Memory is nearly full", detail)
    if seen.has_unlisted:
        detail = (
            f"The lists hold {MAX_LISTED:,} adders and as many readers. The rest work as usual."
        )
        yield Finding("note", "Some actors or learners are not listed", detail)


def _of_table(
    table: TableInfo, flow: Flow, actors: _Side[ActorInfo], learners: _Side[LearnerInfo]
) -> Finding | None:
    name = repr(table.name)
    # An actor that waits most of the time may still add, and one that runs may have no item yet.
    is_written = bool(
        flow.inserts_per_second or actors.running or any(x.steps_per_second for x in actors.waiting)
    )
    is_read = bool(flow.samples_per_second or learners.running)
    starved, no_room = _starved(table, learners), retry.why_no_inserts(table)

    if no_room and actors.waiting and not is_read:
        headline = f"Actors wait for {'the' if learners.alive else 'a'} learner"
        detail = f"In {name}, {no_room.reason}. {learners.describe()}"
        return Finding("stalled", headline, detail, holds_actors=True)
    if starved:
        shortage = (
            f"In {name}, {retry.why_no_samples(table, max(1, starved[0].batch_size)).reason}."
        )
        if not is_written:
            headline = "The learner waits for actors"
            return Finding("stalled", headline, f"{shortage} {actors.describe()}")
        if (missing := table.limiter.min_size - table.size) > 0 and not table.samples:
            speed = flow.inserts_per_second
            left = f" That is about {duration(missing / speed)} away." if speed else ""
            return Finding("note", f"The learner waits for {name} to fill", shortage + left)
    if is_written and table.is_rate_limited and (pace := _of_pace(table, actors, learners)):
        return pace

    is_read, is_written = is_read or bool(learners.waiting), is_written or bool(actors.waiting)
    if not (table.inserts or actors.all or learners.all):
        return Finding("note", f"Nothing has been added to {name}", "No actor writes to it yet.")
    if not (is_written or is_read):
        level = _warning_if(actors.has_failed or learners.has_failed)
        who = f"{actors.describe()} {learners.describe()}"
        return Finding(level, f"Neither side of {name} runs", who)
    if not is_written:
        detail = f"Nothing has been added for {duration(flow.seconds_without_insert)}."
        return Finding(
            _warning_if(actors.has_failed),
            f"{name} gets no new data",
            f"{detail} {actors.describe()}",
        )
    if not is_read and learners.has_failed:
        detail = f"Nothing has sampled {name} for {duration(flow.seconds_without_sample)}."
        return Finding(
            "warning", "The learner has stopped sampling", f"{detail} {learners.describe()}"
        )
    return None if is_read else Finding("note", f"Nothing samples {name}", learners.describe())


def _of_pace(
    table: TableInfo, actors: _Side[ActorInfo], learners: _Side[LearnerInfo]
) -> Finding | None:
    """Finds who sets the pace: the side that does not wait. Table counts swing with each block, so
    they decide only where both sides wait, or where the other side does not report.
    """
    name, waiting = repr(table.name), learners.waiting or _starved(table, learners)
    is_full = table.inserts_allowed * table.limiter.samples_per_insert <= table.samples_allowed
    if actors.waiting and (is_full or (learners.running and not waiting)):
        detail = f"Waiting most of the time for {name} to be sampled: {_names(actors.waiting)}."
        return Finding("note", "The learner sets the pace", detail)
    if waiting and (not is_full or (actors.running and not actors.waiting)):
        detail = f"Waiting most of the time for inserts into {name}: {_names(waiting)}."
        return Finding("note", "Actors set the pace", detail)
    return None


def _of_other_waits(
    seen: Snapshot, actors: _Side[ActorInfo], learners: _Side[LearnerInfo]
) -> Iterator[Finding]:
    """Waits that no table explains. One adder or reader may use several, so all of them count."""

    def tables(member: ActorInfo | LearnerInfo) -> list[TableInfo]:
        return [seen.tables[name] for name in member.tables if name in seen.tables]

    def unlimited(members: list[Member]) -> list[Member]:
        return [x for x in members if not any(table.is_rate_limited for table in tables(x))]

    advice = "No table limits them, so look at the server and the link."
    if slowed := unlimited(actors.waiting):
        detail = f"Waiting most of the time: {_names(slowed)}. {advice}"
        yield Finding("note", "Actors wait for the server", detail)
    fed = [x for x in learners.waiting if not any(_starves(table, x) for table in tables(x))]
    if held := [x for x in unlimited(fed) if x.samples_per_second and not x.wait_reason]:
        detail = f"Waiting most of the time: {_names(held)}. {advice}"
        yield Finding("note", "The learner waits for the server", detail)
    for learner in [x for x in fed if x.wait_reason][:3]:
        is_sampled = any(seen.flows[table.name].samples_per_second for table in tables(learner))
        # If samples flow and no other learner takes them, the wait has ended since its report.
        if learners.running or not is_sampled:
            detail = f"{learner.name} says: {learner.wait_reason}."
            yield Finding(_warning_if(not is_sampled), "The learner waits for a batch", detail)


def _of_flow(seen: Snapshot, tables: set[str], learners: _Side[LearnerInfo]) -> Iterator[Finding]:
    """Reports the rates. Prefers learners' own, which count samples and leave out read-ahead."""
    inserts = sum(seen.flows[name].inserts_per_second for name in tables)
    samples = sum(seen.flows[name].samples_per_second for name in tables)
    sampling = [x for x in learners.alive if x.samples_per_second and tables.intersection(x.tables)]
    is_sampled = any(x.state == "sampling" and x.idle_seconds < STOPPED_SECONDS for x in sampling)
    if inserts or samples or is_sampled:
        samples = sum(x.samples_per_second for x in sampling) or samples
        by = f", by {_count(sampling, 'learner')}" if sampling else ""
        detail = f"{rate(inserts)} inserts a second. {rate(samples)} samples a second{by}."
        yield Finding("fine", "Data is flowing", detail)


def _of_members(
    seen: Snapshot, actors: _Side[ActorInfo], learners: _Side[LearnerInfo]
) -> Iterator[Finding]:
    def of_silent(members: list[Member], noun: str, level: Level) -> Iterator[Finding]:
        if gone := [x for x in members if x.state == "silent"]:
            last = duration(seen.now - max(x.last_seen for x in gone))
            detail = f"No report for {last} from {_names(gone)}: killed, frozen or cut off."
            yield Finding(level, f"{_count(gone, noun)} went silent", detail)

    yield from of_silent(actors.silent, "actor", "warning")
    # Only a note, since a table that a silent learner leaves unread has a warning of its own.
    yield from of_silent(learners.silent, "learner", "note")
    if stuck := [actor for actor in actors.idle if actor.state == "silent"]:
        idle = duration(min(actor.idle_seconds for actor in stuck))
        detail = f"No step for {idle} from {_names(stuck)}, though the process is alive."
        yield Finding("warning", f"{_count(stuck, 'actor')} stopped taking steps", detail)
    for learner in learners.running + learners.idle:
        new = sum(flow.inserts_per_second for x, flow in seen.flows.items() if x in learner.tables)
        if (learner.steps_behind or 0) > _LEARNER_LAG_SECONDS * new > 0:
            detail = f"{learner.name} has yet to fetch {learner.steps_behind:,} steps."
            yield Finding("warning", "A learner is behind the log", detail)
    for name, weights in sorted(seen.status.weights.items()):
        if not weights.version:
            detail = "An actor that waits for them cannot start."
            yield Finding("note", f"No weights are published as {name!r}", detail)


def _starved(table: TableInfo, learners: _Side[LearnerInfo]) -> list[LearnerInfo]:
    """The learners that lack a batch. Idle ones count, as they may be polling `can_sample`."""
    return [x for x in (*learners.waiting, *learners.idle) if _starves(table, x)]


def _starves(table: TableInfo, learner: LearnerInfo) -> bool:
    return table.samples_allowed < max(1, learner.batch_size)


def _warning_if(is_trouble: bool) -> Level:
    return "warning" if is_trouble else "note"


def _count(members: Sequence[object], noun: str) -> str:
    return counted(len(members), noun)


def _names(members: Sequence[ActorInfo | LearnerInfo]) -> str:
    names = ", ".join(member.name for member in members[:3])
    return names if len(members) <= 3 else f"{names} and {len(members) - 3:,} more"


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."
