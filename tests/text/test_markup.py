"""However tokens are cut into steps, an answer's parts are the same."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raydec import SamplingParams
from raydec.core.request import RequestUpdate, Speculation
from raydec.text.parsers.chat_format import ParserOptions, Tool
from raydec.text.parsers.parameters import as_json, types_of
from raydec.text.stream import Delta, TextStream
from raydec.text.tokenizer import Tokenizer
from tests.dialects import DIALECTS, controls_in, make_tokenizer

TOOLS = {"f": Tool("f", {"properties": {"s": {"type": "string"}, "v": {"type": ["object", "array", "integer"]}}})}
texts = st.text(' \n\t"\\<>/{}[],ab🎉', max_size=12)
values = st.integers() | st.lists(texts, max_size=2) | st.dictionaries(texts, texts, max_size=2)
calls = st.lists(st.tuples(st.just("f"), st.fixed_dictionaries({}, optional={"s": texts, "v": values})), max_size=3)
cuts = st.lists(st.integers(1, 9), min_size=1, max_size=6)
each_dialect = pytest.mark.parametrize("name", DIALECTS)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return functools.cache(lambda name: make_tokenizer(tmp_path_factory.mktemp("tokenizer"), name))


def read(tokenizer, tokens, sizes, stops=(), ending="stop"):
    prompt = tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "go"}]), specials=True)
    stream = TextStream(
        tokenizer, SamplingParams(stop=stops), [], ParserOptions(tokenizer.chat_format.opening(prompt), TOOLS)
    )
    whole, tokens = Delta(), tokens + [0] * (ending == "stop")
    while not stream.finish_reason:
        size = sizes[len(whole.steps) % len(sizes)]
        step, tokens = tokens[:size], tokens[size:]
        whole.extend(stream.push(RequestUpdate("a", step, [], Speculation(), 0, None if tokens else ending)))
    return whole


@each_dialect
@settings(max_examples=40)
@given(thought=texts, text=texts, made=calls, sizes=cuts)
def test_what_a_model_writes_is_read_back(tokenizers, name, thought, text, made, sizes):
    speech, thought, text = DIALECTS[name], thought.strip(), text.strip()
    got = read(tokenizers(name), tokenizers(name).encode(speech.write(thought, text, made)), sizes)
    assert (got.reasoning, got.text) == (thought * speech.thinks, text)
    assert [(call.name, json.loads(call.arguments)) for call in got.calls] == made
    assert got.finish_reason == ("tool_calls" if made else "stop")


@each_dialect
@settings(max_examples=80)
@given(data=st.data(), sizes=cuts, ending=st.sampled_from(["stop", "length"]))
def test_broken_markup_and_stops_do_not_depend_on_the_steps(tokenizers, name, data, sizes, ending):
    tokenizer = tokenizers(name)
    written = DIALECTS[name].write("so 🎉", "Well.", [("f", {"s": " é\n", "v": [1]}), ("f", {})])
    tokens = tokenizer.encode(written)
    for _ in range(data.draw(st.integers(0, 3))):  # move, repeat or drop a stretch
        start, source = (data.draw(st.integers(0, len(tokens))) for _ in range(2))
        tokens[start : start + data.draw(st.integers(0, 8))] = tokens[source : source + data.draw(st.integers(0, 8))]
    stops = data.draw(st.lists(st.integers(0, len(written) - 5).map(lambda at: written[at : at + 5]), max_size=2))
    whole = read(tokenizer, tokens, [len(tokens) + 1], stops, ending)
    assert read(tokenizer, tokens, sizes, stops, ending) == whole
    json.dumps([whole.text, whole.reasoning, *map(vars, whole.calls)], ensure_ascii=False).encode()  # no mark is left


@pytest.mark.parametrize("ending", ["]", "}]", "]]", "}", "} ]}", ",]"])
@pytest.mark.parametrize("between", [", ", "}, "])
def test_a_bracket_too_many_is_no_content_and_loses_no_call(tokenizers, between, ending):
    call = '{"arguments": {"v": 1}, "name": "f"}'
    got = read(tokenizers("granite"), tokenizers("granite").encode(f"<tool_call>[{call}{between}{call}{ending}"), [1])
    assert (got.text, [call.arguments for call in got.calls]) == ("", ['{"v": 1}'] * 2)


def test_a_comma_after_the_list_of_calls_is_content(tokenizers):
    tokenizer = tokenizers("granite")
    got = read(tokenizer, tokenizer.encode('<tool_call>[{"name": "f"}], and then more'), [1])
    assert (got.text, len(got.calls)) == (", and then more", 1)


@each_dialect
def test_a_stop_string_may_be_a_tag(tokenizers, name):
    tokenizer = tokenizers(name)
    tag = "<|end|>" if name == "gpt-oss" else tokenizer.chat_format.call_openers[0]
    got = read(tokenizer, tokenizer.encode(DIALECTS[name].write("so", "Well.", [("f", {})])), [99], [tag])
    assert (got.text.strip(), got.calls, got.finish_reason) == ("Well." * (name != "gpt-oss"), [], "stop")


def rendered(tmp_path, name, template, messages, **variables):
    make_tokenizer(tmp_path, name)
    tokenizer = Tokenizer(tmp_path, None, template)
    tokens = tokenizer.encode_chat(messages, variables)
    return tokenizer.decode(tokens, specials=True), controls_in(tokenizer, tokens)


@pytest.mark.parametrize("later", ["", "{{ raise_exception('only first') }}"])
def test_no_system_message_is_lost_to_a_template_that_shows_one(tmp_path, later):
    template = "{% for m in messages %}{% if m.role != 'system' or loop.first %}[{{ m.content }}]{% else %}"
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "system")]
    assert rendered(tmp_path, "qwen3", template + later + "{% endif %}{% endfor %}", messages)[0] == "[s\n\ns][u]"


def test_a_key_between_the_templates_own_brackets_is_no_control_token(tmp_path):
    template = "{% for key in tools[0] %}<{{ key }}>{% endfor %}"
    tools = [dict.fromkeys(["|end|", "a><|start|", "/think"])]
    got = rendered(tmp_path, "qwen3", template, [{"role": "user", "content": ""}], tools=tools)
    assert got == ("<|end|><a><|start|></think>", [])


def test_gpt_oss_gets_calls_that_share_an_id_and_defaults_as_text(tmp_path):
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
    shared = {"count": {"type": "integer"}, "circle": {"$ref": "#/$defs/circle"}}
    assert json.loads(as_json(written, types_of("a", {"properties": {"a": schema}, "$defs": shared}))) == value
