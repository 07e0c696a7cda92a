"""The Responses and Messages APIs on a real server: through its input processes, with Ray's store, keys and traces."""

import json

import openai
import pytest

from loadtests.server import wait_for
from tests.clients import client_of, named_events, new_trace, post

LONG_TEXT = "word " * 1000  # too much to process on the router's event loop


def test_a_stored_response_is_continued_by_its_own_caller_only(server, client, keys_file):
    options = {"model": server.model, "max_output_tokens": 4, "extra_body": {"ignore_eos": True}}
    first = client.responses.create(input=LONG_TEXT, **options)
    second = client.responses.create(input="and?", previous_response_id=first.id, **options)
    assert second.usage.input_tokens > first.usage.input_tokens
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32

    keys_file.write_text("keys: {stranger: stranger-key}")
    wait_for(lambda: post(server, "/tokenize", {}, {"Authorization": "Bearer stranger-key"})[0] == 400, "the new key")
    with pytest.raises(openai.BadRequestError, match="not found"):
        client_of(server, api_key="stranger-key").responses.create(input="a", previous_response_id=first.id, **options)


def test_a_message_is_traced_and_a_refusal_is_logged(server, collector):
    trace_id, headers = new_trace()
    headers |= {"Authorization": "", "x-api-key": server.api_key}
    body = {"messages": [{"role": "user", "content": LONG_TEXT}], "max_tokens": 2, "stream": True}
    assert named_events(post(server, "/v1/messages", body, headers)[2])[-1] == {"type": "message_stop"}
    wait_for(lambda: any(span.name == f"chat {server.model}" for span in collector.trace(trace_id)), "the server span")

    before = server.metric("request_failure_total", reason="context_length_exceeded")
    text = post(server, "/v1/messages", body | {"system": LONG_TEXT * 10}, {"x-request-id": "too-long"})[2]
    assert json.loads(text)["error"]["code"] == "context_length_exceeded"
    assert server.metric("request_failure_total", reason="context_length_exceeded") == before + 1
    wait_for(lambda: '"event": "request_refused", "x_request_id": "too-long"' in server.log(), "the log line")
