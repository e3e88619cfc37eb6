"""The diagnosis, as a function of who is there and of what the tables have counted."""

import dataclasses
import itertools
import re

import pytest

import replaysvc
from replaysvc.server.watching.diagnosis import Snapshot, diagnose
from replaysvc.server.watching.history import Flow
from replaysvc.wire.actors import actors_of, learners_of
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.generated.watching_pb2 import Report
from replaysvc.wire.tables import declared_table
from tests.model import NUMBERED, ONE_STEP, queue

RATIO = {"min_size": 100, "samples_per_insert": 1, "error_buffer": 50}
CONFIG = replaysvc.Config(
    environment=NUMBERED,
    tables={
        "ratio": {**ONE_STEP, "max_size": 1000, "rate_limit": RATIO},
        "queue": queue(200, **ONE_STEP),
        "free": {**ONE_STEP, "max_size": 1000},
        "steps": {"steps": {}, "max_size": 1000},
    },
)
FLOWING, STOPPED = Flow(100, 58, 0, 0), Flow(0, 0, 30, 30)
ONLY_IN, ONLY_OUT = Flow(100, 0, 0, 30), Flow(0, 58, 30, 0)
REPORTS = {
    "running": {"per_second": 64},
    "slowed": {"per_second": 64, "waiting_share": 0.9},
    "waiting": {"waiting_share": 1, "wait_reason": "its own reason"},
    "idle": {"idle_seconds": 30},
    "stuck": {"idle_seconds": 99},
    "closed": {"is_closed": True, "age_seconds": 30},
    "dead": {"per_second": 64, "is_missing": True, "age_seconds": 30},
    # Killed so lately that the roster still has them as they were.
    "killed running": {"per_second": 64, "age_seconds": 6},
    "killed waiting": {"waiting_share": 1, "age_seconds": 6},
    "between batches": {"per_second": 1, "idle_seconds": 40},
    "behind": {"per_second": 64, "steps_behind": 5000},
}
GONE = "closed", "dead", "killed running", "killed waiting"


def snapshot(tables, actors=(), learners=(), **status):
    """`tables` has inserts, samples and a flow by name. A member is a state, then its tables."""

    def reports(members, prefix):
        for index, member in enumerate(members):
            state, *names = [member, *tables] if isinstance(member, str) else member
            fields = {"tables": names, "batch_size": 32, **REPORTS[state]}
            yield Report(id=index, name=f"{prefix}{index}", **fields)

    def table(name, inserts, samples, _):
        size = inserts - samples * (name == "queue")
        empty = declared_table(name, CONFIG.tables[name])
        return dataclasses.replace(empty, size=size, inserts=inserts, samples=samples)

    marker = actors_of([Report()])[""]
    return Snapshot(
        now=marker.last_seen,
        status=Status(**status),
        tables={name: table(name, *each) for name, each in tables.items()},
        flows={name: each[2] for name, each in tables.items()},
        actors=[*actors_of(reports(actors, "a")).values()],
        learners=[*learners_of(reports(learners, "l")).values()],
    )


def lines(*arguments, **options):
    return ["{}: {}. {}".format(*x) for x in diagnose(snapshot(*arguments, **options))]


