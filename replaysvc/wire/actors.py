"""Actors and learners, as they follow from the reports of their adders and readers."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
import time
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, TypeVar

from replaysvc.wire.control.questions import ask
from replaysvc.wire.generated.watching_pb2 import Report
from replaysvc.wire.rpc.shards import Shards

ActorState: TypeAlias = Literal["adding", "waiting", "closed", "silent"]
LearnerState: TypeAlias = Literal["sampling", "waiting", "idle", "closed", "silent"]

REPORT_SECONDS = 2.0
RECENT_EPISODES = 100
# After this long without a report, an adder or a reader is missing.
MISSING_SECONDS = 10.0
# After this long with nothing added, sampled or awaited, an actor is silent and a learner idle.
STUCK_SECONDS, IDLE_SECONDS = 60.0, 10.0


@dataclasses.dataclass(frozen=True)
class ActorInfo:
    """All the adders of one name.

    Attributes:
        name: As given to `adder`. By default, "host:pid".
        id: What a table with an `origin` stores as `extras["actor"]`. It follows from the name.
        state: "waiting" is for the server. "silent" means that its reports have stopped without a
            `close`, or that for a minute it has neither added a step nor waited for the server.
        steps: Steps recorded.
        steps_per_second: Over the last few seconds.
        episodes: Episodes that reached their last step.
        mean_return: Of each adder's last 100 episodes, undiscounted. None before the first.
        mean_length: Of the same episodes, in steps.
        policy_version: The oldest that one of its open adders stamps on steps.
        last_seen: When its last report came, in Unix seconds on this machine's clock.
        idle_seconds: Since it last added a step or waited for the server.
        tables: Those that it writes to.
        waiting_share: Of the last seconds, the part that it waited for the server, from 0 to 1.
    """

    name: str
    id: int
    state: ActorState
    steps: int
    steps_per_second: float
    episodes: int
    mean_return: float | None
    mean_length: float | None
    policy_version: int
    last_seen: float
    idle_seconds: float
    tables: tuple[str, ...]
    waiting_share: float = 0.0


@dataclasses.dataclass(frozen=True)
class LearnerInfo:
    """All the readers of one name: iterators, datasets, and buffers of step tables.

    Attributes:
        name: As given to the reader. By default, "host:pid".
        state: "waiting" is for batches. "idle" means that it is alive and has stopped asking for
            them, and "silent" that its reports have stopped without a `close`.
        samples: Delivered to it. What is only read ahead does not count.
        samples_per_second: Over the last few seconds, or the last two batches.
        waiting_share: Of the last seconds, the part that it waited for batches, from 0 to 1.
        wait_reason: Why it is waiting, if it has been for over a second.
        steps_behind: Steps in the logs of its step tables that it has yet to fetch. None if it
            reads no step table.
        batch_size: The largest that one of its readers last asked for.
        last_seen: When its last report came, in Unix seconds on this machine's clock.
        idle_seconds: Since it last took a batch or waited for one.
        tables: Those that it reads.
    """

    name: str
    state: LearnerState
    samples: int
    samples_per_second: float
    waiting_share: float
    wait_reason: str | None
    steps_behind: int | None
    batch_size: int
    last_seen: float
    idle_seconds: float
    tables: tuple[str, ...]


Member = TypeVar("Member", bound=ActorInfo | LearnerInfo)


def fetch_actors(shards: Shards) -> dict[str, ActorInfo]:
    return actors_of(report for answer in ask(shards) for report in answer.adders)


def fetch_learners(shards: Shards) -> dict[str, LearnerInfo]:
    return learners_of(report for answer in ask(shards) for report in answer.readers)


def actors_of(reports: Iterable[Report]) -> dict[str, ActorInfo]:
    return {name: _actor(group) for name, group in _by_name(reports).items()}


def learners_of(reports: Iterable[Report]) -> dict[str, LearnerInfo]:
    return {name: _learner(group) for name, group in _by_name(reports).items()}


def by_concern(members: Iterable[Member]) -> list[Member]:
    """The most worrying states first. Within a state, the order stays."""
    order = "silent", "idle", "waiting", "adding", "sampling", "closed"
    return sorted(members, key=lambda member: order.index(member.state))


def count_states(members: Iterable[Member]) -> collections.Counter[str]:
    return collections.Counter(member.state for member in by_concern(members))


class _Group:
    """The adders or the readers of one name."""

    def __init__(self, reports: list[Report]) -> None:
        self.all, self.live = reports, [x for x in reports if not (x.is_closed or x.is_missing)]
        # One that was killed and restarted is described by its new reports, and counted in full.
        self.current = self.live or [min(reports, key=lambda each: each.age_seconds)]
        self.per_second = _finite(sum(each.per_second for each in self.live)) or 0.0
        share = _finite(max((each.waiting_share for each in self.live), default=0.0)) or 0.0
        self.waiting_share = min(1.0, max(0.0, share))
        idle = min(each.idle_seconds + each.age_seconds * (not self.live) for each in self.current)
        self.idle_seconds = _finite(idle) or 0.0

    def state(self) -> Literal["closed", "silent", "waiting"] | None:
        """The state, if it is one that both actors and learners have, and else None."""
        if not self.live:
            return "closed" if self.current[0].is_closed else "silent"
        return "waiting" if self.waiting_share > 0.5 else None

    def shared_fields(self) -> dict[str, Any]:
        return {
            "name": self.current[0].name,
            "waiting_share": self.waiting_share,
            "last_seen": time.time() - min(each.age_seconds for each in self.current),
            "idle_seconds": self.idle_seconds,
            "tables": tuple(sorted({table for each in self.current for table in each.tables})),
        }


def _by_name(reports: Iterable[Report]) -> dict[str, _Group]:
    """Of several reports with one id, as two shards may hold, the newest counts."""
    found: dict[str, dict[int, Report]] = collections.defaultdict(dict)
    for report in sorted(reports, key=lambda report: -report.age_seconds):
        found[report.name][report.id] = report
    return {name: _Group([*found[name].values()]) for name in sorted(found, key=_natural_order)}


def _natural_order(name: str) -> str:
    """Pads numbers, so that actor-2 comes before actor-10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)


