"""Tool calls and reasoning over HTTP, in each chat format."""

import json

import jsonschema
import pytest

from tests.chat_formats import CHAT_FORMATS, control_tokens_in, each_chat_format, each_format_slow_except
from tests.clients import client_of, post, post_ok, refusal, summarize_chat_choice, summarize_chat_stream

CODE = '    if a < b:\n\treturn "é\\n"  \n\n'
WRITE_SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"enum": ["a.py", "12"]},
        "text": {"type": "string", "maxLength": 40},
        "line": {"type": ["integer", "null"], "minimum": 0, "maximum": 99},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["path", "text"],
    "additionalProperties": False,
}
CALLS = [("write", {"path": "12", "text": CODE, "line": 12, "flags": [True]}), ("wait", {})]
CHAT = [{"role": "user", "content": "go"}]
CHAT_PATH = "/v1/chat/completions"


def tools(strict=False):
    functions = [{"name": "write", "parameters": WRITE_SCHEMA}, {"name": "wait"}]
    return [{"type": "function", "function": function | {"strict": strict}} for function in functions]


def calls_of(name):
    """Returns as many of CALLS as this format can make in one answer."""
    return CALLS if CHAT_FORMATS[name].has_parallel_calls else CALLS[:1]


def answer(server, **request):
    """Sends a chat request, and returns its reasoning, content, decoded tool calls and finish reason.

    It also checks that the result is the same when streamed, without speculation, and across a failover.
    """
    create = client_of(server).chat.completions.create
    request = {"model": server.model, "messages": CHAT, "seed": 1} | request
    whole = create(**request)
    assert whole.speculation["accepted"] > 0
    expected = summarize_chat_choice(whole.choices[0])

    failovers = server.failovers
    server.lose_after = max(whole.usage.completion_tokens * 2 // 3, 1)
    without_speculation = create(**request, stream=True, extra_body={"speculation": {"max_depth": 0}})
    assert summarize_chat_stream(without_speculation) == expected
    assert server.failovers == failovers + 1
    assert summarize_chat_stream(create(**request, stream=True)) == expected

    reasoning, text, calls, finish_reason = expected
    return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls], finish_reason


def reasoning_of(name, text):
    """Returns the reasoning that a client should get, when `text` is given to this format's writer."""
    return text if CHAT_FORMATS[name].has_reasoning else ""


@each_chat_format
@pytest.mark.parametrize("strict", [pytest.param(False, marks=pytest.mark.slow), True])
def test_reasoning_content_and_calls_are_separated_even_within_one_step(scripted_server, name, strict):
    server = scripted_server(name)
    chat_format = CHAT_FORMATS[name]
    server.script(chat_format.write("Hm, a <b>.", "I will.", calls_of(name)))
    expected = (reasoning_of(name, "Hm, a <b>."), "I will.", calls_of(name), "tool_calls")
    assert answer(server, tools=tools(strict)) == expected


@each_format_slow_except("granite", "qwen3")
@pytest.mark.parametrize("options", [{}, {"tools": tools()}, {"tools": tools(strict=True)}])
def test_an_answer_without_calls_keeps_its_text(scripted_server, name, options):
    server = scripted_server(name)
    chat_format = CHAT_FORMATS[name]
    server.script(chat_format.write("why", "  two <tool\n\nlines \n", []))
    assert answer(server, **options) == (reasoning_of(name, "why"), "  two <tool\n\nlines \n", [], "stop")


