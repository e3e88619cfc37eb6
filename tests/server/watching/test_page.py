"""The page of a real server, in a real browser. Firefox, and the longer runs, are `slow`."""

import contextlib
import json
import os
import re
import shutil
import signal
import time

import numpy as np
import pytest

import replaysvc
from tests.deployment.tools import tool
from tests.disk import Disk
from tests.harness import cli, eventually, numbers, running_server
from tests.model import NUMBERED, ONE_STEP, queue
from tests.watching.run import HOSTILE, adding, get, killed_at_the_end, play, repeating

STEPS = {"steps": {}, "environment": NUMBERED, "max_size": 100_000}
ITEMS = {**ONE_STEP, "environment": NUMBERED, "max_size": 100_000}
RATIO = {"rate_limit": {"min_size": 10, "samples_per_insert": 1, "error_buffer": 40}}
# The lowest contrast of any text with what is behind it, as WCAG defines it.
LOWEST_CONTRAST = """
const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
function luminance(colours) {
  for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
  const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((x) => x / 255)
    .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
const behind = (x) => (x ? [...behind(x.parentElement), getComputedStyle(x).backgroundColor] : []);
const ratios = [];
for (const tone of "stalled warning fine note out closed".split(" ")) {
  for (const x of document.querySelectorAll(".finding, .badge")) {
    x.className = `${x.classList[0]} ${tone}`;
  }
  for (const x of document.querySelectorAll(".finding strong, .badge, h2 b, .quiet, th")) {
    const [a, b] = [luminance([getComputedStyle(x).color]), luminance(behind(x))];
    ratios.push(Math.max(a / b, b / a));
  }
}
return Math.min(...ratios);
"""


