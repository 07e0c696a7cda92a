"""Queueing, priorities, deadlines and disconnections. The server runs 4 requests at a time, and queues 6 more."""

import http.client
import json
from contextlib import ExitStack, closing

import openai
import pytest

from loadtests.server import wait_for
from tests.clients import post, post_ok

LONG_REQUEST = {"prompt": "a", "max_tokens": 30000, "ignore_eos": True}


def send(server, body):
    """Sends a request without waiting for the response. Leaving the returned context disconnects."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {server.api_key}"})
    return closing(connection)


def wait_for_load(server, running, queued):
    def load():
        status = json.loads(server.get("/status"))
        return status["replicas"][0]["running"], status["queued"]

    wait_for(lambda: load() == (running, queued), f"{running} running and {queued} queued", 20)


def wait_until_idle(server):
    """Waits until no request is left, and neither the KV cache nor the drafter holds anything."""
    wait_for_load(server, 0, 0)
    wait_for(lambda: server.metric("kv_cache_usage_perc") == server.metric("drafter_requests") == 0, "free pages", 20)


@pytest.mark.parametrize(
    ("stream", "prompt_tokens"),
    [
        pytest.param(True, 1, id="streamed, decoding"),
        pytest.param(False, 20000, id="not streamed, prefilling"),
        pytest.param(False, 1, id="not streamed, decoding", marks=pytest.mark.slow),
        pytest.param(True, 20000, id="streamed, prefilling", marks=pytest.mark.slow),
    ],
)
def test_a_disconnection_frees_everything(server, stream, prompt_tokens):
    token = 8 if stream else 7  # so that neither long prompt finds the other in the prefix cache
    completed = server.metric("request_success_total")
    with send(server, LONG_REQUEST | {"stream": stream, "prompt": [token] * prompt_tokens}):
        wait_for(lambda: server.metric("kv_cache_usage_perc") > 0, "pages to be held")
    wait_until_idle(server)
    assert server.metric("request_success_total") == completed


def test_the_queue_honours_deadlines_its_limit_and_priorities(server, client):
    with ExitStack() as clients:
        # These are too urgent for any other to preempt.
        first, *_ = [clients.enter_context(send(server, LONG_REQUEST | {"priority": -1})) for _ in range(4)]
        wait_for_load(server, 4, 0)
        with pytest.raises(openai.APIStatusError, match="504"):
            client.completions.create(model=server.model, prompt="a", extra_body={"deadline_ms": 200})
        for _ in range(5):
            clients.enter_context(send(server, LONG_REQUEST))
        wait_for_load(server, 4, 5)
        urgent = clients.enter_context(send(server, {"prompt": "a", "priority": -1}))
        wait_for_load(server, 4, 6)

        status, headers, text = post(server, "/v1/completions", {"prompt": "a", "stream": True})
        assert (status, json.loads(text)["error"]["code"]) == (429, "queue_full")
        assert int(headers["Retry-After"]) > 0

        first.close()  # makes room for one request, which must be the urgent one although it came last
        assert urgent.getresponse().status == 200
        wait_for_load(server, 4, 4)
    wait_until_idle(server)


@pytest.mark.parametrize("newcomer", [{"priority": -1}, {}], ids=["urgent", "usual"])
def test_a_request_gets_in_beside_one_with_many_choices_whose_tokens_stay_the_same(server, newcomer):
    many = {"prompt": "a", "n": 5, "max_tokens": 500, "ignore_eos": True, "seed": 3}
    expected = post_ok(server, "/v1/completions", **many)["choices"]
    num_preemptions = server.metric("router_preemptions_total")
    with send(server, many | {"stream": True}) as connection:
        response = connection.getresponse()
        post_ok(server, "/v1/completions", prompt="b", max_tokens=2, **newcomer)
        texts = [""] * 5
        for line in response:
            for choice in json.loads(line[5:])["choices"] if line.startswith(b"data: {") else ():
                texts[choice["index"]] += choice["text"]
    assert texts == [choice["text"] for choice in expected]
    assert server.metric("router_preemptions_total") == num_preemptions + 1
    wait_until_idle(server)


def test_a_stream_that_passes_its_deadline_ends_with_an_error_event(server, client):
    extra = {"deadline_ms": 1500, "ignore_eos": True}
    stream = client.completions.create(model=server.model, prompt="a", max_tokens=30000, stream=True, extra_body=extra)
    with pytest.raises(openai.APIError, match="deadline has passed"):
        list(stream)
    wait_until_idle(server)