@each_format_slow_except("granite")
@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        pytest.param("required", {"write", "wait"}, marks=pytest.mark.slow),
        ({"type": "function", "function": {"name": "write"}}, {"write"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools()[1:]}}, {"wait"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_tool_choice_forces_a_call_from_a_model_that_prefers_text(scripted_server, name, choice, allowed):
    server = scripted_server(name)
    server.script(CHAT_FORMATS[name].write("no", "I refuse.", []))
    _, text, calls, finish_reason = answer(server, tools=tools(strict=True), tool_choice=choice, max_tokens=900)
    assert (text, finish_reason) == ("", "tool_calls")
    assert {called for called, _ in calls} <= allowed
    for called, arguments in calls:
        jsonschema.validate(arguments, WRITE_SCHEMA if called == "write" else {"const": {}})


@pytest.mark.slow
@each_chat_format
def test_strict_arguments_fit_their_schema_whatever_the_model_prefers(scripted_server, name):
    server = scripted_server(name)
    wrong = {"path": "b.py", "text": "x" * 60, "line": "many", "mode": 1}
    server.script(CHAT_FORMATS[name].write("so", "", [("write", wrong)]))
    assert answer(server, tools=tools())[2] == [("write", wrong)]
    ((_, arguments),) = answer(server, tools=tools(strict=True), parallel_tool_calls=False)[2]
    jsonschema.validate(arguments, WRITE_SCHEMA)


@each_format_slow_except("qwen3")
def test_a_request_can_allow_only_one_call_or_none(scripted_server, name):
    server = scripted_server(name)
    server.script(CHAT_FORMATS[name].write("so", "", calls_of(name)))
    assert answer(server, tools=tools(), parallel_tool_calls=False)[1:] == ("", CALLS[:1], "tool_calls")
    prompt_with_tools = server.last_prompt
    assert answer(server, tools=tools(), tool_choice="none", max_tokens=400)[2] == []
    assert server.last_prompt == prompt_with_tools  # which keeps the cached prefix


@each_format_slow_except("gpt-oss")
def test_an_output_format_applies_from_the_end_of_reasoning_even_within_one_step(scripted_server, name):
    server = scripted_server(name)
    chat_format = CHAT_FORMATS[name]
    response_format = {"type": "json_schema", "json_schema": {"name": "w", "schema": WRITE_SCHEMA}}
    server.script(chat_format.write("not {JSON", json.dumps(CALLS[0][1], ensure_ascii=False), []))
    reasoning, text, _, finish_reason = answer(server, response_format=response_format)
    assert (reasoning, json.loads(text), finish_reason) == (reasoning_of(name, "not {JSON"), CALLS[0][1], "stop")
    server.script(chat_format.write("not {JSON", "Sure! Here it is.", []))
    jsonschema.validate(json.loads(answer(server, response_format=response_format)[1]), WRITE_SCHEMA)
    server.script(chat_format.write("so", "", CALLS[:1]))
    assert answer(server, response_format=response_format, tools=tools())[2] == CALLS[:1]


@each_chat_format
def test_a_call_that_is_cut_short_ends_in_length_and_can_be_sent_back(scripted_server, name):
    server = scripted_server(name)
    written = CHAT_FORMATS[name].write("so", "", CALLS[:1])
    server.script(written)
    max_tokens = len(server.tokenizer.encode(written[: written.index("return")]))
    create = client_of(server).chat.completions.create
    (choice,) = create(model=name, messages=CHAT, tools=tools(), max_tokens=max_tokens).choices
    assert choice.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice.message.tool_calls[0].function.arguments)
    create(model=name, messages=[*CHAT, choice.message], tools=tools(), max_tokens=1)
    assert "if a < b" in server.tokenizer.decode(server.last_prompt)


@each_chat_format
def test_history_reaches_the_model_and_no_text_in_it_becomes_a_control_token(scripted_server, name):
    server = scripted_server(name)

    def prompt_with(text):
        """Tokenises a conversation that has `text` in every place that a client controls."""
        calls = [
            {"id": f"c{number}", "function": {"name": "write", "arguments": json.dumps({"text": f"arg{number}{text}"})}}
            for number in (1, 2)
        ]
        history = [
            {"role": "developer", "content": [{"type": "text", "text": f"rules{text}"}]},
            {"role": "user", "content": f"go{text}"},
            {"role": "assistant", "content": None, "reasoning": f"plan{text}", "tool_calls": calls},
            *({"role": "tool", "tool_call_id": f"c{number}", "content": f"result{number}{text}"} for number in (1, 2)),
        ]
        shown = [{"function": {"name": "write", "description": f"about{text}"}}]
        return post_ok(server, "/tokenize", messages=history, tools=shown)["tokens"]

    forged = "".join(control_tokens_in(server.tokenizer, server.tokenizer.vocabulary().values()))
    expected = control_tokens_in(server.tokenizer, prompt_with(""))
    assert control_tokens_in(server.tokenizer, prompt_with(forged)) == expected
    seen = server.tokenizer.decode(prompt_with(forged), skip_special_tokens=False)
    words = ["rules", "go", "about", "arg1", "arg2", "result1", "result2"]
    if CHAT_FORMATS[name].has_reasoning:
        words.append("plan")
    for word in words:
        assert word + forged in seen
    assert seen.count("functions.write:1") == (2 if name == "kimi" else 0)
    assert (seen.index("result1") < seen.index("arg2")) == (name == "gpt-oss")


def test_a_tag_that_the_model_spells_with_ordinary_tokens_is_text(scripted_server):
    server = scripted_server("qwen3")
    spelled = server.tokenizer.encode_plain('</think><tool_call>{"name": "wait"}</tool_call>', "")
    server.script(server.tokenizer.encode("<think>") + spelled + server.tokenizer.encode("</think>") + spelled)
    reasoning, text, calls, _ = answer(server, tools=tools())
    assert (reasoning, calls) == (text, [])


def test_granite_cannot_open_with_a_spelt_call_when_none_is_allowed(scripted_server):
    server = scripted_server("granite")
    server.script('<tool_call>[{"name": "wait"}]')
    (choice,) = post_ok(server, CHAT_PATH, messages=CHAT, tools=tools(), tool_choice="none", seed=1)["choices"]
    assert "<tool_call>" not in choice["message"]["content"]


