"""The tool and reasoning parser, however tokens are grouped into steps, and the rendering of earlier tool calls."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raydec import SamplingParams
from raydec.core.request import RequestUpdate, SpeculationStats
from raydec.text.parsers.chat_format import ParserOptions, Tool
from raydec.text.parsers.unquoted_arguments import argument_to_json, argument_types
from raydec.text.stream import Delta, TextStream
from raydec.text.tokenizer import Tokenizer
from tests.chat_formats import (
    CHAT_FORMATS,
    control_tokens_in,
    each_chat_format,
    each_format_slow_except,
    make_tokenizer,
)
from tests.checkpoints import EOS

TOOLS = {"f": Tool("f", {"properties": {"s": {"type": "string"}, "v": {"type": ["object", "array", "integer"]}}})}
texts = st.text(' \n\t"\\<>/{}[],ab🎉', max_size=12)
values = st.integers() | st.lists(texts, max_size=2) | st.dictionaries(texts, texts, max_size=2)
calls = st.lists(st.tuples(st.just("f"), st.fixed_dictionaries({}, optional={"s": texts, "v": values})), max_size=3)
step_sizes = st.lists(st.integers(1, 9), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return functools.cache(lambda name: make_tokenizer(tmp_path_factory.mktemp("tokenizer"), name))


def parse(tokenizer, tokens, sizes, stops=(), ending="stop"):
    """Streams `tokens` through the parser, in steps whose lengths cycle through `sizes`. Returns the merged delta."""
    prompt = tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "go"}]), skip_special_tokens=False)
    options = ParserOptions(tokenizer.chat_format.initial_state(prompt), TOOLS)
    stream = TextStream(tokenizer, SamplingParams(stop=stops), [], options)
    remaining = [*tokens, EOS] if ending == "stop" else tokens
    whole = Delta()
    while not stream.finish_reason:
        size = sizes[len(whole.steps) % len(sizes)]
        step = remaining[:size]
        remaining = remaining[size:]
        whole.extend(stream.push(RequestUpdate("a", step, [], SpeculationStats(), 0, None if remaining else ending)))
    return whole


@each_chat_format
@settings(max_examples=40)
@given(reasoning=texts, text=texts, tool_calls=calls, sizes=step_sizes)
def test_what_a_model_writes_is_parsed_back(tokenizers, name, reasoning, text, tool_calls, sizes):
    chat_format = CHAT_FORMATS[name]
    reasoning = reasoning.strip()
    text = text.strip()
    parsed = parse(tokenizers(name), tokenizers(name).encode(chat_format.write(reasoning, text, tool_calls)), sizes)
    assert (parsed.reasoning, parsed.text) == (reasoning if chat_format.has_reasoning else "", text)
    assert [(call.name, json.loads(call.arguments)) for call in parsed.tool_calls] == tool_calls
    assert parsed.finish_reason == ("tool_calls" if tool_calls else "stop")


@each_format_slow_except("kimi")
@settings(max_examples=80)
@given(data=st.data(), sizes=step_sizes, ending=st.sampled_from(["stop", "length"]))
def test_malformed_output_and_stop_strings_parse_alike_for_any_step_sizes(tokenizers, name, data, sizes, ending):
    tokenizer = tokenizers(name)
    written = CHAT_FORMATS[name].write("so 🎉", "Well.", [("f", {"s": " é\n", "v": [1]}), ("f", {})])
    tokens = tokenizer.encode(written)
    for _ in range(data.draw(st.integers(0, 3))):  # move, repeat or drop a run of tokens
        start, source = (data.draw(st.integers(0, len(tokens))) for _ in range(2))
        tokens[start : start + data.draw(st.integers(0, 8))] = tokens[source : source + data.draw(st.integers(0, 8))]
    stops = data.draw(st.lists(st.integers(0, len(written) - 5).map(lambda i: written[i : i + 5]), max_size=2))
    whole = parse(tokenizer, tokens, [len(tokens) + 1], stops, ending)
    assert parse(tokenizer, tokens, sizes, stops, ending) == whole
    # This raises if a marker, which is a lone surrogate, has leaked into the output.
    json.dumps([whole.text, whole.reasoning, *map(vars, whole.tool_calls)], ensure_ascii=False).encode()


@pytest.mark.parametrize("ending", ["]", "}]", "]]", "}", "} ]}", ",]"])
@pytest.mark.parametrize("between", [", ", "}, "])
def test_an_extra_bracket_is_not_content_and_loses_no_call(tokenizers, between, ending):
    call = '{"arguments": {"v": 1}, "name": "f"}'
    parsed = parse(
        tokenizers("granite"), tokenizers("granite").encode(f"<tool_call>[{call}{between}{call}{ending}"), [1]
    )
    assert (parsed.text, [call.arguments for call in parsed.tool_calls]) == ("", ['{"v": 1}'] * 2)


def test_a_comma_after_the_list_of_calls_is_content(tokenizers):
    tokenizer = tokenizers("granite")
    parsed = parse(tokenizer, tokenizer.encode('<tool_call>[{"name": "f"}], and then more'), [1])
    assert (parsed.text, len(parsed.tool_calls)) == (", and then more", 1)


@each_chat_format
def test_a_stop_string_may_be_a_tag(tokenizers, name):
    tokenizer = tokenizers(name)
    tag = "<|end|>" if name == "gpt-oss" else tokenizer.chat_format.tool_call_openers[0]
    parsed = parse(tokenizer, tokenizer.encode(CHAT_FORMATS[name].write("so", "Well.", [("f", {})])), [99], [tag])
    content = "" if name == "gpt-oss" else "Well."  # its tag first occurs at the end of the reasoning
    assert (parsed.text.strip(), parsed.tool_calls, parsed.finish_reason) == (content, [], "stop")


def rendered(tmp_path, name, template, messages, **variables):
    """Applies `template` with a format's tokenizer. Returns the prompt's text, and the control tokens in it."""
    make_tokenizer(tmp_path, name)
    tokenizer = Tokenizer(tmp_path, None, template)
    tokens = tokenizer.encode_chat(messages, variables)
    return tokenizer.decode(tokens, skip_special_tokens=False), control_tokens_in(tokenizer, tokens)


@pytest.mark.parametrize("later", ["", "{{ raise_exception('only first') }}"])
def test_no_system_message_is_lost_to_a_template_that_shows_only_the_first(tmp_path, later):
    template = "{% for m in messages %}{% if m.role != 'system' or loop.first %}[{{ m.content }}]{% else %}"
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "system")]
    assert rendered(tmp_path, "qwen3", template + later + "{% endif %}{% endfor %}", messages)[0] == "[s\n\ns][u]"


def test_a_key_between_the_templates_own_brackets_does_not_become_a_control_token(tmp_path):
    template = "{% for key in tools[0] %}<{{ key }}>{% endfor %}"
    tools = [dict.fromkeys(["|end|", "a><|start|", "/think"])]
    parsed = rendered(tmp_path, "qwen3", template, [{"role": "user", "content": ""}], tools=tools)
    assert parsed == ("<|end|><a><|start|></think>", [])


def test_gpt_oss_history_pairs_calls_that_share_an_id_and_has_defaults_as_text(tmp_path):
    template = (
        "{# <|channel|> #}{{ '=' + tools[0].default }}"
        "{% for m in messages %} {{ m.tool_calls[0].n if m.tool_calls else m.content }}{% endfor %}"
    )
    calls = {"role": "assistant", "content": "", "tool_calls": [{"id": "x", "n": 1}, {"id": "x", "n": 2}]}
    results = [{"role": "tool", "tool_call_id": "x", "content": text} for text in "ab"]
    tools = [{"enum": [7, 8], "default": 7}]
    assert rendered(tmp_path, "gpt-oss", template, [calls, *results], tools=tools)[0] == "=7 1 a 2 b"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "[1]", "[1]"),
        ({"$ref": "#/$defs/count"}, " 7 ", 7),
        ({"$ref": "#/$defs/circle"}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_an_unquoted_argument_takes_its_type_from_the_schema(schema, written, value):
    definitions = {"count": {"type": "integer"}, "circle": {"$ref": "#/$defs/circle"}}
    types = argument_types("a", {"properties": {"a": schema}, "$defs": definitions})
    assert json.loads(argument_to_json(written, types)) == value
