"""Anthropic's Messages API, through the `anthropic` package and against its types."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent

from tests.chat_formats import CHAT_FORMATS, each_format_slow_except
from tests.clients import named_events, post, post_ok
from tests.local_server import LocalServer

PATH = "/v1/messages"
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
CHAT = [{"role": "user", "content": "go"}]
TOOLS = [
    {"name": "read", "input_schema": {"type": "object", "properties": {"line": {"type": "integer"}}}},
    {"type": "web_search_20250305", "name": "web_search"},
]
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


def client_of(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def summarize(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content], message.stop_reason


def answer(server, **body):
    """Returns a message, which must be the same when streamed without speculation across a failover."""
    body = {"model": server.model, "messages": CHAT, "max_tokens": 500} | body
    whole = Message.model_validate_json(post(server, PATH, body | {"seed": 1})[2], strict=True)
    for event in named_events(post(server, PATH, body | {"stream": True})[2]):
        EVENT.validate_json(json.dumps(event), strict=True)
    server.lose_after = max(whole.usage.output_tokens // 2, 1)
    with client_of(server).messages.stream(**body, extra_body={"seed": 1, "speculation": {"max_depth": 0}}) as stream:
        streamed = stream.get_final_message()
    assert summarize(streamed) == summarize(whole)
    assert (streamed.stop_sequence, streamed.usage) == (whole.stop_sequence, whole.usage)
    return whole


@each_format_slow_except("qwen3")
def test_thinking_text_and_tool_use_are_blocks(scripted_server, name):
    server = scripted_server(name)
    server.script(CHAT_FORMATS[name].write("Hmm.", "Looking.", [("read", {"line": 3})]))
    thinking = [{"type": "thinking", "thinking": "Hmm.", "signature": "raydec"}] * CHAT_FORMATS[name].has_reasoning
    blocks = [{"type": "text", "text": "Looking."}, {"type": "tool_use", "name": "read", "input": {"line": 3}}]
    assert summarize(answer(server, tools=TOOLS, **THINKING)) == (thinking + blocks, "tool_use")
    assert "web_search" not in server.last_prompt_text


def test_a_conversation_gives_the_prompt_that_chat_would_and_count_tokens_counts_it(scripted_server):
    server = scripted_server("qwen3")
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=41;", "Be brief.")]
    turn = [
        {"type": "redacted_thinking", "data": "?"},
        {"type": "thinking", "thinking": "Hmm.", "signature": "s"},
        {"type": "tool_use", "id": "a", "name": "read", "input": {"line": 3}},
    ]
    results = [
        {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [{"type": "text", "text": "gone"}]},
    ]
    messages = [*CHAT, {"role": "assistant", "content": turn}, {"role": "user", "content": results}]
    body = {"model": "qwen3", "system": system, "messages": messages, "tools": TOOLS} | THINKING
    post_ok(server, PATH, **body)
    call = {"id": "a", "function": {"name": "read", "arguments": '{"line": 3}'}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *CHAT,
        {"role": "assistant", "reasoning_content": "Hmm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: gone"},
        {"role": "user", "content": "And?"},
    ]
    tools = [{"function": {"name": "read", "parameters": TOOLS[0]["input_schema"]}}]
    assert server.last_prompt == post_ok(server, "/tokenize", messages=chat, tools=tools)["tokens"]
    assert client_of(server).messages.count_tokens(**body).input_tokens == len(server.last_prompt)


def test_thinking_is_off_unless_it_is_asked_for(scripted_server):
    server = scripted_server("qwen3.5")
    server.script("At once.")
    assert answer(server).content[0].text == "At once."
    assert "<think></think>" in server.last_prompt_text
    always_thinks = scripted_server("gpt-oss")
    always_thinks.script(CHAT_FORMATS["gpt-oss"].write("Hmm.", "Yes.", []))
    assert summarize(answer(always_thinks)) == ([{"type": "text", "text": "Yes."}], "end_turn")


def test_a_prefilled_answer_goes_on(scripted_server):
    server = scripted_server("qwen3.5")
    server.script("\n1]")
    assert answer(server, messages=[*CHAT, {"role": "assistant", "content": "["}]).content[0].text == "\n1]"
    assert server.last_prompt_text.endswith("assistant\n[\n1")  # as the failover resumed it


def test_each_way_to_stop_has_its_reason(scripted_server):
    server = scripted_server("granite")
    server.script("one, two, three")
    stopped = answer(server, stop_sequences=["three", ", t"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", ", t")
    assert answer(server, max_tokens=3).stop_reason == "max_tokens"
    nearly_full = [{"role": "user", "content": "x" * 4070}]
    assert answer(server, messages=nearly_full).stop_reason == "model_context_window_exceeded"
    server.script("")
    assert post_ok(server, PATH, messages=CHAT)["content"] == [{"type": "text", "text": ""}]


@pytest.fixture(scope="module")
def real(tiny):
    with LocalServer.of(tiny(), api_key="key") as running:
        yield running


def test_cached_tokens_are_not_input_tokens(real):
    request = {"model": real.model, "max_tokens": 1, "messages": [{"role": "user", "content": "word " * 30}]}
    first, second = (client_of(real, "key").messages.create(**request).usage for _ in range(2))
    assert (first.cache_read_input_tokens, second.cache_read_input_tokens > 0) == (0, True)
    assert second.input_tokens + second.cache_read_input_tokens == first.input_tokens
    (model,) = client_of(real, "key").models.list()
    assert ModelInfo.model_validate_json(model.to_json(), strict=True).id == real.model


@pytest.mark.parametrize(
    ("key", "changes", "error_type", "words"),
    [
        ("wrong", {}, "authentication_error", "x-api-key"),
        ("key", {"model": "other"}, "not_found_error", "other"),
        ("key", {"system": "x" * 2000}, "invalid_request_error", r"prompt is too long: 20\d\d tokens > 1023 maximum"),
        ("key", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "invalid_request_error", "'image'"),
    ],
)
def test_errors_have_anthropics_shape(real, key, changes, error_type, words):
    with pytest.raises(anthropic.APIStatusError, match=words) as error:
        client_of(real, key).messages.create(**{"model": real.model, "max_tokens": 1, "messages": CHAT} | changes)
    assert ErrorResponse.model_validate(error.value.body).error.type == error_type
