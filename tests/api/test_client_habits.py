"""What ordinary clients send, and what they need to hear back."""

import asyncio
import json
import re
import threading
import urllib.request

import pytest

from raydec.inputs.reasoning import ReasoningEfforts
from raydec.text.tokenizer import Tokenizer
from tests.chat_formats import CHAT_FORMATS, each_format_slow_except, make_tokenizer
from tests.clients import named_events, post, post_ok, refusal
from tests.local_server import LocalServer

CHAT_PATH = "/v1/chat/completions"
CHAT = [{"role": "user", "content": "go"}]
TOOLS = [{"function": {"name": "f"}}]


def message_of(server, **body):
    return post_ok(server, CHAT_PATH, **{"messages": CHAT} | body)["choices"][0]["message"]


@pytest.fixture
def server(scripted_server):
    scripted_server("granite").script("An answer.")
    return scripted_server("granite")


@pytest.mark.parametrize("length", [4096, 40_000, 4_000_000])
@pytest.mark.parametrize("path", [CHAT_PATH, "/v1/completions", "/v1/responses", "/v1/messages"])
def test_a_prompt_that_is_too_long_gets_the_code_and_both_lengths(server, path, length):
    text = "x" * length
    key = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(path)
    status, _, answer = post(server, path, {key: text} if key else {"messages": [{"role": "user", "content": text}]})
    error = json.loads(answer)["error"]
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert 4096 <= int(re.search(r"prompt is too long\D*(\d+) tokens > 4095", error["message"])[1]) <= length + 20
    assert "maximum context length is 4096 tokens" in error["message"]


@pytest.mark.parametrize(
    ("path", "first", "later"),
    [
        (CHAT_PATH, b": keep-alive", b": keep-alive"),
        ("/v1/responses", b"event: response.created", b"event: response.in_progress"),
        ("/v1/messages", b"event: message_start", b"event: ping"),
    ],
)
def test_a_stream_that_waits_is_kept_alive_and_then_answered(server, monkeypatch, path, first, later):
    monkeypatch.setattr("raydec.api.streaming.EARLY_ERROR_SECONDS", 0.01)
    monkeypatch.setattr("raydec.api.streaming.KEEP_ALIVE_SECONDS", 0.01)
    may_step = threading.Event()
    step = server.engine.step
    monkeypatch.setattr(server.engine, "step", lambda: step() if may_step.is_set() else [])
    body = json.dumps({"messages": CHAT, "input": "go", "stream": True}).encode()
    try:
        with urllib.request.urlopen(server.url + path, body, timeout=60) as response:
            lines = filter(lambda line: line and not line.startswith((b"id:", b"data:")), map(bytes.strip, response))
            assert [next(lines) for _ in range(4)] == [first, later, later, later]
            may_step.set()
            assert b"answer." in response.read()
    finally:
        may_step.set()


@pytest.mark.parametrize(("path", "last"), [("/v1/responses", "response.failed"), ("/v1/messages", "error")])
def test_an_error_after_the_status_is_the_formats_own_event(server, monkeypatch, path, last):
    monkeypatch.setattr("raydec.api.streaming.EARLY_ERROR_SECONDS", 0)
    monkeypatch.setattr(server.engine, "step", list)
    status, _, text = post(server, path, {"messages": CHAT, "input": "go", "stream": True, "deadline_ms": 300})
    assert (status, named_events(text)[-1]["type"]) == (200, last)
    assert "deadline has passed" in text


def test_half_of_an_emoji_is_a_replacement_character_wherever_it_is(server):
    call = {"function": {"name": "f", "arguments": json.dumps({"a": "\udf89!"})}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "user", "content": "🎉 \\ud83c done \ud83c"}]
    message_of(server, messages=messages)
    assert '{"a": "\ufffd!"}' in server.last_prompt_text
    assert "🎉 \\ud83c done \ufffd<|end|>" in server.last_prompt_text


@pytest.mark.parametrize(
    "fields",
    [
        {"store": True, "verbosity": "low", "prompt_cache_retention": "24h", "service_tier": "flex"},
        {"reasoning_effort": "low", "stream_options": {"include_obfuscation": True}, "n": 2, "best_of": 2},
        {"model": "", "stop": "", "tools": [], "tool_choice": "", "response_format": {}, "logit_bias": []},
        {"max_tokens": -1, "seed": -1, "n": 0, "repetition_penalty": 0, "top_k": -1, "stop": ["", None]},
        {"max_tokens": 0, "temperature": None, "functions": [], "audio": None, "grammar": "", "top_p": "null"},
        {"max_tokens": "100", "temperature": "0.5", "stream": "False", "top_k": 40.0, "ignore_eos": 0},
        {"response_format": "text", "logit_bias": [[70, 1], [4, False]], "chat_template_kwargs": '{"a": 1}'},
        {"tools": json.dumps(TOOLS), "tool_choice": {"type": "auto"}, "logprobs": 2},
        {"messages": [{"role": "user", "content": {"type": "input_text", "text": "go"}, "name": "", "tool_calls": []}]},
        {"messages": [{"role": "user", "content": ["go"]}, {"role": "tool", "content": None, "tool_call_id": None}]},
    ],
    ids=lambda fields: ",".join(fields),
)
def test_hints_unset_values_and_other_spellings_are_accepted(server, fields):
    assert message_of(server, **fields)["content"] == "An answer."


