"""The traces, metrics, logs and recorded rounds of a real server."""

import json
from importlib.metadata import version

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from loadtests.server import wait_for
from raydec.cli.main import app
from raydec.core.errors import SetupError
from raydec.core.timeline import MAX_WINDOWS
from raydec.planner.simulator.acceptance import read_recording
from raydec.telemetry import tracing
from tests.clients import new_trace

ACCEPTED = "spec_decode_num_accepted_tokens_total"
ACCEPTED_PER_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"


def test_one_trace_crosses_router_replica_and_drafter(server, client, collector):
    trace_id, headers = new_trace()
    accepted_before = server.metric(ACCEPTED)
    response = client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": "a private matter"}],
        max_tokens=600,
        extra_headers=headers,
        extra_body={"ignore_eos": True},
    )

    def spans_named(name):
        return [span for span in collector.trace(trace_id) if span.name == name]

    def total(name, key):
        return sum(span.attributes.get(f"raydec.{key}", 0) for span in spans_named(name))

    counts = response.speculation
    wait_for(lambda: total("verify", "steps") == total("draft", "steps") == counts["steps"], "the engine's spans", 20)
    (root,) = wait_for(lambda: spans_named(f"chat {server.model}"), "the server span")
    spans = collector.trace(trace_id)
    assert root.parent_id == "ab" * 8
    assert {span.parent_id for span in spans if span is not root} == {root.id}
    assert root.attributes["gen_ai.usage.output_tokens"] == 600
    assert root.attributes["gen_ai.response.id"] == response.id
    assert {(span.name.split()[0], span.resource["service.name"]) for span in spans} == {
        ("chat", "raydec-router"),
        ("queue", "raydec-router"),
        ("queue", "raydec-replica"),
        ("prefill", "raydec-replica"),
        ("verify", "raydec-replica"),
        ("draft", "raydec-drafter"),
    }
    assert total("verify", "depth_reason.cap") > counts["steps"] / 2
    assert total("verify", "accepted") == counts["accepted"] == server.metric(ACCEPTED) - accepted_before > 400
    assert len(spans) <= 4 + 2 * MAX_WINDOWS
    assert "private" not in str(spans) + server.log()

    def log_lines():
        return [line for line in server.events("request") if line["request_id"] == response.id]

    (line,) = wait_for(log_lines, "the log line", 20)
    assert (line["trace_id"], line["output_tokens"]) == (trace_id, 600)
    assert (line["replica"], line["finish_reason"]) == (server.replicas()[0]["id"], "length")
    assert line["cached_tokens"] == response.usage.prompt_tokens_details.cached_tokens


def test_metrics_show_acceptance_by_position_gate_decisions_and_the_cold_start(server, client):
    client.completions.create(model=server.model, prompt="a", max_tokens=40, extra_body={"ignore_eos": True})
    by_position = [server.metric(ACCEPTED_PER_POSITION, position=str(position)) for position in range(5)]
    assert by_position == sorted(by_position, reverse=True)
    assert sum(by_position) == server.metric(ACCEPTED)
    assert by_position[4] == 0  # the depth is 4
    wait_for(lambda: server.metric("gate_decisions_total", decision="whole"), "the gate's decisions", 20)
    for phase in ("place", "import", "compile", "load", "warm_up"):
        assert server.metric("cold_start_seconds", phase=phase) > 0


def test_the_simulator_replays_the_rounds_that_the_server_records(server, client, rounds_folder):
    client.completions.create(model=server.model, prompt="a secret", max_tokens=123, extra_body={"ignore_eos": True})

    def recorded():
        # The piece after the last newline is empty, or else a line that is still being written.
        lines = [line for file in rounds_folder.iterdir() for line in file.read_text().split("\n")[:-1]]
        return next((record for record in map(json.loads, lines) if record["tokens"] == 123), None)

    rounds = wait_for(recorded, "the request's record")["rounds"]
    assert rounds[0][:4] == [1, "modelled", False, 4]  # the drafter is the target itself
    assert read_recording(rounds_folder).has_model_drafts
    flags = ["--drafter", server.model, "--rounds", str(rounds_folder), "--minutes=0.1", "--policy=4", "--json"]
    simulated = json.loads(CliRunner().invoke(app, ["simulate", server.model, *flags]).stdout)
    assert simulated["policies"][0]["acceptance_length"] > 1


def test_a_trace_continues_from_the_headers_that_otel_propagators_names(server, client, collector, monkeypatch):
    trace_id, _ = new_trace()
    headers = {"x-b3-traceid": trace_id, "x-b3-spanid": "cd" * 8, "x-b3-sampled": "1"}
    client.completions.create(model=server.model, prompt="a", max_tokens=2, extra_headers=headers)
    wait_for(
        lambda: {"prefill", "text_completion"} <= {each.name.split()[0] for each in collector.trace(trace_id)},
        "spans",
        20,
    )
    assert "cd" * 8 in {span.parent_id for span in collector.trace(trace_id)}
    monkeypatch.setenv("OTEL_PROPAGATORS", "b4")
    tracing._callers_propagators.cache_clear()
    with pytest.raises(SetupError, match=r"'b4', which is not installed; these are: .*b3"):
        tracing.export_protocol()


def test_every_series_names_the_model_and_each_gap_between_steps_is_counted(server, client):
    def samples():
        return [each for family in text_string_to_metric_families(server.get("/metrics")) for each in family.samples]

    def total(name):
        return sum(sample.value for sample in samples() if sample.name == name)

    names = [
        f"gen_ai_server_{name}_seconds_count"
        for name in ("request_duration", "time_to_first_token", "time_per_output_token")
    ]
    before = list(map(total, names))
    gaps_before = server.metric("inter_token_latency_seconds_count")
    response = client.completions.create(model=server.model, prompt="a", max_tokens=40, extra_body={"ignore_eos": True})
    assert list(map(total, names)) == [count + 1 for count in before]
    at_least = gaps_before + response.speculation["steps"]
    wait_for(lambda: server.metric("inter_token_latency_seconds_bucket", le="+Inf") >= at_least, "the gaps", 20)
    assert {sample.labels["model_name"] for sample in samples()} == {server.model}


def test_status_shows_the_version_settings_drafters_cache_and_acceptance(server, client):
    client.completions.create(
        model=server.model, prompt="a", max_tokens=40, temperature=0, extra_body={"ignore_eos": True}
    )
    wait_for(lambda: server.replicas()[0]["accepted"], "the replica's report")
    text = server.get("/status")
    status = json.loads(text)
    (replica,) = status["replicas"]
    assert (status["version"], status["settings"]["max_queue"]) == (version("raydec"), 6)
    assert status["drafters"]["default"]["drafter"] == server.model
    assert (
        0 <= replica["kv_cache_usage"] < 1 < replica["acceptance_length"] == 1 + replica["accepted"] / replica["steps"]
    )
    assert server.api_key not in text and "api_key" not in status["settings"]
