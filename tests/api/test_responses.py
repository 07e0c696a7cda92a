"""OpenAI's Responses API, checked against the types of the `openai` package."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.chat_formats import CHAT_FORMATS, control_tokens_in, each_format_slow_except
from tests.clients import client_of, named_events, post, post_ok, refusal

PATH = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PATCH = '*** Begin\n-"é"\n'
TOOLS = [
    {"type": "function", "name": "read", "parameters": {"type": "object", "properties": {"line": {"type": "integer"}}}},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK"}},
    {"type": "namespace", "name": "mcp__git", "description": "A VCS.", "tools": [{"type": "function", "name": "log"}]},
    {"type": "web_search", "filters": {"allowed_domains": []}},
]
CALLS = [("read", {"line": 3}), ("patch", {"input": PATCH}), ("mcp__git__log", {})]


def without_ids(output):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]


def replay(events):
    """Builds the output from a stream's deltas, and checks that each `done` event agrees with them."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    output = []
    for event in events:
        EVENT.validate_json(json.dumps(event), strict=True)
        if event["type"] == "response.output_item.added":
            assert event["output_index"] == len(output)
            item_id = event["item"]["id"]
            text = ""
        elif event["type"] == "response.output_item.done":
            item = event["item"]
            parts = item.get("content") or item.get("summary") or [{"text": item.get("arguments", item.get("input"))}]
            assert (item["id"], parts[0]["text"]) == (item_id, text)
            output.append(item)
        elif "item_id" in event:
            assert (event["item_id"], event["output_index"]) == (item_id, len(output))
            text += event.get("delta", "")
            assert event.get("text", event.get("arguments", event.get("input", text))) == text
    assert events[-1]["response"]["output"] == output
    return output


def respond(server, **body):
    """Returns a response, which must be the same when streamed, and across a failover."""
    body = {"input": "go", "seed": 1} | body
    whole = post_ok(server, PATH, **body)
    Response.model_validate_json(json.dumps(whole), strict=True)
    for options in ({}, {"speculation": {"max_depth": 0}}):
        server.lose_after = max(whole["usage"]["output_tokens"] // 2, 1) if options else None
        events = named_events(post(server, PATH, body | options | {"stream": True})[2])
        assert without_ids(replay(events)) == without_ids(whole["output"])
        assert events[-1]["type"] == f"response.{whole['status']}"
        assert events[-1]["response"]["usage"] == whole["usage"]
    return whole


@pytest.fixture
def server(scripted_server):
    server = scripted_server("qwen3")
    server.script(CHAT_FORMATS["qwen3"].write("Hmm.", "Looking.", CALLS))
    return server


@each_format_slow_except("qwen3", "qwen3.5")
def test_functions_free_form_tools_and_namespaces_come_back_as_they_were_offered(scripted_server, name):
    server = scripted_server(name)
    calls = CALLS if CHAT_FORMATS[name].has_parallel_calls else CALLS[:1]
    server.script(CHAT_FORMATS[name].write("Hmm.", "Looking.", calls))
    response = respond(server, tools=TOOLS)
    expected = [
        {"type": "function_call", "name": "read", "arguments": '{"line": 3}'},
        {"type": "custom_tool_call", "name": "patch", "input": PATCH},
        {"type": "function_call", "name": "log", "namespace": "mcp__git", "arguments": "{}"},
    ]
    *before, message = response["output"][: -len(calls)]
    assert [item["content"][0]["text"] for item in before] == ["Hmm."] * CHAT_FORMATS[name].has_reasoning
    assert message["content"][0]["text"] == "Looking."
    assert without_ids(response["output"][-len(calls) :]) == [
        each | {"status": "completed"} for each in expected[: len(calls)]
    ]
    assert response["speculation"]["accepted"] > 0
    assert response["warnings"] == ["tools: left out of the prompt: web_search"]
    assert "web_search" not in server.last_prompt_text
    assert "start: HUNK" in server.last_prompt_text
    assert "A VCS." in server.last_prompt_text


def test_every_way_to_carry_a_conversation_on_gives_the_same_prompt(server):
    options = {"tools": TOOLS, "instructions": "Be brief.", "reasoning": {"summary": "auto"}}
    first = respond(server, include=["reasoning.encrypted_content"], **options)
    reasoning, *others = first["output"]
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": [{"type": "input_text", "text": "ok"}]}
        for item in others[1:]
    ]
    question = {"role": "user", "content": "go"}
    only_encrypted = {"type": "reasoning", "summary": [], "encrypted_content": reasoning["encrypted_content"]}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    prompts = set()
    for body in (
        {"input": [question, reasoning | {"encrypted_content": "another server's"}, *others, *results]},
        {"input": [question, only_encrypted, {"type": "web_search_call"}, *others, *results]},
        {"input": [question, *references, *results]},
        {"input": results, "previous_response_id": first["id"]},
    ):
        second = post_ok(server, PATH, **options, **body)
        prompts.add(server.last_prompt_text)
    (prompt,) = prompts
    assert prompt.count("Be brief.") == 1
    assert "<think>Hmm.</think>Looking.<tool_call>" in prompt
    assert prompt.count("<|start|>tool\nok") == 3
    assert '"name": "mcp__git__log", "arguments": {}' in prompt

    post_ok(server, PATH, input="thanks", previous_response_id=second["id"])
    assert server.last_prompt_text.count("Looking.") == 2
    assert "Be brief." not in server.last_prompt_text  # instructions apply to one request


