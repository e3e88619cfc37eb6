"""The shipped Prometheus configuration and alert rules."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import replaysvc
from tests.deployment.tools import DOCKER, ROOT, free_port, listening, run, tool
from tests.harness import eventually

RULES = DOCKER / "prometheus/alerts.yaml"
NAMED_METRICS = set(re.findall(r"replaysvc_\w+", RULES.read_text()))


def test_the_alerts_fire_when_they_should():
    run(tool("promtool"), "check", "config", DOCKER / "prometheus/prometheus.yml")
    run(tool("promtool"), "test", "rules", Path(__file__).with_name("alerts_test.yaml"))


def test_prometheus_scrapes_every_metric_that_an_alert_names(tmp_path):
    prometheus, promtool = tool("prometheus"), tool("promtool")
    folder = shutil.copytree(DOCKER / "prometheus", tmp_path / "prometheus")
    config = folder / "prometheus.yml"
    # The first scrape comes at any point of the interval.
    config.write_text(config.read_text().replace("scrape_interval: 15s", "scrape_interval: 200ms"))
    address = f"127.0.0.1:{free_port()}"

    def scraped():
        command = [promtool, "query", "instant", "-o", "json", f"http://{address}", '{job!=""}']
        answer = subprocess.run(command, capture_output=True).stdout  # empty while it starts
        return {row["metric"]["__name__"]: row["value"][1] for row in json.loads(answer or "[]")}

    with replaysvc.serve(ROOT / "examples/replay.yaml", data_dir=tmp_path / "data") as server:
        (folder / "targets.yaml").write_text(json.dumps([{"targets": [server.admin_address]}]))
        command = [prometheus, f"--config.file={config}", f"--web.listen-address={address}"]
        with listening([*command, f"--storage.tsdb.path={folder}/db"], folder / "log"):
            eventually(lambda: scraped().get("up") == "1", seconds=60)
            values = scraped()
    assert values["replaysvc_ready"] == "1"
    assert NAMED_METRICS
    assert not NAMED_METRICS - values.keys()
