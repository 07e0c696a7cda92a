"""Runs the Helm chart's CPU profile through start-up, serving, an in-place update and shutdown.

Each pod is a local Ray node, started with the parameters and environment variables that the chart renders for it.
"""

import json
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from loadtests.collector import Collector
from loadtests.server import wait_for
from raydec.cli.main import app
from tests.clients import FAST_SPAN_EXPORT, client_of, merge_completion_chunks
from tests.deploy.chart import render
from tests.deploy.pods import HEAD_ADDRESS, IS_ISOLATED, Pods, http_request, isolated
from tests.deploy.tools import run
from tests.hub import SMALL_MODEL_GB, small_model

# `isolated` runs this file again in a pytest of its own, which would deselect a slow test.
pytestmark = [] if IS_ISOLATED else pytest.mark.slow

KEY = "a key"


@pytest.fixture(scope="module", autouse=not IS_ISOLATED)
def downloaded_model():
    """Downloads the model with the chart's own fetch command, before the test is cut off from the network."""
    model = small_model()
    done = CliRunner().invoke(app, render(model=model, cache={"size": "1Gi", "fetch": True}).command("fetch")[1:])
    assert f"{model}: {SMALL_MODEL_GB[model]} GB in /" in done.stdout, done.output


def serving_replicas(pods):
    """Returns the replicas of each Serve deployment, or nothing unless the application is running."""
    application = pods.application()
    deployments = application["deployments"] if application["status"] == "RUNNING" else {}
    return {name: each["replicas"] for name, each in deployments.items()}


@isolated
def test_it_serves_updates_in_place_and_drains(tmp_path):
    pods = Pods(tmp_path, {("keys", "RAYDEC_API_KEY"): KEY})
    with Collector() as collector:
        tracing = {"endpoint": collector.environment()["OTEL_EXPORTER_OTLP_ENDPOINT"]}
        values = {"secrets": {"apiKey": "keys"}, "tracing": tracing, "env": FAST_SPAN_EXPORT}
        values |= {"upgrade": {"strategy": "InPlace"}, "model": small_model()}
        release = render(**values)
        by_default = render(model=small_model()).serve_config
        del by_default["applications"][0]["args"]["previous_deployment"]
        assert release.serve_config == by_default
        pods.start(release, "head")
        router = pods.start(release, "router")
        assert pods.submit(release, token=None) == 401
        assert pods.submit(release, pods.token) == 200
        wait_for(lambda: http_request(f"http://{router.address}:8000/health")[0] == 503, "the router")
        assert not router.passes("startupProbe")
        worker = pods.start(release, "worker")  # any sooner, and the model might load before the 503 is seen
        wait_for(lambda: pods.application() and router.passes("startupProbe"), "the model to load")
        assert all(pod.passes(probe) for pod in pods.all for probe in ("livenessProbe", "readinessProbe"))
        before = wait_for(lambda: serving_replicas(pods), "Serve to report the application as running")
        assert [before[name][0]["node_ip"] for name in ("Router", "Replica")] == [router.address, worker.address]
        assert KEY not in json.dumps(pods.application())

        _, *script, url, body = release.command("test")
        url = url.replace("chat-raydec.llm.svc", router.address)
        answer = json.loads(run(sys.executable, *script, url, body, env=pods.environment(release, "test")))
        assert "blue" in answer["choices"][0]["message"]["content"]
        assert http_request(url, json.loads(body))[0] == 401
        assert "raydec:generation_tokens_total" in http_request(f"http://{HEAD_ADDRESS}:8000/metrics", token=KEY)[1]
        assert '"event": "request"' in wait_for(lambda: router.log().partition("replica_ready")[2], "the log")
        roles = {"raydec-router", "raydec-replica"}
        wait_for(lambda: roles <= {span.resource["service.name"] for span in collector.spans}, "the trace", 10)

        client = client_of(SimpleNamespace(url=f"http://{router.address}:8000", api_key=KEY))

        def stream():
            options = {"max_tokens": 100, "seed": 1, "logprobs": 0, "extra_body": {"ignore_eos": True}}
            return client.completions.create(model=release.settings["model"], prompt="A", stream=True, **options)

        reference = merge_completion_chunks(stream())
        ((_, logprobs, reasons),) = reference
        assert (len(logprobs), reasons) == (100, ["length"])

        def replaced_under_load():
            assert merge_completion_chunks(stream()) == reference
            after = serving_replicas(pods)
            return after and all(after[name][0]["replica_id"] != before[name][0]["replica_id"] for name in before)

        assert pods.submit(render(**values, max_depth=4), pods.token) == 200
        wait_for(replaced_under_load, "the update")

        rest = stream()
        first = next(rest)
        for pod in pods.all:  # as when KubeRay deletes the old cluster
            pod.stop()
        assert merge_completion_chunks([first, *rest]) == reference
