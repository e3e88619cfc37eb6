"""The shipped Prometheus configuration and alert rules."""

import contextlib
import json
import os
import re
import shutil
import time
import urllib.parse
import urllib.request
from pathlib import Path

import dm_env
import pytest
import yaml

import replaysvc
from tests.deployment.tools import DOCKER, ROOT, free_port, listening, run, tool
from tests.harness import PATIENCE, eventually
from tests.test_docs import blocks_of

RULES = DOCKER / "prometheus/alerts.yaml"
NAMED_METRICS = set(re.findall(r"replaysvc_\w+", RULES.read_text()))


def test_the_alerts_fire_when_they_should():
    run(tool("promtool"), "check", "config", DOCKER / "prometheus/prometheus.yml")
    run(tool("promtool"), "test", "rules", Path(__file__).with_name("alerts_test.yaml"))


@contextlib.contextmanager
def scraping(target, folder):
    """A Prometheus with the shipped files. Gives a function from a query to its rows."""
    shutil.copytree(DOCKER / "prometheus", folder)
    config, address = folder / "prometheus.yml", f"127.0.0.1:{free_port()}"
    # The first scrape comes at any point of the interval.
    config.write_text(config.read_text().replace("scrape_interval: 15s", "scrape_interval: 200ms"))
    (folder / "targets.yaml").write_text(json.dumps([{"targets": [target]}]))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(text):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': text})}"
        with contextlib.suppress(OSError), opener.open(url) as answer:  # refused while it starts
            rows = json.load(answer)["data"]["result"]
            return {row["metric"].get("__name__"): float(row["value"][1]) for row in rows}
        return {}

    command = [tool("prometheus"), f"--config.file={config}", f"--web.listen-address={address}"]
    with listening([*command, f"--storage.tsdb.path={folder}/db"], folder / "log"):
        eventually(lambda: query("up") == {"up": 1})
        yield query


def test_prometheus_has_every_metric_of_the_alerts_and_true_rates_through_crashes(server, tmp_path):
    scalar = {"shape": [], "dtype": "float32"}
    table = {"n_step": {"steps": 1, "discount": 1.0}, "max_size": 1000}
    environment = {"observation": scalar, "action": scalar}
    server.file.write_text(yaml.safe_dump({"environment": environment, "tables": {"t": table}}))
    (mean_return,) = (x.code for x in blocks_of(ROOT / "docs/watching.md") if "rate(" in x.code)
    counters = "steps", "episodes", "table_inserts", "table_samples"

    def start(port):
        server.start(None, "--admin-port", port, env=os.environ | {"REPLAYSVC_JOURNAL": "false"})

    def play(episodes, expected):
        for _ in range(episodes):
            adder.add_first(dm_env.restart(0.0))
            adder.add(0, dm_env.termination(-200.0, 0.0))
        adder.flush()
        replay.actors()  # which sends this process's report
        eventually(lambda: [ask(f"replaysvc_{x}_total") for x in counters] == expected)

    def ask(text):
        return sum(query(text).values())

    start(0)
    with scraping(f"localhost:{server.admin_port}", tmp_path / "prometheus") as query:
        values = query('{job!=""}')
        assert values["replaysvc_ready"] == 1
        assert NAMED_METRICS and not NAMED_METRICS - values.keys()
        replay = replaysvc.connect(server.address, PATIENCE)
        adder = replay.adder("t")
        play(10, [10, 10, 10, 0])
        with replay.batches("t", 500, read_ahead=0) as batches:
            next(batches)
        samples = replay.tables()["t"].samples
        replay.checkpoint()
        play(10, [20, 20, 20, samples])
        assert ask(mean_return) == pytest.approx(-200)

        began = time.monotonic()
        server.crash_engine()
        play(5, [25, 25, 25, samples])
        server.kill()
        start(server.admin_port)
        play(3, [3, 3, 3, 0])
        window = f"[{1000 * (time.monotonic() - began):.0f}ms]"
        assert query(f"increase(replaysvc_table_samples_total{window})") == {None: 0}
        assert ask(mean_return) == pytest.approx(-200)
        replay.clear("t")
        play(2, [5, 5, 5, 0])
        adder.close()
