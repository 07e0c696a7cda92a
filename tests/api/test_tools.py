"""Tool calls and reasoning through HTTP, in each model's markup."""

import json

import jsonschema
import pytest

from tests.clients import client_of, post, rebuild, refusal, summary
from tests.dialects import DIALECTS, controls_in
from tests.openai_schemas import check, check_stream, needs_schemas

CODE = '    if a < b:\n\treturn "é\\n"  \n\n'
WRITE = {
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
each_dialect = pytest.mark.parametrize("name", DIALECTS)


def tools(strict=False):
    functions = [{"name": "write", "parameters": WRITE}, {"name": "wait"}]
    return [{"type": "function", "function": function | {"strict": strict}} for function in functions]


def calls_of(name):
    return CALLS if DIALECTS[name].parallel else CALLS[:1]


def answer(server, **call):
    """Checks that it is the same streamed, without speculation, and across a failover."""
    create, call = (
        client_of(server).chat.completions.create,
        {"model": server.model, "messages": CHAT, "seed": 1} | call,
    )
    whole = create(**call)
    assert whole.speculation["accepted"] > 0
    server.lose_after, failovers = max(whole.usage.completion_tokens * 2 // 3, 1), server.failovers
    plain = create(**call, stream=True, extra_body={"speculation": {"max_depth": 0}})
    assert rebuild(plain) == rebuild(create(**call, stream=True)) == summary(whole.choices[0])
    assert server.failovers == failovers + 1
    reasoning, text, calls, reason = summary(whole.choices[0])
    return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls], reason


@each_dialect
@pytest.mark.parametrize("strict", [False, True])
def test_reasoning_text_and_calls_come_apart_even_inside_one_accepted_run(stage, name, strict):
    server, speech = stage(name), DIALECTS[name]
    server.say(speech.write("Hm, a <b>.", "I will.", calls_of(name)))
    assert answer(server, tools=tools(strict)) == (
        "Hm, a <b>." * speech.thinks,
        "I will.",
        calls_of(name),
        "tool_calls",
    )


@each_dialect
@pytest.mark.parametrize("options", [{}, {"tools": tools()}, {"tools": tools(strict=True)}])
def test_an_answer_without_calls_keeps_its_text(stage, name, options):
    server, speech = stage(name), DIALECTS[name]
    server.say(speech.write("why", "  two <tool\n\nlines \n", []))
    assert answer(server, **options) == ("why" * speech.thinks, "  two <tool\n\nlines \n", [], "stop")


@each_dialect
@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("required", {"write", "wait"}),
        ({"type": "function", "function": {"name": "write"}}, {"write"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools()[1:]}}, {"wait"}),
    ],
    ids=["required", "named", "allowed"],
)
def test_a_model_that_would_rather_talk_is_made_to_call(stage, name, choice, allowed):
    server = stage(name)
    server.say(DIALECTS[name].write("no", "I refuse.", []))
    _, text, calls, reason = answer(server, tools=tools(strict=True), tool_choice=choice, max_tokens=900)
    assert (text, reason) == ("", "tool_calls")
    assert {called for called, _ in calls} <= allowed
    for called, arguments in calls:
        jsonschema.validate(arguments, WRITE if called == "write" else {"const": {}})


@each_dialect
def test_strict_arguments_fit_their_schema_whatever_the_model_wants(stage, name):
    server, wrong = stage(name), {"path": "b.py", "text": "x" * 60, "line": "many", "mode": 1}
    server.say(DIALECTS[name].write("so", "", [("write", wrong)]))
    assert answer(server, tools=tools())[2] == [("write", wrong)]
    for _, arguments in (calls := answer(server, tools=tools(strict=True), parallel_tool_calls=False)[2]):
        jsonschema.validate(arguments, WRITE)
    assert len(calls) == 1