@pytest.mark.parametrize(
    ("counts", "actors", "learners", "expected"),
    [
        ((0, 0, STOPPED), [], [], ["note: Nothing has been added to 'ratio'"]),
        ((0, 0, STOPPED), [], ["waiting"], ["stalled: The learner waits for actors.*No actor"]),
        ((40, 0, Flow(10, 0, 0, 9)), ["running"], ["waiting"], ["fine", "to fill.*6 s away"]),
        ((40, 0, ONLY_IN), ["running"], [], ["fine", "note: Nothing samples 'ratio'"]),
        ((40, 0, STOPPED), ["closed"], ["waiting"], ["stalled: The l.*at 100.*1 actor has closed"]),
        ((200, 150, STOPPED), ["idle"], ["waiting"], ["stalled: The l.*alive but takes no steps"]),
        ((200, 140, STOPPED), ["closed"], ["idle"], ["stalled: The learner waits for actors"]),
        ((200, 150, STOPPED), ["running"], ["waiting"], ["note: Actors set the pace"]),
        ((150, 0, STOPPED), ["waiting"], [], ["stalled: Actors wait for a learner.*No learner"]),
        ((150, 0, STOPPED), ["waiting"], ["idle"], ["stalled: Actors wait for the l.*no batches"]),
        ((150, 0, STOPPED), ["waiting"], ["dead"], ["stalled: Actors wait for a l", "silent.*l0"]),
        ((200, 50, FLOWING), ["slowed"], ["running"], ["fine", "note: The learner sets the pace"]),
        ((200, 149, FLOWING), ["slowed"], ["running"], ["fine", "note: The learner sets the pace"]),
        ((200, 50, FLOWING), ["running"], ["slowed"], ["fine", "note: Actors set the pace"]),
        ((200, 50, FLOWING), ["slowed"], [], ["fine", "note: The learner sets the pace"]),
        ((200, 50, STOPPED), ["slowed"], ["between batches"], ["note: The learner sets the pace"]),
        ((200, 149, FLOWING), ["running"], ["slowed"], ["fine", "note: Actors set the pace.*l0"]),
        ((200, 100, ONLY_IN), ["running"], ["idle"], ["warning: The learner has stopped"]),
        ((200, 100, ONLY_IN), ["running"], ["closed"], ["fine", "Nothing samples.*has closed"]),
        ((200, 100, ONLY_OUT), ["idle"], ["running"], ["warning: 'ratio' gets no new data"]),
        ((200, 100, FLOWING), ["running", "stuck"], ["running"], ["1 actor stopped.*a1", "fine"]),
        ((200, 100, STOPPED), ["running"], ["between batches"], ["note: Nothing has moved"]),
        # Stock clients on both sides.
        ((200, 100, FLOWING), [], [], [r"fine: .* 100 inserts a second\. 58 samples a second\."]),
    ],
)
def test_the_findings_name_the_cause(counts, actors, learners, expected):
    found = lines({"ratio": counts}, actors, learners)
    assert len(found) == len(expected) and all(map(re.search, expected, found)), found


def test_the_rate_of_samples_is_the_learners_own_however_the_table_counts_them():
    for flow in (FLOWING, ONLY_IN):  # a view of episodes fetches only now and then
        assert lines({"free": (900, 900, flow)}, ["running"], ["running"]) == [
            "fine: Data is flowing. 100 inserts a second. 64 samples a second, by 1 learner."
        ]


@pytest.mark.parametrize("actor", GONE)
@pytest.mark.parametrize("learner", ["idle", *GONE])
def test_a_full_limiter_with_nobody_behind_it_means_that_neither_side_runs(actor, learner):
    found = lines({"ratio": (150, 0, STOPPED)}, [actor] * 2, [learner])
    assert "Neither side of 'ratio' runs" in found[0]
    assert found[0].startswith("note" if actor == learner == "closed" else "warning")


def test_an_unread_queue_whose_actor_died_makes_no_claim_about_a_learner():
    tables = {"queue": (199, 0, STOPPED), "free": (9, 9, FLOWING), "steps": (9, 9, FLOWING)}
    others = [("running", "free", "steps")]
    found = lines(tables, [("dead", "queue"), *others], others)
    assert [line.partition(".")[0] for line in found] == [
        "warning: Neither side of 'queue' runs",
        "warning: 1 actor went silent",
        "fine: Data is flowing",
    ]
    assert found[0].endswith("No learner reports that it uses this table.")


def test_a_wait_that_one_table_explains_is_not_blamed_on_the_server_at_another():
    free = (900, 900, FLOWING)
    found = lines({"ratio": (200, 50, FLOWING), "steps": free}, ["slowed"], ["running"])
    assert [x.partition(".")[0] for x in found[1:]] == ["note: The learner sets the pace"]
    found = lines({"ratio": (200, 149, FLOWING), "steps": free}, ["running"], ["slowed"])
    assert [x.partition(".")[0] for x in found[1:]] == ["note: Actors set the pace"]
    found = lines({"steps": free}, ["slowed"], ["slowed"])
    assert "Actors wait for the server" in found[1] and "learner waits for the server" in found[2]