def test_another_spelling_keeps_its_meaning_and_nonsense_is_still_refused(server):
    assert post_ok(server, CHAT_PATH, messages=CHAT, max_tokens="3")["usage"]["completion_tokens"] == 3
    message_of(server, messages=[{"role": "tool", "content": {"a": [1]}}])
    assert '{"a": [1]}' in server.last_prompt_text
    for name, value in [("max_tokens", True), ("max_tokens", 2.5), ("temperature", "NaN"), ("stream", "soon")]:
        assert refusal(server, CHAT_PATH, {"messages": CHAT, name: value})[0] == name


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<fim_pad>", "a\n"),
        ("\n<fim_pad>", "a"),
        ("<fim_pad>b", "a\n"),
        ("<fim_", "a\n"),
        ("<fim_pad>z", "a\nbc"),
        ("pad", "a\nbc"),
    ],
)
def test_a_stop_string_may_name_a_special_token(server, stop, text):
    server.script("a\n<fim_pad>bc")
    assert post_ok(server, "/v1/completions", prompt="x", stop=[stop])["choices"][0]["text"] == text


@each_format_slow_except("qwen3", "gpt-oss")
def test_the_last_message_can_be_continued(scripted_server, name):
    server = scripted_server(name)
    server.script("\n and on")
    begun = [*CHAT, {"role": "assistant", "content": "It goes <|end|> "}]
    message = message_of(server, messages=begun, continue_final_message=True)
    assert (message["content"], message.get("reasoning_content")) == ("\n and on", None)
    assert server.last_prompt[-8:] == server.tokenizer.encode_plain("<|end|> ", "")


@pytest.mark.parametrize("begun", [{"content": "<think>\nSo"}, {"reasoning_content": "So"}], ids=str)
def test_reasoning_can_be_continued(scripted_server, begun):
    server = scripted_server("qwen3")
    server.script(" yes.</think>Yes.")
    message = message_of(server, messages=[*CHAT, {"role": "assistant"} | begun], continue_final_message=True)
    assert (message["reasoning_content"], message["content"]) == (" yes.", "Yes.")
    assert server.last_prompt_text.endswith("assistant\n<think>So")


THREE_LEVELS = (
    "{% if enable_thinking and reasoning_effort | default('xhigh') not in ('xhigh', 'medium', 'low') %}"
    "{{ raise_exception('no') }}{% endif %}{{ messages }}"
)


@pytest.mark.parametrize(
    ("template", "variables_by_effort"),
    [
        (THREE_LEVELS, {"xhigh": (True, "xhigh"), "high": (True, "xhigh"), "minimal": (True, "low"), "none": (False,)}),
        (CHAT_FORMATS["gpt-oss"].template, {"max": ("high",), "Medium": ("medium",), "none": ("low",), "auto": ()}),
        (CHAT_FORMATS["kimi"].template, {"low": (True,), "high": (True,), "minimal": (False,), "default": ()}),
        (CHAT_FORMATS["granite"].template, {"high": (), "none": ()}),
    ],
    ids=["its own levels", "any word", "a switch", "no reasoning"],
)
def test_an_effort_becomes_the_templates_nearest(tmp_path, template, variables_by_effort):
    make_tokenizer(tmp_path, "qwen3")
    efforts = ReasoningEfforts(Tokenizer(tmp_path, chat_template=template))
    assert {effort: tuple(efforts.variables(effort).values()) for effort in variables_by_effort} == variables_by_effort


def test_a_refused_request_is_logged_and_counted_once(tiny, monkeypatch):
    with LocalServer.of(tiny(), api_key="key", served_model_name="one, two") as server:
        lines = []
        monkeypatch.setattr("raydec.telemetry.request_telemetry.log", lambda *_, **fields: lines.append(fields))
        post(server, CHAT_PATH, {"messages": CHAT, "top_p": 7}, headers={"x-request-id": "mine"})
        post(server, "/v1/messages", {}, headers={"Authorization": ""})
        assert post_ok(server, CHAT_PATH, model="two", messages=CHAT, max_tokens=1)["model"] == "one"
        monkeypatch.undo()
        metrics = asyncio.run(server.metrics())
    assert lines[:2] == [
        {"x_request_id": "mine", "key": "default", "error": "invalid_value", "param": "top_p"},
        {"x_request_id": None, "key": None, "error": "invalid_api_key", "param": None},
    ]
    for code in ("invalid_value", "invalid_api_key"):
        assert f'request_failure_total{{reason="{code}"}} 1.0' in metrics
