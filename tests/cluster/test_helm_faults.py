"""Runs a pipeline on the chart's pods, each in a network namespace, and loses the head, a stage and the router."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from loadtests.server import wait_for
from tests.checkpoints import save_model
from tests.clients import client_of, merge_completion_chunks
from tests.deploy.chart import render
from tests.deploy.pods import BRIDGE_ADDRESS, IS_ISOLATED, Pods, http_request, isolated
from tests.deploy.tools import tool
from tests.programs import need

# `isolated` runs this file again in a pytest of its own, which would deselect a slow test.
pytestmark = [] if IS_ISOLATED else pytest.mark.slow


@pytest.fixture(scope="module", autouse=not IS_ISOLATED)
def programs():
    """Fetches Valkey before the test is cut off from the network."""
    tool("valkey")
    need("ip")


@isolated
def test_streams_outlive_the_head_and_the_eviction_of_a_second_stage(tmp_path):
    model = str(save_model(tmp_path / "model", "qwen3_moe", max_position_embeddings=32768))
    layout = {"pp": 2, "ranks_per_host": 1, "threads": 1, "max_replicas": 1, "drafter": "none"}
    release = render(model=model, **layout, redis={"address": f"{BRIDGE_ADDRESS}:6379"})
    pods = Pods(tmp_path, bridged=True)
    valkey = tool("valkey"), "--bind", BRIDGE_ADDRESS, "--protected-mode", "no", "--save", ""
    subprocess.Popen(valkey, stdout=subprocess.DEVNULL)  # it ends with the test's process namespace
    head = pods.start(release, "head")
    router = pods.start(release, "router")
    workers = {pod.address: pod for pod in (pods.start(release, "worker"), pods.start(release, "worker"))}
    assert pods.submit(release, pods.token) == 200
    wait_for(lambda: pods.application() and router.passes("startupProbe"), "the model to load", 240)
    url = f"http://{router.address}:8000"
    client = client_of(SimpleNamespace(url=url, api_key=None))

    def replicas():
        return json.loads(http_request(f"{url}/status")[1])["replicas"]

    def stream():
        options = {"max_tokens": 800, "seed": 1, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        return client.completions.create(model=model, prompt="A", stream=True, **options)

    (replica,) = replicas()
    first_stage, second_stage = (workers[rank["node"]] for rank in replica["ranks"])
    assert first_stage is not second_stage
    reference = merge_completion_chunks(stream())

    rest = stream()
    first = next(rest)
    head.stop(signal.SIGKILL)
    head.process.wait()
    assert merge_completion_chunks([first, *rest]) == reference
    assert merge_completion_chunks(stream()) == reference  # with no head at all
    pods.start(release, "head")

    def has_recovered():
        status, text = http_request(f"http://{pods.head_address}:8265/api/serve/applications/", token=pods.token)
        return status == 200 and json.loads(text)["applications"].get("raydec", {}).get("status") == "RUNNING"

    wait_for(has_recovered, "Serve's controller")
    wait_for(lambda: [each["state"] for each in replicas()] == ["ready"], "the replica")
    assert replicas()[0]["ranks"] == replica["ranks"]

    rest = stream()
    first = next(rest)
    second_stage.stop()
    assert merge_completion_chunks([first, *rest]) == reference
    second_stage.process.wait(release.settings["drain_seconds"] / 2)  # it stops early only if the replica has left it
    assert "one of its nodes is stopping" in first_stage.log()
    assert "replica_lost" not in first_stage.log()

    with ThreadPoolExecutor(1) as thread:
        queued = thread.submit(http_request, f"{url}/v1/completions", {"prompt": "A"})
        wait_for(lambda: json.loads(http_request(f"{url}/status")[1])["queued"], "a request with no replica")
        router.stop()
    status, text = queued.result()
    assert (status, json.loads(text)["error"]["code"]) == (503, "shutting_down")
