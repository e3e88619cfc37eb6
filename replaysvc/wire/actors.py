"""Actors, as they follow from their adders' reports. Clients and the supervisor both use this."""

from __future__ import annotations

import collections
import dataclasses
import math
import time
from collections.abc import Iterable
from typing import Literal, TypeAlias

from replaysvc.wire.control.questions import ask
from replaysvc.wire.generated.watching_pb2 import Report
from replaysvc.wire.rpc.shards import Shards

State: TypeAlias = Literal["adding", "waiting", "closed", "silent"]
STATES: tuple[State, ...] = ("silent", "waiting", "adding", "closed")  # most worrying first

REPORT_SECONDS = 2.0
RECENT_EPISODES = 100
# An adder is silent after this long without a report, or with reports of no step and no wait.
MISSING_SECONDS, STUCK_SECONDS = 10.0, 60.0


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
    """

    name: str
    id: int
    state: State
    steps: int
    steps_per_second: float
    episodes: int
    mean_return: float | None
    mean_length: float | None
    policy_version: int
    last_seen: float
    idle_seconds: float
    tables: tuple[str, ...]


def fetch_actors(shards: Shards) -> dict[str, ActorInfo]:
    return actors_of(report for answer in ask(shards) for report in answer.reports)


def actors_of(reports: Iterable[Report]) -> dict[str, ActorInfo]:
    """Of several reports from one adder, as two shards may hold, the newest counts."""
    by_name: dict[str, dict[int, Report]] = collections.defaultdict(dict)
    for report in sorted(reports, key=lambda report: -report.age_seconds):
        by_name[report.name][report.adder] = report
    now = time.time()
    return {name: _actor([*by_name[name].values()], now) for name in sorted(by_name)}


def by_concern(actors: Iterable[ActorInfo]) -> list[ActorInfo]:
    return sorted(actors, key=lambda actor: (STATES.index(actor.state), actor.name))


def count_states(actors: Iterable[ActorInfo]) -> dict[State, int]:
    counts = collections.Counter(actor.state for actor in actors)
    return {state: counts[state] for state in STATES}


def _actor(adders: list[Report], now: float) -> ActorInfo:
    # An actor that was killed and restarted is described by its new adders, and counted in full.
    live = [each for each in adders if not (each.is_closed or each.is_missing)]
    current = live or [min(adders, key=lambda each: each.age_seconds)]
    idle = min(each.idle_seconds + each.age_seconds * (not live) for each in current)
    state: State
    if not live:
        state = "closed" if current[0].is_closed else "silent"
    elif any(each.is_waiting for each in live):
        state = "waiting"
    else:
        state = "silent" if idle > STUCK_SECONDS else "adding"
    # Adders that are made anew for each episode have their episodes in a closed report.
    scored = [each for each in live if each.recent_episodes] or adders
    return ActorInfo(
        name=current[0].name,
        id=current[0].actor_id,
        state=state,
        steps=sum(each.steps for each in adders),
        steps_per_second=_finite(sum(each.steps_per_second for each in live)) or 0.0,
        episodes=sum(each.episodes for each in adders),
        mean_return=_mean([(each.mean_return, each.recent_episodes) for each in scored]),
        mean_length=_mean([(each.mean_length, each.recent_episodes) for each in scored]),
        policy_version=min(each.policy_version for each in current),
        last_seen=now - min(each.age_seconds for each in current),
        idle_seconds=_finite(idle) or 0.0,
        tables=tuple(sorted({table for each in current for table in each.tables})),
    )


def _mean(weighted: list[tuple[float, int]]) -> float | None:
    total = sum(weight for _, weight in weighted)
    return _finite(sum(value * weight for value, weight in weighted) / total) if total else None


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
