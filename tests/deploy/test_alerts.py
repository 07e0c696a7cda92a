"""Checks with `promtool test rules` that each alert fires on its own fault, and that none fires otherwise."""

from pathlib import Path

import yaml

from tests.deploy.tools import run
from tests.programs import need

RULES = Path(__file__).parents[2] / "deploy" / "alerts.yaml"
FIRST_TOKEN = "raydec:time_to_first_token_seconds_bucket"
# Series are in promtool's notation, with one sample per minute: "0+5x30" starts at 0 and adds 5, thirty times.
HEALTHY = {
    'up{job="raydec"}': "1x30",
    'raydec:replicas{state="ready"}': "1x30",
    "raydec:num_requests_waiting": "3x30",
    'raydec:request_failure_total{reason="replica_lost"}': "2x30",
    'raydec:request_failure_total{reason="queue_full"}': "9x30",
    'raydec:request_failure_total{reason="cancelled"}': "0+5x30",
    f'{FIRST_TOKEN}{{le="1"}}': "0+60x30",
    f'{FIRST_TOKEN}{{le="40"}}': "0+60x30",
    f'{FIRST_TOKEN}{{le="+Inf"}}': "0+60x30",
    "raydec:failovers_total": "0x20 8x10",
    "raydec:drafter_up": "1x28 0 0",
    "raydec:drafter_suspect": "0x25 1x5",
    "raydec:num_preemptions_total": "0+1x30",
}
FAULTS = {
    "RaydecDown": {'up{job="raydec"}': "0x30"},
    "RaydecNoReplica": {'raydec:replicas{state="ready"}': "0x30"},
    "RaydecStreamsFailing": {'raydec:request_failure_total{reason="replica_lost"}': "0x25 1x5"},
    "RaydecRefusing": {'raydec:request_failure_total{reason="queue_full"}': "0+9x30"},
    "RaydecSlowFirstToken": {f'{FIRST_TOKEN}{{le="1"}}': "0+6x30"},
    "RaydecFailovers": {"raydec:failovers_total": "0+1x30"},
    "RaydecDrafterDown": {"raydec:drafter_up": "0x30"},
    "RaydecDrafterSuspect": {"raydec:drafter_suspect": "1x30"},
    "RaydecPreempting": {"raydec:num_preemptions_total": "0+60x30"},
}


def promtool_case(alert, changes=None):
    """Returns a test in which only `alert` should fire. With None, no alert should."""
    samples = HEALTHY | (changes or FAULTS.get(alert, {}))
    series = [{"series": name, "values": values} for name, values in samples.items() if values]
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m", "exp_samples": firing}
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}


def test_each_alert_fires_only_on_its_fault(tmp_path):
    assert [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]] == list(FAULTS)
    old_head_is_stopping = promtool_case(None, {'up{job="raydec",pod="old"}': "0x30"})
    head_is_missing = promtool_case("RaydecDown", {'up{job="raydec"}': None})
    cases = [*map(promtool_case, [None, *FAULTS]), old_head_is_stopping, head_is_missing]
    (tmp_path / "cases.yaml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": cases}))
    need("promtool")
    run("promtool", "test", "rules", tmp_path / "cases.yaml")
