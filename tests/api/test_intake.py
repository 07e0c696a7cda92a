"""What a request's body may cost: memory, time, and the work done before it is refused."""

import http.client
import json
from contextlib import ExitStack, closing
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtests.server import wait_for
from raydec.api import body
from raydec.api.body_budget import BodyBudget
from raydec.core.errors import RequestError
from tests.clients import post, post_ok, refusal
from tests.local_server import LocalServer

MIB = 1 << 20
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer.of(tiny(), body_memory_mb=16, body_timeout_seconds=3) as running:
        yield running


def start_upload(server, declared_bytes, sent_bytes):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=30)
    connection.putrequest("POST", "/v1/completions")
    connection.putheader("Content-Length", declared_bytes)
    connection.endheaders(b" " * sent_bytes)
    return closing(connection)


def error_of(connection):
    response = connection.getresponse()
    error = json.load(response)["error"]
    return response.status, error["code"], error["message"]


def test_uploads_that_never_finish_lose_their_memory_to_others_and_then_time_out(server, monkeypatch):
    sizes = []
    add = BodyBudget._add
    monkeypatch.setattr(BodyBudget, "_add", lambda budget, body, size: (add(budget, body, size), sizes.append(size)))
    with ExitStack() as uploads:
        large, small, silent = [
            uploads.enter_context(start_upload(server, 15 * MIB, size)) for size in (12 * MIB, 3 * MIB, 0)
        ]
        wait_for(lambda: sum(sizes) == 15 * MIB, "the server to read them", 20)
        post_ok(server, "/v1/completions", prompt="a", max_tokens=1, ignored="x" * (2 * MIB))
        assert error_of(large) == (503, "body_memory_full", mock.ANY)
        for upload in (small, silent):
            assert error_of(upload) == (
                408,
                "body_timeout",
                "the body did not arrive within 3 s (body_timeout_seconds)",
            )
    post_ok(server, "/v1/completions", prompt="a", max_tokens=1, ignored="x" * (15 * MIB))  # so all memory is back


def test_a_body_that_says_it_is_too_large_is_refused_before_it_is_sent(server):
    with start_upload(server, 17 * MIB, 0) as upload:
        assert error_of(upload)[:2] == (413, "body_too_large")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": [{"role": "user", "content": ""}] * 200_000}, "messages", "at most 20000"),
        ({"messages": [{"role": "user", "content": ""}] * 5_000}, "messages", "at least 5000 tokens"),
        ({"ignored": [[]] * 300_000}, "body", "250000 JSON arrays and objects"),
    ],
    ids=["messages", "messages for this context", "arrays"],
)
def test_counts_are_checked_before_the_template_runs(server, monkeypatch, fields, param, words):
    monkeypatch.setattr(server.tokenizer, "_render", mock.Mock(side_effect=AssertionError))
    named, message = refusal(server, CHAT, {"messages": [{"role": "user", "content": "a"}]} | fields)
    assert named == param
    assert words in message


def test_brackets_in_text_are_not_arrays(server):
    assert post(server, "/v1/completions", {"prompt": "a", "max_tokens": 1, "ignored": '["{\\' * 300_000})[0] == 200


def num_containers(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + sum(map(num_containers, children)) if isinstance(value, dict | list) else 0


TEXT = st.text('[{"\\a', max_size=6)


@given(st.lists(st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8)))
def test_containers_are_counted_exactly(value):
    raw = json.dumps(value).encode()
    with mock.patch.object(body, "MAX_JSON_CONTAINERS", num_containers(value)):
        body.check_container_count(raw)
    with mock.patch.object(body, "MAX_JSON_CONTAINERS", num_containers(value) - 1), pytest.raises(RequestError):
        body.check_container_count(raw)