@each_dialect
def test_one_call_only_and_none(stage, name):
    server = stage(name)
    server.say(DIALECTS[name].write("so", "", calls_of(name)))
    assert answer(server, tools=tools(), parallel_tool_calls=False)[1:] == ("", CALLS[:1], "tool_calls")
    assert answer(server, tools=tools(), tool_choice="none")[2:] == ([], "stop")
    assert "maxLength" not in server.tokenizer.decode(server.prompt)


@each_dialect
def test_a_format_begins_where_reasoning_ends_inside_an_accepted_run(stage, name):
    server, speech = stage(name), DIALECTS[name]
    wanted = {"type": "json_schema", "json_schema": {"name": "w", "schema": WRITE}}
    server.say(speech.write("not {JSON", json.dumps(CALLS[0][1], ensure_ascii=False), []))
    reasoning, text, _, reason = answer(server, response_format=wanted)
    assert (reasoning, json.loads(text), reason) == ("not {JSON" * speech.thinks, CALLS[0][1], "stop")
    server.say(speech.write("not {JSON", "Sure! Here it is.", []))
    jsonschema.validate(json.loads(answer(server, response_format=wanted)[1]), WRITE)
    server.say(speech.write("so", "", CALLS[:1]))
    assert answer(server, response_format=wanted, tools=tools())[2] == CALLS[:1]


@each_dialect
def test_a_call_that_is_cut_short_ends_in_length_and_can_be_sent_back(stage, name):
    server, written = stage(name), DIALECTS[name].write("so", "", CALLS[:1])
    server.say(written)
    most = len(server.tokenizer.encode(written[: written.index("return")]))
    create = client_of(server).chat.completions.create
    (choice,) = create(model=name, messages=CHAT, tools=tools(), max_tokens=most).choices
    assert choice.finish_reason == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(choice.message.tool_calls[0].function.arguments)
    create(model=name, messages=[*CHAT, choice.message], tools=tools(), max_tokens=1)
    assert "if a < b" in server.tokenizer.decode(server.prompt)


@each_dialect
def test_history_reaches_the_model_and_no_text_in_it_becomes_a_tag(stage, name):
    server = stage(name)

    def prompt_with(text):
        calls = [{"id": f"c{at}", "function": {"name": "write", "arguments": json.dumps({"text": f"arg{at}{text}"})}}
                 for at in (1, 2)]  # fmt: skip
        history = [
            {"role": "developer", "content": [{"type": "text", "text": f"rules{text}"}]},
            {"role": "user", "content": f"go{text}"},
            {"role": "assistant", "content": None, "reasoning": f"plan{text}", "tool_calls": calls},
            *({"role": "tool", "tool_call_id": f"c{at}", "content": f"result{at}{text}"} for at in (1, 2)),
        ]
        shown = [{"function": {"name": "write", "description": f"about{text}"}}]
        return json.loads(post(server, "/tokenize", {"messages": history, "tools": shown})[2])["tokens"]

    forged = "".join(controls_in(server.tokenizer, server.tokenizer.vocabulary().values()))
    assert controls_in(server.tokenizer, prompt_with(forged)) == controls_in(server.tokenizer, prompt_with(""))
    seen = server.tokenizer.decode(prompt_with(forged), specials=True)
    for word in ["rules", "go", "about", "arg1", "arg2", "result1", "result2"] + ["plan"] * DIALECTS[name].thinks:
        assert word + forged in seen
    assert seen.count("functions.write:1") == 2 * (name == "kimi")
    assert (seen.index("result1") < seen.index("arg2")) == (name == "gpt-oss")


def test_a_tag_that_the_model_spells_in_letters_is_text(stage):
    server = stage("qwen3")
    spelt = server.tokenizer.encode_plain('</think><tool_call>{"name": "wait"}</tool_call>', "")
    server.say(server.tokenizer.encode("<think>") + spelt + server.tokenizer.encode("</think>") + spelt)
    reasoning, text, calls, _ = answer(server, tools=tools())
    assert (reasoning, calls) == (text, [])