def _actor(group: _Group) -> ActorInfo:
    # Adders that are made anew for each episode have their episodes in a closed report.
    scored = [each for each in group.live if each.recent_episodes] or group.all
    return ActorInfo(
        id=group.current[0].actor_id,
        state=group.state() or ("silent" if group.idle_seconds > STUCK_SECONDS else "adding"),
        steps=sum(each.count for each in group.all),
        steps_per_second=group.per_second,
        episodes=sum(each.episodes for each in group.all),
        mean_return=_mean([(each.mean_return, each.recent_episodes) for each in scored]),
        mean_length=_mean([(each.mean_length, each.recent_episodes) for each in scored]),
        policy_version=min(each.policy_version for each in group.current),
        **group.shared_fields(),
    )


def _learner(group: _Group) -> LearnerInfo:
    is_idle = group.idle_seconds > IDLE_SECONDS and not group.per_second
    behind = (each.steps_behind for each in group.live if each.HasField("steps_behind"))
    return LearnerInfo(
        state=group.state() or ("idle" if is_idle else "sampling"),
        samples=sum(each.count for each in group.all),
        samples_per_second=group.per_second,
        wait_reason=next((each.wait_reason for each in group.live if each.wait_reason), None),
        steps_behind=max(behind, default=None),
        batch_size=max(each.batch_size for each in group.current),
        **group.shared_fields(),
    )


def _mean(weighted: list[tuple[float, int]]) -> float | None:
    total = sum(weight for _, weight in weighted)
    return _finite(sum(value * weight for value, weight in weighted) / total) if total else None


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
