"""Structured output and predicted outputs. The model is random, so its output fits a format only if it is enforced."""

import copy
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jsonschema
import pytest

from raydec.core.speculation.cost_model import StepCostModel
from raydec.core.speculation.regret_budget import RegretBudget
from raydec.engine import structured_output
from raydec.text.grammar_compiler import GrammarCompiler
from tests.clients import client_of, merge_completion_chunks, post, post_ok, refusal
from tests.local_server import LocalServer

SCHEMA = {
    "type": "object",
    "properties": {
        "a_long_name": {"type": "string", "maxLength": 12},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 2, "maxItems": 4},
        "colour": {"enum": ["rød", "green"]},
    },
    "required": ["a_long_name", "sizes", "colour"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 10, "maximum": 999}},
}
AS_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}}
NO_SPECULATION = {"speculation": {"max_depth": 0}}
PATH = "/v1/completions"


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer.of(tiny(), drafter="ngram", depth=8) as running:
        yield running


def complete(server, **body):
    return post_ok(server, PATH, **{"prompt": "abc", "max_tokens": 200, "seed": 1} | body)


def reference_chain(length):
    """Returns a schema that reaches `null` through a chain of this many references."""
    definitions = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"drafter": "self", "depth": 5, "kv_cache_tokens": 224, "max_batch_tokens": 24}),
        pytest.param("qwen3_5_moe_text", {"drafter": "ngram"}, marks=pytest.mark.slow),
        pytest.param("llama", {"drafter": "other", "depth": 3}, marks=pytest.mark.slow),
    ],
    ids=["preempted", "recurrent-gated", "wrong-drafter"],
)
def test_a_schema_holds_at_every_drafted_position(tiny, family, settings, monkeypatch):
    # Drafts rarely save time on a model this small, so the gate is told that they are free.
    monkeypatch.setattr(StepCostModel, "predict", lambda *_: 1.0)
    monkeypatch.setattr(RegretBudget, "record_speculation", lambda *_: None)
    monkeypatch.setattr(RegretBudget, "cost_overrun", 1.0)
    drafter = {"self": tiny(family), "other": tiny()}.get(settings["drafter"], "ngram")
    with LocalServer.of(tiny(family), **settings | {"drafter": drafter}) as running:
        expected = complete(running, n=6, **AS_SCHEMA, **NO_SPECULATION)
        got = complete(running, n=6, **AS_SCHEMA)
        running.lose_after = 9
        assert texts(got) == texts(expected) == texts(complete(running, n=6, **AS_SCHEMA))
        assert running.failovers == 1
        assert bool(running.engine.scheduler.num_preemptions) == ("kv_cache_tokens" in settings)
    assert got["speculation"]["accepted"] > 100
    assert len(set(texts(got))) == 6
    for choice in got["choices"]:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)
        assert choice["finish_reason"] == "stop"


@pytest.mark.slow
def test_rejection_sampling_keeps_the_masked_distribution(tiny):
    from scipy.stats import chi2_contingency

    with LocalServer.of(tiny(), drafter=tiny("llama"), depth=2, verifier="rejection") as running:
        body = {"guided_regex": "x[i-z]{3}", "n": 128, "logit_bias": dict.fromkeys(map(str, range(70, 84)), 4)}
        drafted = [complete(running, seed=seed, **body) for seed in range(3)]
        plain = [complete(running, seed=seed, **body, **NO_SPECULATION) for seed in range(3, 6)]
    assert 0 < drafted[0]["speculation"]["accepted"] < drafted[0]["speculation"]["drafted"]
    letters = ["".join(text[1:] for reply in replies for text in texts(reply)) for replies in (drafted, plain)]
    assert all(re.fullmatch("[i-z]{1152}", each) for each in letters)
    counts = [[each.count(letter) for letter in sorted(set("".join(letters)))] for each in letters]
    assert chi2_contingency(counts).pvalue > 0.001


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"structured_outputs": {"regex": r'\d{3}/"[a-c]\n'}}, r'[0-9]{3}/"[a-c]\n'),
        ({"structured_outputs": {"choice": ['sa"y\\', "🎉\n", "<|end|>"]}}, r'sa"y\\|🎉\n|<\|end\|>'),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'root ::= "(" item ")"\nitem ::= [a-c] | "{}"'}, r"\(([a-c]|\{\})\)"),
        ({"structured_outputs": {"grammar": 'start: TEXT "}"\nTEXT: /[xy]{2}/'}}, r"[xy]{2}\}"),
        ({"guided_choice": ["a<|end|>b"]}, r"a<\|end\|>b"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
        pytest.param(
            {"guided_json": reference_chain(4900)}, "null", marks=pytest.mark.slow
        ),  # overflows a default stack
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"95": 100}}, r"\{\}"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_each_way_to_ask_for_a_format_is_enforced(server, body, pattern):
    reply = complete(server, n=8, **body)
    assert all(re.fullmatch(pattern, text) for text in texts(reply)), texts(reply)
    assert texts(reply) == texts(complete(server, n=8, **body, **NO_SPECULATION))


def strict(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}}


