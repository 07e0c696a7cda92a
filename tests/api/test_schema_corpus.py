"""Schemas as zod and pydantic write them are served, and what is said to be enforced is."""

import itertools
import json
import re

import jsonschema
import pytest

from raydec.text.parsers.patterns import FORMATS, as_full_match, plain_patterns
from tests.api.schema_corpus import CORPUS
from tests.chat_formats import CHAT_FORMATS
from tests.clients import post, post_ok, refusal

PATH = "/v1/chat/completions"
CHAT = [{"role": "user", "content": "go"}]
# The keyword that is left out of each schema that isn't enforced whole.
LEFT_OUT = {
    "zod duration": "pattern",
    "zod word": "pattern",
    "zod exclusive": "oneOf",
    "pydantic set": "uniqueItems",
    "pydantic bounded_keys": "propertyNames",
}


def response_format(schema, strict):
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}


def test_each_schema_is_served_and_lets_a_right_value_through(scripted_server, subtests):
    server = scripted_server("granite")
    for name, schema, value in CORPUS:
        with subtests.test(name):
            server.script(json.dumps({"value": value}, ensure_ascii=False))
            body = {"messages": CHAT, "max_tokens": 200, "response_format": response_format(schema, False)}
            status, headers, text = post(server, PATH, body)
            assert status == 200, text
            reply = json.loads(text)
            assert json.loads(reply["choices"][0]["message"]["content"]) == {"value": value}
            strict_body = body | {"response_format": response_format(schema, True), "max_tokens": 1}
            if name in LEFT_OUT:
                warnings = [f"response_format: not enforced, or only in part: {LEFT_OUT[name]}"]
                assert reply["warnings"] == json.loads(headers["x-raydec-warnings"]) == warnings
                assert LEFT_OUT[name] in refusal(server, PATH, strict_body)[1]
            else:
                assert "warnings" not in reply.keys() | post_ok(server, PATH, **strict_body).keys()


@pytest.mark.slow
def test_a_model_that_writes_at_random_fits_each_schema(scripted_server, subtests):
    server = scripted_server("granite")
    server.script([])  # it then prefers only to stop
    closers = {str(token): 3 for token in server.tokenizer.encode('"]},@.z', add_special_tokens=False)}
    for name, schema, _ in CORPUS:
        if name in LEFT_OUT or "\\p{" in str(schema):  # Python's expressions have no Unicode properties
            continue
        with subtests.test(name):
            options = {"n": 4, "seed": 1, "max_tokens": 300, "logit_bias": closers, "speculation": {"max_depth": 0}}
            reply = post_ok(server, PATH, messages=CHAT, response_format=response_format(schema, True), **options)
            texts = [choice["message"]["content"] for choice in reply["choices"] if choice["finish_reason"] == "stop"]
            assert texts
            for text in texts:
                jsonschema.validate(json.loads(text), schema)


def test_each_schema_serves_a_strict_tool_whose_strings_have_no_quotes(scripted_server, subtests):
    server = scripted_server("qwen3.5")
    for name, schema, value in CORPUS:
        with subtests.test(name):
            server.script(CHAT_FORMATS["qwen3.5"].write("", "", [("f", {"value": value})]))
            tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
            body = {"messages": CHAT, "tools": tools, "max_tokens": 300}
            if LEFT_OUT.get(name, "oneOf") != "oneOf":
                assert refusal(server, PATH, body)[0] == "tools"
            else:
                (call,) = post_ok(server, PATH, **body)["choices"][0]["message"]["tool_calls"]
                expected = 12.5 if value == "12.50" else value  # a decimal may be a number too
                assert json.loads(call["function"]["arguments"]) == {"value": expected}


@pytest.mark.parametrize(
    ("pattern", "is_exact"),
    [
        (r"^(?!\.)(?!.*\.\.)[a.]+$", True),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", True),
        (r"^(?=.*1|a)(?!.*[-+])(?!\s*$).{2,}", True),
        (r"a\$|^[(?=]1$", True),
        (r"^(?=a).|1", False),
        (r"^(?!a1)\w+(?<!(a))$", False),
        (r"\ba\b", False),
        (r"(a)\1", False),
    ],
)
def test_plain_patterns_match_what_the_original_does(pattern, is_exact):
    patterns, says_exact = plain_patterns(pattern)
    texts = ["".join(each) for length in range(5) for each in itertools.product("a1.-$ ", repeat=length)]
    original = {text for text in texts if re.search(pattern, text)}
    plain = {text for text in texts if all(re.fullmatch(as_full_match(each), text) for each in patterns)}
    assert says_exact == is_exact
    assert plain == original if is_exact else plain > original


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("date", "2024-02-29 2000-02-29 2026-12-31", "2026-02-29 1900-02-29 2026-04-31"),
        ("date-time", "2026-01-01T23:59:00.5+01:00", "2026-01-01T24:00:00Z 2026-01-01"),
        ("duration", "P1W P1Y2M PT5S P3DT4H", "P PT P1H"),
        ("ipv6", "::1 :: 1:: 1:2:3:4:5:6:7:8 a::b:c", "1::2::3 1:2 1:2:3:4::5:6:7:8"),
        ("email", "a.b+c@d.org", ".a@b.c a..b@c.d a@"),
    ],
)
def test_formats_without_quotes(name, right, wrong):
    assert [text for text in f"{right} {wrong}".split() if re.fullmatch(FORMATS[name], text)] == right.split()