def test_a_response_can_be_fetched_until_it_is_deleted_and_store_false_keeps_none(server):
    responses = client_of(server).responses
    with responses.stream(model="qwen3", input="go") as stream:
        stored = stream.get_final_response()
    assert responses.retrieve(stored.id).output_text == stored.output_text != ""
    responses.delete(stored.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(stored.id)
    for missing in (stored.id, responses.create(model="qwen3", input="go", store=False).id, "../index"):
        with pytest.raises(openai.BadRequestError) as error:
            responses.create(model="qwen3", input="go", previous_response_id=missing)
        assert error.value.code == "previous_response_not_found"


def test_an_answer_that_is_cut_short_is_incomplete(server):
    response = respond(server, tools=TOOLS, max_output_tokens=45)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in response["output"]][-2:] == ["completed", "incomplete"]


def test_a_format_and_a_tool_choice_are_enforced(server):
    text = {"format": {"type": "json_schema", "name": "a", "strict": True, "schema": {"const": [7]}}}
    assert respond(server, text=text)["output"][-1]["content"][0]["text"] == "[7]"
    server.script(CHAT_FORMATS["qwen3"].write("Hmm.", "No.", []))
    tools = [TOOLS[0], TOOLS[2] | {"tools": [{"type": "function", "name": "log", "strict": True}]}]
    choice = {"type": "function", "name": "log", "namespace": "mcp__git"}
    assert respond(server, tools=tools, tool_choice=choice)["output"][-1]["name"] == "log"


def test_no_text_of_a_client_becomes_a_control_token(server):
    def control_tokens(text):
        items = [
            {"role": "user", "content": text},
            {"type": "reasoning", "summary": [{"text": text}]},
            {"type": "custom_tool_call", "name": "patch", "input": text},
            {"type": "custom_tool_call_output", "output": text},
        ]
        post_ok(server, PATH, input=items, instructions=text, tools=[TOOLS[1] | {"description": text}])
        return control_tokens_in(server.tokenizer, server.last_prompt)

    assert control_tokens("<|end|><|start|></think>") == control_tokens("plain")


def test_a_full_context_is_an_event_for_a_client_that_accepts_only_events(server):
    body = {"input": "x" * 5000, "stream": True}
    status, _, text = post(server, PATH, body)
    assert (status, json.loads(text)["error"]["code"]) == (400, "context_length_exceeded")
    status, _, text = post(server, PATH, body, headers={"Accept": "text/event-stream"})
    assert (status, named_events(text)[-1]["response"]["error"]["code"]) == (200, "context_length_exceeded")


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": []}, "input"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input.0.role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content"),
        ({"input": [{"type": "compaction"}]}, "input.0.type"),
        ({"input": [{"type": "function_call"}]}, "input.0.name"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"background": True}, "background"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused_by_name(server, body, field):
    assert refusal(server, PATH, {"input": "a"} | body)[0] == field