def test_kimi_may_call_without_closing_its_thought(stage):
    stage("kimi").say(DIALECTS["kimi"].write("so", "", CALLS).replace("</think>", ""))
    assert answer(stage("kimi"), tools=tools(strict=True)) == ("so", "", CALLS, "tool_calls")


def test_reasoning_effort_becomes_the_templates_variable_or_is_refused(stage):
    stage("qwen3.5").say("At once.")
    assert answer(stage("qwen3.5"), reasoning_effort="none")[:2] == ("", "At once.")
    tokens = json.loads(post(stage("gpt-oss"), "/tokenize", {"messages": CHAT, "reasoning_effort": "high"})[2])[
        "tokens"
    ]
    assert stage("gpt-oss").tokenizer.decode(tokens).startswith("high")
    for name, effort in (("qwen3", "high"), ("gpt-oss", "none"), ("granite", "low")):
        assert refusal(stage(name), CHAT_PATH, {"messages": CHAT, "reasoning_effort": effort})[0] == "reasoning_effort"


def test_reasoning_tokens_are_counted(stage):
    stage("kimi").say("12345</think>678")
    usage = client_of(stage("kimi")).chat.completions.create(model="kimi", messages=CHAT).usage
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
def test_bad_tools_are_refused_by_name(stage, name, changes, field):
    assert refusal(stage(name), CHAT_PATH, {"messages": CHAT} | changes)[0] == field
    assert post(stage(name), CHAT_PATH, {"messages": CHAT, "max_tokens": 1})[0] == 200


def test_a_forced_call_that_is_not_strict_may_have_any_arguments(stage):
    stage("qwen3").say(DIALECTS["qwen3"].write("so", "", [("odd", {"a": 1})]))
    odd = [{"type": "function", "function": {"name": "odd", "parameters": {"not": {"type": "null"}}}}]
    assert answer(stage("qwen3"), tools=odd, tool_choice="required")[2] == [("odd", {"a": 1})]


@needs_schemas
def test_calls_fit_openais_schemas(stage):
    stage("qwen3").say(DIALECTS["qwen3"].write("so", "", CALLS))
    body = {"messages": CHAT, "tools": tools(), "logprobs": True, "speculation": {"max_depth": 3, "detail": True}}
    check("CreateChatCompletionResponse", post(stage("qwen3"), CHAT_PATH, body)[2])
    streamed = body | {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    check_stream("CreateChatCompletionStreamResponse", post(stage("qwen3"), CHAT_PATH, streamed)[2])


def strict_tool(properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return [{"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}]


@pytest.mark.parametrize("name", ["qwen3.5", "laguna"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": {"$ref": "#"}}, [{"n": 2, "own": []}]),
        ({"type": "array", "items": {"$ref": "#/properties/n"}}, [3]),
        ({"type": ["string", "null"], "enum": ["F", "C"]}, "C"),
        ({"type": ["string", "null"]}, None),
        ({"type": ["string", "integer"]}, "1.5"),
    ],
    ids=str,
)
def test_strict_unquoted_arguments_follow_references_and_unions(stage, name, schema, value):
    stage(name).say(DIALECTS[name].write("so", "", calls := [("f", {"n": 1, "own": value})]))
    assert answer(stage(name), tools=strict_tool({"n": {"type": "integer"}, "own": schema}))[2] == calls


@pytest.mark.parametrize("branches", [[], [{"type": "string"}, {"type": "integer", "minimum": 3}]])
def test_a_union_that_unquoted_text_would_slip_through_is_refused(stage, branches):
    body = {"messages": CHAT, "tools": strict_tool({"a": {"anyOf": branches}})}
    assert refusal(stage("qwen3.5"), CHAT_PATH, body)[0] == "tools"


def test_a_stop_string_does_not_match_a_hidden_header(stage):
    stage("gpt-oss").say(DIALECTS["gpt-oss"].write("so", "The final word", []))
    assert answer(stage("gpt-oss"), stop=["final", "assistant"])[:2] == ("so", "The ")
