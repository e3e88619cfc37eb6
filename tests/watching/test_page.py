"""The page: what it finds, and how a browser shows it."""

import dataclasses
import json
import os

import numpy as np
import pytest

import replaysvc
from replaysvc.server.settings import Settings
from replaysvc.server.watching import history, metrics, page
from replaysvc.server.watching.roster import Totals
from replaysvc.server.watching.state import ServerState
from replaysvc.wire.generated.watching_pb2 import Report
from replaysvc.wire.tables import declared_table
from tests.deployment.tools import tool
from tests.harness import eventually, running_server
from tests.model import NUMBERED, ONE_STEP, queue
from tests.watching.run import HOSTILE, adding, get

RATIO = {"min_size": 100, "samples_per_insert": 1, "error_buffer": 50}
CONFIG = replaysvc.Config(
    environment=NUMBERED, tables={"t": {**ONE_STEP, "max_size": 1000, "rate_limit": RATIO}}
)
FLOWING, STOPPED = history.Flow(10, 10, 0, 0), history.Flow(0, 0, 30, 30)


def state_with(inserts, samples, flow, *reports):
    state = ServerState(CONFIG, Settings())
    empty = declared_table("t", CONFIG.tables["t"])
    state.tables = {"t": dataclasses.replace(empty, size=inserts, inserts=inserts, samples=samples)}
    state.unavailable, state.history.flows = None, {"t": flow}
    state.roster.add(
        Report(adder=i, name=f"a{i}", tables=["t"], **x) for i, x in enumerate(reports)
    )
    return state


def first_finding(state):
    findings = json.loads(page.render(state, False))["findings"]
    return findings and "{level}: {headline}. {detail}".format(**findings[0])


@pytest.mark.parametrize(
    ("counts", "flow", "reports", "expected"),
    [
        ((0, 0), STOPPED, [], ["note: Nothing has been added to 't'"]),
        ((40, 0), FLOWING, [{}], ["note: The learner waits for 't' to fill", "about 6 s away"]),
        ((40, 0), STOPPED, [{"is_closed": True}], ["stalled: The learner", "1 closed", "at 100"]),
        ((200, 150), STOPPED, [{}], ["stalled: The learner waits", "alive but take no steps"]),
        ((200, 140), STOPPED, [], ["stalled: The learner waits", "10 samples to give"]),
        ((200, 150), STOPPED, [{"steps_per_second": 9}], ["note:", "not completed an item"]),
        ((200, 150), STOPPED, [{"is_waiting": True}], ["stalled:", "another of their tables"]),
        ((150, 0), STOPPED, [{"is_waiting": True}], ["stalled: Actors wait for the learner"]),
        ((200, 50), FLOWING, [{"is_waiting": True}], ["note: The learner sets the pace"]),
        ((200, 149), FLOWING, [{}], ["note: Actors set the pace"]),
        ((200, 100), history.Flow(9, 0, 0, 30), [{}], ["warning: The learner has stopped"]),
        ((200, 100), FLOWING, [{}, {"idle_seconds": 99}], ["1 actor stopped taking steps", "a1"]),
    ],
)
def test_the_first_finding_names_the_cause(counts, flow, reports, expected):
    finding = first_finding(state_with(*counts, flow, *reports))
    assert all(part in finding for part in expected), finding


def test_the_servers_own_trouble_comes_before_its_effects():
    assert first_finding(state_with(200, 100, FLOWING, {})) == []
    state = state_with(200, 150, STOPPED, {"is_waiting": True})
    with state.edit() as status:
        status.journal.error, status.journal.lag_seconds = "No space left on device", 7
    assert first_finding(state).startswith("stalled: Actors wait for the disk")
    assert b"journal_failing 1.0" in metrics.render(state)
    assert b"journal_lag_seconds 7.0" in metrics.render(state)
    state.unavailable = "restoring"
    assert "not serving: restoring" in first_finding(state)


def test_the_history_of_a_long_run_is_bounded_and_reaches_back_to_its_start():
    state = state_with(1, 1, FLOWING)
    for second in range(5000):
        state.history.record(state.tables, Totals(), second)
    recent, whole = (json.loads(page.render(state, x))["history"]["memory"] for x in (False, True))
    assert recent == list(range(4401, 5000))
    assert (len(whole) <= 600, whole[0] < 20, whole[-1] > 4980) == (True, True, True)


@pytest.fixture
def browser(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = tool("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    for flag in [*flags.split(), f"user-data-dir={tmp_path}/profile"]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(tool("chromedriver"))) as driver:
        yield driver


def test_a_browser_follows_a_live_run_until_it_stalls_and_shows_names_as_text(browser):
    def text(selector):
        return (
            browser.execute_script(f"return document.querySelector('{selector}')?.innerText") or ""
        )

    config = {
        "environment": NUMBERED,
        "weights": [HOSTILE],
        "tables": {HOSTILE: queue(9, **ONE_STEP)},
    }
    with running_server(config) as server:
        replay = replaysvc.connect(server.address, 60)
        browser.get(f"http://{server.admin_address}/")
        replay.weights(HOSTILE).publish({"w": np.zeros(1000)})
        with adding(replay.adder(HOSTILE, name=HOSTILE)):
            with replay.batches(HOSTILE, 4) as batches:
                eventually(
                    lambda: (
                        next(batches) and "flowing" in text(".finding") and text("#return") == "6"
                    )
                )
            eventually(lambda: "Actors wait for the learner" in text(".finding"))
            assert f"{HOSTILE!r}" in text(".finding")
            assert "The queue is full" in text(".finding")
            eventually(lambda: text("#actors td:nth-child(2)") == "waiting")
        assert text("#tables h3") == text("#actors td") == text("#weights dt") == HOSTILE
        assert text("#weights dd").startswith("version 1, 8")
        assert browser.execute_script("return document.images.length") == 1
        has_ink = """return [...document.querySelectorAll('canvas')].map((c) =>
            c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean))"""
        assert browser.execute_script(has_ink) == [True] * 5
        loaded = browser.execute_script("return performance.getEntriesByType('resource')")
        assert {entry["name"].split("/")[2] for entry in loaded} == {server.admin_address}
        assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
        assert "default-src 'none'" in get(server, "/")[1]["Content-Security-Policy"]
    eventually(lambda: "The server does not answer" in text(".finding"))
