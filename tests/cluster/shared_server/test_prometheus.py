"""A real Prometheus scrapes the server, and runs the dashboard's queries."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from loadtests.server import free_port, wait_for

DEPLOY = Path(__file__).parents[3] / "deploy"
pytestmark = pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")


def test_every_panel_has_data_and_every_alert_a_metric(server, client, tmp_path):
    job = {
        "job_name": "raydec",
        "scrape_interval": "1s",
        "authorization": {"credentials": server.api_key},
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    (tmp_path / "config.yaml").write_text(
        yaml.dump({"scrape_configs": [job], "rule_files": [str(DEPLOY / "alerts.yaml")]})
    )
    address = f"127.0.0.1:{free_port()}"
    flags = {"config.file": tmp_path / "config.yaml", "storage.tsdb.path": tmp_path, "web.listen-address": address}

    def has_data(expression):
        query = urllib.parse.urlencode({"query": expression.replace("$__rate_interval", "1m")})
        with suppress(OSError), urllib.request.urlopen(f"http://{address}/api/v1/query?{query}") as response:
            return any(series["value"][1] != "NaN" for series in json.load(response)["data"]["result"])

    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    empty = {target["expr"] for panel in panels for target in panel["targets"]}
    empty |= set(re.findall(r"raydec:\w+", (DEPLOY / "alerts.yaml").read_text()))

    def all_filled():
        client.completions.create(model=server.model, prompt="a" * 60, extra_body={"ignore_eos": True})
        empty.difference_update(list(filter(has_data, empty)))
        return not empty

    with subprocess.Popen(["prometheus", *(f"--{name}={value}" for name, value in flags.items())]) as prometheus:
        try:
            with suppress(TimeoutError):
                wait_for(all_filled, "data", 60)
        finally:
            prometheus.terminate()
    assert empty == set()