class Page:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, server):
        address = getattr(server, "admin_address", None) or f"127.0.0.1:{server.admin_port}"
        self.driver.set_window_size(1200, 900)
        self.driver.get(f"http://{address}/")
        eventually(lambda: self.text(".finding"))

    def texts(self, selector):
        """Of the elements that are shown."""
        script = "return [...document.querySelectorAll(arguments[0])]"
        script += ".filter((x) => x.checkVisibility()).map((x) => x.textContent)"
        return self.run(script, selector)

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def rows(self, table):
        script = "return [...arguments[0].rows].map((r) => [...r.cells].map((c) => c.textContent))"
        head, *rows = self.run(script, self.driver.find_element("id", table))
        return {row[0]: dict(zip(head, row, strict=True)) for row in rows}

    def wait_for(self, pattern, selector="#findings > :first-child"):
        try:
            return eventually(lambda: re.search(pattern, self.text(selector)))
        except AssertionError:
            pytest.fail(f"no {pattern!r} in {selector}:\n{self.text('body')}")

    def watch(self, seconds, selector=".finding"):
        """What it shows, a few times a second."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            yield self.text(selector)
            time.sleep(0.3)

    @property
    def is_dimmed(self):
        return self.run("return getComputedStyle(document.querySelector('main')).opacity < 0.6")


@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def page(request, tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    if request.param == "firefox":
        binary, geckodriver = shutil.which("firefox"), shutil.which("geckodriver")
        if not (binary and geckodriver):
            pytest.skip("needs firefox and geckodriver")
        options = webdriver.FirefoxOptions()
        options.binary_location = binary
        options.add_argument("--headless")
        driver = webdriver.Firefox(options, webdriver.FirefoxService(geckodriver))
    else:
        options = webdriver.ChromeOptions()
        options.binary_location = tool("chromium")
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
        flags += "disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
        for flag in [*flags.split(), f"user-data-dir={tmp_path_factory.mktemp('profile')}"]:
            options.add_argument(f"--{flag}")
        driver = webdriver.Chrome(options, webdriver.ChromeService(tool("chromedriver")))
    with driver:
        yield Page(driver)


@contextlib.contextmanager
def steady_actor(replay, tables):
    """100 steps a second."""
    adder = replay.adder(tables, name="actor")
    try:
        with repeating(lambda: play(adder, [1]), 0.01):
            yield
    finally:
        adder.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)


def test_it_follows_a_live_run_until_it_stalls_and_shows_names_as_text(page):
    config = {
        "environment": NUMBERED,
        "weights": [HOSTILE],
        "tables": {HOSTILE: queue(9, **ONE_STEP)},
    }
    with running_server(config) as server:
        replay = replaysvc.connect(server.address, 60)
        page.open(server)
        replay.weights(HOSTILE).publish({"w": np.zeros(1000)})
        with adding(replay.adder(HOSTILE, name=HOSTILE)):
            batches = replay.batches(HOSTILE, 4, name=HOSTILE)
            with batches, repeating(lambda: next(batches), 0.01):
                page.wait_for("Data is flowing.*by 1 learner")
                page.wait_for("^6$", "#return")
                assert page.rows("learners")[HOSTILE]["Tables"] == HOSTILE
            found = page.wait_for("Actors wait for a learner.*queue is full.*1 learner has closed")
            assert f"{HOSTILE!r}" in found[0]
            assert page.rows("actors")[HOSTILE]["State"] == "waiting"
        assert page.text("#tables h3") == page.text("#weights dt") == HOSTILE
        assert page.text("#weights dd").startswith("version 1, 8")
        assert page.run("return document.images.length") == 1
        has_ink = """return [...document.querySelectorAll('canvas')].map((c) =>
            c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean))"""
        assert page.run(has_ink) == [True] * 5
        loaded = page.run("return performance.getEntriesByType('resource').map((x) => x.name)")
        assert {url.split("/")[2] for url in loaded} == {server.admin_address}
        if page.driver.name == "chrome":
            assert not [x for x in page.driver.get_log("browser") if x["level"] == "SEVERE"]
        assert "default-src 'none'" in get(server, "/")[1]["Content-Security-Policy"]
        assert ("up " in page.text("#uptime"), page.is_dimmed) == (True, False)
    page.wait_for("The server does not answer")
    assert (page.text("#uptime"), page.is_dimmed) == (f"{server.admin_address}, no answer", True)


def test_it_can_be_read_when_empty_or_crowded_by_keyboard_and_on_a_phone(page, server):
    server.start({f"t{i}": STEPS for i in range(15)}, keep=False)
    page.open(server)
    eventually(lambda: server.metric("table_blocked_seconds", table="t0", operation="sample") > 3)
    assert page.texts(".badge, .finding.fine, .finding.warning, #return-chart canvas") == []
    assert "No actor has ended an episode" in page.text("#no-returns")
    assert "replay.peek(table)" in page.text("footer")

    assert (len(page.texts(".finding")), page.text("summary")) == (6, "And 9 more")
    page.driver.find_element("tag name", "summary").click()
    page.run("""
        window.ticks = [];
        const {fillText} = CanvasRenderingContext2D.prototype;
        CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
          if (this.canvas.closest("#return-chart") && !text.includes(":")) ticks.push(text);
          fillText.call(this, text, ...place);
        };""")
    replay = replaysvc.connect(server.address, 30)
    with replay.adder("t0", name="actor-10") as ten, replay.adder("t0", name="actor-2") as two:
        play(ten, [1000])
        page.wait_for("^1,000$", "#return")
        play(two, [1008])
        page.wait_for("^1,00[48]$", "#return")
        assert list(page.rows("actors")) == ["actor-2", "actor-10"]
    ticks = set(page.run("return ticks"))
    assert any(re.fullmatch(r"1,00[1-8](\.\d+)?", tick) for tick in ticks), ticks
    assert len(page.texts(".finding")) >= 15  # still open, some refreshes later
    assert page.run(LOWEST_CONTRAST) >= 4.5

    page.driver.set_window_size(500, 800)
    region = page.driver.find_element("css selector", "[aria-label=Actors]")
    assert region.get_dom_attribute("tabindex") == "0"
    assert page.run(
        """const [region] = arguments, left = (x) => x.getBoundingClientRect().left;
        region.scrollLeft = 999;
        return [region.scrollLeft > 50,
                Math.abs(left(region.querySelector("td")) - left(region)) < 2,
                document.documentElement.scrollWidth <= innerWidth];""",
        region,
    ) == [True, True, True]

    page.driver.find_element("css selector", "option[value=whole]").click()
    page.driver.get(page.driver.current_url.replace("/#", "/?again#"))
    # The new page may still be loading.
    assert eventually(lambda: page.run("return document.getElementById('range').value")) == "whole"


@pytest.mark.slow
def test_it_shows_a_full_disk_and_a_recovery(page, server):
    disk = Disk(server)
    server.start({"items": ITEMS, "steps": STEPS, "stock": numbers()})
    page.open(server)
    replay = replaysvc.connect(server.address, 60)
    for table, file in (("steps", "log of steps"), ("items", "journal")):
        disk.set("full")
        with adding(replay.adder(table, max_in_flight_items=1)):
            # An adder of items goes on until it holds many that are not synced.
            headline = "Actors wait for the disk" if table == "steps" else "disk"
            page.wait_for(f"{headline}.*{file} cannot be written: No space left")
            assert page.texts(".finding.fine") == []
            assert "No space left" in page.text("#durability")
            assert server.metric("journal_failing") == 1
            assert f"{file} cannot be written: No space" in cli("status", server.address).stdout
            disk.set("full", False)
            page.wait_for("Data is flowing")
        assert server.metric("journal_failing") == 0
    server.insert("stock", [1, 2, 3])
    time.sleep(2)  # the journal notes the tables' counts each second
    server.crash_engine()
    page.wait_for("1 crash, 0 repairsRecovered.*Maybe lostup to [0-9]+ items", "#durability")
    assert server.metric("unjournaled_items") >= 3


@pytest.mark.slow
def test_a_steady_run_stays_green_and_flat_but_not_while_the_engine_is_frozen(page, server):
    server.start({"steps": STEPS})
    page.open(server)
    replay = replaysvc.connect(server.address, 120)

    def steps_chart():
        return json.loads(server.get("/recent.json")[1])["history"]["steps"]

    with steady_actor(replay, "steps"), replay.buffer("steps", name="learner") as buffer:
        buffer.sample(32)
        with repeating(lambda: buffer.sample(32), 0.5):
            time.sleep(10)
            for text in page.watch(18):
                assert re.fullmatch(
                    r"Data is flowing.* 6[2-6] samples a second, by 1 learner.", text
                )
            row = page.rows("learners")["learner"]
            assert (row["State"], row["Tables"], row["Waiting"]) == ("sampling", "steps", "0%")
            assert int(row["Steps behind"]) < 100
            assert steps_chart()[-15:] == pytest.approx([100] * 15, abs=5)

            os.kill(server.engine_pid, signal.SIGSTOP)
            page.wait_for("The server is not serving")
            assert (page.is_dimmed, page.text("#uptime").endswith("not serving")) == (True, True)
            os.kill(server.engine_pid, signal.SIGCONT)
            page.wait_for("Data is flowing")
            assert not page.is_dimmed

            server.stop()
            time.sleep(10)
            server.start(None, "--admin-port", server.admin_port)
            eventually(lambda: len(steps_chart()) > 15)
            assert 95 < max(steps_chart()) < 120
            page.wait_for("Data is flowing.*by 1 learner")


@pytest.mark.slow
@pytest.mark.parametrize("table", [STEPS, ITEMS], ids=["steps", "items"])
def test_a_slow_learner_sets_the_pace_then_stops_and_then_neither_side_runs(page, server, table):
    server.start({"limited": table | RATIO, "free": table})
    page.open(server)
    replay = replaysvc.connect(server.address, 120)
    actor = "adder = replay.adder(['limited', 'free'])\nwhile True: play(adder, [1] * 9)"
    with replay.batches("limited", 8) as batches:
        with killed_at_the_end(server.address, actor):
            next(batches)
            with repeating(lambda: next(batches), 0.05):
                page.wait_for("The learner sets the pace", ".finding")
                for text in page.watch(5, ".finding strong"):
                    assert (
                        text == "Data is flowing\nNothing samples 'free'\nThe learner sets the pace"
                    )
            page.wait_for("Actors wait for the learner.*1 learner is alive but takes no batches")
        page.wait_for("1 actor went silent", ".finding")
        assert page.texts(".finding strong") == [
            "Neither side of 'free' runs",
            "Neither side of 'limited' runs",
            "1 actor went silent",
        ]
    server.stop()
    server.start(None, "--admin-port", server.admin_port)
    page.wait_for("Neither side.*No actor reports.*No learner reports")
    assert not any(page.watch(4, ".finding.fine"))


@pytest.mark.slow
def test_the_dead_are_named_and_a_queue_that_nobody_read_blames_no_learner(page, server):
    server.start({"queue": queue(1000, **ONE_STEP, environment=NUMBERED), "a": STEPS, "b": ITEMS})
    page.open(server)
    replay = replaysvc.connect(server.address, 120)
    code = "adder = replay.adder('queue', name='gone'); play(adder, [1] * 200); adder.flush()\n"
    code += "buffer = replay.buffer('a', name='gone too')\n"
    code += "while True: buffer.sample(1); time.sleep(0.1)"
    batches = replay.batches({"a": 1, "b": 1}, 8)
    with steady_actor(replay, ["a", "b"]), batches, repeating(lambda: next(batches), 0.1):
        with killed_at_the_end(server.address, code):
            eventually(lambda: "gone too" in replay.learners() and "gone" in replay.actors())
        page.wait_for("(?s)1 actor went silent.*1 learner went silent.*gone too", ".finding")
        assert page.texts(".finding strong") == [
            "Neither side of 'queue' runs",
            "1 actor went silent",
            "Data is flowing",
            "1 learner went silent",
        ]
        assert page.rows("learners")["gone too"]["State"] == "silent"
        assert server.metric("learner_silent", learner="gone too") == 1
