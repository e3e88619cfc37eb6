"""The figures behind the page and the metrics, on a clock that the test moves."""

import json
import random
import types

import pytest

import replaysvc
from replaysvc.server.settings import Settings
from replaysvc.server.watching import history, metrics, page, roster
from replaysvc.server.watching.state import ServerState
from replaysvc.watching.meters import Rate
from replaysvc.wire.actors import actors_of
from replaysvc.wire.generated.control_pb2 import Status
from replaysvc.wire.generated.watching_pb2 import Report
from tests.watching.run import CONFIG


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (history, roster):
        monkeypatch.setattr(module, "time", clock)
    return clock


def new_state():
    return ServerState(replaysvc.Config(**CONFIG), Settings())


def record(state, memory=0):
    state.adders.tick()
    state.history.record(state.tables, state.table_counters, state.adders, memory)


def chart(state, name, whole_run=False):
    return json.loads(page.render(state, whole_run))["history"][name]


@pytest.mark.parametrize("period", [0.01, 0.5, 3, 16, 100])
def test_steady_batches_have_a_steady_rate_until_they_stop(period):
    rate, rates = Rate(), []
    for report in range(200):
        now = 2.03 * report
        batches = int(now / period)
        rate.update(32 * (batches + 1), batches * period)
        rates += [rate.per_second(now)] * (batches > 0)
    assert rates == pytest.approx([32 / period] * len(rates))
    assert rate.per_second(now + max(5, 2 * period) + 2.1) == 0


@pytest.mark.parametrize("steps_before", [0, 7000])
def test_the_chart_of_a_steady_actor_is_flat_even_after_a_restart(clock, steps_before):
    """An actor of 100 steps a second. If it has taken some before, the server was away for 20 s."""
    state, rng, delivered = new_state(), random.Random(0), steps_before / 100
    began = -delivered - 20 * bool(steps_before)
    next_report = 0.3
    for tenth in range(600):
        clock.now = tenth / 10
        if clock.now >= next_report:
            age, next_report = clock.now - began, clock.now + rng.uniform(2, 2.6)
            before = {"count": round(100 * delivered), "seconds": delivered}
            state.adders.add([Report(id=1, count=round(100 * age), seconds=age, delivered=before)])
            delivered = age
        if tenth % 10 == 0:
            record(state)
    steps = chart(state, "steps")
    assert max(steps) < 101
    assert steps[8:] == pytest.approx([100] * len(steps[8:]), abs=1)


def test_the_chart_counts_adders_that_close_before_their_first_report(clock):
    state = new_state()
    for second in range(30):
        clock.now = second
        state.adders.add([Report(id=second, count=100, seconds=0.9, is_closed=True)])
        record(state)
    assert chart(state, "steps")[10:] == pytest.approx([100] * 19)


def test_the_history_of_a_long_run_is_bounded_and_reaches_back_to_its_start(clock):
    state = new_state()
    for second in range(5000):
        clock.now = second
        record(state, memory=second)
    recent, whole = chart(state, "memory"), chart(state, "memory", whole_run=True)
    assert recent == list(range(4401, 5000))
    assert (len(whole) <= 600, whole[0] < 20, whole[-1] > 4980) == (True, True, True)


def test_the_page_is_out_of_date_while_a_save_keeps_the_engine_from_answering(clock):
    state = new_state()
    state.unavailable, state.engine_is_saving = None, True
    record(state)
    assert json.loads(page.render(state, False))["is_serving"]
    clock.now = 6
    document = json.loads(page.render(state, False))
    assert not document["is_serving"]
    assert "saving a checkpoint" in document["findings"][0]["detail"]


@pytest.mark.parametrize("trouble", [{"journal": {"error": "Full"}}, {"log_error": "Full"}])
def test_a_disk_that_refuses_the_journal_or_a_log_shows_in_the_metric_of_the_alert(trouble):
    state = new_state()
    assert b"journal_failing 0.0" in metrics.render(state)
    with state.edit() as status:
        status.MergeFrom(Status(**trouble))
        status.journal.lag_seconds = 7
    assert b"journal_failing 1.0" in metrics.render(state)
    assert b"journal_lag_seconds 7.0" in metrics.render(state)


def test_names_are_in_the_order_of_their_numbers():
    names = ["actor", "actor-2", "actor-10", "b1c9", "b1c10", "b2c1"]
    assert list(actors_of(Report(name=name) for name in sorted(names))) == names