def test_a_table_that_takes_nothing_comes_before_those_that_it_starves():
    tables = {"queue": (9, 9, STOPPED), "ratio": (150, 0, STOPPED)}
    cause, effect = lines(tables, ["waiting"], [("waiting", "queue")])
    assert cause.startswith("stalled: Actors wait for a learner. In 'ratio'")
    assert effect.startswith("stalled: The learner waits for actors. In 'queue'")


def test_a_learner_says_what_no_count_shows():
    table = {"steps": (900, 0, ONLY_IN)}
    assert lines(table, ["running"], ["waiting"])[0] == (
        "warning: The learner waits for a batch. l0 says: its own reason."
    )
    sampled = {"steps": (900, 900, FLOWING)}
    assert len(lines(sampled, ["running"], ["waiting"])) == 1  # its report is out of date
    assert "l1 says: its own reason" in lines(sampled, ["running"], ["running", "waiting"])[1]
    assert "l0 has yet to fetch 5,000 steps" in lines(table, ["running"], ["behind"])[0]


@pytest.mark.parametrize(
    ("status", "with_actors", "without"),
    [
        ({"journal": {"error": "No space"}}, "Actors wait for the disk", "The disk takes no"),
        ({"log_error": "No space"}, "Actors wait for the disk", "log of steps cannot be written"),
        (
            {"journal": {"error": "No space"}, "log_error": "No space"},
            "journal cannot be written",
            "log of steps cannot be written",
        ),
        ({"journal": {"is_full": True}}, "Actors wait for a checkpoint", "The journal is full"),
    ],
)
def test_the_servers_own_trouble_stands_in_place_of_its_effects(status, with_actors, without):
    tables = {"ratio": (200, 150, ONLY_OUT)}
    (found,) = lines(tables, ["waiting"], ["waiting"], **status)
    assert with_actors in found
    assert without in lines(tables, **status)[0]
    (found,) = diagnose(snapshot(tables, **status)._replace(unavailable="restoring"))
    assert (found.level, "restoring" in found.detail) == ("stalled", True)


@pytest.mark.parametrize(
    ("name", "inserts", "samples"),
    [
        *(("ratio", *counts) for counts in [(0, 0), (40, 0), (150, 0), (200, 100), (200, 150)]),
        *(("queue", *counts) for counts in [(200, 0), (100, 50), (100, 100)]),
        ("steps", 0, 0),
        ("steps", 500, 500),
    ],
)
def test_every_claim_holds_for_every_mix_of_actors_and_learners(name, inserts, samples):
    states = "running", "waiting", "idle", "closed", "dead", "killed waiting"
    groups = [x for size in (0, 1, 2) for x in itertools.combinations(states, size)]
    for flow, actors, learners in itertools.product(
        (FLOWING, STOPPED, ONLY_IN, ONLY_OUT), groups, groups
    ):
        seen = snapshot({name: (inserts, samples, flow)}, actors, learners)
        found, table = diagnose(seen), seen.tables[name]
        text = "\n".join(f"{x.level}: {x.headline}" for x in found)
        case = flow, actors, learners, text
        is_added = flow.inserts_per_second or "running" in actors
        is_read = flow.samples_per_second or "running" in learners
        is_held = "waiting" in actors and not table.inserts_allowed and not is_read
        is_starved = {"waiting", "idle"} & {*learners} and table.samples_allowed < 32
        assert found, case
        assert bool(re.search("stalled: Actors wait", text)) == is_held, case
        is_stalled = bool(is_starved and not is_added and not is_held)
        assert ("stalled: The learner waits for actors" in text) == is_stalled, case
        if re.search("Actors wait|learner sets the pace", text):
            assert "waiting" in actors, case
        if re.search("learner waits|Actors set the pace", text):
            assert {"waiting", "idle"} & {*learners}, case
        if "learner has stopped" in text:
            assert not is_read and {*learners} - {"closed"}, case
        if "Neither side" in text:
            assert not (is_added or is_read or "waiting" in actors + learners), case
        if "fine" in text:
            assert (flow != STOPPED or "running" in learners) and "stalled" not in text, case
        assert ("actor went silent" in text) == ("dead" in actors), case
        assert ("learner went silent" in text) == ("dead" in learners), case
