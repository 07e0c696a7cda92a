"""Large bodies, which a router's input processes read, and named keys."""

import json
import signal

import openai
import pytest

from loadtests.server import wait_for
from tests.clients import client_of, post, post_ok, refusal

PADDING = {"ignored": "x" * 5000}  # makes a body too large for the router's event loop


def input_processes(server):
    return [process for process in server.processes() if process.nice() >= server.processes()[0].nice() + 10]


def test_an_input_process_gives_what_the_router_does_and_is_replaced_when_it_dies(server):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 4, "seed": 1, "logprobs": True}
    expected = post_ok(server, "/v1/chat/completions", **chat)["choices"]
    assert post_ok(server, "/v1/chat/completions", **chat, **PADDING)["choices"] == expected
    assert input_processes(server)
    for process in input_processes(server):
        server.signal(process.pid, signal.SIGKILL)
    assert post_ok(server, "/v1/chat/completions", **chat, **PADDING)["choices"] == expected
    assert post_ok(server, "/tokenize", prompt="ab", **PADDING) == post_ok(server, "/tokenize", prompt="ab")
    assert post_ok(server, "/v1/completions", prompt="a", guided_choice=["yes"])["choices"][0]["text"] == "yes"


def test_an_input_process_returns_its_errors(server):
    assert refusal(server, "/v1/completions", {"prompt": "a", "n": -1} | PADDING)[0] == "n"
    status, _, text = post(server, "/v1/completions", {"prompt": "a", "model": "other"} | PADDING)
    assert (status, json.loads(text)["error"]["message"]) == (
        404,
        f"model 'other' is not served here; {server.model} is",
    )
    assert refusal(server, "/v1/completions", b'{"a": [' + b"[]," * (5 << 20) + b"[]]}")[0] == "body"


def test_a_key_is_added_and_revoked_without_a_restart_and_its_usage_is_counted(server, keys_file):
    def complete():
        client = client_of(server, api_key="hunter2")
        return client.completions.create(model=server.model, prompt=[5] * 7, max_tokens=3, extra_body={"min_tokens": 3})

    def rewrite(text, event):
        num_before = len(server.events(event))
        keys_file.write_text(text)
        wait_for(lambda: len(server.events(event)) > num_before, event, 30)

    rewrite("keys:\n  alice: hunter2\n", "api_keys_loaded")
    request_id = complete().id
    rewrite("keys:\n  alice: 'hunter2\n", "api_keys_unreadable")
    complete()
    rewrite("keys:\n", "api_keys_loaded")
    with pytest.raises(openai.AuthenticationError):
        complete()

    assert server.metric("key_requests_total", key="alice", outcome="success") == 2
    assert [server.metric("key_tokens_total", key="alice", token=kind) for kind in ("prompt", "output")] == [14, 6]
    assert [event["key"] for event in server.events("request") if event["request_id"] == request_id] == ["alice"]
    assert "hunter2" not in server.log()
