"""A real Prometheus scrapes the server, and evaluates the queries of the Grafana dashboard and the alerts."""

import json
import re
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from loadtests.server import free_port, wait_for
from tests.programs import need

DEPLOY = Path(__file__).parents[3] / "deploy"
pytestmark = pytest.mark.slow


def test_every_dashboard_query_and_every_metric_in_an_alert_has_data(server, client, tmp_path):
    need("prometheus")
    job = {
        "job_name": "raydec",
        "scrape_interval": "1s",
        "authorization": {"credentials": server.api_key},
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    config = {"scrape_configs": [job], "rule_files": [str(DEPLOY / "alerts.yaml")]}
    (tmp_path / "config.yaml").write_text(yaml.dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = {"config.file": tmp_path / "config.yaml", "storage.tsdb.path": tmp_path, "web.listen-address": address}

    def has_data(expression):
        query = urllib.parse.urlencode({"query": expression.replace("$__rate_interval", "1m")})
        with suppress(OSError), urllib.request.urlopen(f"http://{address}/api/v1/query?{query}") as response:
            return any(series["value"][1] != "NaN" for series in json.load(response)["data"]["result"])

    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    without_data = {query["expr"] for panel in panels for query in panel["targets"]}
    without_data |= set(re.findall(r"raydec:\w+", (DEPLOY / "alerts.yaml").read_text()))

    def send_traffic_and_query():
        client.completions.create(model=server.model, prompt="a" * 60, extra_body={"ignore_eos": True})
        without_data.difference_update(list(filter(has_data, without_data)))
        return not without_data

    with subprocess.Popen(["prometheus", *(f"--{name}={value}" for name, value in flags.items())]) as prometheus:
        try:
            with suppress(TimeoutError):  # the assertion below names the queries
                wait_for(send_traffic_and_query, "data", 60)
        finally:
            prometheus.terminate()
    assert without_data == set()