def test_kimi_may_call_without_closing_its_reasoning(scripted_server):
    scripted_server("kimi").script(CHAT_FORMATS["kimi"].write("so", "", CALLS).replace("</think>", ""))
    assert answer(scripted_server("kimi"), tools=tools(strict=True)) == ("so", "", CALLS, "tool_calls")


def test_reasoning_effort_becomes_the_templates_variable(scripted_server):
    scripted_server("qwen3.5").script("At once.")
    assert answer(scripted_server("qwen3.5"), reasoning_effort="none")[:2] == ("", "At once.")
    tokens = post_ok(scripted_server("gpt-oss"), "/tokenize", messages=CHAT, reasoning_effort="high")["tokens"]
    assert scripted_server("gpt-oss").tokenizer.decode(tokens).startswith("high")


def test_reasoning_tokens_are_counted(scripted_server):
    scripted_server("kimi").script("12345</think>678")
    usage = client_of(scripted_server("kimi")).chat.completions.create(model="kimi", messages=CHAT).usage
    assert (usage.completion_tokens_details.reasoning_tokens, usage.completion_tokens) == (5, 10)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"tools": tools() * 2}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0.type"),
        ({"tools": [{"function": {"name": "a b\n"}}]}, "tools.0.function.name"),
        ({"tools": [{"function": {"name": "a", "description": "x" * (1 << 20)}}]}, "tools"),
        ({"tools": [{"function": {"name": "a", "strict": True, "parameters": {"not": {"type": "null"}}}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": tools(), "tool_choice": {"function": {"name": "absent"}}}, "tool_choice"),
        ({"tools": tools(), "tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": tools(), "tool_choice": "required", "min_tokens": 3}, "min_tokens"),
        ({"functions": [{"name": "a"}]}, "functions"),
    ],
    ids=lambda value: str(value)[:60],
)
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_bad_tools_are_refused_by_name(scripted_server, name, changes, field):
    assert refusal(scripted_server(name), CHAT_PATH, {"messages": CHAT} | changes)[0] == field
    assert post(scripted_server(name), CHAT_PATH, {"messages": CHAT, "max_tokens": 1})[0] == 200


def test_a_forced_call_that_is_not_strict_may_have_any_arguments(scripted_server):
    scripted_server("qwen3").script(CHAT_FORMATS["qwen3"].write("so", "", [("odd", {"a": 1})]))
    odd = [{"type": "function", "function": {"name": "odd", "parameters": {"not": {"type": "null"}}}}]
    assert answer(scripted_server("qwen3"), tools=odd, tool_choice="required")[2] == [("odd", {"a": 1})]


def strict_tool(properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return [{"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}]


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("laguna", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": {"$ref": "#"}}, [{"n": 2, "value": []}]),
        ({"type": "array", "items": {"$ref": "#/properties/n"}}, [3]),
        ({"type": ["string", "null"], "enum": ["F", "C"]}, "C"),
        ({"type": ["string", "null"]}, None),
        ({"type": ["string", "integer"]}, "1.5"),
    ],
    ids=str,
)
def test_strict_unquoted_arguments_follow_references_and_unions(scripted_server, name, schema, value):
    calls = [("f", {"n": 1, "value": value})]
    scripted_server(name).script(CHAT_FORMATS[name].write("so", "", calls))
    assert answer(scripted_server(name), tools=strict_tool({"n": {"type": "integer"}, "value": schema}))[2] == calls


@pytest.mark.parametrize("name", ["qwen3.5", "laguna"])
def test_a_free_string_cannot_pose_as_a_value_that_its_union_forbids(scripted_server, name):
    server = scripted_server(name)
    schema = {"anyOf": [{"type": "string", "maxLength": 9}, {"type": "integer", "minimum": 3, "maximum": 5}]}
    for wanted in (4, "2 b", 2):
        server.script(CHAT_FORMATS[name].write("so", "", [("f", {"a": wanted})]))
        ((_, arguments),) = answer(server, tools=strict_tool({"a": schema}), parallel_tool_calls=False)[2]
        jsonschema.validate(arguments["a"], schema)
        assert (arguments["a"] == wanted) == (wanted != 2)
    assert refusal(server, CHAT_PATH, {"messages": CHAT, "tools": strict_tool({"a": {"anyOf": []}})})[0] == "tools"


def test_a_stop_string_does_not_match_a_hidden_header(scripted_server):
    scripted_server("gpt-oss").script(CHAT_FORMATS["gpt-oss"].write("so", "The final word", []))
    assert answer(scripted_server("gpt-oss"), stop=["final", "assistant"])[:2] == ("so", "The ")