def test_tokens_that_the_grammar_forces_are_drafted_and_all_accepted(server):
    counts = complete(server, guided_regex="Quick vixens jump, 0123456789!", max_tokens=30)["speculation"]
    assert counts["accepted"] == counts["drafted"] >= 24


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        (strict({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        ({"guided_json": {"$ref": "#/$defs/absent"}}, "guided_json", "absent"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "guided_json", "minimum"),
        ({"guided_json": "{"}, "guided_json", "not a JSON object"),
        ({"guided_json": {"description": "a" * (1 << 20)}}, "guided_json", "1 MiB"),
        ({"guided_json": reference_chain(5000)}, "guided_json", "5000 objects"),
        ({"guided_json": {"properties": {f"p{index}": {} for index in range(4900)}}}, "guided_json", "500 optional"),
        ({"guided_json": {"$ref": "#"}}, "guided_json", "leads only back to itself"),
        ({"guided_json": {"$ref": "other.json"}}, "guided_json", "other.json is outside the schema"),
        (strict({"oneOf": [{"type": "string"}] * 2}), "response_format", "use anyOf"),
        ({"guided_json": {"enum": list(map(str, range(90000)))}}, "guided_json", "too many alternatives"),
        ({"guided_regex": "a?" * 2049}, "guided_regex", "4096 characters"),
        ({"guided_regex": "(?=a)b"}, "guided_regex", "look-ahead"),
        ({"guided_regex": "a\\"}, "guided_regex", "backslash"),
        ({"grammar": "root ::= ("}, "grammar", "GBNF"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex", "guided_choice"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "missing"),
        ({"structured_outputs": {"grammar": "start: x"}}, "structured_outputs.grammar", "unknown name"),
        ({"prediction": {"content": "x" * 1025}}, "prediction", "longer than the context"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_format_that_cannot_be_enforced_is_refused(server, body, field, words):
    param, message = refusal(server, PATH, {"prompt": "a"} | body)
    assert param == field
    assert words in message
    complete(server, max_tokens=1)


@pytest.mark.parametrize("stuck", ["compiling in the router", "compiling in the engine", "masking"])
def test_a_slow_grammar_stalls_no_other_request(server, monkeypatch, stuck):
    entered = threading.Event()
    released = threading.Event()
    body = {"guided_regex": f"{stuck} [a-z]{{9}}", "n": 6}
    owner, name = (structured_output._GrammarState, "advance") if stuck == "masking" else (GrammarCompiler, "_compile")
    real = getattr(owner, name)

    def blocking(self, argument):
        """Blocks only for this test's grammar. `argument` is the new tokens when masking, and otherwise the grammar."""
        is_ours = argument == server.tokenizer.encode("m") if stuck == "masking" else stuck in argument
        if is_ours and ("engine" not in stuck or self is server.engine.structured_output.grammars):
            entered.set()
            assert released.wait(60)
        return real(self, argument)

    monkeypatch.setattr(owner, name, blocking)
    monkeypatch.setattr(structured_output, "SLOW_SECONDS", 1e-9)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(complete, server, **body)
        assert entered.wait(60)
        assert complete(server, max_tokens=20, ignore_eos=True)["usage"]["completion_tokens"] == 20
        assert texts(complete(server, guided_choice=["yes"])) == ["yes"]
        assert not slow.done()
        released.set()
        assert texts(slow.result()) == texts(complete(server, **body, **NO_SPECULATION))


def test_a_grammar_that_fails_midway_fails_only_its_request_and_frees_its_pages(server, monkeypatch):
    real = structured_output._GrammarState.advance
    # The matcher is given token 1, which the grammar forbids, in place of every real token.
    monkeypatch.setattr(structured_output._GrammarState, "advance", lambda self, tokens: real(self, tokens and [1]))
    status, _, text = post(server, PATH, {"prompt": "a"} | AS_SCHEMA)
    assert (status, json.loads(text)["error"]["code"]) == (400, "grammar_failed")
    complete(server, max_tokens=2)
    assert server.engine.scheduler.pool.num_free == server.engine.scheduler.pool.num_pages


def test_a_prediction_drafts_across_an_edit_and_changes_no_token(server):
    body = {"guided_regex": "[i-z ]{160}"}
    plain = complete(server, **body)
    (text,) = texts(plain)
    edited = text[:50] + "0123456789" + text[50:100] + text[110:]
    got = complete(server, prediction={"type": "content", "content": [{"type": "text", "text": edited}]}, **body)
    assert texts(got) == [text]
    assert got["speculation"]["steps"] < 45 < plain["speculation"]["steps"] / 2
    details = got["usage"]["completion_tokens_details"]
    assert (details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]) == (150, 10)

    server.lose_after = 8
    request = {"model": server.model, "prompt": "abc", "max_tokens": 200, "seed": 1, "stream": True}
    extra = body | {"prediction": {"content": edited}, "stream_options": {"include_usage": True}}
    chunks = list(client_of(server).completions.create(**request, extra_body=extra))
    assert merge_completion_chunks(chunks)[0][0] == text
    assert chunks[-1].usage.completion_tokens_details.accepted_prediction_tokens == 150


def test_a_rejected_draft_that_contains_eos_does_not_corrupt_the_grammar(scripted_server):
    server = scripted_server("granite")
    server.script("[1]")
    with mock.patch.object(server.engine, "drafter", copy.copy(server.engine.drafter)) as drafter:
        drafter.script = server.tokenizer.encode("[2]<|end|>x")
        reply = complete(server, guided_regex=r"\[\d\]")
    assert texts(reply) == ["[1]"]
    assert reply["speculation"]["drafted"] > 3
